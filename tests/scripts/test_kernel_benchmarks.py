import pytest
import torch

from draftline.models.cache import CacheShape
from scripts.benchmarks.kernels import attention, experts, rounds
from tests.support.engine import random_ids, start_engine
from tests.support.tiny_heads import write_own_head
from tests.support.tiny_hybrids import write_hybrid
from tests.support.tiny_latents import write_latent
from tests.support.tiny_models import save_tiny_model


def test_attention_rates_count_what_a_pass_must_do():
    chunk, decoding = attention.Case([2048], 28_000), attention.Case([1] * 8, 29_999)
    latent = attention.Case([1], 999, 20, CacheShape(1, 1, 576, torch.bfloat16, latent_size=512))
    products = sum(2 * 2 * 32 * 128 * (28_001 + row) for row in range(2048))
    assert attention.rate(chunk, False, products / 1e6 / 500) == "500 TFLOP/s"
    assert [attention.rate(decoding, is_fp8, 240) for is_fp8 in (False, True)] == ["4.10 TB/s", "2.05 TB/s"]
    assert attention.rate(latent, False, 1) == "1.15 TB/s"


@pytest.mark.parametrize(
    "write", [lambda folder: write_hybrid(folder, True), lambda folder: write_latent(folder, "glm4_moe_lite")]
)
def test_a_config_becomes_four_layers_with_experts(tmp_path, monkeypatch, write):
    write(tmp_path)
    monkeypatch.setattr("scripts.benchmarks.checkpoints.locate_configs", lambda _: tmp_path)
    mixture = experts.Mixture(tmp_path / "config.json", torch.device("cpu"))
    for work in (mixture.layers(4), mixture.experts(4)):
        assert len(rows := work()) == 4 and rows.isfinite().all()


def test_rounds_have_the_shape_that_their_column_names(tmp_path, monkeypatch):
    save_tiny_model(tmp_path / "target")
    write_own_head(tmp_path / "target", tmp_path / "head")
    monkeypatch.setattr(rounds, "ANSWER_TOKENS", 12)
    prompts = [random_ids(9, seed) for seed in (0, 1)]
    with start_engine(tmp_path / "target", tmp_path / "head", speculation__tree_draft_tokens=31) as engine:
        runner, specs = engine.parts.loop.runner, []
        run = runner.run
        monkeypatch.setattr(runner, "run", lambda spec: (specs.append(spec), run(spec)))
        for batch, drafts in ((1, 31), (2, 15), (2, 3), (1, 0)):
            specs.clear()
            assert rounds.round_microseconds(engine, prompts[:batch], drafts) > 0
            assert {(spec.drafts, spec.tree) for spec in specs if not spec.has_prefill} == {(drafts, drafts > 8)}
        assert rounds.round_microseconds(engine, prompts, 31) is None
