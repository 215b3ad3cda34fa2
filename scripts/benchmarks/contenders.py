"""Starts the engines under test side by side. Each waits, idle, for its turn."""

import json
import os
import signal
import subprocess
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from draftline.launch.ports import free_ports
from scripts.benchmarks.method import Figures
from scripts.benchmarks.served.endpoint import Endpoint

_ROOT = Path(__file__).parents[2]
_VLLM_ENVIRONMENT = {"VLLM_USE_FLASHINFER_SAMPLER": "0", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
_SECONDS_TO_STOP = 20
_given_ports: set[int] = set()


class Contender(ABC):
    def __init__(self, command: list[Any], log: Path, environment: dict[str, str], folder: Path = _ROOT) -> None:
        log.parent.mkdir(parents=True, exist_ok=True)
        self._log = log
        with log.open("w") as file:
            self._process = subprocess.Popen(
                list(map(str, command)),
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                cwd=folder,
                env=os.environ | environment,
                process_group=0,
            )

    @abstractmethod
    def is_ready(self) -> bool: ...

    @property
    def has_stopped(self) -> bool:
        return self._process.poll() is not None

    @property
    def last_words(self) -> str:
        return f"{self._log} ends:\n{self._log.read_text(errors='replace')[-3000:]}"

    def interrupt(self) -> None:
        self._process.terminate()

    def end(self) -> None:
        """With whatever it started, which would keep its GPU memory."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_SECONDS_TO_STOP)
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


Started = TypeVar("Started", bound=Contender)


class Running:
    def __init__(self) -> None:
        self.contenders: list[Contender] = []

    def add(self, contender: Started) -> Started:
        self.contenders.append(contender)
        return contender

    def wait_until_idle(self, seconds: float) -> None:
        """Until each is ready or has stopped. Those that take longer are ended."""
        deadline, starting = time.monotonic() + seconds, self.contenders
        while starting := [contender for contender in starting if not contender.is_ready()]:
            for contender in [each for each in starting if each.has_stopped or time.monotonic() > deadline]:
                print(f"A contender did not start. {contender.last_words}", flush=True)
                contender.interrupt()
                contender.end()
                starting.remove(contender)
            time.sleep(0.1)


@contextmanager
def side_by_side() -> Iterator[Running]:
    running = Running()
    try:
        yield running
    finally:
        for contender in running.contenders:
            contender.interrupt()
        for contender in running.contenders:
            contender.end()


class Baseline(Contender):
    def __init__(self, engine: str, model: Path, folder: Path, python: str | None, *flags: Any) -> None:
        self._folder = folder
        command = [python or sys.executable, "-m", "scripts.benchmarks.baselines", engine, model, folder, *flags]
        super().__init__(command, folder / "log", _VLLM_ENVIRONMENT)

    def is_ready(self) -> bool:
        return (self._folder / "ready").exists()

    def measure(self) -> Figures:
        (self._folder / "go").touch()
        self._process.wait()
        if not (self._folder / "figures.json").exists():
            raise RuntimeError(self.last_words)
        return json.loads((self._folder / "figures.json").read_text())


class Draftline(Contender):
    """`python` is that of another environment, whose Draftline then runs. `assignments` are for `--set`."""

    def __init__(
        self,
        log: Path,
        settings: dict[str, Any],
        python: str | None = None,
        assignments: Sequence[str] = (),
        *,
        with_gateway: bool = False,
    ) -> None:
        grpc, http, metrics, openai = _new_ports(4)
        self.grpc_address = f"127.0.0.1:{grpc}"
        self.endpoint = Endpoint(f"http://127.0.0.1:{openai}", f"http://127.0.0.1:{metrics}/metrics")
        ports = {"grpc": grpc, "http": http, "metrics": metrics} | ({"openai": openai} if with_gateway else {})
        settings = settings | {f"server.{name}_port": port for name, port in ports.items()}
        own = [f"{name}={json.dumps(value, default=str)}" for name, value in settings.items()]
        command = [python or sys.executable, "-m", "draftline", "serve", *(f"--set={x}" for x in (*own, *assignments))]
        # In this checkout, `-m` would find this Draftline before the other environment's.
        super().__init__(command, log, {}, log.parent if python else _ROOT)

    def is_ready(self) -> bool:
        return "draftline: ready" in self._log.read_text(errors="replace")

    def interrupt(self) -> None:
        self._process.send_signal(signal.SIGINT)  # SIGTERM would drain first.


class VllmServer(Contender):
    def __init__(self, log: Path, python: str, flags: Sequence[str], cache: Path) -> None:
        (port,) = _new_ports(1)
        self.endpoint = Endpoint(f"http://127.0.0.1:{port}")
        command = [
            *(python, "-m", "vllm.entrypoints.openai.api_server", "--host=127.0.0.1", f"--port={port}", *flags),
            *("--dtype=bfloat16", "--disable-uvicorn-access-log"),
            "--gpu-memory-utilization=0.02",  # Only a start-up check, once the cache's size is given.
        ]
        super().__init__(command, log, _VLLM_ENVIRONMENT | {"VLLM_CACHE_ROOT": str(cache)})

    def is_ready(self) -> bool:
        return not self.has_stopped and self.endpoint.is_healthy()


def _new_ports(count: int) -> list[int]:
    """A port stays free until its server has started, so the system may offer it again."""
    while _given_ports.intersection(ports := free_ports(count)):
        pass
    _given_ports.update(ports)
    return ports
