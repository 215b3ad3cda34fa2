"""One request from its arrival to its last response."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator

from draftline.engine.output import Listener, Update
from draftline.logs import access_log
from draftline.serving.any_engine import AnyEngine, AnyTicket
from draftline.serving.monitoring.requests import current_request
from draftline.serving.output.answers import SequenceAnswer
from draftline.serving.output.feeds import Feeds
from draftline.serving.protocol.channel import Channel
from draftline.serving.protocol.entries import Values
from draftline.serving.protocol.outputs import pack


class Job:
    """Any thread may `start` or `abort` it. Only the output processor calls the methods that send.

    It holds the request's shared memory, so once over it must be part of no reference cycle.
    """

    def __init__(
        self,
        channel: Channel,
        request_id: str,
        feed_id: bytes,
        entry_count: int,
        wake: Callable[["Job", BaseException | None], None],
    ) -> None:
        self.channel = channel
        self.request_id = request_id
        self.feed_id = feed_id if request_id and entry_count == 1 else b""
        """Empty once the tokens take the request's own call."""
        self.arrival_ns = time.monotonic_ns()
        self.is_over = self.is_aborted = self._is_read_as_it_comes = self._has_begun = False
        self.entries: list[list[SequenceAnswer]] = [[] for _ in range(entry_count)]
        self._record = current_request.get()
        self._wake = wake
        self._inboxes: list[deque[Update]] = [deque() for _ in range(entry_count)]
        self._unfinished_entries = entry_count
        self._tickets: dict[int, AnyTicket] = {}
        # The engine may report on an entry before `submit` has returned its ticket.
        self._tickets_lock = threading.Lock()

    @property
    def is_flowing(self) -> bool:
        """Whether its tokens have begun to come, and cannot wait for the answer's end."""
        return self._is_read_as_it_comes and self._has_begun

    @property
    def has_news(self) -> bool:
        return any(self._inboxes)

    def start(self, entry: int, engine: AnyEngine, answers: list[SequenceAnswer]) -> None:
        self.entries[entry], request, delivery = answers, answers[0].request, answers[0].delivery
        if not answers[0].is_plain_stream:
            self.feed_id = b""
        is_read_as_it_comes = delivery.stream or bool(delivery.stop_words)
        with self._tickets_lock:
            self._is_read_as_it_comes |= is_read_as_it_comes
            if not self.is_aborted:
                self._tickets[entry] = engine.submit(request, self._listener(entry, is_read_as_it_comes))

    def abort(self, error: BaseException) -> None:
        """The error is handed on and not kept, since its traceback may lead back here."""
        self.is_aborted = True
        self._wake(self, error)

    def fail(self, error: BaseException) -> None:
        for ticket in self._end():
            ticket.cancel()
        self.channel.fail(error)

    def respond(self, feeds: Feeds) -> Values | None:
        """Sends whatever is due, except the last response, which it returns for `send_last`.

        The request's own call carries the whole answer, previewed or not.
        """
        if self.is_aborted:
            return None
        responses = [grid for entry, inbox in enumerate(self._inboxes) if inbox for grid in self._read(entry)]
        if not responses:
            return None
        if self._unfinished_entries and self.feed_id in feeds:
            feeds.add(self.feed_id, self.request_id, self.entries[0][0].preview())
            return None
        self.feed_id = b""
        is_labelled = len(self.entries) > 1 or len(self.entries[0]) > 1
        for count, grid in enumerate(responses, start=1):
            outputs = pack(grid, self.channel.wanted, is_labelled, self.arrival_ns)
            if not self._unfinished_entries and count == len(responses):
                self._end()
                return outputs
            self.channel.send(outputs, is_last=False)
        return None

    def send_last(self, outputs: Values) -> None:
        try:
            if self._record:
                self._note_figures(self._record.figures)
            self.channel.send(outputs, is_last=True)
        except Exception as error:
            self.is_aborted = True
            self.channel.fail(error)

    def _note_figures(self, figures: dict[str, float]) -> None:
        figures["queue_seconds"] = max(self.entries[0][0].usage.first_scheduled_ns - self.arrival_ns, 0) / 1e9
        if access_log.isEnabledFor(logging.INFO):
            figures["prompt_tokens"] = sum(len(entry[0].request.prompt) for entry in self.entries)
            figures["generated_tokens"] = sum(answer.token_count for entry in self.entries for answer in entry)

    def _end(self) -> list[AnyTicket]:
        """Gives up the tickets, whose listeners lead back here."""
        self.is_over = True
        with self._tickets_lock:
            tickets, self._tickets = self._tickets, {}
        return list(tickets.values())

    def _listener(self, entry: int, awaits_first_token: bool) -> Listener:
        enqueue = self._inboxes[entry].append

        def listen(event: Update | Exception) -> None:
            nonlocal awaits_first_token
            if not isinstance(event, Update):
                self.abort(event)
                return
            enqueue(event)
            if awaits_first_token or event.finish_reason:
                awaits_first_token = awaits_first_token and not event.token_ids
                self._wake(self, None)

        return listen

    def _read(self, entry: int) -> Iterator[list[list[SequenceAnswer]]]:
        """Yields the sequences of each response that the entry's new updates make due."""
        answers = self.entries[entry]
        changed = self._absorb(entry)
        is_finished = bool(changed) and all(answer.finish_reason for answer in answers)
        self._unfinished_entries -= is_finished
        if self.entries[0][0].delivery.single_response:  # Entry 0 speaks for the batch.
            if is_finished and not self._unfinished_entries:
                yield self.entries
        elif answers[0].request.beam_width > 1:
            if is_finished:
                yield [answers]
        else:
            for answer in changed:
                if answer.finish_reason or (answer.delivery.stream and answer.has_new_tokens):
                    yield [[answer]]

    def _absorb(self, entry: int) -> list[SequenceAnswer]:
        inbox, answers, changed = self._inboxes[entry], self.entries[entry], []
        updates = [inbox.popleft() for _ in range(len(inbox))]
        self._has_begun = True
        for answer in answers:
            own = updates if len(answers) == 1 else [u for u in updates if u.sequence_index == answer.index]
            if own and not answer.finish_reason:
                if answer.absorb(own):
                    with self._tickets_lock:
                        self._tickets[entry].stop(answer.index)
                changed.append(answer)
        return changed
