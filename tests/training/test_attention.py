import numpy as np
import pytest
import torch

from draftline.training.students.attention import Spans, attend

QUERY_COUNTS, KEY_COUNTS = np.array([3, 70, 1]), np.array([9, 200, 1])


def masked_attention(queries, keys, values, *links):
    """Every key in one softmax, under an explicit mask."""
    own_rows = np.concatenate(
        [np.arange(end - count, end) for count, end in zip(QUERY_COUNTS, KEY_COUNTS.cumsum(), strict=True)]
    )
    first_rows = (KEY_COUNTS.cumsum() - KEY_COUNTS).repeat(QUERY_COUNTS)
    rows = np.arange(len(keys))
    context = (rows >= first_rows[:, None]) & (rows <= own_rows[:, None])
    mask = torch.from_numpy(np.hstack([context, *[np.eye(len(queries), dtype=bool)] * (len(links) // 2)]))
    parts = (queries, torch.cat([keys, *links[::2]]), torch.cat([values, *links[1::2]]))
    heads_first = (part.transpose(0, 1) for part in parts)
    return torch.nn.functional.scaled_dot_product_attention(*heads_first, mask, enable_gqa=True).transpose(0, 1)


@pytest.mark.parametrize("links", [0, 1, 3])
@pytest.mark.parametrize(
    ("device", "dtype", "tolerance"),
    [
        ("cpu", torch.float32, 1e-4),
        ("cpu", torch.bfloat16, 0.06),
        pytest.param("cuda", torch.bfloat16, 0.06, marks=pytest.mark.gpu),
    ],
)
@torch.enable_grad()
def test_output_and_gradients_match_masked_attention(links, device, dtype, tolerance):
    torch.manual_seed(0)
    anchors, rows = QUERY_COUNTS.sum(), KEY_COUNTS.sum()
    shapes = [(anchors, 6, 64), (rows, 2, 64), (rows, 2, 64), *[(anchors, 2, 64)] * (2 * links)]
    plain = [torch.randn(shape).to(dtype).float().requires_grad_() for shape in shapes]
    ours = [tensor.detach().to(device, dtype).requires_grad_() for tensor in plain]
    direction = torch.randn(shapes[0])

    expected = masked_attention(*plain)
    chain = list(zip(ours[3::2], ours[4::2], strict=True))
    found = attend(ours[0], (ours[1], ours[2]), chain, Spans.of(QUERY_COUNTS, KEY_COUNTS, torch.device(device)))

    wanted = [expected, *torch.autograd.grad(expected, plain, direction)]
    for got, want in zip([found, *torch.autograd.grad(found, ours, direction.to(found))], wanted, strict=True):
        torch.testing.assert_close(got.cpu().float(), want, atol=tolerance, rtol=tolerance)
