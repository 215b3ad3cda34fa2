"""A trained head, served by the real engine, does what the trainer said it would."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from draftline.prompts.prompt import Prompt
from draftline.textfiles import read_json
from draftline.training.data.image_prefixes import ImagePrefixStore
from draftline.training.data.shards import NO_PREFIX, Shards
from tests.support.engine import request, run_together, start_engine
from tests.support.expert_layouts import as_granite, write_mixture
from tests.support.tiny_hybrids import write_hybrid
from tests.support.tiny_latents import write_latent
from tests.support.tiny_vision import picture, tiny

DESIGNS = {"reused": {"unroll": 3}, "vanilla": {"modules": 3}, "block": {"design": "block", "block_size": 4}}


def served_tokens_per_round(model, head, data, drafts, with_images=False):
    shards, prefixes = Shards(data), ImagePrefixStore(data)
    stored = [answer for name in shards.names() for answer in shards.read(name, shards.table(name))]
    held_out = [
        answer
        for answer in stored
        if answer.is_held_out
        and (answer.prefix != NO_PREFIX) == with_images
        and len(answer.ids) > answer.prompt_length + 1
    ]
    requests = []
    for answer in held_out:
        ids = answer.ids[: answer.prompt_length].copy()
        prompt = replace(prefixes.read(answer.prefix).start, ids=ids) if with_images else Prompt(ids)
        requests.append(request(prompt, len(answer.ids) - len(ids), num_draft_tokens=drafts))
    with start_engine(model, head, engine__prefix_cache=False) as engine:
        served = run_together(engine, requests)
    assert [answer.ids for answer in served] == [answer.ids[answer.prompt_length :].tolist() for answer in held_out]
    return sum(len(answer.ids) - 1 for answer in served) / sum(answer.usage.rounds for answer in served)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return tmp_path_factory.mktemp("data")


@pytest.mark.parametrize("design", DESIGNS)
def test_training_raises_acceptance_as_reported(train, target, data, tmp_path, design):
    flags = DESIGNS[design] | {"data": data, "answers": 240, "drafts": 3, "draft_vocab": 256}
    train(tmp_path / "untrained", epochs=0.01, learning_rate=1e-9, **flags)
    report = train(tmp_path / "trained", epochs=6, learning_rate=0.03, label_temperature=0.1, **flags)

    untrained, trained = (
        served_tokens_per_round(target, tmp_path / name, data, 3) for name in ("untrained", "trained")
    )
    assert untrained < 1.2
    assert trained > 1.8
    assert trained == pytest.approx(report["held_out_tokens_per_round"]["text"], rel=0.04)

    # Smaller batches give the features other means, which the weights must be carried over to.
    again = {"data": data, "answers": 240, "drafts": 3, "batch_tokens": 100, "epochs": 0.01, "learning_rate": 1e-9}
    start = train(tmp_path / "again", init=tmp_path / "trained", **again)["init"]["held_out_tokens_per_round"]
    assert start["text"] == pytest.approx(trained, rel=0.04)
    before, after = (load_file(tmp_path / name / "model.safetensors") for name in ("trained", "again"))
    del before["token_ids"], after["token_ids"]  # They are chosen anew.
    torch.testing.assert_close(after, before, atol=1e-3, rtol=0.01)


@pytest.mark.parametrize(
    ("family", "design"),
    [
        *((family, {"unroll": 2}) for family in ("idefics3", "qwen3_vl")),
        pytest.param("gemma4", {"unroll": 2}, marks=pytest.mark.slow),
        pytest.param("qwen3_vl", DESIGNS["block"], marks=pytest.mark.slow),
    ],
)
def test_images_train_and_are_scored_apart(train, tmp_path, family, design):
    model = tiny(family).folder
    for seed in range(3):
        picture(64, 48, seed).save(tmp_path / f"{seed}.png")
    flags = {"model": model, "images": tmp_path, "scenes": 4, "image_share": 0.9, "image_size": 48, "answers": 48}
    report = train(tmp_path / "head", epochs=8, learning_rate=0.03, drafts=2, label_temperature=0.1, **flags | design)

    served = served_tokens_per_round(model, tmp_path / "head", tmp_path / "head/data", 2, with_images=True)
    assert served == pytest.approx(report["held_out_tokens_per_round"]["images"], rel=0.04)


def test_a_mixture_of_experts_gets_a_head_too(train, tmp_path):
    model = tmp_path / "granite"
    write_mixture(model, "granitemoe", as_granite, initializer_range=0.06)
    flags = {"answers": 120, "unroll": 2, "drafts": 3, "draft_vocab": 256, "learning_rate": 0.03}
    report = train(tmp_path / "head", model=model, epochs=4, label_temperature=0.1, **flags)

    target, head = (read_json(folder / "config.json") for folder in (model, tmp_path / "head"))
    assert head["intermediate_size"] == target["intermediate_size"] * target["num_experts_per_tok"]
    served = served_tokens_per_round(model, tmp_path / "head", tmp_path / "head" / "data", 3)
    assert served > 1.5
    assert served == pytest.approx(report["held_out_tokens_per_round"]["text"], rel=0.04)


@pytest.mark.slow
@pytest.mark.parametrize(
    "write", [partial(write_hybrid, has_experts=True), partial(write_latent, model_type="glm4_moe_lite")]
)
def test_so_do_a_hybrid_and_latent_attention(train, tmp_path, write):
    write(model := tmp_path / "target", initializer_range=0.02)
    flags = {"answers": 300, "unroll": 2, "drafts": 3, "draft_vocab": 256, "learning_rate": 0.03}
    report = train(tmp_path / "head", model=model, epochs=12, label_temperature=0.03, **flags)

    served = served_tokens_per_round(model, tmp_path / "head", tmp_path / "head" / "data", 3)
    assert served > 1.5
    assert served == pytest.approx(report["held_out_tokens_per_round"]["text"], rel=0.04)
