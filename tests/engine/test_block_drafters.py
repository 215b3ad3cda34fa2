"""DFlash, DSpark and DFlash 2 in each dialect. `DRAFTERS` has one too, for all that any drafter must do."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import Qwen3Config

from draftline.engine.request import Sampling
from draftline.errors import SetupError
from draftline.prompts.prompt import Prompt
from tests.engine.conftest import TREE
from tests.support.engine import as_on_a_gpu, random_ids, request, run, run_together, start_engine
from tests.support.recorded_drafts import TEMPERATURE, chooser, watch_drafts
from tests.support.tiny_blocks import DESIGNS, MASK, VARIANTS, TinyBlocks
from tests.support.tiny_models import oracle_ids, save_tiny_model

CROWD = {"engine__max_batch_size": 6, "speculation__num_draft_tokens": 4}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("target")
    return save_tiny_model(folder, num_hidden_layers=6, initializer_range=0.15), folder


def start(target, head, folder, device="cpu", **settings):
    settings = {"target_device": device, "dtype": "float32", "engine__max_batch_tokens": 8} | settings
    engine = start_engine(target[1], head.save(None, folder / "head"), **settings)
    engine.parts.drafter.cache.entries.fill_(float("nan"))
    return engine


def both_drafts(engine, head, ids, temperature, drafts, prompt=None, tokens=24):
    """The answer, every round's drafts, and the plain forward pass's."""
    with watch_drafts(engine, drafts) as rounds:
        answer = run(engine, prompt or ids, tokens, sampling=Sampling(temperature), num_draft_tokens=drafts)
    text, choose = [*ids, *answer.ids], chooser(temperature)
    features = head.features(torch.cat([prompt.rows if prompt else head.embed(ids), head.embed(answer.ids)]))
    lengths, found = zip(*(each for each in rounds if each[0] <= len(text)), strict=True)
    return answer, found, tuple(head.drafts(features[: n - 1], text[n - 1], drafts, choose) for n in lengths)


def check_drafts(*arguments, **options):
    answer, found, expected = both_drafts(*arguments, **options)
    assert found == expected
    return answer


@pytest.mark.parametrize("name", VARIANTS)
def test_each_variant_drafts_as_its_plain_forward_does(target, tmp_path, device, caplog, name):
    head, ids = TinyBlocks(VARIANTS[name], target[0]), random_ids(21)
    with start(target, head, tmp_path, device, engine__cuda_graphs=False) as engine:
        assert check_drafts(engine, head, ids, 0, 6, tokens=8).ids == oracle_ids(target[0], ids, 8)
        again = check_drafts(engine, head, ids, TEMPERATURE, 3)
        assert again.usage.reused_blocks == 1
        assert again.ids == run(engine, ids, 24, sampling=Sampling(TEMPERATURE), num_draft_tokens=0).ids
    assert again.usage.accepted_draft_tokens or "selector" in head.variant.has
    assert "does not know" not in caplog.text


def test_a_picture_is_known_by_its_features_and_counted_token_by_token(target, tmp_path, device):
    head, ids = TinyBlocks(VARIANTS["z-lab DFlash"], target[0]), [-1] * 19 + [5, 6]
    positions = np.array([0, 1, 2, *[3] * 16, 4, 5], dtype=np.int32)
    prompt = Prompt(np.array(ids, dtype=np.int32), torch.randn(21, 64) / 4, positions[None].repeat(3, axis=0))

    def features(rows):
        places = torch.tensor([[*positions, *range(6, len(rows) - 15)]])
        inputs = {"inputs_embeds": rows[None], "position_ids": places, "attention_mask": torch.ones_like(places)}
        return torch.cat(target[0](**inputs, output_hidden_states=True).hidden_states[1:3], dim=2)[0]

    head.features = features
    with start(target, head, tmp_path, device, engine__cuda_graphs=False) as engine:
        check_drafts(engine, head, ids, 0, 4, prompt, tokens=8)


@pytest.mark.gpu
@pytest.mark.parametrize("name", DESIGNS)
def test_in_16_bits_only_near_ties_fall_otherwise(target, tmp_path, name):
    """Hopper's own kernels take no float32. A fault leaves hardly a round's seven drafts all equal."""
    head = TinyBlocks(VARIANTS[name], target[0])
    with start(target, head, tmp_path, "cuda", dtype="float16", engine__cuda_graphs=False, **CROWD) as engine:
        _, found, expected = both_drafts(engine, head, random_ids(115), 0, 7, tokens=40)
    assert np.equal(found, expected).all(axis=1).mean() > 0.5


@pytest.mark.parametrize("name", DESIGNS)
def test_a_padded_crowd_accepts_what_each_does_alone(target, tmp_path_factory, device, name):
    """On a GPU the crowd runs in graphs."""
    head, hot = TinyBlocks(VARIANTS[name], target[0]), {"num_draft_tokens": 4, "sampling": Sampling(TEMPERATURE)}
    requests = [request(random_ids(size, size), 24, **hot) for size in (1, 9, 30, 17)]
    settings = CROWD | {"dtype": "float32" if device == "cpu" else "float16"}
    with start(target, head, tmp_path_factory.mktemp("alone"), device, engine__cuda_graphs=False, **settings) as engine:
        alone = [run_together(engine, [each])[0] for each in requests]
    with start(target, head, tmp_path_factory.mktemp("crowd"), device, **settings) as engine:
        bystander = request(random_ids(5), 24, num_draft_tokens=0)
        together = run_together(as_on_a_gpu(engine), [*requests, bystander])[:-1]
    assert [(a.ids, a.usage.accepted_draft_tokens) for a in together] == [
        (a.ids, a.usage.accepted_draft_tokens) for a in alone
    ]
    assert sum(answer.usage.accepted_draft_tokens for answer in alone) > 0


def test_it_drafts_no_more_than_its_block_holds(target, tmp_path):
    with start(target, TinyBlocks(VARIANTS["DeepSpec DSpark, not from the anchor"], target[0]), tmp_path) as engine:
        with watch_drafts(engine, 8) as rounds:
            run(engine, random_ids(5), 3, num_draft_tokens=8)
        assert engine.parts.loop.planner.policy.lengths[-1] == 6
    assert {tuple(token >= 0 for token in drafts) for _, drafts in rounds} == {(True,) * 6 + (False,) * 2}


@pytest.mark.parametrize(
    ("name", "added", "removed", "message"),
    [
        ("z-lab DFlash", "markov_head.markov_w1.weight", None, "do not use: markov_head.markov_w1.weight"),
        ("z-lab DFlash", "layers.0.self_attn.attention_sink_bias", None, "do not use: layers.0.self_attn.attention_s"),
        ("z-lab DFlash", None, "layers.1.self_attn.k_norm.weight", "no tensor named layers.1.self_attn.k_norm"),
        ("DeepSpec DSpark", "markov_head.markov_w2.weight", None, r"markov_w2.weight has shape \[3\]"),
        ("DeepSpec DSpark", None, "confidence_head.proj.weight", "no tensor named confidence_head.proj.weight"),
        ("z-lab DFlash 2", "d2t", None, "has a selector and a reduced vocabulary"),
    ],
)
def test_tensors_must_be_those_that_the_config_describes(target, tmp_path, name, added, removed, message):
    head = TinyBlocks(VARIANTS[name], target[0])
    head.weights.pop(removed, None)
    if added:
        head.weights[added] = torch.zeros(3, dtype=torch.int64 if added == "d2t" else torch.float32)
    with pytest.raises(SetupError, match=message):
        start(target, head, tmp_path)


@pytest.mark.parametrize(
    ("setting", "message"),
    [({"speculation__tree": TREE}, "the drafter is 'block'"), ({"speculation__mtp_mode": "eagle"}, "not for a block")],
)
def test_settings_for_other_heads_are_refused(target, tmp_path, setting, message):
    with pytest.raises(SetupError, match=message):
        start(target, TinyBlocks(VARIANTS["z-lab DFlash"], target[0]), tmp_path, **setting)


@pytest.mark.parametrize("name", ["z-lab DFlash", "z-lab DFlash, sliding", "z-lab DFlash 2"])
def test_the_plain_forward_is_z_labs(target, tmp_path, name):
    theirs = pytest.importorskip("dflash.model", reason="pip install --no-deps dflash")
    sizes = {"vocab_size": target[0].config.vocab_size, "num_target_layers": 6}
    head = TinyBlocks(replace(VARIANTS[name], config=VARIANTS[name].config | sizes), target[0])
    kind = getattr(theirs, head.variant.config["architectures"][0])
    model = kind.from_pretrained(head.save(None, tmp_path / "head"), config=Qwen3Config(**head.variant.config))
    features, block = head.features(head.embed(random_ids(20))), head.embed([[7] + [MASK] * 7])
    hidden = model(torch.arange(28)[None], None, block * head.variant.scales[0], features[None]).detach()
    torch.testing.assert_close(hidden[0], head.outputs(features, 7, 8), atol=1e-4, rtol=1e-4)
    if "selector" in head.variant.has:
        path = model.propose(hidden[:, 1:], torch.tensor([7]), target[0].lm_head, 0)[0]
        assert path[0].tolist() == head.drafts(features, 7, 7, chooser(0))
