"""Runs the server until it is told to stop, and starts it again when a part of it dies or hangs."""

import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from draftline.config import Settings
from draftline.errors import SetupError
from draftline.launch.checks import check_host
from draftline.launch.health import serve_health
from draftline.launch.instance import Instance
from draftline.launch.shared_memory import remove_abandoned_regions
from draftline.models.downloads import download_checkpoints

_SECONDS_BETWEEN_CHECKS = 0.05
_SECONDS_BETWEEN_PROGRESS_LINES = 15
_SECONDS_TO_EXIT = 3
_RESTART_PAUSES = (0, 2, 10)
"""Seconds before each try at coming back. When all fail, the fault is not a passing one."""


class Supervisor:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._signals: list[int] = []
        self._is_serving = False

    def run(self) -> None:
        """SIGTERM lets running requests finish; Ctrl-C, or a second signal, does not."""
        if freed := remove_abandoned_regions():
            _say(f"removed {freed / 2**20:.0f} MiB of shared memory that a killed server had left")
        check_host(self._settings)
        serve_health(self._settings.server, lambda: self._is_serving and not self._signals)
        download_checkpoints(self._settings)
        with self._noting_signals():
            _say(f"loading {self._settings.model}")
            self._live()
            while not self._signals:
                self._come_back()

    def _come_back(self) -> None:
        for attempt, pause in enumerate(_RESTART_PAUSES, start=1):
            if self._wait(lambda: bool(self._signals), pause):
                return
            try:
                self._live()
                return
            except SetupError as error:
                if attempt == len(_RESTART_PAUSES):
                    raise
                _say(f"{error}; trying again")

    def _live(self) -> None:
        """Returns on a signal, or on a fault after a good start. Closing the ports fails what is in flight."""
        instance = Instance(self._settings)
        try:
            instance.start()
            if not self._await_readiness(instance):
                return
            while not (self._signals or (fault := instance.fault())):
                time.sleep(_SECONDS_BETWEEN_CHECKS)
            self._is_serving = False
            if not self._signals:
                _say(f"{fault}; restarting")
            elif self._may_drain():
                self._drain(instance)
        finally:
            instance.kill()

    def _await_readiness(self, instance: Instance) -> bool:
        started = time.monotonic()
        while not self._wait(
            lambda: bool(self._signals or instance.fault() or instance.is_ready()),
            _SECONDS_BETWEEN_PROGRESS_LINES,
        ):
            _say(f"still loading ({time.monotonic() - started:.0f} s)")
        if self._signals:
            return False
        if fault := instance.fault():
            raise SetupError(fault)
        instance.watch_models()
        server = self._settings.server
        self._is_serving = True
        addresses = [f"{name.removesuffix('_port')} {server.address(port)}" for name, port in server.ports.items()]
        _say(f"ready in {time.monotonic() - started:.0f} s: {', '.join(addresses)}")
        return True

    def _drain(self, instance: Instance) -> None:
        _say("stopping; running requests may finish")
        instance.begin_draining()
        self._wait(
            lambda: instance.is_drained() or bool(instance.fault()) or not self._may_drain(),
            self._settings.server.drain_seconds,
        )
        instance.terminate()  # Last responses may still be on their way out.
        self._wait(lambda: instance.has_ended() or not self._may_drain(), _SECONDS_TO_EXIT)

    def _may_drain(self) -> bool:
        return self._signals == [signal.SIGTERM]

    @contextmanager
    def _noting_signals(self) -> Iterator[None]:
        is_under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        numbers = [signal.SIGINT, signal.SIGTERM, *([] if is_under_nohup else [signal.SIGHUP])]
        before = {number: signal.signal(number, lambda got, _: self._signals.append(got)) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    @staticmethod
    def _wait(condition: Callable[[], bool], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not condition():
            if time.monotonic() >= deadline:
                return False
            time.sleep(_SECONDS_BETWEEN_CHECKS)
        return True


def _say(text: str) -> None:
    print(f"draftline: {text}", file=sys.stderr, flush=True)
