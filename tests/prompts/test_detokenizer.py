import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from draftline.config import load_settings
from draftline.prompts.text.detokenizer import Detokenizer
from draftline.prompts.text.tokenizer import ChatTokenizer
from tests.support.tiny_models import save_tiny_model
from tests.support.tiny_tokenizers import byte_level_tokenizer, sentencepiece_tokenizer
from tests.support.tiny_vision import VOCAB

derandomised = settings(derandomize=True, deadline=None, max_examples=150)
any_ids = st.lists(st.integers(-1, VOCAB), max_size=40)
group_sizes = st.lists(st.integers(0, 6), max_size=20)
words = ["龘靐", "🧑‍🚀", " ", "  ", "\n", "END", "to be", "é", ".", "\ufffd", "the"]
texts = st.lists(
    st.sampled_from(words) | st.text(st.characters(codec="utf-8", exclude_characters="▁<"), max_size=3)
).map("".join)


def run(stream, ids, sizes):
    """The joined text, the ids kept and whether it stopped, when `ids` come in groups of `sizes`."""
    text, kept = "", 0
    for size in [*sizes, len(ids)]:
        piece = stream.push(ids[kept : kept + size])
        text, kept = text + piece.text, kept + piece.token_count
        if piece.stopped:
            return text + stream.flush(), kept, True
    return text + stream.flush(), kept, False


def test_a_character_split_over_tokens_is_held_until_whole(tokenizer):
    ids = tokenizer.encode("龘靐 🧑‍🚀 ok")
    stream = Detokenizer(tokenizer)
    pieces = [stream.push([id_]).text for id_ in ids]
    assert "".join(pieces) == "龘靐 🧑‍🚀 ok"
    assert pieces.count("") > 10


@pytest.mark.parametrize("make", [byte_level_tokenizer, sentencepiece_tokenizer])
def test_added_words_keep_their_spelling(tmp_path, make):
    grown, added = make(), ["Müller", "Ġgantija", "Łódź", "São Paulo"]
    grown.add_tokens([*added, "é"])  # In a byte-level vocabulary, "é" is already the first byte of "靐".
    save_tiny_model(tmp_path, tokenizer=grown)
    tokenizer = ChatTokenizer(load_settings(None, {"model": str(tmp_path)}))
    for word in [*added, "靐"]:
        ids = tokenizer.encode(word)
        assert (tokenizer.decode(ids), run(Detokenizer(tokenizer), ids, [1] * len(ids))[0]) == (word, word)


def test_spaces_survive_token_by_token(tokenizer):
    ids = tokenizer.encode("to be  or\n  not")
    assert run(Detokenizer(tokenizer), ids, [1] * len(ids))[0] == "to be  or\n  not"


def test_a_stop_word_matches_as_text_inside_a_token_and_a_block(tokenizer):
    ids = tokenizer.encode("and the END. More")
    stream = Detokenizer(tokenizer, ["", "never", "e E"])

    piece = stream.push(ids)

    assert (piece.text, piece.stopped) == ("and the E", True)
    assert tokenizer.decode(ids[: piece.token_count]) in ("and the EN", "and the END")
    assert (stream.push(ids), stream.flush()) == (("", 0, True), "")


def test_a_stop_word_in_the_context_does_not_count(tokenizer):
    stream = Detokenizer(tokenizer, ["END", "D the"], context_ids=tokenizer.encode("the END"))
    assert not stream.push(tokenizer.word_ids(" the")[0]).stopped


def test_an_answer_that_ends_inside_a_character_is_flushed(tokenizer):
    stream = Detokenizer(tokenizer)
    assert stream.push(tokenizer.encode("ok龘")[:-1]).text == "ok"
    assert stream.flush() == "\ufffd"


@derandomised
@given(text=texts, sizes=group_sizes)
def test_real_text_streams_as_transformers_decodes_it(tokenizer, text_model, text, sizes):
    ids = tokenizer.encode(text)
    assert run(Detokenizer(tokenizer), ids, sizes)[0] == text_model.processor.decode(ids, skip_special_tokens=True)


@derandomised
@given(ids=any_ids, sizes=group_sizes)
def test_any_ids_in_any_groups_join_to_the_whole_text(tokenizer, ids, sizes):
    text, kept, stopped = run(Detokenizer(tokenizer), ids, sizes)
    assert (text.encode().decode(), kept, stopped) == (tokenizer.decode(ids), len(ids), False)


@derandomised
@given(text=texts, cut=st.integers(0, 30))
def test_an_answer_continues_its_context_even_inside_a_character(tokenizer, text, cut):
    ids = tokenizer.encode(text)
    before = Detokenizer(tokenizer).push(ids[:cut]).text
    after, _, _ = run(Detokenizer(tokenizer, context_ids=ids[:cut]), ids[cut:], [])
    assert before + after == tokenizer.decode(ids)


@derandomised
@given(
    text=texts, sizes=group_sizes, stop_words=st.lists(st.sampled_from([*words, "ND", "o b", "e.", "靐 "]), max_size=3)
)
def test_the_text_ends_with_the_earliest_stop_word_however_ids_are_grouped(tokenizer, text, sizes, stop_words):
    ids = tokenizer.encode(text)
    whole = tokenizer.decode(ids)
    ends = [whole.index(word) + len(word) for word in stop_words if word in whole]

    streamed, kept, stopped = run(Detokenizer(tokenizer, stop_words), ids, sizes)

    assert (streamed, stopped) == (whole[: min(ends, default=None)], bool(ends))
    if stopped:
        assert Detokenizer(tokenizer).push(ids[:kept]).text.startswith(streamed)
        assert len(Detokenizer(tokenizer).push(ids[: kept - 1]).text) < len(streamed)


@derandomised
@given(
    text=texts, sizes=group_sizes, stop_words=st.lists(st.sampled_from([*words, "ND", "o b", "e.", "靐 "]), max_size=3)
)
def test_no_part_of_an_unwanted_stop_word_is_ever_shown(tokenizer, text, sizes, stop_words):
    ids = tokenizer.encode(text)
    whole = tokenizer.decode(ids)
    places = [(whole.index(word) + len(word), whole.index(word)) for word in stop_words if word in whole]
    end, begin = min(places, default=(None, None))
    stream = Detokenizer(tokenizer, stop_words, keeps_stop_word=False)

    assert run(stream, ids, sizes)[0] == whole[:begin]
    assert stream.stop_word == (whole[begin:end] if places else None)


@pytest.mark.parametrize(
    ("word", "options", "expected"),
    [
        ("<|im_start|>", {}, "to"),
        ("o<|im_start|>.", {"keeps_stop_word": False}, "t"),
        ("<|im_start|>", {"skips_special_tokens": False}, "to<|im_start|>"),
        ("<", {}, None),
    ],
)
def test_a_stop_word_may_spell_out_a_special_token(tokenizer, word, options, expected):
    ids = [*tokenizer.encode("to<|im_start|>", add_special_tokens=False), *tokenizer.word_ids(".")[0]]
    text, _, stopped = run(Detokenizer(tokenizer, [word], **options), ids, [])
    assert (text, stopped) == (expected or "to.", bool(expected))
