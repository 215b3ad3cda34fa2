"""Holds each head's drafts against a plain forward pass. Equal answers would prove nothing about a drafter."""

import json

import pytest
import torch

from draftline.devices import use_device
from draftline.errors import SetupError
from draftline.kernels.records import Linear
from draftline.models.checkpoint import Checkpoint
from draftline.models.heads.head import DraftHead
from draftline.models.heads.spec import describe_head, find_head
from draftline.models.language import LanguageCheckpoint
from draftline_ops.tree import DraftTree
from tests.engine.conftest import TREE
from tests.support.engine import random_ids, run, start_engine
from tests.support.recorded_drafts import DRAFTS, Recorded
from tests.support.tiny_heads import TinyHead
from tests.support.tiny_models import oracle_ids, save_blurred_copy, save_tiny_model


@pytest.fixture
def target(tmp_path):
    return save_tiny_model(tmp_path / "target", num_hidden_layers=6, initializer_range=0.15)


@pytest.mark.parametrize(
    ("style", "options"),
    [
        *((style, {}) for style in ("deepseek", "mimo", "qwen", "eagle", "eagle3")),
        ("eagle3", {"normed_residual": True}),
        ("draftline", {}),
    ],
)
@pytest.mark.parametrize("as_rows", [False, True])
def test_a_reused_module_drafts_as_its_plain_forward_does(target, tmp_path, device, style, options, as_rows):
    recorded = Recorded(TinyHead(style, target, **options), tmp_path, device, 21, as_rows, engine__max_batch_tokens=8)
    recorded.check_chains()


@pytest.mark.parametrize("style", ["eagle3", "draftline"])
def test_a_tree_holds_each_nodes_best_children(target, tmp_path, device, style):
    tree = DraftTree.from_choices(TREE)
    recorded = Recorded(TinyHead(style, target), tmp_path, device, 21, drafts=tree.size, speculation__tree=TREE)
    recorded.check_trees(tree)


@pytest.mark.parametrize(
    ("style", "modules", "prompt_length", "as_rows"),
    [("deepseek", 3, 21, False), ("mimo", 2, 1, False), ("draftline", 3, 2, True), ("qwen", 1, 21, True)],
)
def test_vanilla_modules_draft_as_their_plain_forward_does(
    target, tmp_path, device, style, modules, prompt_length, as_rows
):
    """Each module's inputs are kept by position, as its cache keeps what it made of them."""
    head = TinyHead(style, target, modules)
    settings = {"speculation__mtp_mode": "vanilla", "speculation__num_draft_tokens": DRAFTS}
    recorded = Recorded(head, tmp_path, device, prompt_length, as_rows, **settings)
    assert {1, DRAFTS + 1} <= recorded.steps
    kept, previous = [torch.empty(0, 2, 64)] * DRAFTS, 1
    for length, drafts in recorded.rounds:
        first = max(min(length - 1 - DRAFTS, previous - 1), 0)
        pairs = torch.stack([recorded.embedded[first + 1 : length], recorded.hidden[first : length - 1]], dim=1)
        for step, draft in enumerate(drafts):
            kept[step] = torch.cat([kept[step][:first], pairs])
            carried, logits = head.step(step % modules, *kept[step].unbind(1))
            assert draft == recorded.ranked(logits, length + step)[0]
            pairs = torch.cat([pairs[1:], torch.stack([head.embed([draft])[0], carried])[None]])
        previous = length


@pytest.mark.parametrize(
    ("style", "other", "mismatch"),
    [
        ("draftline", {"hidden_size": 32}, "hidden_size is 32, not 64"),
        ("draftline", {"num_hidden_layers": 6, "vocab_size": 576}, "vocab_size is 576, not"),
        ("draftline", {}, "num_hidden_layers is 2, not 6"),
        ("eagle", {"hidden_size": 32}, "hidden_size 64, but the target's is 32"),
        ("eagle3", {}, r"reads layers \[2, 1, -1\], but the target has 2"),
    ],
)
def test_a_head_for_another_target_is_refused(target, tmp_path, style, other, mismatch):
    draft = TinyHead(style, target).save(tmp_path / "target", tmp_path / "head")
    save_tiny_model(tmp_path / "other", **other)
    with pytest.raises(SetupError, match=mismatch):
        start_engine(tmp_path / "other", draft)


@pytest.mark.parametrize("is_named", [False, True])
def test_a_fine_tune_keeps_its_head_and_the_log_says_so(target, tmp_path, monkeypatch, caplog, is_named):
    monkeypatch.setattr("draftline.models.heads.spec.BUNDLED_HEADS", tmp_path / "bundled")
    (tmp_path / "bundled").mkdir()
    folder = TinyHead("draftline", target).save(tmp_path / "target", tmp_path / "bundled" / "head")
    assert find_head(LanguageCheckpoint(str(tmp_path / "target")))
    assert not caplog.messages

    tuned, ids = save_blurred_copy(target, tmp_path / "tuned"), random_ids(9)
    with start_engine(tmp_path / "tuned", folder if is_named else "auto") as engine:
        assert engine.parts.choice.kind == "eagle"
        assert run(engine, ids, num_draft_tokens=DRAFTS).ids == oracle_ids(tuned, ids)
    (line,) = [message for message in caplog.messages if "another embedding table" in message]
    assert f"trained for {tmp_path / 'target'}, and {tmp_path / 'tuned'} has its sizes" in line


@pytest.mark.parametrize(
    ("place", "dtype", "least", "most"),
    [("cpu", torch.float32, 0, 1e-5), pytest.param("cuda:0", torch.bfloat16, 0.01, 0.04, marks=pytest.mark.gpu)],
)
def test_a_reduced_vocabulary_is_scored_in_fp8_only_on_a_gpu(target, tmp_path, place, dtype, least, most):
    folder = TinyHead("draftline", target).save(tmp_path / "target", tmp_path / "head")
    spec = describe_head(Checkpoint(str(folder)), LanguageCheckpoint(str(tmp_path / "target")))
    use_device(torch.device(place))
    table, output = (part.weight.detach().to(place, dtype) for part in (target.model.embed_tokens, target.lm_head))
    head = DraftHead(spec, table, Linear(output), len(table))
    rows = torch.randn(9, table.shape[1], generator=torch.Generator().manual_seed(0)).to(table)

    expected = rows.float() @ output[head.token_ids].float().T
    assert least <= (head.logits(0, rows) - expected).norm() / expected.norm() < most


def test_modules_without_an_output_matrix_share_one(target, tmp_path):
    folder = TinyHead("draftline", target, 3).save(tmp_path / "target", tmp_path / "head")
    spec = describe_head(Checkpoint(str(folder)), LanguageCheckpoint(str(tmp_path / "target")))
    table, output = (part.weight.detach() for part in (target.model.embed_tokens, target.lm_head))

    first, second, third = DraftHead(spec, table, Linear(output), len(table))._outputs

    assert first.weight is second.weight is third.weight


def test_a_module_of_the_wrong_size_is_refused(target, tmp_path):
    save_tiny_model(tmp_path / "other", num_hidden_layers=6, intermediate_size=128)
    TinyHead("mimo", target).save(tmp_path / "other", None)
    with pytest.raises(SetupError, match=r"does not fit .*gate_proj.* \[96, 64\], expected \[128, 64\]"):
        start_engine(tmp_path / "other", "mtp")


@pytest.mark.parametrize(
    ("style", "stray"),
    [
        ("draftline", "modules.1.projection.weight"),
        ("deepseek", "model.layers.6.self_attn.sinks"),
        ("qwen", "mtp.gate.weight"),
        ("eagle", "norm.weight"),
        ("eagle3", "input_norm.weight"),
    ],
)
def test_a_tensor_that_nothing_reads_is_refused_by_name(target, tmp_path, style, stray):
    head = TinyHead(style, target)
    head.weights[stray] = torch.ones(64)
    with pytest.raises(SetupError, match=f"do not use: {stray};"):
        start_engine(tmp_path / "target", head.save(tmp_path / "target", tmp_path / "head"))


def test_a_later_format_version_is_refused(target, tmp_path):
    draft = TinyHead("draftline", target).save(tmp_path / "target", tmp_path / "head")
    config = tmp_path / "head" / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"version": 3}))
    with pytest.raises(SetupError, match="format version 3"):
        start_engine(tmp_path / "target", draft)


def test_asking_for_a_head_that_is_not_there_names_the_remedy(tiny):
    with pytest.raises(SetupError, match="train-head"):
        start_engine(tiny.folder, "mtp")
    with start_engine(tiny.folder, "auto") as engine:
        assert engine.parts.choice.kind == "ngram"


@pytest.mark.real_weights
def test_the_bundled_head_drafts_well_for_the_default_model():
    model = "HuggingFaceTB/SmolVLM-500M-Instruct"
    assert (find_head(LanguageCheckpoint(model)).checkpoint.folder / "model.safetensors").stat().st_size <= 25e6
    with start_engine(model, "auto") as engine:
        text = "<|im_start|>User: Explain how a rainbow forms.<end_of_utterance>\nAssistant:"
        usage = run(engine, engine.tokenizer.encode(text), 32, num_draft_tokens=5).usage
    assert usage.rounds <= 16
