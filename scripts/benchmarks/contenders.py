"""Starts the engines under test side by side. Each waits, idle, for its turn."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, Self

from draftline.launch.ports import free_ports
from draftline_client import Client
from scripts.benchmarks.method import Figures
from scripts.benchmarks.served import Served

_ROOT = Path(__file__).parents[2]
_VLLM_ENVIRONMENT = {"VLLM_USE_FLASHINFER_SAMPLER": "0", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}


class Contender:
    def __init__(self, command: list[Any], folder: Path, environment: dict[str, str] | None = None) -> None:
        folder.mkdir(parents=True)
        self._folder, self._log = folder, folder / "log"
        with self._log.open("w") as log:
            arguments, variables = list(map(str, command)), os.environ | (environment or {})
            self._process = subprocess.Popen(arguments, stdout=log, stderr=log, cwd=_ROOT, env=variables)

    def is_ready(self) -> bool:
        return (self._folder / "ready").exists()

    def wait_until_idle(self) -> None:
        """Until it is ready or has stopped."""
        while not self.is_ready():
            if self._process.poll() is not None:
                print(f"{self._folder.name} stopped:\n{self._log.read_text()[-3000:]}", flush=True)
                return
            time.sleep(0.1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.send_signal(signal.SIGINT)
        self._process.wait()


class Baseline(Contender):
    def __init__(self, engine: str, model: Path, folder: Path, python: str | None, *flags: Any) -> None:
        command = [python or sys.executable, "-m", "scripts.benchmarks.baselines", engine, model, folder, *flags]
        super().__init__(command, folder, _VLLM_ENVIRONMENT)

    def measure(self) -> Figures:
        (self._folder / "go").touch()
        self._process.wait()
        if not (self._folder / "figures.json").exists():
            raise RuntimeError(f"{self._folder.name} failed:\n{self._log.read_text()[-3000:]}")
        return json.loads((self._folder / "figures.json").read_text())


class Draftline(Contender):
    def __init__(self, folder: Path, settings: dict[str, Any]) -> None:
        ports = dict(zip(("server.grpc_port", "server.http_port", "server.metrics_port"), free_ports(3), strict=True))
        flags = [f"--set={name}={json.dumps(value, default=str)}" for name, value in (settings | ports).items()]
        super().__init__([sys.executable, "-m", "draftline", "serve", *flags], folder)
        self.served = Served(Client(f"127.0.0.1:{ports['server.grpc_port']}"))

    def is_ready(self) -> bool:
        return "draftline: ready" in self._log.read_text()
