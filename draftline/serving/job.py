"""One request from its arrival to its last response."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator

from draftline.engine.engine import Engine, Ticket
from draftline.engine.output import Listener, Update
from draftline.engine.request import Request
from draftline.prompts.text.tokenizer import ChatTokenizer
from draftline.serving.answers import Delivery, SequenceAnswer
from draftline.serving.protocol.channel import Channel
from draftline.serving.protocol.outputs import pack


class Job:
    """Any thread may `start` or `abort` it. Only the responder's thread calls `respond` and `fail`, and so sends.

    It holds the request's shared memory, so once over it must be part of no reference cycle.
    """

    def __init__(
        self, channel: Channel, request_id: str, row_count: int, wake: Callable[["Job", BaseException | None], None]
    ) -> None:
        self.channel = channel
        self.request_id = request_id
        self.arrival_ns = time.monotonic_ns()
        self.is_over = self.is_aborted = self._is_read_as_it_comes = False
        self.rows: list[list[SequenceAnswer]] = [[] for _ in range(row_count)]
        self._wake = wake
        self._inboxes: list[deque[Update]] = [deque() for _ in range(row_count)]
        self._unfinished_rows = row_count
        self._tickets: dict[int, Ticket] = {}
        # The engine may report on a row before `submit` has returned its ticket.
        self._tickets_lock = threading.Lock()

    @property
    def has_news(self) -> bool:
        """Whether there are tokens that cannot wait for the answer's end."""
        return self._is_read_as_it_comes and any(self._inboxes)

    def start(self, row: int, engine: Engine, request: Request, delivery: Delivery, tokenizer: ChatTokenizer) -> None:
        indices = range(request.num_sequences)
        self.rows[row] = [SequenceAnswer(tokenizer, request, delivery, row, index) for index in indices]
        with self._tickets_lock:
            self._is_read_as_it_comes |= delivery.stream or bool(delivery.stop_words)
            if not self.is_aborted:
                self._tickets[row] = engine.submit(request, self._listener(row, delivery.stream))

    def abort(self, error: BaseException) -> None:
        """The error is handed on and not kept, since its traceback may lead back here."""
        self.is_aborted = True
        self._wake(self, error)

    def fail(self, error: BaseException) -> None:
        for ticket in self._end():
            ticket.cancel()
        self.channel.fail(error)

    def respond(self) -> None:
        """Sends whatever is due."""
        if self.is_aborted:
            return
        responses = [grid for row, inbox in enumerate(self._inboxes) if inbox for grid in self._read(row)]
        for count, grid in enumerate(responses, start=1):
            is_last = not self._unfinished_rows and count == len(responses)
            is_labelled = len(self.rows) > 1 or len(self.rows[0]) > 1
            self.channel.send(pack(grid, self.channel.wanted, is_labelled, self.arrival_ns), is_last)
            if is_last:
                self._end()

    def _end(self) -> list[Ticket]:
        """Gives up the tickets, whose listeners lead back here."""
        self.is_over = True
        with self._tickets_lock:
            tickets, self._tickets = self._tickets, {}
        return list(tickets.values())

    def _listener(self, row: int, stream: bool) -> Listener:
        enqueue = self._inboxes[row].append
        awaits_first_token = stream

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

    def _read(self, row: int) -> Iterator[list[list[SequenceAnswer]]]:
        """Yields the sequences of each response that the row's new updates make due."""
        answers = self.rows[row]
        changed = list(self._absorb(row))
        is_finished = bool(changed) and all(answer.finish_reason for answer in answers)
        self._unfinished_rows -= is_finished
        if self.rows[0][0].delivery.single_response:  # Row 0 speaks for the batch.
            if is_finished and not self._unfinished_rows:
                yield self.rows
        elif answers[0].request.beam_width > 1:
            if is_finished:
                yield [answers]
        else:
            for answer in changed:
                if answer.finish_reason or (answer.delivery.stream and answer.has_new_tokens):
                    yield [[answer]]

    def _absorb(self, row: int) -> Iterator[SequenceAnswer]:
        inbox, answers = self._inboxes[row], self.rows[row]
        updates = [inbox.popleft() for _ in range(len(inbox))]
        for answer in answers:
            own = updates if len(answers) == 1 else [u for u in updates if u.sequence_index == answer.index]
            if own and not answer.finish_reason:
                if answer.absorb(own):
                    with self._tickets_lock:
                        self._tickets[row].stop(answer.index)
                yield answer
