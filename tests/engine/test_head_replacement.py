"""A running engine takes up a replaced head. Equal answers would prove nothing, so the rounds are compared too."""

import json
import logging
import shutil

import pytest
import torch

from draftline.engine.request import Sampling
from tests.engine.conftest import TREE
from tests.support.engine import random_ids, run, start_engine
from tests.support.head_swaps import KEPT, POLL, TAKEN, put, save_other
from tests.support.published_heads import VARIANTS, PublishedHead
from tests.support.server import wait_for
from tests.support.tiny_blocks import VARIANTS as BLOCK_VARIANTS
from tests.support.tiny_blocks import TinyBlocks
from tests.support.tiny_heads import TinyHead
from tests.support.tiny_models import save_tiny_model

DESIGNS = {
    "eagle": (lambda model: TinyHead("draftline", model), {}),
    "vanilla": (lambda model: TinyHead("draftline", model, 3), {}),
    "tree": (lambda model: TinyHead("draftline", model), {"speculation__tree": TREE}),
    "DSpark": (lambda model: TinyBlocks(BLOCK_VARIANTS["speculators DSpark"], model), {}),
    "DFlash 2": (lambda model: TinyBlocks(BLOCK_VARIANTS["z-lab DFlash 2"], model), {}),
    "EAGLE-3": (lambda model: PublishedHead(VARIANTS["speculators, three layers"], model), {}),
}
SMALL = {"dtype": "float32", "engine__max_batch_size": 1, "engine__max_batch_tokens": 16}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("target")
    return save_tiny_model(folder, num_hidden_layers=6, initializer_range=0.15), folder


@pytest.fixture(autouse=True)
def with_info(caplog):
    caplog.set_level(logging.INFO, "draftline")


def rounds(engine):
    """The prompt fills cached blocks, which hold what the head of that time made of it."""
    answers = [run(engine, random_ids(50), 40, sampling=Sampling(heat), num_draft_tokens=3) for heat in (2.0, 4.0)]
    return [update.token_ids for answer in answers for update in answer.updates]


def joined(parts):
    return [token for part in parts for token in part]


@pytest.mark.parametrize("design", DESIGNS)
def test_a_replaced_head_drafts_as_if_the_engine_had_started_with_it(target, tmp_path, device, caplog, design):
    (model, folder), (make, settings), served = target, DESIGNS[design], tmp_path / "served"
    make(model).save(folder, served)
    other, settings = save_other(served, tmp_path / "other"), settings | SMALL | {"target_device": device}
    with start_engine(folder, other, speculation__num_draft_tokens=3, **settings) as engine:
        expected = rounds(engine)

    with start_engine(folder, served, speculation__num_draft_tokens=3, **POLL, **settings) as engine:
        before, graphs = rounds(engine), dict(engine.parts.state.graphs.captured)
        put(other, served)
        wait_for(lambda: TAKEN in caplog.text or KEPT in caplog.text)
        assert rounds(engine) == expected != before, caplog.text
        assert engine.parts.state.graphs.captured == graphs
    assert joined(before) == joined(expected)


def test_a_broken_head_is_refused_with_the_reason_and_a_sound_one_then_taken(target, tmp_path, caplog):
    (model, folder), served = target, tmp_path / "served"
    TinyHead("draftline", model).save(folder, served)
    first, other = shutil.copytree(served, tmp_path / "first"), save_other(served, tmp_path / "other")
    file, config = served / "model.safetensors", json.loads((served / "config.json").read_text())
    whole = (other / file.name).read_bytes()

    def write_with(name, change):
        shutil.rmtree(changed := tmp_path / "changed", ignore_errors=True)
        put(save_other(first, changed, lambda weights: {name: change(weights[name])}), served)

    def write_config(**changes):
        (served / "config.json").write_text(json.dumps(config | changes))

    faults = [
        (lambda: file.write_bytes(whole[: len(whole) // 2]), f"cannot read weights from {file}"),
        (lambda: file.write_bytes(whole[: len(whole) // 2].ljust(len(whole), b"\0")), "is all zeros"),
        (file.unlink, "tensor fuse.weight is missing"),
        (lambda: write_with("fuse.weight", lambda weight: weight / 0), "fuse.weight has values that are not finite"),
        (lambda: write_with("token_ids", lambda ids: ids[:100]), "token_ids is [100], and the running head's [200]"),
        (lambda: write_with("token_ids", lambda ids: ids + 10**6), "the head drafts ids up to"),
        (lambda: write_config(feature_layers=[2, 6]), "feature_layers in config.json is [2, 6]"),
        (
            lambda: write_config(target=config["target"] | {"vocab_size": 7}),
            f"vocab_size is {model.config.vocab_size}, not 7",
        ),
        (lambda: (served / "config.json").write_text('{"format": "dra'), "config.json"),
    ]
    with start_engine(folder, served, **POLL, **SMALL) as engine:
        before = rounds(engine)
        for fault, reason in faults:
            caplog.records.clear()
            fault()
            wait_for(lambda: any(KEPT in line and reason in line for line in caplog.messages), 20)  # noqa: B023
        assert rounds(engine) == before and TAKEN not in caplog.text

        put(other, served)
        write_config(training={"steps": 5})
        wait_for(lambda: TAKEN in caplog.text)
        assert rounds(engine) != before


def test_a_link_may_be_turned_to_another_head_which_cannot_touch_the_targets_table(target, tmp_path, caplog):
    (model, folder), link = target, tmp_path / "current"
    TinyHead("eagle", model).save(folder, tmp_path / "first")
    table = {"embed_tokens.weight": torch.randn_like(model.get_input_embeddings().weight)}
    heads = (
        save_other(tmp_path / "first", tmp_path / "own", lambda _: table),
        save_other(tmp_path / "first", tmp_path / "other"),
    )
    link.symlink_to(tmp_path / "first")
    with start_engine(folder, link, **POLL, **SMALL) as engine:
        answers = [rounds(engine)]
        for head, verdict in zip(heads, ("once loaded it differs", TAKEN), strict=True):
            (tmp_path / "next").symlink_to(head)
            (tmp_path / "next").replace(link)
            wait_for(lambda: verdict in caplog.text, 20)  # noqa: B023
            answers.append(rounds(engine))
    assert answers[0] == answers[1] != answers[2] and joined(answers[0]) == joined(answers[2])
