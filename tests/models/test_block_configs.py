"""What a block drafter's config.json is taken to say, and what is refused."""

import json
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

from draftline.errors import SetupError
from draftline.models.checkpoint import Checkpoint
from draftline.models.families import LLAMA
from draftline.models.heads.spec import describe_head
from tests.support.tiny_blocks import LAYER, MARKOV, SECOND, SLIDES, deepspec, speculators, z_lab

REAL = {
    # Hidden size, the target's layers, drafts, taps, causal layers, sliding layers, ranks of Markov head and selector
    "z-lab--Qwen3.5-4B-DFlash": (2560, 32, 15, (2, 6, 10, 14, 18, 22, 26, 30), 5, 5, 0, 0),
    "z-lab--Muse-Glimmer-30B-DFlash2": (6656, 52, 15, (2, 14, 26, 38, 50), 0, 5, 0, 256),
    "z-lab--Qwen3.8-27B-DFlash2": (5120, 64, 7, (6, 20, 34, 48, 62), 0, 5, 0, 256),
    "deepseek-ai--dspark_qwen3_8b_block7": (4096, 36, 7, (2, 10, 18, 26, 34), 0, 0, 256, 0),
    "shadowpa0327--Qwen3.8-Flash-Next-DSpark": (2560, 48, 7, (2, 13, 24, 35, 46), 0, 0, 256, 0),
}


def described(folder, config, hidden_size=64, layers=6):
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: torch.zeros(1) for name in ("fc.weight", "hidden_norm.weight")}, folder / "model.safetensors")
    sizes = {"hidden_size": hidden_size, "vocab_size": 250_000, "config": SimpleNamespace(num_hidden_layers=layers)}
    return describe_head(Checkpoint(str(folder)), SimpleNamespace(family=LLAMA, **sizes)).block


@pytest.mark.parametrize("name", REAL)
def test_a_real_config_is_read_whole(shared, tmp_path, caplog, name):
    stored = json.loads((shared / "data" / "head-configs" / f"{name}.json").read_text())
    block = described(tmp_path, stored, *REAL[name][:2])
    layers = sum(block.causal_layers), block.windows.count(stored["sliding_window"] or 0)
    assert (block.most_drafts, block.feature_layers, *layers, block.markov_rank, block.selector_rank) == REAL[name][2:]
    rope_base = (stored.get("rope_parameters") or stored)["rope_theta"]
    assert block.layer_config().rope_parameters["rope_theta"] == rope_base
    assert not caplog.messages


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (z_lab(attention_sink_bias=True), "attention_sink_bias to True"),
        (z_lab(use_swa=True), "use_swa to True"),
        (z_lab(attention_value_scale=0.6), "attention_value_scale to 0.6"),
        (z_lab(attention_mode="mla"), "attention_mode: Input should be 'gqa'"),
        (z_lab(projector_type="domino"), "projector_type: Input should be"),
        (z_lab(block_size=1), "block_size to 1"),
        (z_lab(block_size=16, top=SLIDES | {"is_causal": False}), "sliding_window to 9"),
        (z_lab(**SECOND | {"conv_group_size": 24}), "conv_group_size to 24"),
        (z_lab(**SECOND | MARKOV), "markov_rank to 16"),
        (z_lab(**SECOND | {"selector_top_k": 10**6}), "selector_top_k 1000000, but the target has 250000 tokens"),
        (z_lab(mask_token_id=250_000), "mask_token_id 250000, but the target has 250000 tokens"),
        (z_lab(target_layer_ids=[1, 6]), r"reads layers \[2, 7\], but the target has 6"),
        (z_lab(top={"num_target_layers": 36}), "num_target_layers 36, but the target has 6"),
        (z_lab(top={"hidden_size": 128}), "hidden_size 128, but the target's is 64"),
        (z_lab(top={"dflash_config": [1]}), "dflash_config: Input should be a valid dictionary"),
        (deepspec(**MARKOV | {"markov_head_type": "rnn"}), "markov_head_type to 'rnn'"),
        (deepspec(model_type="gemma4_text"), "model_type to 'gemma4_text'"),
        (speculators("dflash", {"hidden_act": "gelu"}), "hidden_act to 'gelu'"),
        (LAYER, "is a block drafter, but its config.json has no mask_token_id"),
    ],
)
def test_what_is_not_built_or_does_not_fit_is_refused_by_its_key(tmp_path, config, message):
    with pytest.raises(SetupError, match=message):
        described(tmp_path, config)


@pytest.mark.parametrize(
    ("config", "causal", "windows"),
    [
        (z_lab(causal=True), (True, True), (None, None)),
        (z_lab(top={"layer_types": None, "sliding_window": 9}), (False, False), (None, None)),
        (z_lab(top=SLIDES | {"layer_types": None, "max_window_layers": 1}), (False, True), (None, 9)),
        (speculators("dflash", SLIDES, sliding_window_non_causal=True), (False, False), (9, None)),
    ],
)
def test_what_each_layer_sees(tmp_path, config, causal, windows):
    block = described(tmp_path, config)
    assert (block.causal_layers, block.windows) == (causal, windows)


def test_an_unknown_key_is_named_in_the_log(tmp_path, caplog):
    described(tmp_path, z_lab(shift_label=True))
    assert "does not know: shift_label." in caplog.text
