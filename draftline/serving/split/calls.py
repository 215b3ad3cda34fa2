"""Carries the loop's orders to `target_model` or `draft_model`, in order."""

import threading
from collections.abc import Callable
from queue import Queue
from typing import Any

from draftline.serving import bls
from draftline.serving.split.messages import Order, pack, unpack


class Calls:
    """A BLS call can take longer than a round. So the loop may only post an order, and a thread sends all that has
    been posted in one call."""

    def __init__(self, model: str, on_failure: Callable[[Exception], None]) -> None:
        """`on_failure` must stop the server: the GPU waits for ever for an order that was lost."""
        self._model, self._on_failure = model, on_failure
        self._posted: Queue[Order] = Queue()
        threading.Thread(target=self._run, name=f"calls-to-{model}", daemon=True).start()

    def post(self, order: Order) -> None:
        self._posted.put(order)

    def ask(self, order: Order) -> Any:
        """Waits for the answer."""
        self._posted.join()
        return self._send([order])[0]

    def _run(self) -> None:
        while True:
            orders = [self._posted.get()]
            orders += [self._posted.get() for _ in range(self._posted.qsize())]
            try:
                self._send(orders)
            except Exception as error:
                self._on_failure(error)
            for _ in orders:
                self._posted.task_done()

    def _send(self, orders: list[Order]) -> list[Any]:
        return unpack(bls.call(self._model, {"control": pack(orders)}, ["reply"])["reply"])
