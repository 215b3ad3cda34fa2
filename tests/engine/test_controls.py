import json
import re
from itertools import cycle

import numpy as np
import pytest
import torch

from draftline.engine.request import ClientDrafts, Guide, Penalties, Returns, Sampling
from draftline.engine.sampling.guides import GuideCompiler
from draftline.errors import InvalidRequest
from draftline.prompts.prompt import Prompt
from tests.engine.conftest import start_tiny
from tests.support.engine import as_on_a_gpu, random_ids, request, run, run_together
from tests.support.tiny_models import oracle_ids

PROMPT = random_ids(20, seed=2)
FEW_TOKENS = dict.fromkeys(range(40, 46), 9.0)
"""Makes the text repeat itself, which gives penalties work and lets random drafts pass."""
FEW_TOKENS_FOR_ORACLE = {"sequence_bias": [[[token], bias] for token, bias in FEW_TOKENS.items()]}


@pytest.fixture(params=["twin", "tree"])
def engine(request, engines):
    """The sampler sees a drafter only as a chain or a tree of drafts."""
    return engines(request.param)


def at_every_length(engine, prompt=PROMPT, count=30, **options):
    """The one answer that a mixed batch gives, whatever the draft length."""
    asked = [request(prompt, count, num_draft_tokens=length, **options) for length in (0, 1, 4)]
    *answers, bystander = run_together(engine, [*asked, request(PROMPT, count)])
    assert bystander.ids == run(engine, PROMPT, count, num_draft_tokens=0).ids
    assert answers[0].ids == answers[1].ids == answers[2].ids
    return answers[2]


def test_repetition_penalty_and_bias_equal_transformers(engine, tiny):
    answer = at_every_length(engine, penalties=Penalties(repetition=1.4), logit_bias=FEW_TOKENS)
    assert answer.ids == oracle_ids(tiny.model, PROMPT, 30, repetition_penalty=1.4, **FEW_TOKENS_FOR_ORACLE)


@pytest.mark.parametrize("include_prompt", [True, False])
def test_presence_and_frequency_count_every_token(engine, tiny, include_prompt):
    prompt, expected = [41, 42] * 6, []
    for _ in range(30):
        logits = tiny.model(torch.tensor([prompt + expected])).logits[0, -1]
        logits[list(FEW_TOKENS)] += 9
        counts = torch.bincount(torch.tensor(prompt * include_prompt + expected).long(), minlength=len(logits))
        expected.append(int((logits - 0.5 * (counts > 0) - 0.8 * counts).argmax()))
    penalties = Penalties(presence=0.5, frequency=0.8, include_prompt=include_prompt)
    assert at_every_length(engine, prompt, penalties=penalties, logit_bias=FEW_TOKENS).ids == expected


def test_penalties_pass_over_rows_without_ids(engine, tiny):
    torch.manual_seed(0)
    prompts = [Prompt(np.full(size, -1, dtype=np.int32), torch.randn(size, 64) / 4) for size in (200, 20)]
    answers = run_together(engine, [request(prompt, penalties=Penalties(repetition=1.2)) for prompt in prompts])
    for prompt, answer in zip(prompts, answers, strict=True):
        assert answer.ids == oracle_ids(tiny.model, embeds=prompt.rows, repetition_penalty=1.2)


def test_bad_words_equal_transformers(engine, tiny):
    free = oracle_ids(tiny.model, PROMPT, 30, **FEW_TOKENS_FOR_ORACLE)
    words = [[PROMPT[-1], free[0]], free[2:4], free[5:8], [45], [43, 43], [41, 42, 41]]
    answer = at_every_length(engine, bad_ids=tuple(map(tuple, words)), logit_bias=FEW_TOKENS)
    assert answer.ids == oracle_ids(tiny.model, PROMPT, 30, bad_words_ids=words, **FEW_TOKENS_FOR_ORACLE) != free


@pytest.mark.parametrize("minimum", [1, 4, 9])
def test_the_end_waits_for_min_tokens(engine, minimum):
    answer = at_every_length(engine, min_tokens=minimum, end_ids=(7,), logit_bias={7: 100.0})
    assert (len(answer.ids), answer.finish_reason) == (minimum, "stop")


def test_stop_ids_wait_for_min_tokens(engine):
    answer = at_every_length(engine, min_tokens=5, stop_ids=((7, 7),), logit_bias={7: 100.0})
    assert (answer.ids, answer.finish_reason) == ([7] * 5, "stop")


@pytest.mark.parametrize("keeps", [False, True])
def test_a_stop_token_ends_the_answer(engine, tiny, keeps):
    free = oracle_ids(tiny.model, PROMPT, 7)
    options = {"stop_token_ids": (free[-1],), "keeps_end_token": keeps, "returns": Returns(log_probs=True)}
    answer = at_every_length(engine, **options)
    assert answer.ids == free[: free.index(free[-1]) + keeps] and len(answer.log_probs) == len(answer.ids)
    assert (answer.finish_reason, answer.updates[-1].end_token) == ("stop", free[-1])


def test_min_p_leaves_only_tokens_near_the_best(engine, tiny):
    def shares(min_p):
        ids = at_every_length(engine, sampling=Sampling(2.0, min_p=min_p)).ids
        odds = (tiny.model(torch.tensor([PROMPT + ids[:-1]])).logits[0, len(PROMPT) - 1 :] / 2).softmax(dim=1)
        return odds[range(30), ids] / odds.amax(dim=1)

    assert shares(0).min() < 0.4 <= shares(0.4).min() < 1


def test_scores_are_the_models_own(engine, tiny):
    prompt, returns = random_ids(300), Returns(True, 3, context_logits=True, generation_logits=True)
    answer = at_every_length(engine, prompt, returns=returns, sampling=Sampling(5.0), logit_bias=FEW_TOKENS)
    logits = tiny.model(torch.tensor([prompt + answer.ids[:-1]])).logits[0]
    log_probs = logits[len(prompt) - 1 :].log_softmax(dim=1)
    np.testing.assert_allclose(answer.updates[0].context_logits, logits[: len(prompt)], atol=1e-3)
    np.testing.assert_allclose(answer.logits, logits[len(prompt) - 1 :], atol=1e-3)
    chosen = [value for update in answer.updates for value in update.log_probs]
    np.testing.assert_allclose(chosen, log_probs[range(30), answer.ids], atol=1e-3)
    tops = [list(top) for update in answer.updates for top in update.top_log_probs]
    assert tops == log_probs.topk(3).indices.tolist()


def test_return_sequences_differ_and_the_first_is_the_lone_sample(engine):
    answers = run_together(engine, [request(PROMPT, sampling=Sampling(1.0, seed=3), num_sequences=3)])
    assert len({tuple(answer.ids) for answer in answers}) == 3
    assert answers[0].ids == run(engine, PROMPT, sampling=Sampling(1.0, seed=3)).ids


SCHEMA = {
    "type": "object",
    "properties": {"town": {"enum": ["Ely", "Rye"]}, "port": {"type": "boolean"}},
    "required": ["town", "port"],
    "additionalProperties": False,
    "x-guidance": {"whitespace_flexible": False},
}


@pytest.mark.parametrize(
    ("guide", "pattern"),
    [
        (Guide("regex", r"[a-f]{12}-\d{6}"), r"[a-f]{12}-\d{6}"),
        (Guide("json_schema", json.dumps(SCHEMA)), r'\{"town":"(Ely|Rye)","port":(true|false)\}'),
        (Guide("ebnf_grammar", 'root ::= ("red " | "blue "){4} "END"'), r"((red|blue) ){4}END"),
    ],
)
def test_a_guided_answer_follows_its_guide(engine, guide, pattern):
    answer = at_every_length(engine, count=60, guide=guide, sampling=Sampling(20.0))
    assert re.fullmatch(pattern, engine.tokenizer.decode(answer.ids))
    assert answer.finish_reason == "stop"


def test_a_guide_that_cannot_go_on_fails_alone(engines, tiny):
    engine = engines("twin")
    banned = tuple((token,) for token in range(1, engine.vocab_size))
    with pytest.raises(InvalidRequest, match="cannot be followed"):
        run(engine, PROMPT, guide=Guide("regex", "abc"), bad_ids=banned)
    assert run(engine, PROMPT).ids == oracle_ids(tiny.model, PROMPT)


@pytest.mark.parametrize("as_rows", [False, True])
@pytest.mark.parametrize(("width", "length_penalty", "repetition"), [(2, 0.0, 1.0), (4, 1.0, 1.3), (3, 2.0, 1.0)])
def test_beam_search_equals_transformers(engines, tiny, width, length_penalty, repetition, as_rows):
    rows = tiny.model.get_input_embeddings()(torch.tensor(PROMPT)) * 1.1
    prompt = Prompt(np.full(len(PROMPT), -1, dtype=np.int32), rows) if as_rows else PROMPT
    expected = tiny.model.generate(
        **{"inputs_embeds": rows[None]} if as_rows else {"input_ids": torch.tensor([PROMPT])},
        num_beams=width, num_return_sequences=width, max_new_tokens=20, min_new_tokens=3, eos_token_id=[41, 44],
        pad_token_id=41, length_penalty=length_penalty, repetition_penalty=repetition,
        sequence_bias=[[[41], 3.0], [[44], 2.0]], bad_words_ids=[[52], [PROMPT[-1], 9]],
    )[:, 0 if as_rows else len(PROMPT) :]  # fmt: skip
    asked = request(
        prompt, 20, beam_width=width, num_sequences=width, min_tokens=3, end_ids=(41, 44),
        length_penalty=length_penalty, penalties=Penalties(repetition), logit_bias={41: 3.0, 44: 2.0},
        bad_ids=((52,), (PROMPT[-1], 9)),
    )  # fmt: skip
    answers = run_together(engines("blurred"), [asked])
    assert [answer.ids for answer in answers] == [[t for t in beam if t not in (41, 44)] for beam in expected.tolist()]


@pytest.mark.parametrize("right", range(5))
def test_a_clients_drafts_yield_their_accepted_prefix_and_one_more(engine, tiny, right):
    plain = oracle_ids(tiny.model, PROMPT, 6)
    drafts = plain[:right] + [0] * (4 - right)
    asked = [request(PROMPT, 20), request(PROMPT, 5, client_drafts=ClientDrafts(tuple(drafts)), end_ids=(0,))]
    neighbour, answer = run_together(engine, asked)
    assert (answer.ids, answer.usage.accepted_draft_tokens) == (plain[: right + 1], right)
    assert neighbour.ids[:6] == plain


def test_a_clients_drafts_may_follow_embedding_rows(engine, tiny):
    rows = torch.randn(16, 64) / 4
    plain, prompt = oracle_ids(tiny.model, embeds=rows), Prompt(np.full(16, -1, dtype=np.int32), rows)
    assert run(engine, prompt, client_drafts=ClientDrafts(tuple(plain[:3]))).ids == plain[:4]


def test_the_ratio_test_keeps_the_targets_distribution(engines, tiny):
    best = tiny.model(torch.tensor([PROMPT])).logits[0, -1].topk(5)
    target, count = best.values.softmax(0).numpy(), 600
    client = np.full((1, tiny.model.config.vocab_size), -np.inf, dtype=np.float32)
    client[0, best.indices] = np.log(shares := [0.05, 0.05, 0.2, 0.3, 0.4])
    drafts = np.random.default_rng(0).choice(best.indices.tolist(), count, p=shares).tolist()
    asked = [
        request(PROMPT, 2, sampling=Sampling(1.0, 5, seed=seed), client_drafts=ClientDrafts((draft,), client))
        for seed, draft in enumerate(drafts)
    ]
    answers = run_together(engines("none"), asked)
    drawn = np.array([[answer.ids[0] for answer in answers].count(token) for token in best.indices.tolist()])
    assert ((drawn - count * target) ** 2 / (count * target)).sum() < 18.5  # The 0.1% point for 4 degrees of freedom.
    passed = sum(answer.usage.accepted_draft_tokens for answer in answers) / count
    assert passed == pytest.approx(np.minimum(target, shares).sum(), abs=0.07)


@pytest.mark.parametrize(("threshold", "passes"), [(0.4, True), (0.6, False)])
def test_a_fixed_threshold_is_the_bar(engines, tiny, threshold, passes):
    """The client finds its draft twice as likely as the target does."""
    target = tiny.model(torch.tensor([PROMPT])).logits[0, -1].softmax(0)
    best, second = target.topk(2).indices.tolist()
    client = torch.zeros_like(target).index_put_((torch.tensor([second]),), 2 * target[second])
    client[best] = 1 - client[second]
    answer = run(engines("none"), PROMPT, client_drafts=ClientDrafts((second,), client.log()[None].numpy(), threshold))
    assert answer.ids[0] == (second if passes else best)


@pytest.mark.parametrize("drafter", ["twin", "tree", "vanilla"])
def test_late_masks_cost_only_their_sequence_rounds_and_change_no_answer(tiny, monkeypatch, drafter):
    """The masks come from their threads here, as on a GPU, and some rounds do not get to see them."""
    guided = request(PROMPT, 40, guide=Guide("regex", "[a-z ]{200}"), sampling=Sampling(1e3), num_draft_tokens=3)
    asked, is_late, sat_out = [guided, request(PROMPT, 40, num_draft_tokens=3)], cycle([1, 0, 1, 1, 0, 0]), []
    with as_on_a_gpu(start_tiny(tiny, "cpu", drafter)) as engine:
        expected, wait = run_together(engine, asked), engine.parts.state.kernels.await_masks

        def late(lengths, batch, slots, is_decoding, controls, masks):
            wait(lengths, batch, slots, is_decoding, controls, masks._replace(stamps=masks.stamps + next(is_late)))
            sat_out.extend(slots[(batch != slots) & (is_decoding[: len(slots)] > 0)].tolist())

        monkeypatch.setattr(engine.parts.state.kernels, "await_masks", late)
        monkeypatch.setattr(engine.parts.loop._masks, "_on_cpu", False)
        answers = run_together(engine, asked)
    assert [(a.ids, a.usage.rounds) for a in answers] == [(a.ids, a.usage.rounds) for a in expected]
    assert len(sat_out) > 10 and len(set(sat_out)) == 1


def test_a_guide_that_ended_an_answer_is_kept_for_one_request_of_the_same_salt(engines, monkeypatch):
    engine, guide, compiled = engines("none"), Guide("regex", "kept[0-9]"), []
    compile_anew = GuideCompiler._new_matcher
    monkeypatch.setattr(GuideCompiler, "_new_matcher", lambda *a: (compiled.append(1), compile_anew(*a))[1])
    counts, texts = [], set()
    for options in ({}, {}, {"cache_salt": "other"}, {"num_sequences": 2}):
        texts |= {tuple(answer.ids) for answer in run_together(engine, [request(PROMPT, guide=guide, **options)])}
        counts.append(len(compiled))
    assert (counts, len(texts)) == ([1, 1, 2, 3], 1)


def test_a_guide_judges_a_clients_drafts(engine):
    guide = Guide("regex", "[a-z ]{200}")
    plain = run(engine, PROMPT, 4, guide=guide).ids
    assert run(engine, PROMPT, guide=guide, client_drafts=ClientDrafts((*plain[:3], 0, 5))).ids == plain
