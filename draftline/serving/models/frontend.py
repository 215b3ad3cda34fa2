"""`frontend`."""

import os
from contextlib import suppress

from draftline.config import Settings
from draftline.serving.link.client import EngineClient
from draftline.serving.link.connection import address_under
from draftline.serving.models.front_door import SECONDS_BETWEEN_READY_POLLS, FrontDoorModel


class FrontendModel(FrontDoorModel):
    ready_notice, drained_notice = "frontend_ready", "frontend_drained"
    quick_threads = 3
    """More would take the GIL from the streams that are running, and a crowd's would stutter."""

    def load(self, settings: Settings) -> None:
        self.open_door(settings)

    def reach_engine(self) -> EngineClient | None:
        while not self.stopping.wait(SECONDS_BETWEEN_READY_POLLS):
            with suppress(ConnectionRefusedError):  # The orchestrator listens once it has an engine.
                self._engine = EngineClient(address_under(os.getppid()))
                return self._engine
        return None

    def check(self) -> bool:
        if self._engine.failure and not self.stopping.wait(1):  # If the orchestrator died, the launcher says so first.
            self.notices.post("failed", "the frontend has lost its link to the orchestrator")
            return False
        self._engine.report(self.frontend.unprepared_requests, self.latencies.take())
        return True
