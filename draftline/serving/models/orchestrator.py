"""`orchestrator`."""

import gc
import sys
import threading
from typing import Any

import torch

from draftline.config import Settings
from draftline.devices import target_device
from draftline.engine.engine import Engine
from draftline.serving.frontend import Frontend
from draftline.serving.model_info import log_unused_defaults
from draftline.serving.models.base import ChannelModel
from draftline.serving.monitoring.calls import RecordedChannel
from draftline.serving.monitoring.engine_metrics import EngineMetrics
from draftline.serving.monitoring.load import LoadLog
from draftline.serving.monitoring.origins import log_origins
from draftline.serving.monitoring.requests import RequestRecord, current_request
from draftline.serving.protocol.wire import read_tensors, refuse_parameters
from draftline.serving.relay import RelayedChannel, is_relayed
from draftline.serving.remote_stages import RemoteStages
from draftline.serving.split.placement import SplitPlacement
from draftline.serving.warm_up import warm_up

_SECONDS_BETWEEN_CHECKS = 0.2
_SECONDS_BETWEEN_READY_POLLS = 0.02
_SECONDS_FOR_THE_GIL = 0.002
"""Longer than the loop's turn, and about the round that it leaves queued. Python's own is 5 ms."""
_HOUSEKEEPING = frozenset({"stop", "return_status", "open_feed"})


class OrchestratorModel(ChannelModel):
    layer = "triton"
    batches_counts = True

    def load(self, settings: Settings) -> None:
        sys.setswitchinterval(_SECONDS_FOR_THE_GIL)
        self._metrics = EngineMetrics()
        colocated_engine = Engine(settings) if settings.colocate else None
        if target_device(settings).type == "cpu":
            # For every thread but the loop's, which has its team by now. With a second team in the process,
            # OpenMP's threads sleep between operations, and decoding takes a third longer.
            torch.set_num_threads(1)
        self._frontend = Frontend(settings, RemoteStages(settings).stages(), self._metrics.note)
        log_unused_defaults(settings)
        self._was_called = False
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, args=[colocated_engine], name="monitor", daemon=True)
        self._thread.start()

    def channel_for(self, request: Any) -> RecordedChannel:
        return (RelayedChannel if is_relayed(request) else RecordedChannel)(request, self.counts)

    def accept(self, request: Any, channel: RecordedChannel) -> None:
        self._was_called = True
        refuse_parameters(channel.parameters)
        inputs = read_tensors(request.inputs())
        if not _HOUSEKEEPING.isdisjoint(inputs):
            channel.record.is_housekeeping = any(any(inputs[name].flat) for name in _HOUSEKEEPING.intersection(inputs))
        self._frontend.handle(inputs, channel, request.request_id())

    def is_ready(self) -> bool:
        """Newer releases of Triton ask this."""
        self._was_called = True
        engine = self._frontend.engine
        return engine.done() and not engine.exception() and not engine.result().failure

    def finalize(self) -> None:
        self._stopping.set()
        self._thread.join()
        self._frontend.close()
        super().finalize()

    def _run(self, engine: Engine | None) -> None:
        try:
            # Triton refuses calls between models until it serves, and a call while this model loads can crash it.
            while not self._was_called and self.notices.read("listening") is None:
                if self._stopping.wait(_SECONDS_BETWEEN_READY_POLLS):
                    return
            if engine is None:
                placement = SplitPlacement.connect(self.settings, self.report_failure)
                engine = Engine(self.settings, placement, self._frontend.tokenizer)
            log_origins(self.settings, engine.parts.choice)
            self.notices.post("built")
            self._warm_up(engine)
        except Exception as error:
            self.report_failure(error)
            self._frontend.engine.set_exception(error)
            return
        gc.freeze()  # A full collection would walk all of torch and transformers, with the loop stopped.
        gc.collect()  # Python spaces full collections by what the last one kept, which is now next to nothing.
        self._frontend.engine.set_result(engine)
        self.notices.post("ready")
        self._watch(engine)

    def _warm_up(self, engine: Engine) -> None:
        current_request.set(RequestRecord(self.counts, "warm-up"))  # The stages then take its calls for inner ones.
        warm_up(self._frontend.encoder, self.settings, engine.tokenizer, engine.hidden_size)

    def _watch(self, engine: Engine) -> None:
        load_log = LoadLog(self.settings.server.load_log_seconds)
        while not self._stopping.wait(_SECONDS_BETWEEN_CHECKS):
            self.counts.publish()
            if engine.failure:
                self.report_failure(engine.failure)
                return
            if engine.turn_seconds > (limit := self.settings.server.hang_seconds):
                self.notices.post("failed", f"a round has hung for {limit:g} s (server.hang_seconds)")
                return
            if self.notices.read("draining") is not None:
                self._frontend.drain()
                if not self._frontend.requests_in_flight:
                    self.notices.post("drained")
            stats, unprepared = engine.stats(), self._frontend.unprepared_requests
            self._metrics.publish(stats, unprepared)
            load_log.note(stats, unprepared)
