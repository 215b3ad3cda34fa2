"""What is asked around plain prompts and about pictures."""

import re
from random import Random
from types import SimpleNamespace

import pytest

from draftline.training.data import phrasings
from draftline.training.data.chat_rows import text_of
from draftline.training.data.conversations import Conversation, Conversations
from draftline.training.data.image_prefixes import ImagePrefix, question_about
from draftline.training.data.sources import PromptFile

WORDINGS = {name: value for name, value in vars(phrasings).items() if isinstance(value, tuple)}


@pytest.fixture
def conversations(prompts):
    return Conversations(SimpleNamespace(seed=0, workers=1, scenes=0), PromptFile(prompts), worker=0, start=0)


def follow_ups(conversations, earlier, answer):
    asked = []
    for _ in range(200):
        conversations.offer(earlier, answer)
        asked.append(next(conversations))
    return [each for each in asked if each.prefix or answer in text_of(each.messages[0])]


@pytest.mark.parametrize("name", WORDINGS)
def test_every_choice_of_a_wording_is_made(name):
    random = Random(0)
    for _ in range(500):
        assert not re.search(r"[{|}]|TEXT|  ", phrasings.phrase(WORDINGS[name], random, "cat"))


def test_a_thing_that_an_answer_names_is_asked_about_anew(conversations):
    prefix = ImagePrefix(3, None, images=1, is_graphic=False, is_held_out=True)
    earlier = Conversation([question_about(1, "What is this?")], is_held_out=True, prefix=prefix)

    asked = follow_ups(conversations, earlier, "It shows a red tractor in the rain.")

    anew = [each for each in asked if len(each.messages) == 1]
    assert anew and all("the red tractor" in text_of(each.messages[0]) for each in anew)
    assert {(each.prefix.number, each.is_held_out) for each in asked} == {(3, True)}


@pytest.mark.parametrize("is_held_out", [False, True])
def test_a_long_answer_becomes_a_passage_on_its_own_side_of_the_split(conversations, is_held_out):
    earlier = Conversation([{"role": "user", "content": "Go on"}], is_held_out)
    asked = follow_ups(conversations, earlier, " ".join(["Rain fell."] * 60))
    assert {(len(each.messages), each.is_held_out) for each in asked} == {(1, is_held_out)}


def test_a_prompt_is_answered_greedily_only_once(conversations):
    greedy = [each.messages[0]["content"] for each in (next(conversations) for _ in range(2000)) if not each.is_repeat]
    plain = [text for text in greedy if re.fullmatch(r"[a-z ]+\?", text)]
    assert len(plain) == len(set(plain)) > 200
