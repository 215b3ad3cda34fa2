"""One worker: an engine, kept full of conversations, whose answers go to shards."""

import gc
import json
import math
import queue
import time
from dataclasses import asdict, dataclass, field, replace
from random import Random
from typing import Self

import numpy as np

from draftline.chat.options import parse_options
from draftline.chat.template import Message
from draftline.config import Settings
from draftline.engine.engine import Engine
from draftline.engine.output import Update
from draftline.engine.request import Request, Sampling
from draftline.errors import InvalidRequest, SetupError
from draftline.models.vision.families import find_family
from draftline.prompts.inputs import PromptInput
from draftline.prompts.preprocessor import Preprocessor
from draftline.prompts.prompt import NO_ID, Prompt
from draftline.prompts.text.tokenizer import ChatTokenizer
from draftline.textfiles import read_json
from draftline.training.data.chat_rows import Chat, parts_of
from draftline.training.data.conversations import Conversation, Conversations
from draftline.training.data.image_prefixes import FIRST_CHAT_PREFIX, ImagePrefixMaker, ImagePrefixStore, after_images
from draftline.training.data.shards import NO_PREFIX, Answer, Shards
from draftline.training.data.sources import PromptFile
from draftline.training.files import replacing
from draftline.training.options import GenerationOptions

_SAMPLED_SHARE, _TEMPERATURE = 0.3, 0.8
_BATCHES_IN_A_SHARD = 4
_MOST_REFUSALS_IN_A_ROW = 200
_LOOP_SPAN, _LOOP_ALLOWANCE = 10, 48


@dataclass
class Progress:
    """What a worker has on disk."""

    worker: int
    shards: int = 0
    answers: int = 0
    tokens: int = 0
    prompts_taken: int = 0
    seconds: float = 0.0

    @classmethod
    def load(cls, options: GenerationOptions, worker: int) -> Self:
        path = options.folder / f"worker-{worker}.json"
        return cls(**read_json(path)) if path.exists() else cls(worker)

    def save(self, options: GenerationOptions) -> None:
        with replacing(options.folder / f"worker-{self.worker}.json") as path:
            path.write_text(json.dumps(asdict(self)))

    def answers_left(self, options: GenerationOptions) -> float:
        share = len(range(self.worker, options.answers, options.workers)) if options.answers else math.inf
        return share - self.answers

    def is_done(self, options: GenerationOptions) -> bool:
        return self.answers_left(options) <= 0 or self.seconds >= (options.seconds or math.inf)


@dataclass
class _Job:
    conversation: Conversation
    request: Request
    finished: "queue.SimpleQueue[_Job | Exception]"
    tokens: list[int] = field(default_factory=list)

    def listen(self, update: Update | Exception) -> None:
        if isinstance(update, Exception):
            self.finished.put(update)
            return
        self.tokens += update.token_ids
        if update.finish_reason:
            self.finished.put(self)


def without_loop(tokens: list[int]) -> list[int]:
    """Cuts an answer once it has repeated itself for long enough to show a head what loops look like."""
    seen, repeats = set(), 0
    for end in range(_LOOP_SPAN, len(tokens) + 1):
        span = tuple(tokens[end - _LOOP_SPAN : end])
        repeats += span in seen
        if repeats > _LOOP_ALLOWANCE:
            return tokens[:end]
        seen.add(span)
    return tokens


class Worker:
    def __init__(self, settings: Settings, options: GenerationOptions, number: int, started: float) -> None:
        self._settings, self._options, self._number = settings, options, number
        self._progress = Progress.load(options, number)
        self._started = started - self._progress.seconds
        self._prompts, self._shards = PromptFile(options.prompts), Shards(options.folder)
        self._conversations = Conversations(options, self._prompts, number, self._progress.prompts_taken)
        self._random = Random(f"{options.seed} sampling {number} from {self._progress.answers}")
        self._tokenizer, self._preprocess = ChatTokenizer(settings), Preprocessor(settings)
        family = find_family(settings)
        self._placeholder_id = family.placeholder_id if family else NO_ID
        # Made before the engine takes the memory. A chat's images are encoded when its turn comes.
        has_chat_images = family and self._prompts.chats_with_images
        self._chat_prefixes = self._prefix_maker() if has_chat_images else None
        self._finished: queue.SimpleQueue[_Job | Exception] = queue.SimpleQueue()
        self._unsaved: list[Answer] = []
        self._saved_at = 0.0
        self._refusals, self._last_refusal = 0, ""

    def run(self) -> None:
        self._make_prefixes()
        with Engine(self._settings, tokenizer=self._tokenizer) as engine:
            self._say("the engine is ready")
            self._saved_at = self._elapsed()
            self._answer(engine)
        if self._refusals:
            self._say(
                f"left out {self._refusals:,} prompts that the target refused; the last one: {self._last_refusal}"
            )
        del engine, self._chat_prefixes
        gc.collect()  # A refused chat's traceback is a cycle that holds the engine, and training wants its memory.

    def _prefix_maker(self) -> ImagePrefixMaker:
        return ImagePrefixMaker(self._settings, self._options, self._prompts, self._placeholder_id)

    def _make_prefixes(self) -> None:
        options, store = self._options, ImagePrefixStore(self._options.folder)
        missing = [number for number in range(self._number, options.scenes, options.workers) if number not in store]
        if not missing:
            return
        maker = self._chat_prefixes or self._prefix_maker()
        for done, number in enumerate(missing):
            if done % 200 == 0:
                self._say(f"encoding images, {len(missing) - done} scenes to go")
            store.write(maker.make(number))
        self._say("the images are encoded")

    def _answer(self, engine: Engine) -> None:
        """Submits in waves, so that most rounds have no prefill."""
        batch_size, left = self._options.batch_size, self._progress.answers_left(self._options)
        running = 0
        while left or running:
            if left and running <= batch_size * 3 // 4:
                wave = [self._next_job(engine.max_context) for _ in range(int(min(batch_size - running, left)))]
                for job in wave:
                    engine.submit(job.request, job.listen)
                running, left = running + len(wave), left - len(wave)
            self._collect(self._finished.get())
            running -= 1
            if self._elapsed() >= (self._options.seconds or math.inf):
                left = 0
            if len(self._unsaved) == _BATCHES_IN_A_SHARD * batch_size or not (left or running):
                self._save()

    def _next_job(self, max_context: int) -> _Job:
        for _ in range(_MOST_REFUSALS_IN_A_ROW):
            conversation = next(self._conversations)
            try:
                conversation = self._with_own_prefix(conversation)
                prompt = self._prompt(conversation)
                if len(prompt) + 2 > max_context:
                    raise InvalidRequest(f"it takes {len(prompt)} tokens, and the context holds {max_context}")
            except InvalidRequest as error:
                self._refusals, self._last_refusal = self._refusals + 1, str(error)
                continue
            is_sampled = conversation.is_repeat or (
                not conversation.is_held_out and self._random.random() < _SAMPLED_SHARE
            )
            sampling = Sampling(_TEMPERATURE * is_sampled, seed=self._random.getrandbits(31))
            request = Request(prompt, self._options.max_answer_tokens, sampling=sampling)
            return _Job(conversation, request, self._finished)
        raise SetupError(
            f"the target refused {_MOST_REFUSALS_IN_A_ROW} prompts in a row; the last one: {self._last_refusal}"
        )

    def _with_own_prefix(self, conversation: Conversation) -> Conversation:
        if not (images := conversation.chat and conversation.chat.images):
            return conversation
        if self._chat_prefixes is None:
            raise InvalidRequest(f"it has images, and {self._settings.model} takes none")
        # A later pass may give the row to another worker, and no two may write one file.
        number = FIRST_CHAT_PREFIX + conversation.row * self._options.workers + self._number
        store = ImagePrefixStore(self._options.folder)
        if number not in store:
            given = self._input(conversation)
            store.write(self._chat_prefixes.of_chat(number, given, images, conversation.is_held_out))
        return replace(conversation, prefix=store.read(number))

    def _input(self, conversation: Conversation) -> PromptInput:
        chat = conversation.chat or Chat(conversation.messages)
        if chat.is_raw or not self._tokenizer.template:
            return PromptInput(text="\n".join(map(_plain_text, conversation.messages)))
        options = parse_options({"tools": chat.tools, "chat_template_kwargs": chat.variables}, self._settings.limits)
        return PromptInput(messages=json.dumps(conversation.messages), chat_options=options)

    def _prompt(self, conversation: Conversation) -> Prompt:
        ids = self._preprocess(self._input(conversation)).input_ids.numpy()
        if conversation.prefix is None:
            return Prompt(ids)
        start = conversation.prefix.start
        return replace(start, ids=np.append(start.ids, ids[after_images(ids, self._placeholder_id) :]))

    def _collect(self, job: _Job | Exception) -> None:
        if isinstance(job, Exception):
            raise job
        conversation, prompt = job.conversation, job.request.prompt
        tokens = job.tokens if conversation.is_held_out else without_loop(job.tokens)
        if len(tokens) < self._options.max_answer_tokens:
            self._conversations.offer(conversation, self._tokenizer.decode(tokens))
        ids = np.append(prompt.ids, np.array(tokens, dtype=np.int32))
        prefix = conversation.prefix.number if conversation.prefix else NO_PREFIX
        self._unsaved.append(Answer(ids, len(prompt), prefix, conversation.is_held_out))

    def _save(self) -> None:
        progress, answers = self._progress, self._unsaved
        self._shards.write(f"{self._number}-{progress.shards:05}", answers)
        tokens = sum(len(answer.ids) - answer.prompt_length for answer in answers)
        progress.shards += 1
        progress.answers += len(answers)
        progress.tokens += tokens
        progress.prompts_taken, progress.seconds = self._conversations.prompts_taken, self._elapsed()
        progress.save(self._options)
        rate = tokens / max(progress.seconds - self._saved_at, 1e-6)
        self._say(f"{progress.answers:,} answers, {progress.tokens:,} tokens, {rate:,.0f} tokens/s")
        self._unsaved, self._saved_at = [], progress.seconds

    def _elapsed(self) -> float:
        return time.time() - self._started

    def _say(self, news: str) -> None:
        print(f"generating {self._elapsed():5.0f} s, worker {self._number}: {news}", flush=True)


def _plain_text(message: Message) -> str:
    return "".join(part["text"] if part["type"] == "text" else "<image>\n" for part in parts_of(message))
