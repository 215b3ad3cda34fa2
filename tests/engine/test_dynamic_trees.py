"""Dynamic trees: they hold the head's likeliest paths, are used where they pay, and change no answer."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from draftline.engine.engine import Engine
from draftline.engine.kv_cache import sizing
from draftline.engine.request import Guide, Penalties, Returns, Sampling
from draftline.kernels.noise import gumbel, noise_key
from draftline.kernels.trees import BEAM
from draftline.serving.split.messages import pack, unpack
from draftline.serving.split.workers import WorkerHost
from tests.engine.conftest import start_tiny
from tests.support.engine import as_on_a_gpu, random_ids, request, run, run_together
from tests.support.shapes import TREES, always_shaped
from tests.support.tiny_heads import TinyHead
from tests.support.tiny_models import oracle_ids

HOT = Sampling(3.0, seed=2)
"""The noise makes a random head's drafts pass, though often not its best."""


@pytest.fixture(scope="module")
def with_trees(tiny, device):
    with start_tiny(tiny, device, "eagle", engine__max_batch_size=4, **TREES) as engine:
        yield engine, always_shaped(engine)


def plainly(engine, requests):
    return run_together(engine, [replace(each, num_draft_tokens=0) for each in requests])


@torch.no_grad()
def likeliest_paths(head, text, depth, count):
    """By a beam search with the head's plain forward pass. The chain of best guesses comes first."""
    key, ids = torch.tensor([noise_key(HOT.seed, 0)]), torch.arange(head.config.vocab_size)
    beam, chain, others = [((), 0.0, head.features(head.embed(text[:-1])))], [], []
    for level in range(depth):
        children, noise = [], gumbel(key, torch.tensor([len(text) + level]), ids)[0]
        for path, score, hidden in beam:
            carried, logits = head.step(0, head.embed([*text[1:], *path]), hidden)
            best = (logits / HOT.temperature + noise).log_softmax(0).topk(BEAM)
            hidden = torch.cat([hidden, carried[None]])
            children += [((*path, int(token)), score + float(own), hidden) for own, token in zip(*best, strict=True)]
        beam = [children[0], *sorted(children[1:], key=lambda child: -child[1])[: BEAM - 1]]
        chain, others = [*chain, beam[0]], others + beam[1:]
    return [path for path, *_ in chain + sorted(others, key=lambda child: -child[1])][:count]


def test_the_drafts_are_the_heads_likeliest_paths(with_trees, tiny):
    (engine, _), state = with_trees, with_trees[0].parts.state
    run(engine, random_ids(9), 30, sampling=HOT)
    if state.tokens.is_cuda:  # A discarded round may still run.
        torch.cuda.synchronize()
    slot = int(state.batch[0])
    length, tokens, tree = int(state.history.lengths[slot]), state.tokens[slot].tolist(), state.trees.of(slot)
    paths = [
        tuple(tokens[length - 1 + node] for node in path[1 : depth + 1])
        for depth, path in zip(tree.depths[1:].tolist(), tree.ancestors[1:].tolist(), strict=True)
    ]
    assert paths == likeliest_paths(TinyHead("draftline", tiny.model), tokens[:length], 8, 31)


def test_branches_save_rounds(with_trees):
    tree, chain = (run(with_trees[0], random_ids(9), 40, sampling=HOT, num_draft_tokens=k) for k in (None, 8))
    assert tree.ids == chain.ids and tree.usage.rounds < 0.9 * chain.usage.rounds
    assert tree.usage.draft_tokens <= 8 * tree.usage.rounds


def test_greedy_ids_equal_transformers(with_trees, tiny):
    prompts = [[7], random_ids(61)]
    for prompt, answer in zip(prompts, run_together(with_trees[0], [request(ids, 24) for ids in prompts]), strict=True):
        assert answer.ids == oracle_ids(tiny.model, prompt, 24)


CONTROLS = [
    {"penalties": Penalties(1.3, 0.5, 0.5), "returns": Returns(log_probs=True, generation_logits=True)},
    {"bad_ids": tuple((a, b) for a in range(0, 390, 2) for b in range(a % 7, 390, 70)), "sampling": Sampling(4.0, 300)},
]


def test_controls_hold_on_every_path(with_trees):
    engine, specs = with_trees
    requests = [request(random_ids(5, n), 30 - 9 * n, **{"sampling": HOT} | own) for n, own in enumerate(CONTROLS)]
    plain = plainly(engine, requests)
    specs.clear()
    answers = run_together(engine, requests)
    assert [a.ids for a in answers] == [a.ids for a in plain] and any(s.tree and s.batch_size == 2 for s in specs)
    assert answers[0].log_probs == pytest.approx(plain[0].log_probs, abs=1e-3)
    assert np.allclose(answers[0].logits, plain[0].logits, atol=1e-3)


@pytest.mark.parametrize("options", [{"guide": Guide("regex", "[a-m ]{900}")}, {"num_draft_tokens": 3}])
def test_a_guide_or_a_named_length_gets_chains(with_trees, options):
    engine, specs = with_trees
    specs.clear()
    run(engine, random_ids(9), 12, **options)
    assert {(spec.proposals, spec.tree) for spec in specs} == {(3, False)}


def test_trees_and_chains_in_turn_survive_preemption_and_fill_the_context(tiny, device, monkeypatch):
    monkeypatch.setattr(sizing, "most_rounds_per_launch", lambda *_: 2)
    settings = {"engine__kv_cache_gib": 0.00027, "engine__max_context": 180, "engine__max_batch_size": 2} | TREES
    with start_tiny(tiny, device, "eagle", engine__cuda_graphs=False, **settings) as engine:
        specs = always_shaped(as_on_a_gpu(engine), turns=(0, 1, 1, None))
        engine.parts.loop._pacer.rounds = lambda _: 2
        requests = [request(random_ids(40 + seed, seed), None, sampling=HOT) for seed in range(2)]
        answers = run_together(engine, requests)
        assert engine.stats().preemptions and engine.stats().used_blocks == 0 and sum(s.tree for s in specs) > 9
        assert [a.ids for a in answers] == [a.ids for a in plainly(engine, requests)]
        # A later prompt reads the cache entries that the answer's paths left.
        resent = request([*random_ids(41, 1), *answers[1].ids[:60]], 9, sampling=HOT)
        assert run_together(engine, [requests[1]])[0].ids == answers[1].ids
        (again,) = run_together(engine, [resent])
        assert again.ids == answers[1].ids[60:69] and again.usage.reused_blocks == 6


@pytest.mark.parametrize(("longest", "most"), [(1, 31), (31, 2), (8, 9)])
def test_trees_keep_within_the_settings(tiny, longest, most):
    settings = {"speculation__max_draft_tokens": longest, "speculation__tree_draft_tokens": most}
    with start_tiny(tiny, "cpu", "eagle", **settings) as engine:
        specs = always_shaped(engine)
        engine.parts.loop.planner.policy.choose = lambda *_: 1
        drafted, plain = (run(engine, random_ids(9), 6, sampling=HOT, num_draft_tokens=k) for k in (None, 0))
    ((drafts, depth),) = {(spec.drafts, spec.proposals) for spec in specs if spec.tree}
    assert drafted.ids == plain.ids and depth < drafts <= most and depth <= longest


def test_the_split_placements_stages_give_the_same_rounds(tiny, monkeypatch):
    """Each has its own view of the batch state, and the target keeps a path only before its next pass.
    Plain calls stand in for BLS, since a real server's timings would decide whether there are trees."""
    monkeypatch.setitem(sys.modules, "draftline.serving.split.calls", SimpleNamespace(Calls=None))
    from draftline.serving.split.placement import SplitPlacement

    def calls(role):
        host = WorkerHost(settings, role)
        return SimpleNamespace(ask=lambda order: unpack(host.handle(pack(order))), hang_up=lambda: None)

    def answer(engine):
        always_shaped(engine)
        found = run(engine, random_ids(9), 20, sampling=HOT)
        return found.ids, found.usage.rounds

    with start_tiny(tiny, "cpu", "eagle", **TREES) as colocated:
        settings, expected = colocated.settings, answer(colocated)
    with Engine(settings, SplitPlacement(settings, calls("target"), calls("draft"))) as split:
        assert answer(split) == expected


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_trees_give_the_bits_of_plain_rounds_with_the_graphs_of_the_start(tiny, dtype):
    scored = {"sampling": HOT, "returns": Returns(generation_logits=True)}
    with start_tiny(tiny, "cuda", "eagle", dtype=dtype, engine__max_batch_size=4, **TREES) as engine:
        graphs, specs = set(engine.parts.state.graphs.captured), always_shaped(engine, turns=(0, 0, 1, 1, None))
        for count in (1, 2):
            requests = [request(random_ids(3, n), 300, **scored) for n in range(count)]
            answers, plain = run_together(engine, requests), plainly(engine, requests)
            assert any(spec.tree and spec.batch_size == count for spec in specs)
            assert all(np.array_equal(a.logits, b.logits) for a, b in zip(answers, plain, strict=True))
        assert set(engine.parts.state.graphs.captured) == graphs
