"""One life of the server: tritonserver, its models' processes and the gateway."""

import shutil
import socket
import sys
import tempfile
from pathlib import Path

from draftline.config import Settings
from draftline.launch.command import child_environment, lay_out_repository, triton_command
from draftline.launch.installation import find_triton
from draftline.launch.process import ProcessGroup
from draftline.launch.shared_memory import Regions
from draftline.launch.watch import Watch
from draftline.serving.environment import NOTICES_VARIABLE, Notice, Notices

# What Triton says on every host without a GPU, and the hub's client in every process that finds its files cached.
_NOISE = (
    "Fetching ",
    "CUDA driver version is insufficient",
    "CudaDriverHelper has not been initialized",
    "Cannot get CUDA device count",
    "no pinned memory pool",
    "Forcing CPU only input tensors",
)


class Instance:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._scratch = Path(tempfile.mkdtemp(prefix="draftline-"))
        self._regions = Regions()
        self._notices = Notices(self._scratch)
        self._groups: dict[str, ProcessGroup] = {}
        self._watch = Watch(settings.server.hang_seconds)
        self._is_muted = False

    def start(self) -> None:
        settings = self._settings
        triton = find_triton(settings, self._scratch)
        repository = lay_out_repository(settings, self._scratch / "models")
        environment = child_environment(settings, triton) | {NOTICES_VARIABLE: str(self._scratch)}
        commands = {"tritonserver": triton_command(settings, triton, repository, self._regions.prefix)}
        if settings.server.openai_port:
            commands["the OpenAI gateway"] = [sys.executable, "-m", "draftline.gateway"]
        for name, command in commands.items():
            self._groups[name] = ProcessGroup(command, environment, self._shows, self._regions.lock)

    def is_ready(self) -> bool:
        server = self._settings.server
        if self._notices.read("listening") is None and self._listens(server.grpc_port):
            self._notices.post("listening")  # The orchestrator waits for this to call other models.
        ports = (server.http_port, server.metrics_port, server.openai_port)
        last_word: Notice = "connected" if server.openai_port else "ready"  # The gateway's follows the engine's.
        return self._notices.read(last_word) is not None and all(map(self._listens, filter(None, ports)))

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
        return self._notices.read("drained") is not None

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

    def _shows(self, line: str) -> bool:
        """After a reported failure, Triton would only repeat it with a stack trace."""
        is_tritons = line[:1] in "EWI" and line[1:5].isdigit()
        if self._notices.read("failed") is not None and is_tritons:
            self._is_muted = True
        return not self._is_muted and not line.isspace() and not any(noise in line for noise in _NOISE)

    def _listens(self, port: int) -> bool:
        host = self._settings.server.address(port).rpartition(":")[0]
        try:
            socket.create_connection((host, port), timeout=1).close()
        except OSError:
            return False
        return True
