"""Writing and reading an FP8 cache."""

import pytest
import torch

from draftline.kernels.records import FP8, AttentionInputs, KeyRange, Linear, TreeRows
from draftline.rounds.index import ancestor_table
from tests.support.kernel_inputs import (
    assert_close,
    cpu,
    gpu,
    ints,
    layout_of,
    moved,
    random_cache,
    random_linear,
    random_norm,
)

RUNS = {
    "mixed": [(2, 0, 37), (0, 250, 9), (1, -50, 2), (3, 127, 1)],
    "decoding": [(2, 300, 3), (0, 0, 3), (1, -50, 3), (3, 126, 3)],
}
NUMBERS = torch.arange(127, dtype=torch.uint8).view(FP8).float()


def in_dtype(cache, dtype):
    return cache._replace(keys=cache.keys.to(dtype), values=cache.values.to(dtype))


def each_side(*arguments):
    return [(cpu, *arguments), (gpu, *moved(arguments))]


def test_every_number_is_rounded_to_the_nearest_and_read_back():
    """Values pass through an identity, and a first token attends to itself alone."""
    middles = (NUMBERS[1:] + NUMBERS[:-1]) / 2
    lower, upper = NUMBERS[:-1], NUMBERS[1:]
    given = torch.cat(
        [NUMBERS, middles * 0.999, middles * 1.001, middles, torch.tensor([449, 464, 470, 1e3, 1e30, 1e-9, 0])]
    )
    even = torch.where(torch.arange(126) % 2 == 0, lower, upper)
    nearest = torch.cat([NUMBERS, lower, upper, even, torch.tensor([448.0] * 5 + [0, 0])])
    given, nearest = (torch.cat([numbers, -numbers]).view(4, 256) for numbers in (given, nearest))
    inputs = AttentionInputs(Linear(torch.cat([torch.zeros(512, 256), torch.eye(256)])))
    layout = layout_of([(slot, 0, 1) for slot in range(4)], 64)
    for kernels, rows, *rest in each_side(given, inputs, layout, random_cache(4, 64, FP8)):
        queries = kernels.project_qkv(kernels.enter(rows, None, torch.float32), *rest)
        assert torch.equal(kernels.attend(queries, rest[2], rest[1], 1.0).cpu(), nearest)


@pytest.mark.parametrize(("head_size", "head_norms"), [(16, False), (48, True)])
def test_keys_are_centred_and_scaled_before_they_are_rounded(dtype, head_size, head_norms):
    norms = (random_norm(head_size), random_norm(head_size)) if head_norms else ()
    inputs = AttentionInputs(random_linear(10 * head_size, 40, dtype), *norms, norms_values=head_norms)
    given = torch.randn(49, 40), random_norm(40), inputs, layout_of(RUNS["mixed"], head_size)
    centre, empty = torch.randn(2, head_size), in_dtype(random_cache(2, head_size, dtype), FP8)

    def project(kernels, rows, norm, inputs, layout, cache):
        for entries in cache[:2]:
            entries.zero_()
        queries = kernels.project_qkv(kernels.enter(rows, norm, dtype), inputs, layout, cache)
        return queries, cache.keys[16:].cpu().float(), cache.values[16:].cpu().float()

    queries, keys, values = project(cpu, *given, in_dtype(empty, dtype))
    keys = torch.where(keys.any(dim=2, keepdim=True), (keys - centre) / 4, 0)
    for side in each_side(*given, empty._replace(key_range=KeyRange(centre.flatten(), 4.0))):
        found_queries, *found = project(*side)
        assert_close(found_queries, queries, dtype)
        for rounded, exact in zip(found, (keys, values), strict=True):
            torch.testing.assert_close(rounded, exact, rtol=2**-4, atol=2**-10 + 8 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("runs", [*RUNS, "tree"])
@pytest.mark.parametrize(
    ("head_size", "window"),
    [(16, None), *(pytest.param(*sizes, marks=pytest.mark.gpu) for sizes in [(96, 70), (128, None), (40, None)])],
)
def test_attention_reads_what_a_wider_cache_would_hold(dtype, runs, head_size, window):
    layout = layout_of(RUNS.get(runs, [(1, 126, 6)]), head_size)._replace(window=window)
    if runs == "tree":
        tree = TreeRows(ints(range(6)), ints([0, 1, 1, 2, 2, 3]), ints(ancestor_table([-1, -1, 0, 1, 3])))
        layout = layout._replace(tree=tree)
    cache = random_cache(2, head_size, FP8)
    queries = torch.randn(len(layout.rows.slots), 5 * 2, head_size).to(dtype)
    expected = cpu.attend(queries, in_dtype(cache, dtype), layout, 0.2)
    for kernels, *arguments in each_side(queries, cache._replace(key_range=KeyRange(None, 2.0)), layout):
        assert_close(kernels.attend(*arguments, 0.1), expected, dtype)
