"""Rounds that leave the drafter idle, and rounds that are launched several at a time."""

from itertools import chain, cycle, repeat
from types import SimpleNamespace

import pytest

from draftline.drafters.choice import DrafterChoice
from draftline.engine.engine import Engine
from draftline.engine.kv_cache import sizing
from draftline.engine.request import Penalties, Sampling
from draftline.engine.scheduling.draft_length import DraftLengthPolicy
from draftline.engine.scheduling.pacing import Pacer
from draftline.engine.scheduling.round_planner import RoundPlanner
from draftline.engine.scheduling.scheduler import Plan, PrefillChunk, Scheduler
from draftline.engine.sequence import Sequence
from tests.engine.conftest import start_tiny
from tests.support.engine import as_on_a_gpu, random_ids, request, run, run_together
from tests.support.tiny_models import oracle_ids


@pytest.fixture
def choose(monkeypatch):
    """Scripts the automatic length, round by round."""
    monkeypatch.setattr(Scheduler, "repeat", lambda *_: 1)

    def script(lengths):
        lengths = iter(lengths)
        monkeypatch.setattr(DraftLengthPolicy, "choose", lambda *_: next(lengths))

    return script


@pytest.mark.parametrize("drafter", ["blurred", "eagle", "ngram"])
def test_at_a_length_of_none_the_drafter_reads_the_prompt_alone(engines, choose, monkeypatch, drafter):
    engine, specs = engines(drafter), []
    runner = engine.parts.loop.runner
    monkeypatch.setattr(runner, "run", lambda spec, run=runner.run: (specs.append(spec), run(spec)))
    choose(repeat(0))

    assert run(engine, random_ids(20, seed=40), 20).usage.rounds == 19
    assert [spec.proposals for spec in specs] == [None if drafter == "ngram" else 0] + [None] * 19


@pytest.mark.parametrize("drafter", ["twin", "blurred", "eagle"])
def test_pauses_change_no_answer(engines, choose, tiny, drafter):
    choose(cycle([3, 0, 0, 5, 5, 0, 1, 0, 0, 0, 0, 8]))
    prompts = [random_ids(size, seed=41) for size in (5, 40, 17, 70)]
    answers = run_together(engines(drafter), [request(prompt, 50) for prompt in prompts])
    assert [answer.ids for answer in answers] == [oracle_ids(tiny.model, prompt, 50) for prompt in prompts]


@pytest.mark.parametrize("drafter", ["twin", "eagle"])
def test_drafts_pass_again_after_a_pause_and_in_the_next_turn(engines, choose, drafter):
    """The noise alone decides here, unless the drafter reads a cache entry that nothing wrote."""
    prompt, hot = random_ids(20), Sampling(1e6)
    with Engine(engines(drafter).settings) as engine:
        engine.parts.drafter.cache.entries.fill_(float("nan"))
        choose(chain(repeat(0, 60), repeat(3)))
        first = run(engine, prompt, 140, sampling=hot)
        second = run(engine, [*prompt, *first.ids, 5], 80, sampling=hot)

    assert second.usage.reused_blocks == 9
    assert min(first.usage.accepted_draft_tokens, second.usage.accepted_draft_tokens) > 20


def test_a_draft_model_takes_the_text_as_if_the_pause_were_cut_out(tiny, device, choose, monkeypatch, request):
    engine = start_tiny(tiny, device, "blurred", engine__cuda_graphs=False)  # A graph would keep the image token.
    prompt, state = random_ids(20, seed=43), engine.parts.state
    request.addfinalizer(engine.close)

    def drafts_after(ids, count, **options):
        answer = run(engine, ids, count, **options)
        end = len(ids) + count
        return answer.ids, state.tokens[int(state.batch[0]), end : end + 5].tolist()

    choose(chain(repeat(0, 30), [5]))
    answer, paused = drafts_after(prompt, 31)
    _, cut = drafts_after([*prompt, answer[0]], 1, num_draft_tokens=5, logit_bias={answer[-1]: 1e4})
    assert paused == cut
    assert min(cut) >= 0

    choose(repeat(5))
    image = next(token for token in range(300, 398) if token not in answer)
    monkeypatch.setattr(engine.parts.drafter, "_image_token_id", image)
    turn = [*prompt, *answer, image, *random_ids(20, seed=44)]
    _, reused = drafts_after(turn, 1, logit_bias={9: 1e4})
    assert reused == drafts_after([*turn[:16], *turn[48:51], *turn[52:]], 1, logit_bias={9: 1e4})[1]


def test_on_a_cpu_a_crowd_that_joins_a_lone_request_ends_the_drafting_at_once():
    config = SimpleNamespace(max_adapters=0, max_drafts=8, cuda_graphs=False)
    planner = RoundPlanner(config, DrafterChoice("eagle"), None, on_cpu=True)
    first, *crowd = (
        Sequence(request(random_ids(4)), 0, print, 100, frozenset(), lambda _: [], draft_limit=8, is_adaptive=True)
        for _ in range(32)
    )
    assert planner.spec(Plan([], [], [first])).proposals
    assert not planner.spec(Plan(crowd, [PrefillChunk(sequence, 0, 4) for sequence in crowd], [first])).proposals


@pytest.mark.parametrize("drafter", ["twin", "eagle", "vanilla"])
def test_rounds_launched_together_change_no_answer(engines, monkeypatch, drafter):
    single = engines(drafter)
    end = run(single, random_ids(9), 12).ids[-1]
    requests = [request(random_ids(5 + cap, seed=cap), cap, num_draft_tokens=cap % 4) for cap in range(1, 30, 3)]
    requests += [
        request(random_ids(9), 60, end_ids=(end,)),
        request(random_ids(single.max_context - 7), None, num_draft_tokens=8),
        request(random_ids(9), 9, penalties=Penalties(frequency=0.8)),
    ]
    expected, counts = run_together(single, [*requests, request(random_ids(9), 7)]), []
    monkeypatch.setattr(sizing, "most_rounds_per_launch", lambda *_: 4)
    monkeypatch.setattr(Pacer, "rounds", lambda *_: 4)
    with Engine(single.settings) as engine:
        engine.parts.loop.runner.max_in_flight = 2
        answers, launch = run_together(engine, requests), engine.parts.loop.runner.launch
        monkeypatch.setattr(engine.parts.loop.runner, "launch", lambda *a: (counts.append(a[2]), launch(*a))[1])
        answers.append(run(engine, random_ids(9), 7, num_draft_tokens=0))

    assert [(a.ids, a.finish_reason) for a in answers] == [(a.ids, a.finish_reason) for a in expected]
    assert counts[-3:] == [1, 2, 4]  # Two follow the prefill, and none is launched past max_tokens.


def test_launches_grow_while_they_find_the_device_idle_and_shrink_again():
    pacer = Pacer(launch_seconds=0.0003, most_rounds=4)
    assert pacer.rounds(32) == 1
    pacer.round_seconds = 0.002

    def after(launches, found_idle):
        for _ in range(launches):
            pacer.note_launch(found_idle)
        return pacer.rounds(1), pacer.rounds(32)

    assert after(500, found_idle=False) == (1, 1)
    assert after(2, found_idle=True) == (1, 2)
    assert after(500, found_idle=True) == (1, 4)
    pacer.round_seconds = 0.005
    assert pacer.rounds(128) == 2
    pacer.round_seconds = 0.002
    assert after(200, found_idle=False) == (1, 1)


def test_a_longer_round_finds_no_drafts_that_the_slots_last_sequence_left(tiny, choose):
    """The same answer again would have all of those accepted, though no guide's mask had allowed for them."""
    with as_on_a_gpu(start_tiny(tiny, "cpu", "twin")) as engine:
        run(engine, random_ids(9), 60, num_draft_tokens=0)
        choose(cycle([4, 4, 8]))
        answer = run(engine, random_ids(9), 51)
    assert [len(update.token_ids) for update in answer.updates] == [1] + [5] * 3 + [5, 5, 5] * 2 + [5]
