"""An endless, varied stream of things to ask the target."""

import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count, cycle, islice
from random import Random

from draftline.chat.template import Message
from draftline.errors import SetupError
from draftline.training.data import phrasings
from draftline.training.data.chat_rows import Chat
from draftline.training.data.image_prefixes import ImagePrefix, ImagePrefixStore, question_about
from draftline.training.data.phrasings import phrase
from draftline.training.data.sources import PromptFile
from draftline.training.options import GenerationOptions

_FOLLOW_UP_SHARE = 0.2
_DESCRIPTION_SHARE = 0.45
"""Of the questions about a photo. Their answers are the longest."""
_THING = re.compile(r"\b(?:a|an) ((?:[a-z]+ )?[a-z]{3,})(?=[,.]| (?:is|with|in|on|and|that) )")
_QUESTIONS_IN_A_ROW = 4
"""Questions about one image prefix share its KV blocks if they run together."""
_PASSAGE_CHARACTERS = 500


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    is_held_out: bool
    prefix: ImagePrefix | None = None
    is_translation: bool = False
    chat: Chat | None = None
    """From the prompt file, where it is number `row`."""
    row: int = 0
    is_repeat: bool = False
    """Its greedy answer may be there already."""


class Conversations:
    """One worker's share of the prompts and image prefixes."""

    def __init__(self, options: GenerationOptions, prompts: PromptFile, worker: int, start: int) -> None:
        """`start` is how many prompts of the file an earlier run took."""
        self._options, self._prompts, self._worker = options, prompts, worker
        self.prompts_taken = start
        self._random = Random(f"{options.seed} worker {worker} from {start}")
        self._answered: deque[tuple[Conversation, str]] = deque(maxlen=64)
        self._passages: deque[str] = deque(maxlen=4)
        self._texts, self._questions = self._text_conversations(), self._image_conversations()
        self._has_prefixes = worker < options.scenes

    def __next__(self) -> Conversation:
        if self._answered and self._random.random() < _FOLLOW_UP_SHARE:
            return self._follow_up(*self._answered.pop())
        if self._has_prefixes and self._random.random() < self._options.image_share:
            return next(self._questions)
        return next(self._texts)

    def offer(self, conversation: Conversation, answer: str) -> None:
        """A later conversation may build on this answer."""
        if conversation.chat is None and len(conversation.messages) == 1 and answer.strip():
            self._answered.append((conversation, answer.strip()))

    def _follow_up(self, earlier: Conversation, answer: str) -> Conversation:
        """Answers supply what the inputs lack: other languages, more passages, and the things in a picture."""
        random, prefix = self._random, earlier.prefix
        if earlier.is_translation:
            return Conversation([_user(phrase(phrasings.INTO_ENGLISH, random, answer))], earlier.is_held_out)
        if prefix and (things := _THING.findall(answer)) and random.random() < 0.7:
            question = phrase(phrasings.ABOUT_A_THING, random, random.choice(things))
            return replace(earlier, messages=[question_about(prefix.images, question)])
        if not prefix and len(answer) >= _PASSAGE_CHARACTERS and random.random() < 0.5:
            return Conversation([_user(phrase(phrasings.AROUND_PASSAGES, random, answer))], earlier.is_held_out)
        turns = [{"role": "assistant", "content": answer}, _user(phrase(phrasings.FOLLOW_UPS, random))]
        return replace(earlier, messages=earlier.messages + turns)

    def _text_conversations(self) -> Iterator[Conversation]:
        workers, endless = self._options.workers, (row for _ in count() for row in enumerate(self._prompts))
        first = (self._worker + self.prompts_taken * workers) % self._prompts.count
        passed_over = 0
        for row, prompt in islice(endless, first, None, workers):
            is_first_pass = self.prompts_taken * workers < self._prompts.count
            self.prompts_taken += 1
            passed_over = passed_over + 1 if self._prompts.is_held_out(prompt) else 0
            if passed_over > self._prompts.count:
                raise SetupError(f"all prompts of worker {self._worker} are held out; add prompts, or lower --workers")
            if passed_over and not is_first_pass:
                continue
            if isinstance(prompt, Chat):
                yield self._recorded(prompt, row, is_repeat=not is_first_pass)
            elif passed_over:
                yield Conversation([_user(prompt)], is_held_out=True)
            elif self._random.random() < (0.6 if is_first_pass else 0.15):
                yield Conversation([_user(prompt)], is_held_out=False, is_repeat=not is_first_pass)
            else:
                yield self._task_around(prompt)

    def _recorded(self, chat: Chat, row: int, is_repeat: bool) -> Conversation:
        """A chat is real traffic, so no task is put around it. Later passes ask its earlier turns too."""
        if is_repeat:
            earlier = (request for request in chat.earlier_requests() if not self._prompts.is_held_out(request))
            chat = self._random.choice([chat, *earlier])
        return Conversation(chat.messages, self._prompts.is_held_out(chat), chat=chat, row=row, is_repeat=is_repeat)

    def _task_around(self, prompt: str) -> Conversation:
        random = self._random
        if random.random() < 0.08:
            sentence = max(prompt.split(". "), key=len)[:300]
            return Conversation([_user(phrase(phrasings.INTO_LANGUAGE, random, sentence))], False, is_translation=True)
        question, _, passage = prompt.partition("\n")
        if len(passage) < _PASSAGE_CHARACTERS:
            return Conversation([_user(phrase(phrasings.AROUND_PROMPTS, random, prompt))], False)
        self._passages.append(passage.strip())
        passages = list(self._passages)[-random.randint(1, 4) :]
        if random.random() < 0.3:  # As retrieval gives them: the one that answers stands among others.
            return Conversation([_user("\n".join([*random.sample(passages, len(passages)), question]))], False)
        return Conversation([_user(phrase(phrasings.AROUND_PASSAGES, random, "\n".join(passages[-2:])))], False)

    def _image_conversations(self) -> Iterator[Conversation]:
        store, random = ImagePrefixStore(self._options.folder), self._random
        numbers = list(range(self._worker, self._options.scenes, self._options.workers))
        random.shuffle(numbers)
        for prefix in map(store.read, cycle(numbers)):
            for _ in range(_QUESTIONS_IN_A_ROW):
                question = phrase(self._questions_about(prefix), random)
                yield Conversation([question_about(prefix.images, question)], prefix.is_held_out, prefix)

    def _questions_about(self, prefix: ImagePrefix) -> tuple[str, ...]:
        if prefix.images > 1:
            return phrasings.ABOUT_SEVERAL
        if prefix.is_graphic and self._random.random() < 0.75:
            return phrasings.ABOUT_GRAPHICS
        return phrasings.PHOTO_DESCRIPTIONS if self._random.random() < _DESCRIPTION_SHARE else phrasings.PHOTO_QUESTIONS


def _user(text: str) -> Message:
    return {"role": "user", "content": text}
