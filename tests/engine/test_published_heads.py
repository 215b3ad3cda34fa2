"""EAGLE-3 heads in the dialect of each trainer, and the drafters that must not be taken for one."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

from draftline.errors import SetupError
from draftline.models.checkpoint import Checkpoint
from draftline.models.families import LLAMA
from draftline.models.heads.eagle_config import read_eagle_config
from draftline.models.heads.spec import describe_head
from draftline.models.rope import Rope
from draftline.prompts.prompt import Prompt
from draftline_ops.tree import DraftTree
from tests.engine.conftest import TREE
from tests.models.test_block_configs import REAL as BLOCK_DRAFTERS
from tests.support.engine import random_ids, start_engine
from tests.support.published_heads import PICTURE_VARIANTS, VARIANTS, PublishedHead, flat, speculators
from tests.support.recorded_drafts import Recorded
from tests.support.tiny_models import save_tiny_model

BRIEF = {"tokens": 20, "engine__max_batch_tokens": 8}


@pytest.fixture
def target(tmp_path):
    return save_tiny_model(tmp_path / "target", num_hidden_layers=6, initializer_range=0.15)


def described(folder, config, tensors=("fc.weight", "layers.0.hidden_norm.weight"), hidden_size=64, layers=48):
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: torch.zeros(1) for name in tensors}, folder / "model.safetensors")
    target = SimpleNamespace(hidden_size=hidden_size, family=LLAMA, config=SimpleNamespace(num_hidden_layers=layers))
    return describe_head(Checkpoint(str(folder)), target)


@pytest.mark.parametrize("name", VARIANTS)
def test_each_variant_drafts_as_its_plain_forward_does(target, tmp_path, device, caplog, name):
    Recorded(PublishedHead(VARIANTS[name], target), tmp_path, device, 21, **BRIEF).check_chains()
    assert "does not know" not in caplog.text


def test_a_tree_node_slides_its_window_by_its_depth(target, tmp_path, device):
    head, tree = PublishedHead(VARIANTS["speculators, three layers"], target), DraftTree.from_choices(TREE)
    Recorded(head, tmp_path, device, 21, drafts=tree.size, speculation__tree=TREE).check_trees(tree)


@pytest.mark.parametrize("name", PICTURE_VARIANTS)
def test_a_head_sees_a_picture_as_its_trainer_showed_it(target, tmp_path, device, name):
    grid = torch.stack([torch.zeros(16), torch.arange(16) // 4 * 5, torch.arange(16) % 4 * 5]).long()
    positions = torch.cat([torch.arange(3).expand(3, -1), 3 + grid, torch.arange(19, 21).expand(3, -1)], dim=1)
    head, ids = PublishedHead(PICTURE_VARIANTS[name], target, positions), torch.tensor(random_ids(21))
    ids[3:19] = 7
    rows = torch.where(ids[:, None] == 7, torch.randn(21, 64) / 4, head.embed(ids))
    prompt = Prompt(ids.int().numpy(), rows, positions.int().numpy())
    recorded = Recorded(head, tmp_path, device, 21, prompt=prompt, **BRIEF)
    if "placeholders" in head.variant.has:
        recorded.embedded[:21] = head.embed(ids)
    recorded.check_chains()


def test_a_norm_that_the_config_names_must_be_stored(target, tmp_path):
    variant = replace(VARIANTS["speculators"], config=VARIANTS["speculators"].config | {"fc_norm": True})
    with pytest.raises(SetupError, match=r"no tensor named fc_norm\.0\.weight"):
        start_engine(tmp_path / "target", PublishedHead(variant, target).save(None, tmp_path / "head"))


@pytest.mark.parametrize(
    ("config", "key"),
    [
        (flat(hidden_act="gelu"), "hidden_act to 'gelu'"),
        (flat(final_logit_softcapping=30.0), "final_logit_softcapping to 30.0"),
        (flat(v_head_dim=8), "v_head_dim to 8"),
        (flat(partial_rotary_factor=0.1), "partial_rotary_factor to 0.1"),
        (flat(rope_parameters={"full_attention": {"rope_theta": 1e6}}), "rope_parameters to"),
        (flat(eagle_config={"use_aux_hidden_state": False}), "use_aux_hidden_state to False"),
        (flat(eagle_config={"use_last_layernorm": False}), "use_last_layernorm to False"),
        (flat(layer_types=["linear_attention"]), "layer_types: Input should be"),
        (flat(layer_types=["full_attention"], num_hidden_layers=2), "layer_types to"),
        (flat(target_layer_ids="1,2"), "target_layer_ids: Input should be a valid list"),
        (flat(hidden_size=None), "hidden_size: Field required"),
        (speculators(target_hidden_size=128), "target_hidden_size to 128"),
        (speculators({"model_type": "gemma4_text"}), "model_type to 'gemma4_text'"),
        (speculators(speculators_model_type="peagle"), "speculators drafter of type 'peagle'"),
    ],
)
def test_a_config_that_asks_for_what_is_not_built_is_refused_by_its_key(tmp_path, config, key):
    with pytest.raises(SetupError, match=key):
        described(tmp_path, config)


def test_an_unknown_key_is_named_in_the_log(caplog):
    read_eagle_config("some/head", flat(norm_twice=True, pad_token_id=0))
    assert "does not know: norm_twice." in caplog.text


REFUSED = {
    "XiaomiMiMo--MiMo-V2.5-Pro-FP4-DFlash": "sets attention_sink_bias to True",
    "google--gemma-4-E2B-it-assistant": "is a Gemma 4 assistant with use_ordered_embeddings",
}
READ = {
    # hidden size, taps in 48 layers, head size, features turned, RoPE's base, window, flags
    "AngelSlim--qwen3-vl-4b-eagle3-mrope": (2560, (2, 24, 45), 128, 128, 5e6, None, {"is_angelslim_vlm"}),
    "SpecForge--qwen3-30B-A3B-eagle3.1": (2048, (2, 24, 45), 128, 128, 1e6, None, {"fc_norm", "norm_output"}),
    "unknown--eagle3-qwen35-9b": (4096, (2, 16, 29), 256, 64, 1e7, None, set()),
    "unknown--gemma-4-E4B-it-speculator.eagle3": (
        *(2560, (2, 21, 39), 256, 256, 1e4, 2048),
        {"norm_before_fc", "norm_before_residual", "norm_output"},
    ),
}


@pytest.fixture(scope="module")
def real_configs(shared):
    return {file.stem: json.loads(file.read_text()) for file in (shared / "data" / "head-configs").glob("*.json")}


def test_every_real_config_has_a_case(real_configs):
    assert real_configs.keys() == REFUSED.keys() | READ.keys() | BLOCK_DRAFTERS.keys()


@pytest.mark.parametrize("name", REFUSED)
def test_a_real_drafter_of_another_design_is_refused_by_name(real_configs, tmp_path, name):
    with pytest.raises(SetupError, match=f"{REFUSED[name]}, which"):
        described(tmp_path, real_configs[name], ("fc.weight",))


@pytest.mark.parametrize("name", READ)
def test_a_real_config_is_read_whole(real_configs, tmp_path, caplog, name):
    spec = described(tmp_path, real_configs[name], hidden_size=READ[name][0])
    eagle, layer = spec.eagle, spec.config
    flags = ("fc_norm", "norm_before_fc", "norm_before_residual", "norm_output", "is_angelslim_vlm")
    assert READ[name] == (
        *(layer.hidden_size, spec.feature_layers, layer.head_dim, eagle.rotary_size),
        *(layer.rope_parameters["rope_theta"], *eagle.windows, {flag for flag in flags if getattr(eagle, flag)}),
    )
    assert not caplog.messages


def test_the_real_angelslim_config_turns_as_qwen3_vl_does(real_configs):
    from transformers.models.qwen3_vl.modeling_qwen3_vl import Qwen3VLTextConfig, Qwen3VLTextRotaryEmbedding

    stored, positions = real_configs["AngelSlim--qwen3-vl-4b-eagle3-mrope"], torch.tensor([[3, 17, 40]])
    table = Rope(read_eagle_config("", stored).layer_config(), 128, 64, torch.device("cpu")).at(positions)
    config = Qwen3VLTextConfig(head_dim=128, rope_parameters=stored["rope_scaling"] | {"rope_theta": 5e6})
    cos, sin = Qwen3VLTextRotaryEmbedding(config)(table, positions.T[:, None])
    torch.testing.assert_close(table, torch.stack([cos[0, :, :64], sin[0, :, :64]], dim=2).flatten(1))
