"""The published heads' variants are put together from the decoder's kernels. Here the Triton ones run them."""

import pytest
import torch

from draftline.kernels import kernels_for
from draftline.kernels.records import Linear
from draftline.models.checkpoint import Checkpoint
from draftline.models.heads.head import DraftHead
from draftline.models.heads.spec import describe_head
from draftline.models.language import LanguageCheckpoint
from tests.support.kernel_inputs import assert_close, gpu, layout_of, moved, random_cache
from tests.support.published_heads import HEAD_SIZE, KV_HEADS, VARIANTS, PublishedHead
from tests.support.tiny_models import save_tiny_model


@pytest.fixture
def triton_kernels(monkeypatch):
    monkeypatch.setattr("draftline.kernels.Kernels", lambda on_gpu: gpu)
    kernels_for.cache_clear()
    yield
    kernels_for.cache_clear()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["speculators, three layers", "SpecForge, EAGLE 3.1", "SpecForge, partial RoPE"])
def test_a_variant_gives_its_plain_forwards_states(tmp_path, triton_kernels, name):
    plain = PublishedHead(VARIANTS[name], save_tiny_model(tmp_path / "target", num_hidden_layers=6))
    spec = describe_head(Checkpoint(plain.save(None, tmp_path / "head")), LanguageCheckpoint(str(tmp_path / "target")))
    table = moved(plain.weights["embed_tokens.weight"])
    head = DraftHead(spec, table, Linear(table), len(table))
    embedded, features = torch.randn(9, 64), torch.randn(9, 192) * 3
    layout = moved(layout_of([(2, 0, 9)], HEAD_SIZE))._replace(rope_table=head.make_rope(9).table)
    layouts = [layout.within(window) if window else layout for window in head.windows]
    caches = [moved(random_cache(KV_HEADS, HEAD_SIZE, torch.float32)) for _ in layouts]
    output = head.modules[0].forward(moved(embedded), head.fuse(moved(features)), layouts, caches)
    assert_close(output, plain.outputs(embedded, plain.fuse(features)), torch.float32)
