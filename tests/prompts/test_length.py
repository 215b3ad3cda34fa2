"""What cannot fit is refused early, and what fits is never refused."""

import json
from random import Random

import pytest

from draftline.errors import InvalidRequest
from draftline.prompts.inputs import PromptInput
from draftline.prompts.preprocessor import Preprocessor
from draftline.prompts.text import length
from draftline.prompts.text.length import refuse_if_far_too_long
from draftline.prompts.text.tokenizer import ChatTokenizer
from tests.support.tiny_vision import tiny, user_message

LONG = "the river " * 400_000


@pytest.fixture
def tokenized(monkeypatch):
    """The lengths of the texts that reach a tokenizer."""
    lengths, encode = [], ChatTokenizer.encode

    def recording(self, text, add_special_tokens=True):
        lengths.append(len(text))
        return encode(self, text, add_special_tokens)

    monkeypatch.setattr(ChatTokenizer, "encode", recording)
    return lengths


@pytest.mark.parametrize("name", ["byte_level", "sentencepiece", "idefics3"])
@pytest.mark.parametrize("given", [PromptInput(text=LONG), PromptInput(messages=json.dumps(user_message(LONG)))])
def test_a_huge_prompt_is_refused_by_its_start(name, given, tokenized):
    with pytest.raises(InvalidRequest, match=r"the prompt has at least \d+ tokens, but the context holds"):
        Preprocessor(tiny(name).settings())(given)
    assert 0 < sum(tokenized) < len(LONG) / 50


def test_more_markers_than_the_context_holds_are_refused_untokenized(tokenized):
    with pytest.raises(InvalidRequest, match="500000 image markers, but the context holds 2048"):
        Preprocessor(tiny("idefics3").settings())(PromptInput(text="<image>" * 500_000))
    assert sum(tokenized) < 100


def test_a_prompt_that_is_only_counted_may_be_huge():
    model, text = tiny("byte_level"), LONG[:200_000]
    prepared = Preprocessor(model.settings())(PromptInput(text=text, may_exceed_context=True))
    assert prepared.input_ids.tolist() == model.processor.encode(text)


def test_a_text_that_just_fits_passes_wherever_the_cuts_fall(tokenizer, monkeypatch):
    monkeypatch.setattr(length, "_USUAL_BYTES_PER_TOKEN", 0)
    draws, words = Random(0), ["<|im_start|>", "question", " picture", " ", "\n", "龘", "🙂", "e"]
    for _ in range(50):
        monkeypatch.setattr(length, "_PIECE", draws.randint(300, 2000))
        text = "".join(draws.choices(draws.sample(words, draws.randint(1, 4)), k=3000))
        refuse_if_far_too_long(text, "it", len(tokenizer.encode(text)), tokenizer.encode)


def test_long_tokens_do_not_make_a_text_too_long(tokenizer):
    text = "<|im_start|>" * 30_000
    refuse_if_far_too_long(text, "it", 30_001, tokenizer.encode)
    with pytest.raises(InvalidRequest, match="it has at least"):
        refuse_if_far_too_long(text, "it", 29_000, tokenizer.encode)
