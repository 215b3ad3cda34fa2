"""What `orchestrator` and `frontend` share: each takes requests, has an engine run them, and answers."""

import gc
import threading
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

from draftline.config import Settings
from draftline.serving.any_engine import AnyEngine
from draftline.serving.environment import Notice
from draftline.serving.frontend import Frontend
from draftline.serving.lanes import QUICK_THREADS
from draftline.serving.models.base import ChannelModel
from draftline.serving.monitoring.calls import RecordedChannel
from draftline.serving.monitoring.latencies import Latencies
from draftline.serving.monitoring.requests import RequestRecord, current_request
from draftline.serving.protocol.wire import read_tensors, refuse_parameters
from draftline.serving.stages.remote import RemoteStages
from draftline.serving.stages.warm_up import warm_up, warm_up_tower

SECONDS_BETWEEN_READY_POLLS = 0.02
_SECONDS_BETWEEN_CHECKS = 0.2
_HOUSEKEEPING = frozenset({"stop", "return_status", "open_feed"})


class FrontDoorModel(ChannelModel):
    layer = "triton"
    batches_counts = True
    ready_notice: Notice
    drained_notice: Notice
    quick_threads = QUICK_THREADS
    warms_tower = False

    def open_door(self, settings: Settings, status: Callable[[], dict[str, Any]] | None = None) -> None:
        """The last step of `load`."""
        self.latencies = Latencies()
        self.frontend = Frontend(
            settings, RemoteStages(settings).stages(), self.latencies.note, status, self.quick_threads
        )
        self._was_called = False
        self.stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="monitor", daemon=True)
        self._thread.start()

    def accept(self, request: Any, channel: RecordedChannel) -> None:
        self._was_called = True
        refuse_parameters(channel.parameters)
        inputs = read_tensors(request.inputs())
        if not _HOUSEKEEPING.isdisjoint(inputs):
            channel.record.is_housekeeping = any(any(inputs[name].flat) for name in _HOUSEKEEPING.intersection(inputs))
        self.frontend.handle(inputs, channel, request.request_id())

    def is_ready(self) -> bool:
        """Newer releases of Triton ask this."""
        self._was_called = True
        engine = self.frontend.engine
        return engine.done() and not engine.exception() and not engine.result().failure

    def finalize(self) -> None:
        self.stopping.set()
        self._thread.join()
        self.frontend.close()
        super().finalize()

    @abstractmethod
    def reach_engine(self) -> AnyEngine | None:
        """None if the server stops first."""

    @abstractmethod
    def check(self) -> bool:
        """Called five times a second, until it returns false."""

    def _run(self) -> None:
        try:
            # Triton refuses calls between models until it serves, and a call while this model loads can crash it.
            while not self._was_called and self.notices.read("listening") is None:
                if self.stopping.wait(SECONDS_BETWEEN_READY_POLLS):
                    return
            if not (engine := self.reach_engine()):
                return
            current_request.set(RequestRecord(self.counts, "warm-up"))  # The stages then take its calls for inner ones.
            warm_up(self.frontend.encoder, self.settings, self.frontend.tokenizer, engine.hidden_size)
            if self.warms_tower:
                warm_up_tower(self.frontend.encoder, self.settings)
        except Exception as error:
            self.report_failure(error)
            self.frontend.engine.set_exception(error)
            return
        gc.freeze()  # A full collection would walk all of torch and transformers, with every stream stopped.
        gc.collect()  # Python spaces full collections by what the last one kept, which is now next to nothing.
        self.frontend.engine.set_result(engine)
        self.notices.post(self.ready_notice)
        while not self.stopping.wait(_SECONDS_BETWEEN_CHECKS) and self.check():
            self._publish_and_drain()

    def _publish_and_drain(self) -> None:
        self.counts.publish()
        if self.notices.read("draining") is not None:
            self.frontend.drain()
            if not self.frontend.requests_in_flight:
                self.notices.post(self.drained_notice)
