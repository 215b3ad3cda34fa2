"""The published heads' variants are put together from the decoder's kernels. Here the Triton ones run them."""

import pytest
import torch

from draftline.drafters.sliding_window import within_window
from draftline.kernels import kernels_for
from draftline.kernels.records import Layout, Linear, Rows, Runs, TreeRows
from draftline.models.checkpoint import Checkpoint
from draftline.models.heads.head import DraftHead
from draftline.models.heads.spec import describe_head
from draftline.models.language import LanguageCheckpoint
from draftline.rounds.index import ancestor_table
from tests.support.kernel_inputs import DEVICE, assert_close, cpu, gpu, ints, layout_of, moved, random_cache
from tests.support.published_heads import HEAD_SIZE, KV_HEADS, VARIANTS, PublishedHead
from tests.support.tiny_models import save_tiny_model

TREE = TreeRows(ints(range(6)), ints([0, 1, 1, 2, 2, 3]), ints(ancestor_table([-1, -1, 0, 1, 3])))


def sliding(layout, window):
    return within_window(layout, window, Runs([1] * len(layout.rows.ids), layout.block_table.device))


@pytest.fixture
def triton_kernels(monkeypatch):
    monkeypatch.setattr("draftline.kernels.Kernels", lambda on_gpu: gpu)
    kernels_for.cache_clear()
    yield
    kernels_for.cache_clear()


@pytest.mark.parametrize("name", ["speculators, three layers", "SpecForge, EAGLE 3.1", "SpecForge, partial RoPE"])
def test_a_variant_gives_its_plain_forwards_states(tmp_path, triton_kernels, name):
    plain = PublishedHead(VARIANTS[name], save_tiny_model(tmp_path / "target", num_hidden_layers=6))
    spec = describe_head(Checkpoint(plain.save(None, tmp_path / "head")), LanguageCheckpoint(str(tmp_path / "target")))
    table = moved(plain.weights["embed_tokens.weight"])
    head = DraftHead(spec, table, Linear(table), len(table))
    embedded, features = torch.randn(9, 64), torch.randn(9, 192) * 3
    layout = moved(layout_of([(2, 0, 9)], HEAD_SIZE))._replace(rope_table=head.make_rope(9).table)
    layouts = [sliding(layout, window) if window else layout for window in head.windows]
    caches = [moved(random_cache(KV_HEADS, HEAD_SIZE, torch.float32)) for _ in layouts]
    output = head.modules[0].forward(moved(embedded), head.fuse(moved(features)), layouts, caches)
    assert_close(output, plain.outputs(embedded, plain.fuse(features)), torch.float32)


@pytest.mark.parametrize("tree", [None, TREE], ids=["chain", "tree"])
def test_attention_within_a_window(dtype, tree):
    runs = [(1, 286 + node, 1) for node in range(6)] if tree else [(2, 510, 2), (1, -50, 1), (0, 149, 3)]
    cache, queries, window = random_cache(1, 16, dtype), torch.randn(6, 2, 16).to(dtype), 150
    layout = layout_of(runs, 16)._replace(tree=tree)
    actual = gpu.attend(*moved((queries, cache)), sliding(moved(layout), window), 0.2)
    for row, position in enumerate(layout.rows.positions.tolist()):
        stands_at = 286 + tree.depths[row] if tree else position
        alone = layout._replace(
            rows=Rows(*(part[row : row + 1] for part in layout.rows)),
            runs=Runs([1], DEVICE),
            tree=tree and tree._replace(nodes=tree.nodes[row : row + 1]),
            visible=(torch.arange(512) > stands_at - window).expand(4, -1),
        )
        assert_close(actual[row : row + 1], cpu.attend(queries[row : row + 1], cache, alone, 0.2), dtype)


def test_a_window_reads_no_value_on_the_host():
    """A CUDA graph could not capture that, and meta tensors have none to read."""
    rows, table = Rows(*torch.empty(4, 6, dtype=torch.int32, device="meta")), torch.empty(4, 32, device="meta").int()
    layout = Layout(rows, None, None, table, TreeRows(*(part.to("meta") for part in TREE)))
    assert sliding(layout, 100).visible.shape == (6, 128)
