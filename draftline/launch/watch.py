"""Tells a pause of the server's processes from a death or a hang, which Triton cannot."""

import logging
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import psutil

from draftline.errors import SetupError
from draftline.launch.heartbeat import Heartbeat
from draftline.launch.installation import STUB

_PAUSED = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
_ENDED = (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)


class Watch:
    def __init__(self, hang_seconds: float) -> None:
        self._hang_seconds = hang_seconds
        self._names: dict[psutil.Process, str] = {}
        self._last_running: dict[psutil.Process, float] = {}
        self._heartbeats: list[Heartbeat] = []

    def add(self, programs: Mapping[str, int]) -> None:
        """Takes process ids by name, and finds the models among their children."""
        for name, process_id in programs.items():
            with suppress(psutil.NoSuchProcess):  # Its exit status tells of that.
                program = psutil.Process(process_id)
                self._names[program] = name
                for child in program.children():
                    with suppress(psutil.NoSuchProcess):
                        self._add_if_model(child)
        self._last_running = dict.fromkeys(self._names, time.monotonic())

    def check(self) -> str | None:
        """Names a fault, if there is one. It must be called several times a second."""
        for heartbeat in self._heartbeats:
            heartbeat.beat()
        now = time.monotonic()
        for process, name in self._names.items():
            if (status := _status(process)) in _ENDED:
                return f"the process of {name} died"
            if status not in _PAUSED:
                self._last_running[process] = now
            elif now - self._last_running[process] > self._hang_seconds:
                return f"the process of {name} has been paused for {self._hang_seconds:g} s (server.hang_seconds)"
        return None

    def close(self) -> None:
        while self._heartbeats:
            self._heartbeats.pop().close()

    def _add_if_model(self, process: psutil.Process) -> None:
        command_line = process.cmdline()
        if command_line and Path(command_line[0]).name == STUB:
            self._names[process] = name = Path(command_line[1]).parents[1].name
            try:
                self._heartbeats.append(Heartbeat(command_line))
            except (SetupError, OSError) as error:
                logging.getLogger(__name__).warning("%s cannot ride out a pause: %s", name, error)


def _status(process: psutil.Process) -> str:
    try:
        return process.status()
    except psutil.NoSuchProcess:
        return psutil.STATUS_DEAD
