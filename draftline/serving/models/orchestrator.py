"""`orchestrator`."""

import os
import sys
from dataclasses import asdict
from typing import Any

import torch

from draftline.config import Settings
from draftline.devices import cache_dtype_name, target_device
from draftline.engine.engine import Engine
from draftline.serving.link.connection import address_under
from draftline.serving.link.server import EngineServer
from draftline.serving.model_info import log_unused_defaults
from draftline.serving.models.front_door import FrontDoorModel
from draftline.serving.monitoring.calls import RecordedChannel
from draftline.serving.monitoring.engine_metrics import EngineMetrics
from draftline.serving.monitoring.load import LoadLog
from draftline.serving.monitoring.origins import log_origins
from draftline.serving.relay import RelayedChannel, is_relayed
from draftline.serving.split.placement import SplitPlacement

_SECONDS_FOR_THE_GIL = 0.002
"""Longer than the loop's turn, and about the round that it leaves queued. Python's own is 5 ms."""


class OrchestratorModel(FrontDoorModel):
    ready_notice, drained_notice = "ready", "drained"
    warms_tower = True

    def load(self, settings: Settings) -> None:
        sys.setswitchinterval(_SECONDS_FOR_THE_GIL)
        self._metrics, self._load_log = EngineMetrics(), LoadLog(settings.server.load_log_seconds)
        self._colocated_engine = Engine(settings) if settings.colocate else None
        self._server: EngineServer | None = None
        if target_device(settings).type == "cpu":
            # For every thread but the loop's, which has its team by now. With a second team in the process,
            # OpenMP's threads sleep between operations, and decoding takes a third longer.
            torch.set_num_threads(1)
        log_unused_defaults(settings)
        self.open_door(settings, self._status)

    def channel_for(self, request: Any) -> RecordedChannel:
        return (RelayedChannel if is_relayed(request) else RecordedChannel)(request, self.counts)

    def finalize(self) -> None:
        super().finalize()
        if self._server:
            self._server.close()

    def reach_engine(self) -> Engine:
        if not (engine := self._colocated_engine):
            placement = SplitPlacement.connect(self.settings, self.report_failure)
            engine = Engine(self.settings, placement, self.frontend.tokenizer)
        log_origins(self.settings, engine.parts.choice)
        self._engine, self._server = engine, EngineServer(engine, address_under(os.getppid()))
        self.notices.post("built")
        return engine

    def _status(self) -> dict[str, Any]:
        assert self._server
        engine = self._engine
        sizes = {name: getattr(engine, name) for name in ("vocab_size", "hidden_size", "max_context")}
        served = {"model": self.settings.model, "draft": self.settings.draft}
        served["kv_cache_dtype"] = cache_dtype_name(engine.parts.state.device, self.settings)
        requests = self.frontend.requests_in_flight + self._server.requests_in_flight
        return served | sizes | {"exact": engine.parts.exactness.holds, "requests": requests} | asdict(engine.stats())

    def check(self) -> bool:
        assert self._server
        engine = self._engine
        if engine.failure:
            self.report_failure(engine.failure)
            return False
        if engine.turn_seconds > (limit := self.settings.server.hang_seconds):
            self.notices.post("failed", f"a round has hung for {limit:g} s (server.hang_seconds)")
            return False
        stats, unprepared = engine.stats(), self.frontend.unprepared_requests + self._server.unprepared_requests
        self._metrics.publish(stats, unprepared, self.latencies.take() + self._server.latencies.take())
        self._load_log.note(stats, unprepared)
        return True
