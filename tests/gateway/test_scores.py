import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from draftline.gateway.protocols.scores import TextOffsets, completion_log_probs
from draftline_client import TokenScore
from tests.support.tiny_vision import tiny

IDS = list(range(60, 100))


def transformers_log_probs(ids):
    oracle = tiny("idefics3")
    logits = oracle.model(input_ids=torch.tensor([ids])).logits[0, :-1, : len(oracle.processor.tokenizer)]
    return torch.log_softmax(logits, 1)


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_an_echo_has_transformers_scores_with_a_warm_cache_too(complete, max_tokens):
    expected = transformers_log_probs(IDS)
    complete(IDS)

    (choice,) = complete(IDS, echo=True, logprobs=1, max_tokens=max_tokens).choices

    scores, prompt = choice.logprobs, slice(1, len(IDS))
    assert (scores.token_logprobs[0], scores.top_logprobs[0], len(scores.tokens)) == (None, None, len(IDS) + max_tokens)
    assert scores.token_logprobs[prompt] == pytest.approx(expected[range(len(IDS) - 1), IDS[1:]].tolist(), abs=1e-3)
    best = [max(top.values()) for top in scores.top_logprobs[prompt]]
    assert best == pytest.approx(expected.amax(1).tolist(), abs=1e-3)
    assert choice.text.startswith(tiny("idefics3").processor.tokenizer.decode(IDS))


def test_an_echo_scores_the_end_token_too(complete):
    end = tiny("idefics3").processor.tokenizer.eos_token_id

    (choice,) = complete(IDS, echo=True, logprobs=1, max_tokens=1, logit_bias={end: 100}).choices

    assert (choice.finish_reason, len(choice.logprobs.token_logprobs)) == ("stop", len(IDS) + 1)


def test_prompt_logprobs_have_vllms_shape(complete, chat):
    expected = transformers_log_probs(IDS)[0]

    first, second, *_ = complete(IDS, extra_body={"prompt_logprobs": 2}).choices[0].prompt_logprobs
    reply = chat(extra_body={"prompt_logprobs": 0})

    assert first is None
    assert set(map(int, second)) == {IDS[1], *expected.topk(2).indices.tolist()}
    for id_, entry in second.items():
        assert entry["logprob"] == pytest.approx(expected[int(id_)].item(), abs=1e-3)
        assert entry["rank"] == (expected >= expected[int(id_)]).sum()
    assert [len(entry) for entry in reply.prompt_logprobs[1:]] == [1] * (reply.usage.prompt_tokens - 1)


@pytest.mark.parametrize("stream", [False, True])
def test_the_pieces_of_a_character_stay_apart_and_share_its_offset(complete, stream):
    reply = complete("龘靐", echo=True, logprobs=5, stream=stream, extra_body={"regex": "龘x"})

    choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
    assert "".join(choice.text for choice in choices) == "龘靐龘x"
    assert [at for choice in choices for at in choice.logprobs.text_offset][:10] == [0, 0, 0, 1, 1, 1, 2, 2, 2, 3]
    assert choices[0].logprobs.tokens[0] == r"bytes:\xe9"
    assert all(len(top) >= 5 for choice in choices for top in choice.logprobs.top_logprobs if top is not None)


def test_two_ids_with_one_spelling_both_show():
    token = TokenScore(5, b"A", -2.0, top=[TokenScore(9, b"A", -1.0), TokenScore(5, b"A", -2.0)])

    assert completion_log_probs([token], [0])["top_logprobs"] == [{"token_id:9": -1.0, "A": -2.0}]


@settings(derandomize=True)
@given(st.lists(st.sampled_from([b"a", b" b", b"\xe9", b"\xbe", b"\x98", b"<s>"]), max_size=12))
def test_offsets_index_the_text_beside_broken_characters_and_hidden_tokens(pieces):
    text = b"".join(piece for piece in pieces if piece != b"<s>").decode(errors="replace")

    offsets = TextOffsets().find([TokenScore(0, piece) for piece in pieces], text)

    assert offsets == sorted(offsets)
    words = [(at, piece.decode()) for at, piece in zip(offsets, pieces, strict=True) if piece in (b"a", b" b")]
    assert [at for at, _ in words] == [at for at, letter in enumerate(text) if letter in "a "]
