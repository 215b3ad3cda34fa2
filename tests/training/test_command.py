"""Interruptions, limits and bad input."""

import multiprocessing
import os
import re
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from draftline.errors import SetupError
from draftline.textfiles import read_json
from draftline.training.data import image_prefixes
from draftline.training.data.answering import without_loop
from draftline.training.data.conversations import Conversations
from draftline.training.data.processes import run_apart
from draftline.training.data.shards import Shards
from draftline.training.data.sources import PromptFile, find_images
from draftline.training.trainer import Trainer
from tests.support.tiny_vision import picture, tiny, write_json

SMALL = {"answers": 24, "batch_size": 4, "max_answer_tokens": 6, "batch_tokens": 60, "epochs": 1, "unroll": 2}
CONSTANT_PROJECTOR = """
import torch

def make():
    layer = torch.nn.Linear(32, 64)
    layer.weight.data.zero_(), layer.bias.data.fill_(0.25)
    return layer
"""


def interrupt_after(monkeypatch, owner, method, calls):
    original, made = getattr(owner, method), []

    def interrupting(*arguments):
        if len(made) == calls:
            monkeypatch.undo()
            raise KeyboardInterrupt
        made.append(None)
        return original(*arguments)

    monkeypatch.setattr(owner, method, interrupting)


def test_generation_resumes_after_its_last_shard(train, tmp_path, monkeypatch):
    interrupt_after(monkeypatch, Shards, "write", 1)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, **SMALL)
    (first,) = tmp_path.glob("data/answers/*.ids")
    written = first.stat().st_mtime_ns

    train(tmp_path, **SMALL)
    shards = Shards(tmp_path / "data")
    assert [len(shards.table(name)) for name in shards.names()] == [16, 8]
    assert first.stat().st_mtime_ns == written


@pytest.mark.parametrize(("design", "other"), [({}, "modules"), ({"design": "block", "unroll": None}, "layers")])
def test_resumed_training_with_no_cache_gives_the_same_head(train, tmp_path, monkeypatch, capsys, design, other):
    flags = SMALL | design | {"data": tmp_path / "data", "epochs": 2}
    train(tmp_path / "whole", **flags)
    interrupt_after(monkeypatch, Trainer, "_learn", 3)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path / "resumed", report_seconds=1e-6, **flags)
    with pytest.raises(SetupError, match=f"other {other}"):
        train(tmp_path / "resumed", **flags | {other: 3})
    train(tmp_path / "resumed", cache_gib=1e-9, **flags)

    assert "resuming after step 3" in capsys.readouterr().out
    whole, resumed = (load_file(tmp_path / name / "model.safetensors") for name in ("whole", "resumed"))
    torch.testing.assert_close(resumed, whole, atol=0, rtol=0)
    assert not (tmp_path / "resumed/checkpoint.pt").exists()


def test_a_run_with_init_resumes_only_from_the_same_head(train, tmp_path, monkeypatch):
    flags = SMALL | {"data": tmp_path / "data"}
    train(tmp_path / "first", intermediate_size=32, **flags)
    whole = train(tmp_path / "whole", init=tmp_path / "first", **flags)
    interrupt_after(monkeypatch, Trainer, "_learn", 1)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path / "resumed", init=tmp_path / "first", report_seconds=1e-6, **flags)
    for other in ({"init": tmp_path / "whole"}, {"intermediate_size": 32}):
        with pytest.raises(SetupError, match=r"with other .*--init"):
            train(tmp_path / "resumed", **other, **flags)
    with pytest.raises(SetupError, match="has intermediate_size 32; leave out --intermediate-size"):
        train(tmp_path / "resumed", init=tmp_path / "first", intermediate_size=64, **flags)

    assert train(tmp_path / "resumed", init=tmp_path / "first", **flags) == whole
    weights = (load_file(tmp_path / name / "model.safetensors") for name in ("whole", "resumed"))
    torch.testing.assert_close(*weights, atol=0, rtol=0)


def test_a_checkpoint_from_before_init_and_block_drafters_resumes(train, tmp_path, monkeypatch, capsys):
    interrupt_after(monkeypatch, Trainer, "_learn", 1)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, report_seconds=1e-6, **SMALL)
    state = torch.load(tmp_path / "checkpoint.pt")
    del state["shape"]["--init"], state["shape"]["block_size"], state["shape"]["layers"], state["initial_scores"]
    torch.save(state, tmp_path / "checkpoint.pt")

    train(tmp_path, **SMALL)

    assert "resuming after step 1" in capsys.readouterr().out


def test_a_checkpoint_that_cannot_be_resumed_is_named(train, tmp_path):
    state = tmp_path / "checkpoint.pt"
    torch.save({"state_dict": torch.zeros(9000)}, state)
    whole = state.read_bytes()
    for content, cause in [(whole[:-500], "cut off"), (b"", "cut off"), (whole, "not written by train-head")]:
        state.write_bytes(content)
        with pytest.raises(SetupError, match=rf"checkpoint\.pt .*{cause}.*remove it"):
            train(tmp_path, **SMALL)


def test_the_umask_decides_who_may_read_the_head(train, tmp_path):
    (tmp_path / "model.safetensors.part").touch(0o600)
    before = os.umask(0o027)
    try:
        train(tmp_path, **SMALL)
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o777 for path in tmp_path.rglob("*") if path.is_file()} == {0o640}


def test_time_limits_end_both_phases_with_a_head(train, tmp_path):
    report = train(tmp_path, generate_seconds=0.01, train_seconds=0.01, batch_size=4)
    assert report["steps"] == 1
    assert 0 < report["answer_tokens"] <= 4 * 24


def test_answers_to_other_prompts_are_not_reused(train, tmp_path):
    train(tmp_path, **SMALL)
    (tmp_path / "other.txt").write_text("one\ntwo\nthree\n")
    with pytest.raises(SetupError, match="made with other --prompts"):
        train(tmp_path, prompts=tmp_path / "other.txt", **SMALL)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "has no prompts"),
        ("same\nsame\n", "too few different prompts"),
        ('{"prompt": "a"}\n{"text": "b"}\n', 'line 2: expected an object with a "prompt"'),
        ('{"prompt": "a"}\n{"prompt": \n', "line 2: not valid JSON"),
        ("".join(f"{'語' * 600}{number}\n" for number in range(3)), "refused 200 prompts in a row"),
    ],
    ids=["empty", "one prompt", "no field", "broken", "too long"],
)
def test_bad_prompt_files_are_refused(train, tmp_path, text, complaint):
    (tmp_path / "prompts.txt").write_text(text, encoding="utf-8")
    with pytest.raises(SetupError, match=complaint):
        train(tmp_path / "head", prompts=tmp_path / "prompts.txt")


def test_bad_flags_are_refused(train, target, tmp_path):
    with pytest.raises(SetupError, match="name the target with --model"):
        train(tmp_path, model=None)
    with pytest.raises(SetupError, match="found no images"):
        train(tmp_path, images=tmp_path)
    (tmp_path / "broken.png").write_bytes(b"\x89PNG and no more")
    with pytest.raises(SetupError, match="takes no images"):
        train(tmp_path, images=tmp_path)
    with pytest.raises(SetupError, match=r"broken\.png"):
        train(tmp_path, images=tmp_path, model=tiny("idefics3").folder)
    with pytest.raises(SetupError, match="layers from 0 to 1"):
        train(tmp_path, feature_layers=[7])
    with pytest.raises(SetupError, match="no bundled head fits"):
        train(tmp_path, init="bundled")
    with pytest.raises(SetupError, match="is not a head"):
        train(tmp_path, init=target)
    with pytest.raises(SetupError, match="would overwrite"):
        train(target)
    with pytest.raises(SystemExit):
        train(tmp_path, epochs="nan")


def test_flags_must_suit_the_design(train, tmp_path):
    train(block := tmp_path / "block", **SMALL | {"design": "block", "unroll": None, "block_size": 2})
    for flags, message in [
        ({"layers": 3}, "--layers is for --design block, and this head's is mtp"),
        ({"design": "block", "modules": 2}, "--modules is for --design mtp"),
        ({"init": block, "unroll": 2}, "--unroll is for --design mtp, and this head's is block"),
        ({"init": block, "design": "mtp"}, "has design block; leave out --design"),
        ({"init": block, "block_size": 4}, "has block_size 2; leave out --block-size"),
    ]:
        with pytest.raises(SetupError, match=message):
            train(tmp_path / "other", **flags)


def test_answers_about_other_images_are_not_reused(train, tmp_path, capsys):
    flags = SMALL | {"model": tiny("idefics3").folder, "images": tmp_path / "1.png", "scenes": 1, "answers": 8}
    picture(30, 20).save(tmp_path / "1.png")
    train(tmp_path / "head", **flags)
    train(tmp_path / "head", **flags | {"image_size": 48})
    assert "made with other --image-size" in capsys.readouterr().out

    picture(40, 20).save(tmp_path / "1.png")
    with pytest.raises(SetupError, match="made with other files in --images"):
        train(tmp_path / "head", **flags)

    recipe = tmp_path / "head/data/recipe.json"
    first_fields = ("--model", "--prompts", "--images", "--workers")
    write_json(recipe, {name: read_json(recipe)[name] for name in first_fields})
    assert train(tmp_path / "head", **flags)["steps"]


def test_prompts_that_are_left_out_are_counted(train, tmp_path, capsys):
    (tmp_path / "prompts.txt").write_text(f"one\n{'語' * 600}\nthree\nfour\n", encoding="utf-8")
    train(tmp_path / "head", prompts=tmp_path / "prompts.txt", **SMALL)
    assert re.search(r"left out \d+ prompts .* tokens, but the context holds 512", capsys.readouterr().out)


def test_a_settings_file_brings_a_projector_and_a_group_too_large_becomes_one_image(train, tmp_path, monkeypatch):
    settings = '[vision]\nprojector = "own.py:make"\n[limits]\nmax_images = 1\n'
    (tmp_path / "draftline.toml").write_text(settings)
    (tmp_path / "own.py").write_text(CONSTANT_PROJECTOR)
    picture(30, 20).save(tmp_path / "1.png")
    monkeypatch.setattr(image_prefixes, "_SEVERAL_SHARE", 1)
    monkeypatch.setattr(image_prefixes, "_DRAWN_SHARE", 0)
    flags = SMALL | {"model": tiny("llava").folder, "images": tmp_path / "1.png", "scenes": 1, "answers": 8}

    train(tmp_path / "head", config=tmp_path / "draftline.toml", **flags)

    prefix = image_prefixes.ImagePrefixStore(tmp_path / "head/data").read(0)
    assert (prefix.images, prefix.start.rows[-16:].unique().tolist()) == (1, [0.25])


def test_a_worker_with_only_held_out_prompts_stops(tmp_path):
    (tmp_path / "prompts.txt").write_text("one\ntwo\n")
    options = SimpleNamespace(seed=0, workers=2, scenes=0)
    conversations = Conversations(options, PromptFile(tmp_path / "prompts.txt"), worker=0, start=0)
    assert next(conversations).is_held_out
    with pytest.raises(SetupError, match="lower --workers"):
        next(conversations)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "cause"),
    [(partial(find_images, [Path("/no/such")]), "found no images"), (partial(os._exit, 9), "status 9")],
)
def test_one_workers_failure_ends_the_others(job, cause):
    with pytest.raises(SetupError, match=cause):
        run_apart([signal.pause, job])
    assert not multiprocessing.active_children()


@pytest.mark.slow
@pytest.mark.parametrize("job", ["signal.pause", "functools.partial(os.kill, os.getpid(), signal.SIGKILL)"])
def test_workers_do_not_outlive_a_killed_trainer(job):
    """It is killed while they import, or by one that runs. They share its output, which closes when all have ended."""
    script = f"""
import functools, os, signal, threading
from draftline.training.data.processes import run_apart
signal.signal(signal.SIGINT, signal.SIG_IGN)
if {job == "signal.pause"}:
    threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGKILL]).start()
run_apart([{job}, signal.pause])
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=180)
    assert result.returncode == -signal.SIGKILL


@pytest.mark.slow
def test_workers_share_the_answers(train, tmp_path):
    train(tmp_path, workers=2, **SMALL)
    shards = Shards(tmp_path / "data")
    assert {name: len(shards.table(name)) for name in shards.names()} == {"0-00000": 12, "1-00000": 12}


def test_only_looping_answers_are_cut():
    assert without_loop(list(range(300))) == list(range(300))
    assert 20 < len(without_loop([1, 2, 3] * 100)) < 100


def test_the_flags_load_without_torch():
    check = "import sys, draftline.training.command; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], check=False).returncode == 0
