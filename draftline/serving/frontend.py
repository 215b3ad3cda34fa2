"""Takes requests as tensors, hands them to the engine, and has them answered. Runs with or without Triton."""

import json
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import copy_context
from typing import Any

from draftline.config import Settings
from draftline.engine.request import Request
from draftline.engine.sampling.chat_guides import chat_guide
from draftline.errors import InvalidRequest, Overloaded
from draftline.prompts.encoder import PromptEncoder, Stages
from draftline.prompts.text.tokenizer import ChatTokenizer
from draftline.serving.any_engine import AnyEngine
from draftline.serving.lanes import QUICK_THREADS, Lanes
from draftline.serving.model_info import model_info
from draftline.serving.output.answers import SequenceAnswer
from draftline.serving.output.cancellations import CancellationWatcher
from draftline.serving.output.job import Job
from draftline.serving.output.output_processor import OutputProcessor
from draftline.serving.protocol.channel import Cancelled, Channel
from draftline.serving.protocol.entries import Entry, Values, empty_answer, split_entries, strings
from draftline.serving.protocol.parsing import RequestParser
from draftline.serving.protocol.prompt_inputs import PromptReader
from draftline.serving.recorder import Recorder
from draftline.serving.text_queries import detokenize, tokenize

_QUERIES = frozenset({"tokenize", "detokenize", "return_model_info"})
_FEED_ID_LENGTHS = range(16, 65)


class Frontend:
    """Requests that come before `engine` has a result wait for it. `status` gives the answer to `return_status`."""

    def __init__(
        self,
        settings: Settings,
        stages: Stages | None = None,
        on_answer: Callable[[Job], None] | None = None,
        status: Callable[[], dict[str, Any]] | None = None,
        quick_threads: int = QUICK_THREADS,
    ) -> None:
        self.engine: Future[AnyEngine] = Future()
        self.encoder = PromptEncoder(settings, stages)
        self._settings = settings
        self._on_answer, self._status = on_answer, status
        self.tokenizer = ChatTokenizer(settings)
        self._model_info = model_info(settings, self.tokenizer)
        self._reader = PromptReader(settings)
        self._parser = RequestParser(settings, self.tokenizer)
        self._recorder = Recorder(settings) if settings.speculation.record_dir else None
        self._lanes = Lanes(quick_threads)
        self._lock = threading.Lock()
        self._jobs: set[Job] = set()
        self._output_processor = OutputProcessor(self._forget, self._jobs, max_feeds=settings.limits.max_queue_depth)
        self._cancellations = CancellationWatcher()
        self._unprepared = 0
        self._is_draining = False

    @property
    def requests_in_flight(self) -> int:
        return len(self._jobs)

    @property
    def unprepared_requests(self) -> int:
        """Those that have not reached the engine's queue yet."""
        return self._unprepared

    def handle(self, inputs: Values, channel: Channel, request_id: str = "") -> None:
        """Returns at once. The answer, or any error, goes to the channel."""
        try:
            entries = split_entries(inputs)
            if entries[0].scalar("stop"):
                self._cancel(request_id)
                channel.send(empty_answer(), is_last=True)
            elif entries[0].scalar("return_status"):
                channel.send({"status": strings(self._read_status())[None]}, is_last=True)
            elif not _QUERIES.isdisjoint(entries[0]) and any(map(entries[0].scalar, _QUERIES)):
                self._accept_query(entries, channel)
            elif "open_feed" in entries[0]:
                self._open_feed(entries[0], channel)
            else:
                self._accept(entries, channel, request_id)
        except Exception as error:
            channel.fail(error)

    def drain(self) -> None:
        """Refuses new requests from now on."""
        with self._lock:
            self._is_draining = True
            self._output_processor.close_feeds()

    def close(self) -> None:
        """Fails the requests in flight."""
        self.drain()
        self.engine.cancel()
        for job in list(self._jobs):
            job.abort(Overloaded("the server is stopping"))
        self._cancellations.close()
        self._output_processor.close()
        if self._recorder:
            self._recorder.close()
        self._lanes.close(cancel_waiting=True)
        if not self.engine.cancelled() and not self.engine.exception():
            self.engine.result().close()

    def _open_feed(self, entry: Entry, channel: Channel) -> None:
        if entry.scalar("single_response"):
            raise InvalidRequest("open_feed needs a decoupled model, such as orchestrator; this call is unary")
        if len(feed_id := entry.scalar("open_feed")) not in _FEED_ID_LENGTHS:
            raise InvalidRequest(f"open_feed must be a secret of 16 to 64 bytes, got {len(feed_id)}")
        with self._lock:
            self._refuse_if_draining()
            self._output_processor.open_feed(feed_id, channel)

    def _accept(self, entries: list[Entry], channel: Channel, request_id: str) -> None:
        job = Job(channel, request_id, entries[0].scalar("feed") or b"", len(entries), self._output_processor.wake)
        with self._lock:
            self._count_in()
            self._jobs.add(job)
            self._cancellations.add(job)
        self._lanes.of(entries).submit(copy_context().run, self._prepare, job, entries)

    def _accept_query(self, entries: list[Entry], channel: Channel) -> None:
        def respond(done: Future[Values]) -> None:
            with self._lock:
                self._unprepared -= 1
            try:
                channel.send(done.result(), is_last=True)
            except Exception as error:
                channel.fail(Overloaded("the server is stopping") if done.cancelled() else error)

        with self._lock:
            self._count_in()
        self._lanes.of(entries).submit(copy_context().run, self._answer_query, entries).add_done_callback(respond)

    def _answer_query(self, entries: list[Entry]) -> Values:
        engine = self.engine.result()
        if entries[0].scalar("tokenize"):
            return tokenize(entries, self._reader, self.encoder)
        if entries[0].scalar("detokenize"):
            return detokenize(entries, self.tokenizer, engine.vocab_size, self._settings.limits)
        sizes = {"max_context": engine.max_context, "vocab_size": engine.vocab_size}
        return {"model_info": strings(json.dumps(self._model_info | sizes))[None]}

    def _count_in(self) -> None:
        """With the lock held."""
        self._refuse_if_draining()
        if self._unprepared >= (depth := self._settings.limits.max_queue_depth):
            raise Overloaded(f"the queue is full: limits.max_queue_depth is {depth}; try again later")
        self._unprepared += 1

    def _prepare(self, job: Job, entries: list[Entry]) -> None:
        try:
            for index, entry in enumerate(entries):
                if not job.is_aborted:
                    self._start_entry(job, index, entry)
        except Exception as error:
            job.abort(error)
        finally:
            with self._lock:
                self._unprepared -= 1

    def _start_entry(self, job: Job, index: int, entry: Entry) -> None:
        engine = self.engine.result()
        if entry.scalar("use_draft_model"):
            engine = engine.draft_engine()
        controls = self._parser.controls(entry, engine.vocab_size, engine.max_context)
        delivery = self._parser.delivery(entry)
        given = self._reader.read(entry)
        prompt = self.encoder.encode(given, controls["cache_salt"])
        chat, options = self.tokenizer.chat, given.chat_options
        if delivery.is_parsed:
            controls["guide"] = chat_guide(chat, options, prompt.ids, controls["guide"])
        request, answers = Request(prompt, edits=given.edits, **controls), []
        for number in range(request.num_sequences):
            parser = chat.parser(options, prompt.ids) if delivery.is_parsed else None
            answers.append(SequenceAnswer(self.tokenizer, request, delivery, parser, index, number))
        if self._recorder:
            self._recorder.follow(given, answers[0])
        job.start(index, engine, answers)

    def _cancel(self, request_id: str) -> None:
        for job in list(self._jobs):
            if request_id and job.request_id == request_id:
                job.abort(Cancelled("the request was stopped by another with the same id"))

    def _forget(self, job: Job) -> None:
        self._jobs.discard(job)
        self._cancellations.remove(job)
        if self._on_answer and not job.is_aborted:
            self._on_answer(job)

    def _refuse_if_draining(self) -> None:
        if self._is_draining:
            raise Overloaded("the server is stopping")

    def _read_status(self) -> str:
        if not self._status:
            raise InvalidRequest("return_status is answered by the model orchestrator")
        self._refuse_if_draining()
        if not self.engine.done():
            raise Overloaded("the server is starting")
        if failure := self.engine.result().failure:
            raise Overloaded(f"the engine has stopped: {failure}")
        return json.dumps(self._status())
