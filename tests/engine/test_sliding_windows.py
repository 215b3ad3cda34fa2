"""Models with sliding layers, far past their windows, in a pool that holds little more than one."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from draftline.engine.request import ClientDrafts, Returns, Sampling
from draftline.engine.scheduling import scheduler
from draftline.errors import InvalidRequest, SetupError
from draftline.inspection import inspect_model
from draftline.prompts.prompt import Prompt
from tests.engine.conftest import TREE
from tests.models.against_transformers import check_answers
from tests.support.engine import as_on_a_gpu, random_ids, request, run, run_together, start_engine
from tests.support.predictions import SUFFIX, longest_round, predicted
from tests.support.recorded_drafts import Recorded
from tests.support.shapes import TREES, always_shaped
from tests.support.tiny_gemmas import GEMMAS, WINDOW, write_assistant, write_gemma
from tests.support.tiny_heads import write_own_head
from tests.support.tiny_models import oracle_ids, rewrite, save_blurred_copy, save_tiny_model

PLAIN = {
    "mistral": {"sliding_window": WINDOW},
    "qwen2": {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1},
}
PROMPT = random_ids(250)
HOT = {"sampling": Sampling(temperature=8.0, seed=1)}
SLIDING_BLOCKS = 10


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    found = {}

    def write(name):
        root = tmp_path_factory.mktemp(name)
        if name in PLAIN:
            model = save_tiny_model(root / "target", name, **PLAIN[name])
            save_blurred_copy(model, root / "model")
        else:
            model, *_ = write_gemma(root / "target", name)
            write_gemma(root / "model", name, noise=0.03)
        for kind, modules in (("eagle", 1), ("vanilla", 3)):
            write_own_head(root / "target", root / kind, modules)
        assistant = write_assistant(root / "assistant", model) if name.startswith("gemma4") else None
        return SimpleNamespace(root=root, model=model, assistant=assistant, expected=oracle_ids(model, PROMPT, 24))

    return lambda name: found.get(name) or found.setdefault(name, write(name))


def start(saved, drafter="model", **settings):
    """Caches start as NaN, and the sliding layers' pool holds far less than a prompt."""
    draft = drafter if drafter in ("ngram", "none") else saved.root / drafter.replace("tree", "eagle")
    settings = {"engine__max_batch_tokens": 32, "speculation__tree": TREE if drafter == "tree" else None} | settings
    engine = start_engine(saved.root / "target", draft, engine__max_batch_size=4, **settings)
    for entries in (engine.parts.target.cache.entries, engine.parts.target.cache.sliding_entries):
        entries.fill_(float("nan"))
    pool = engine.parts.loop.scheduler.cache.sliding_pool
    pool.take(pool.size - SLIDING_BLOCKS)
    return engine


@pytest.mark.parametrize("name", [*PLAIN, *GEMMAS])
def test_ids_and_logits_equal_transformers(written, name):
    saved = written(name)
    assert len(set(saved.expected)) > 10
    with start(saved) as engine:
        check_answers(engine, saved.model, PROMPT, saved.expected)
        assert engine.max_context >= 512
        again = run(engine, PROMPT + saved.expected[:20], 4, num_draft_tokens=2)
    assert (again.ids, again.usage.reused_blocks) == (saved.expected[20:], 16)


@pytest.mark.parametrize(
    ("name", "drafter"),
    [("mistral", "tree"), ("qwen2", "vanilla"), ("gemma3", "eagle"), ("gemma4", "tree"), ("gemma4_moe", "assistant")],
)
def test_a_crowd_that_is_preempted_gets_its_plain_answers(written, name, drafter, monkeypatch):
    monkeypatch.setattr(scheduler, "_HORIZON", 0)
    asked = [request(PROMPT[:length], 60, num_draft_tokens=3, **HOT) for length in (3, 9, 14, 90)]
    with start(written(name), drafter) as engine:
        plain = [run_together(engine, [replace(each, num_draft_tokens=0)])[0] for each in asked]
        crowd = run_together(as_on_a_gpu(engine), asked)
        assert engine.stats().preemptions > 0
    assert [answer.ids for answer in crowd] == [answer.ids for answer in plain]
    assert all(0 < answer.usage.accepted_draft_tokens < answer.usage.draft_tokens for answer in crowd)


@pytest.mark.parametrize(("name", "drafter"), [("mistral", "model"), ("gemma3", "eagle"), ("gemma4", "assistant")])
def test_rounds_wider_than_the_window_give_plain_answers(written, name, drafter, monkeypatch):
    monkeypatch.setattr(scheduler, "_HORIZON", 0)
    with start(written(name), drafter, **SUFFIX) as engine:
        engine.parts.loop.planner.policy.cost_ratio = lambda *_: 1.2  # So that no timing decides on wide rounds.
        _, answers = predicted(as_on_a_gpu(engine), [request(PROMPT[:length], 90, **HOT) for length in (3, 40)])
    assert longest_round(answers) == 32 > WINDOW


@pytest.mark.parametrize("name", ["mistral", "gemma4"])
def test_dynamic_trees_wider_than_the_window_give_plain_answers(written, device, name):
    with start(written(name), "eagle", target_device=device, engine__cuda_graphs=False, **TREES) as engine:
        specs = always_shaped(engine)
        drafted, plain = (run(engine, PROMPT[:9], 30, num_draft_tokens=k, **HOT) for k in (None, 0))
    assert drafted.ids == plain.ids and drafted.usage.accepted_draft_tokens and any(spec.tree for spec in specs)


def with_images(model, seed=0):
    """Three, of which the first is longer than the window."""
    image = [model.config.image_token_id]
    ids = torch.tensor(PROMPT[:10] + image * 30 + PROMPT[:3] + image * 25 + PROMPT[:1] + image * 5 + PROMPT[:6])
    rows, is_image = model.get_input_embeddings()(ids), ids == image[0]
    rows[is_image] = torch.randn(60, 64, generator=torch.Generator().manual_seed(0))
    rows[39] += seed
    kinds = {"token_type_ids" if model.config.model_type == "gemma3" else "mm_token_type_ids": is_image[None].long()}
    return Prompt(ids.int().numpy(), rows), model(inputs_embeds=rows[None], **kinds).logits[0]


@pytest.mark.parametrize("name", ["gemma3", "gemma4"])
def test_an_images_tokens_see_each_other_in_any_chunks_and_from_the_cache(written, name):
    saved, scored = written(name), Returns(generation_logits=True)
    prompts, logits = zip(*(with_images(saved.model, seed) for seed in (0, 1)), strict=True)
    with start(saved) as engine:
        whole = run(engine, prompts[0], 1, returns=Returns(context_logits=True), cache_salt="apart")
        np.testing.assert_allclose(whole.updates[0].context_logits, logits[0], atol=1e-3)
        # The second differs only in its first image's last row, which the rows of the blocks before it see.
        asked = [request(prompt, 1, returns=scored) for prompt in prompts]
        for turn in range(2):
            _, *answers = run_together(engine, [request(PROMPT[:5], 12), *asked[:: -1 if turn else 1]])
            for answer, expected in zip(answers[:: -1 if turn else 1], logits, strict=True):
                np.testing.assert_allclose(answer.logits[0], expected[-1], atol=1e-3)
        assert answers[0].usage.reused_blocks == 4  # Which ends inside the second image.


def test_an_image_that_a_round_cannot_hold_is_refused(written):
    saved = written("gemma3")

    def ask(length, **options):
        run(engine, Prompt(np.full(length, saved.model.config.image_token_id), torch.zeros(length, 64)), **options)

    with start_engine(saved.root / "target", engine__max_batch_tokens=300) as engine:
        with pytest.raises(InvalidRequest, match=r"301 tokens see each other.*max_batch_tokens is 300"):
            ask(301)
        with pytest.raises(InvalidRequest, match="the prompt's scores holds 256"):
            ask(280, returns=Returns(prompt_log_probs=0))
        with pytest.raises(InvalidRequest, match="must not end with an image"):
            ask(9, client_drafts=ClientDrafts((1,)))


class AssistantOracle:
    """transformers' assistant, on the keys and values of transformers' target."""

    def __init__(self, saved):
        self.saved, self.embed = saved, lambda ids: saved.model.get_input_embeddings()(torch.tensor(ids))

    def save(self, target_folder, _):
        target_folder.symlink_to(self.saved.root / "target")
        return self.saved.root / "assistant"

    def features(self, rows):
        self.output = self.saved.model.model.language_model(
            inputs_embeds=rows[None], use_cache=False, return_shared_kv_states=True
        )
        return self.output.last_hidden_state[0]

    def step(self, embedded, hidden, length):
        starts = {"full_attention": 0, "sliding_attention": max(length - 1 - WINDOW, 0)}
        shared = {
            kind: tuple(part[:, :, first : length - 1] for part in self.output.shared_kv_states[kind])
            for kind, first in starts.items()
        }
        pair, position = torch.cat([embedded, hidden])[None, None], torch.tensor([[length - 1]])
        output = self.saved.assistant(inputs_embeds=pair, position_ids=position, shared_kv_states=shared)
        return output.last_hidden_state[0, 0], output.logits[0, 0]


def test_the_assistants_drafts_are_those_of_transformers(written, tmp_path, device):
    oracle = AssistantOracle(written("gemma4"))
    recorded = Recorded(oracle, tmp_path, device, 13, engine__max_batch_tokens=8)
    assert min(recorded.steps) == 1 < max(recorded.steps)
    for length, drafts in recorded.rounds:
        embedded, hidden = recorded.embedded[length - 1], recorded.hidden[length - 2]
        for step, draft in enumerate(drafts):
            hidden, logits = oracle.step(embedded, hidden, length)
            assert draft == recorded.ranked(logits, length + step)[0]
            embedded = oracle.embed(draft)


def test_inspect_knows_the_assistant_and_the_window(written):
    saved = written("gemma4")
    with start(saved, "assistant") as engine:
        report, cost = inspect_model(engine.settings), engine.parts.target.cache_cost()
    assert (report.drafter, report.draft_weight_bytes) == ("head", 4 * saved.assistant.num_parameters())
    assert (report.sliding_window, report.sliding_kv_bytes_per_token * 16) == (WINDOW, cost.sliding_block_bytes)


@pytest.mark.parametrize(
    ("target", "text", "extra", "reason"),
    [
        ("gemma3", {}, {}, "drafts for Gemma 4 31B or 26B-A4B"),
        ("gemma4", {"global_head_dim": 16}, {}, "head_dim of full_attention layers is 16, not 32"),
        ("gemma4", {}, {"masked_embedding.centroids.weight": torch.ones(2, 2)}, "does not read: masked_embedding"),
    ],
)
def test_an_assistant_that_does_not_fit_is_refused(written, tmp_path, target, text, extra, reason):
    write_assistant(tmp_path, written(target).model, **text)
    rewrite(tmp_path, lambda tensors: tensors.update(extra))
    with pytest.raises(SetupError, match=reason):
        start_engine(written(target).root / "target", tmp_path)
