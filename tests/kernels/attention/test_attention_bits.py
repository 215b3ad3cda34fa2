"""A row's attention has the same bits in a prefill, alone, among drafts, in a tree and in any batch."""

import pytest
import torch

from draftline.kernels.gpu import fp8
from draftline.kernels.gpu.attention import hopper
from draftline.kernels.records import TreeRows
from draftline.rounds.index import ancestor_table
from tests.support.kernel_inputs import gpu, ints, moved
from tests.support.paged_text import SCALE, PagedText, cuts

pytestmark = pytest.mark.gpu

DEPTHS, PARENTS = [0, 1, 1, 2, 2, 3], [-1, -1, 0, 1, 3]
CASES = {
    "8b": (40_000, 32, 8, 128, torch.bfloat16),
    "smolvlm": (9_000, 15, 5, 64, torch.bfloat16),
    "float16": (3_000, 28, 4, 128, torch.float16),
    "ungrouped": (3_000, 4, 4, 96, torch.bfloat16),
    "one kv head": (3_000, 48, 1, 40, torch.float16),
    "triton 8b": (9_000, 32, 8, 128, torch.bfloat16),
    "triton smolvlm": (3_000, 15, 5, 64, torch.float16),
    "triton wide heads": (3_000, 8, 4, 256, torch.bfloat16),
    "triton widest heads": (3_000, 32, 4, 512, torch.bfloat16),
    "latent": (3_000, 20, 1, 576, torch.bfloat16, 512),
    "latent, in parts": (2_000, 128, 1, 576, torch.bfloat16, 512),
}
WINDOWED = {
    "window, mistral": (4096, 9_000, 32, 8, 128, torch.bfloat16),
    "window, small": (70, 3_000, 15, 5, 64, torch.float16),
    "window, gemma 3": (1024, 3_000, 32, 16, 128, torch.bfloat16),
    "window, gemma 4": (1024, 3_000, 32, 16, 256, torch.bfloat16),
}
ALSO_IN_FP8 = (
    "8b",
    "smolvlm",
    "float16",
    "ungrouped",
    "one kv head",
    "triton 8b",
    "triton wide heads",
    "triton widest heads",
    *WINDOWED,
)


@pytest.fixture(scope="module", params=[*CASES, *WINDOWED, *(f"{name}, fp8" for name in ALSO_IN_FP8)])
def text(request):
    """With `whole`, its results as one prefill."""
    with pytest.MonkeyPatch.context() as patch:
        if request.param.startswith("triton"):
            patch.setattr(hopper, "applies", lambda *_: False)
        name = request.param.removesuffix(", fp8")
        window, *sizes = WINDOWED.get(name) or (None, *CASES[name])
        text = PagedText(*sizes, window=window, fp8=name != request.param)
        text.length = len(text.queries)
        text.whole = text.attend(text.layout([range(text.length)]))
        yield text


def assert_as_in_the_prefill(text, runs, packed=False):
    layout = text.layout(runs, packed)
    positions = layout.rows.positions
    expected = torch.where(positions[:, None] >= 0, text.whole[positions.clamp(min=0)], 0)
    with text.forgetting(min(run[0] for run in runs if run[0] >= 0)):
        assert torch.equal(text.attend(layout), expected), runs


@pytest.mark.parametrize("has_instructions", [True, False])
def test_triton_sums_fp8_as_it_does_16_bits(monkeypatch, has_instructions):
    monkeypatch.setattr(hopper, "applies", lambda *_: False)
    if not has_instructions:
        monkeypatch.setattr(fp8, "readable", fp8.as_codes)
    text = PagedText(600, 32, 8, 128, torch.bfloat16, fp8=True)
    wide = text.cache._replace(keys=text.cache.keys.bfloat16(), values=text.cache.values.bfloat16())
    for runs in ([range(600)], [range(n, n + 1) for n in range(500, 600)]):
        layout = text.layout(runs)
        assert torch.equal(text.attend(layout), gpu.attend(text.queries[layout.rows.positions], wide, layout, SCALE))


def test_the_prefill_is_as_exact_as_its_dtype_allows(text):
    positions = torch.linspace(0, text.length - 1, 97, device=text.whole.device).long()
    exact = text.exact(positions)
    errors = (text.whole[positions] - exact).norm(dim=1) / exact.norm(dim=1)
    assert errors.max() < torch.finfo(text.whole.dtype).eps / 2


def test_decoding_and_drafts_on_both_sides_of_every_cut(text):
    for cut in cuts(text.length - 8):
        for run in (range(cut - 1, cut), range(cut, cut + 1), range(cut - 3, cut + 3)):
            assert_as_in_the_prefill(text, [run])


@pytest.mark.parametrize("width", [1, 6])
@pytest.mark.parametrize("batch", [3, 30, 200])
def test_a_batch_of_unlike_lengths(text, batch, width):
    starts = ((text.length - width) * torch.rand(batch) ** 4).int().tolist()
    runs = [range(start, start + width) for start in [*starts, -99, text.length - width]]
    assert_as_in_the_prefill(text, runs)


@pytest.mark.parametrize("chunk", [5, 70, 700])
def test_a_chunk_of_a_prompt_beside_decoding_rows(text, chunk):
    end = text.length
    for start in (0, 1000, end - chunk):
        runs = [range(start, start + chunk), range(end - 1, end), range(126, 132), range(-99, -90)]
        assert_as_in_the_prefill(text, runs, packed=True)


def test_rows_that_see_each_other(text):
    def attend(start):
        layout = text.layout([range(start, 1400)], packed=True)
        positions = layout.rows.positions
        last_keys = torch.where((positions >= 1100) & (positions < 1380), 1379, positions)
        return text.attend(layout._replace(last_keys=last_keys)), text.exact(positions, last_keys)

    whole, exact = attend(900)
    assert ((whole - exact).norm(dim=1) / exact.norm(dim=1)).max() < torch.finfo(whole.dtype).eps / 2
    for start in (1100, 1279, 1378):
        assert torch.equal(attend(start)[0], whole[start - 900 :])


def test_a_tree_on_both_sides_of_every_cut(text):
    """The text goes down nodes 0, 2, 4 and 5. Its other nodes hold NaN, which those four must not see."""
    path = [0, 2, 4, 5]
    tree = moved(TreeRows(ints(range(6)), ints(DEPTHS), ints(ancestor_table(PARENTS))))
    for root in [cut + shift for cut in cuts(text.length - 8) for shift in (-4, -2, 0)]:
        entries, queries = torch.full_like(text.entries[:, :6], torch.nan), torch.zeros_like(text.queries[:6])
        entries[:, path], queries[path] = text.entries[:, root : root + 4], text.queries[root : root + 4]
        text.store(range(root, root + 6), entries)
        layout = text.layout([range(root, root + 6)])._replace(tree=tree)
        with text.forgetting(root):
            found = text.attend(layout, queries)[path]
        text.store(range(root, root + 6), text.entries[:, root : root + 6])
        assert torch.equal(found, text.whole[root : root + 4]), root
