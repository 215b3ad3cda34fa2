"""One life of the server: tritonserver, its models' processes and the gateway."""

import shutil
import socket
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from draftline.config import Settings
from draftline.launch.command import child_environment, lay_out_repository, triton_command
from draftline.launch.installation import find_triton
from draftline.launch.metrics import ServerMetrics
from draftline.launch.output import Output
from draftline.launch.process import ProcessGroup
from draftline.launch.shared_memory import Regions
from draftline.launch.watch import Watch
from draftline.serving.environment import NOTICES_VARIABLE, Notice, Notices


class Instance:
    def __init__(self, settings: Settings, metrics: ServerMetrics) -> None:
        self._settings = settings
        self._metrics = metrics
        self._scratch = Path(tempfile.mkdtemp(prefix="draftline-"))
        self._regions = Regions()
        self._notices = Notices(self._scratch)
        self._groups: dict[str, ProcessGroup] = {}
        self._watch = Watch(settings.server.hang_seconds)

    def start(self) -> None:
        settings = self._settings
        triton = find_triton(settings, self._scratch)
        repository = lay_out_repository(settings, self._scratch / "models")
        environment = (
            child_environment(settings, triton) | self._metrics.environment | {NOTICES_VARIABLE: str(self._scratch)}
        )
        commands = {
            "tritonserver": triton_command(
                settings, triton, repository, self._regions.prefix, self._metrics.triton_port
            )
        }
        if settings.server.openai_port:
            commands["the OpenAI gateway"] = [sys.executable, "-m", "draftline.gateway"]
        for name, command in commands.items():
            output = Output(settings.server, self._notices)
            self._groups[name] = ProcessGroup(command, environment, output.show, self._regions.lock)

    def phases(self) -> dict[str, Callable[[], bool]]:
        """Those of the start, in order, each with the test of its end."""
        phases: dict[str, Callable[[], bool]] = {}
        if self._settings.colocate:
            phases["loading the models and building the engine"] = self._has_loaded
        else:
            phases["loading the models"] = self._has_loaded
            phases["building the engine"] = partial(self._has_notice, "built")
        phases["warming up the prompt stages"] = partial(self._has_notice, "ready")
        if port := self._settings.server.openai_port:
            phases["connecting the gateway"] = lambda: self._has_notice("connected") and self._listens(port)
        return phases

    def watch_models(self) -> None:
        """From now on, the end of any model's process is a fault. Triton itself would not notice."""
        self._watch.add({name: group.leader for name, group in self._groups.items()})

    def fault(self) -> str | None:
        if (failure := self._notices.read("failed")) is not None:
            return failure
        for name, group in self._groups.items():
            if group.exit_status is not None:
                return f"{name} ended with status {group.exit_status}; its last words are above"
        return self._watch.check()

    def begin_draining(self) -> None:
        """Triton's own shutdown would cut the calls between models that running requests still need."""
        self._notices.post("draining")

    def is_drained(self) -> bool:
        has_frontend = bool(self._settings.server.openai_port)
        return self._has_notice("drained") and (not has_frontend or self._has_notice("frontend_drained"))

    def terminate(self) -> None:
        for group in self._groups.values():
            group.terminate()

    def has_ended(self) -> bool:
        return all(group.exit_status is not None for group in self._groups.values())

    def kill(self) -> None:
        """Leaves no process, shared memory or file behind."""
        for group in self._groups.values():
            group.kill()
        self._watch.close()
        self._regions.remove()
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _has_loaded(self) -> bool:
        server = self._settings.server
        if not (self._listens(server.grpc_port) and self._listens(server.http_port)):
            return False
        self._notices.post("listening")  # The orchestrator waits for this to call other models.
        return True

    def _has_notice(self, notice: Notice) -> bool:
        return self._notices.read(notice) is not None

    def _listens(self, port: int) -> bool:
        host = self._settings.server.address(port).rpartition(":")[0]
        try:
            socket.create_connection((host, port), timeout=1).close()
        except OSError:
            return False
        return True
