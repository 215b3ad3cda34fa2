"""Carries the loop's orders to `target_model` or `draft_model`, in order."""

import ctypes
import os
import threading
from collections.abc import Callable
from typing import Any

from draftline.errors import DraftlineError
from draftline.serving import bls
from draftline.serving.split.messages import LISTENING, Order, pack, unpack

_write = ctypes.PyDLL(None).write  # Keeps the GIL, as the rest of a launch does.


class Calls:
    """A BLS call can take longer than a round. So while the loop is busy one call stays open, and the callee reads
    further orders from a pipe. For one thread at a time."""

    def __init__(self, model: str, on_failure: Callable[[Exception], None]) -> None:
        """`on_failure` must stop the server: the GPU waits for ever for an order that was lost."""
        self._model, self._on_failure = model, on_failure
        self._orders, self._replies = os.pipe(), os.pipe()
        self._open_call: threading.Thread | None = None

    def ask(self, order: Order) -> Any:
        """In a call of its own."""
        self.hang_up()
        return self._send(order)

    def post(self, order: Order) -> None:
        """Once this returns, the callee obeys without any more help from this process."""
        if not self._open_call:
            paths = [f"/proc/{os.getpid()}/fd/{end}" for end in (self._orders[0], self._replies[1])]
            opening = order._replace(method="listen", argument=paths)
            self._open_call = threading.Thread(target=self._keep_open, args=[opening], daemon=True)
            self._open_call.start()
            if os.read(self._replies[0], 1) != LISTENING:
                raise DraftlineError(f"{self._model} takes no more calls")
        self._write_line(pack(order).tobytes())

    def hang_up(self) -> None:
        """Returns once the callee has queued all that was posted."""
        if self._open_call:
            self._write_line(b"")
            self._open_call.join()
            self._open_call = None

    def _keep_open(self, order: Order) -> None:
        try:
            self._send(order)
        except Exception as error:
            self._on_failure(error)
            os.write(self._replies[1], b"!")

    def _write_line(self, line: bytes) -> None:
        if _write(self._orders[1], line + b"\n", len(line) + 1) <= len(line):
            raise DraftlineError(f"cannot pass an order to {self._model}")

    def _send(self, order: Order) -> Any:
        return unpack(bls.call(self._model, {"control": pack(order)}, ["reply"])["reply"])
