import pytest
import torch
from torch.utils._pytree import tree_map_only

from draftline.kernels.records import (
    AttentionInputs,
    Edits,
    Given,
    History,
    PackedRuns,
    RowIndex,
    SamplingState,
    TreeRows,
)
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
from tests.support.paged_text import SCALE, PagedText

MIXED_RUNS = [(2, 0, 37), (0, 250, 9), (1, -50, 2), (3, 127, 1)]
DECODE_RUNS = [(2, 300, 3), (0, 0, 3), (1, -50, 3), (3, 126, 3)]


def both(function, *arguments):
    """Calls `function(kernels, *arguments)` with each set of kernels."""
    return function(gpu, *moved(arguments)), function(cpu, *arguments)


@pytest.mark.parametrize("count", [1, 19, 70])
def test_a_stream_through_an_mlp(dtype, count):
    def mlp(kernels, rows, norm, gate_up, down, next_norm, head):
        stream = kernels.enter(rows, norm, dtype)
        stream = kernels.add_projection(stream, kernels.gated(stream, gate_up), down, next_norm)
        stream = kernels.add_projection(stream, kernels.gated(stream, gate_up, True), down, None)
        return kernels.linear(kernels.rms_norm(stream.residual, norm, dtype), head)

    layers = random_linear(176, 72, dtype), random_linear(72, 88, dtype, bias=False)
    rows, head = torch.randn(count, 72).to(dtype) * 3, random_linear(101, 72, dtype)
    assert_close(*both(mlp, rows, random_norm(72), *layers, random_norm(72), head), dtype)


@pytest.mark.parametrize("count", [3, 49])
def test_an_addend_counts_as_a_bias_of_each_row(dtype, count):
    def products(kernels, rows, norm, layer, layout, cache):
        stream = kernels.enter(rows, norm, dtype)
        queries = kernels.project_qkv(stream, AttentionInputs(layer), layout, cache)
        residual = kernels.add_projection(stream, rows.to(dtype), layer, norm).residual
        return torch.cat([kernels.project(stream, layer), kernels.gated(stream, layer), queries[:, 0], residual], dim=1)

    layer, addend = random_linear(64, 64, dtype), torch.randn(count, 64)
    rows, norm, cached = (
        torch.randn(count, 64),
        random_norm(64),
        (layout_of([(0, 5, count)], 16), random_cache(1, 16, dtype)),
    )
    actual, on_cpu = both(products, rows, norm, layer._replace(addend=addend), *cached)
    assert_close(actual, on_cpu, dtype)
    as_bias = products(cpu, rows, norm, layer._replace(bias=layer.bias + addend[-1]), *cached)
    assert_close(actual[-1], as_bias[-1], dtype)


@pytest.mark.parametrize("normed", [True, False])
def test_a_stream_from_a_pair_of_rows(dtype, normed):
    def start(kernels, table, ids, hidden, norms, projection, norm, gate_up):
        stream = kernels.project_pair(kernels.lookup(table, ids), hidden, norms, projection, norm)
        return torch.cat([stream.residual, kernels.gated(stream, gate_up).float()], dim=1)

    table, hidden = torch.randn(9, 48).to(dtype), torch.randn(4, 48).to(dtype)
    norms = (random_norm(48), random_norm(48)) if normed else None
    layers = random_linear(48, 96, dtype), random_norm(48) if normed else None, random_linear(32, 48, dtype)
    assert_close(*both(start, table, ints([8, -1, 9, 0]), hidden, norms, *layers), dtype)


@pytest.mark.parametrize(
    ("head_size", "head_norms"),
    [(16, False), (48, False), pytest.param(96, False, marks=pytest.mark.gpu), (16, True), (48, True)],
)
def test_queries_keys_and_values(dtype, head_size, head_norms):
    def project(kernels, rows, norm, inputs, layout, cache):
        queries = kernels.project_qkv(kernels.enter(rows, norm, dtype), inputs, layout, cache)
        return queries, cache.keys[16:], cache.values[16:]

    norms = (random_norm(head_size), random_norm(head_size)) if head_norms else ()
    inputs = AttentionInputs(random_linear(10 * head_size, 40, dtype), *norms, norms_values=head_size == 48)
    arguments = torch.randn(49, 40), random_norm(40), inputs, layout_of(MIXED_RUNS, head_size)
    results = both(project, *arguments, random_cache(2, head_size, dtype))
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected, dtype)


@pytest.mark.parametrize("runs", [MIXED_RUNS, DECODE_RUNS])
@pytest.mark.parametrize(
    ("head_size", "with_holes"), [(16, False), (48, True), pytest.param(96, False, marks=pytest.mark.gpu)]
)
def test_attention(dtype, runs, head_size, with_holes):
    layout = layout_of(runs, head_size)
    if with_holes:
        layout = layout._replace(visible=(torch.rand(4, 512) > 0.3).byte())
    queries = torch.randn(len(layout.rows.slots), 6, head_size).to(dtype)
    actual, expected = both(lambda k, *a: k.attend(*a, 0.2), queries, random_cache(2, head_size, dtype), layout)
    assert_close(actual, expected, dtype)


@pytest.mark.parametrize("runs", [MIXED_RUNS, DECODE_RUNS])
def test_runs_cut_on_the_device_attend_as_those_cut_on_the_host(dtype, runs):
    cache, queries = moved((random_cache(2, 16, dtype), torch.randn(64, 6, 16).to(dtype)))
    runs = [*runs, (0, -99, 64 - sum(count for *_, count in runs))]
    layout, within = moved((layout_of(runs, 16), ints([row for *_, count in runs for row in range(count)])))
    expected = gpu.attend(queries, cache, layout, 0.2)
    assert_close(gpu.attend(queries, cache, layout._replace(runs=PackedRuns(within, 7)), 0.2), expected.cpu(), dtype)


def test_a_lookup_with_edits_and_given_rows(dtype):
    keys = torch.tensor([10, 13, 18, 23, 2**62, 2**62])
    edits = Edits(ints([0, 1, 1, 1, 2, 2, 1]), ints([0, 1, 2]), keys, torch.randn(6, 48), torch.arange(6.0) % 2, 10)
    given = Given(ints([-1] * 6 + [2]), torch.randn(3, 48).to(dtype))
    table, ids = torch.randn(9, 48).to(dtype), ints([3, 3, 8, 4, 3, 8, 3])
    actual, expected = both(lambda k, *a: k.lookup(*a), table, ids, edits, given)
    assert torch.equal(actual.cpu(), expected)
    assert (expected != table[ids]).any(dim=1).tolist() == [False, True, True, False, True, False, True]


def test_a_tree_node_attends_as_its_path_would(dtype):
    """Bit for bit, although the path crosses from one span of keys into the next."""
    cache, queries = random_cache(2, 16, dtype), torch.randn(6, 4, 16).to(dtype)
    tree = TreeRows(ints(range(6)), ints([0, 1, 1, 2, 2, 3]), ints(ancestor_table([-1, -1, 0, 1, 3])))
    layout = layout_of([(1, 126, 6)], 16)._replace(tree=tree)
    actual, expected = both(lambda k, *a: k.attend(*a, 0.2), queries, cache, layout)
    assert_close(actual, expected, dtype)

    path, cells = [0, 2, 4, 5], (layout.block_table[1, :, None] * 16 + torch.arange(16)).flatten()[126:]
    for entries in cache[:2]:
        entries[cells[:4]] = entries[cells[path]]
    chain = gpu.attend(*moved((queries[path], cache, layout_of([(1, 126, 4)], 16))), 0.2)
    if chain.is_cuda:
        assert torch.equal(chain, actual[path])
    else:  # The interpreter multiplies through BLAS, whose order varies.
        assert_close(chain, actual[path], dtype)


def test_sampling_keeps_the_same_tokens_and_adds_the_same_noise():
    def perturb(kernels, logits, *arguments):
        kernels.perturb(logits, *arguments)
        return logits.cpu()

    torch.manual_seed(0)
    logits = 3 * torch.randn(5, 1500)
    logits[:, 7], logits[2, 10:20] = -torch.inf, logits[2].topk(4).values[-1]
    state = SamplingState(
        torch.tensor([0, 1, 0.7, 1.3, 2]),
        ints([3, 0, 5, 0, 40]),
        torch.tensor([1, 1, 1, 0.8, 0.6]),
        torch.tensor([0, 0.01, 0, 0, 0.3]),
        torch.arange(-2, 3) << 61,
    )
    for token_ids in (None, torch.randperm(1500).int()):
        actual, expected = both(perturb, logits.clone(), state, ints(range(5)), ints([4, 0, 900, 7, 7]), token_ids)
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
        assert torch.equal(actual[0], logits[0])
        assert actual[2].isfinite().sum() == 14


def test_history_bookkeeping():
    def advance(kernels, history, accepted, counts, report, skipped, logits, token_ids, index):
        batch = index.slots
        kernels.commit(history, batch, accepted, counts, 3, report, skipped)
        committed = report.clone()
        picks = [kernels.pick_drafts(history, batch, logits.roll(step, 1), token_ids, step) for step in range(2)]
        kernels.report_drafts(history, batch, report)
        rows = kernels.locate(history, history.previous_lengths, index, 1)
        return (
            *history,
            committed,
            report,
            skipped,
            *picks,
            *rows,
            *kernels.locate(history, history.lengths, index, 0, skipped),
        )

    torch.manual_seed(0)
    tokens = torch.randint(0, 50, (3, 32), dtype=torch.int32)
    tokens[0, 6:] = -1
    history = History(tokens, ints([4, 11, -999]), ints([0, 0, 0]), ints([0, -3, 0]), ints([1, 5, 0]))
    index = RowIndex(ints([1, 0, 2]), ints([0, 0, 1, 2]), ints([-1, 2, -4, 0]), ints([-1, 1, -4, 0]))
    verdict = ints([[5, 6, 7, 8], [9, 1, 1, 1], [3, 3, 3, 3]]), ints([4, 1, 2]), torch.zeros(3, 13, dtype=torch.int32)
    drafting = torch.randn(3, 20000).round(), torch.randperm(20000).int()
    for actual, expected in zip(*both(advance, history, *verdict, ints([2, 0, 0]), *drafting, index), strict=True):
        assert torch.equal(actual.cpu(), expected)


def test_an_inbox_is_scattered_and_emptied():
    def scatter(kernels, inbox, words):
        kernels.scatter_words(inbox, words)
        return torch.cat([inbox, words]).cpu()

    inbox = torch.cat(
        [ints([2500]), torch.randperm(3000)[:2500].diff(prepend=torch.tensor([0])).int(), torch.randperm(2600).int()]
    )
    assert torch.equal(*both(scatter, inbox, torch.zeros(3000, dtype=torch.int32)))


@pytest.mark.parametrize("packed", [False, True])
def test_a_long_context_is_shared_out_and_folded(packed):
    text = PagedText(1800, 4, 2, 16, torch.float32, scratch=2**16)
    layout = text.layout([range(1797, 1800), range(40, 41)], packed)
    assert_close(text.attend(layout), text.exact(layout.rows.positions).cpu(), torch.float32)
    assert max(work.counters[0] for work in layout.memo.values()) > 4


@pytest.mark.parametrize("heads", [5, 66], ids=["one group", "in parts"])
def test_latent_attention_takes_its_values_from_its_keys(heads):
    text = PagedText(400, heads, 1, 48, torch.float32, value_size=32, scratch=2**16)
    layout = text.layout([range(398, 400), range(40, 41)])
    queries, exact = text.queries[layout.rows.positions], text.exact(layout.rows.positions).cpu()
    assert_close(gpu.attend(queries, text.cache, layout, SCALE), exact, torch.float32)
    on_cpu = tree_map_only(torch.Tensor, torch.Tensor.cpu, (queries, text.cache, layout._replace(memo=None)))
    assert_close(cpu.attend(*on_cpu, SCALE), exact, torch.float32)
