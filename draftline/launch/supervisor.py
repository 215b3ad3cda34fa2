"""Runs the server until it is told to stop, and starts it again when a part of it dies or hangs."""

import logging
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from http import HTTPStatus

from draftline.config import Settings
from draftline.errors import SetupError
from draftline.launch.checks import check_host, check_models
from draftline.launch.instance import Instance
from draftline.launch.metrics import ServerMetrics
from draftline.launch.pages import Page, serving_pages
from draftline.launch.shared_memory import remove_abandoned_regions
from draftline.logs import announce
from draftline.models.files.downloads import download_checkpoints

log = logging.getLogger(__name__)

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
            log.info("removed %.0f MiB of shared memory that a killed server had left", freed / 2**20)
        check_host(self._settings)
        with closing(ServerMetrics(self._is_ready)) as metrics, self._serving_ports(metrics):
            started = time.monotonic()
            check_models(self._settings)
            if download_checkpoints(self._settings):
                _log_phase("downloading", started)
            with self._noting_signals():
                log.info("loading %s", self._settings.model)
                self._live(metrics)
                while not self._signals:
                    self._come_back(metrics)

    def _is_ready(self) -> bool:
        return self._is_serving and not self._signals

    @contextmanager
    def _serving_ports(self, metrics: ServerMetrics) -> Iterator[None]:
        """Triton's own probes cannot tell that the engine is starting or draining, and its metrics die with it."""
        server = self._settings.server
        probes: dict[str, Page] = {
            "/ready": lambda: (HTTPStatus.OK if self._is_ready() else HTTPStatus.SERVICE_UNAVAILABLE, b""),
            "/live": lambda: (HTTPStatus.OK, b""),
        }
        with ExitStack() as ports:
            ports.enter_context(serving_pages(server.host, server.metrics_port, {"/metrics": metrics.page}))
            if server.health_port:
                ports.enter_context(serving_pages(server.host, server.health_port, probes))
            yield

    def _come_back(self, metrics: ServerMetrics) -> None:
        for attempt, pause in enumerate(_RESTART_PAUSES, start=1):
            if self._wait(lambda: bool(self._signals), pause):
                return
            try:
                self._live(metrics)
                return
            except SetupError as error:
                if attempt == len(_RESTART_PAUSES):
                    raise
                log.error("%s; trying again", error)

    def _live(self, metrics: ServerMetrics) -> None:
        """Returns on a signal, or on a fault after a good start. Closing the ports fails what is in flight."""
        instance = Instance(self._settings, metrics)
        try:
            instance.start()
            if not self._await_readiness(instance):
                return
            while not (self._signals or (fault := instance.fault())):
                time.sleep(_SECONDS_BETWEEN_CHECKS)
            self._is_serving = False
            if not self._signals:
                metrics.restarts += 1
                log.error("%s; restarting", fault)
            elif self._may_drain():
                self._drain(instance)
        finally:
            instance.kill()

    def _await_readiness(self, instance: Instance) -> bool:
        started = time.monotonic()
        for name, has_ended in instance.phases().items():
            if not self._await_phase(instance, name, has_ended):
                return False
        instance.watch_models()
        server = self._settings.server
        self._is_serving = True
        addresses = [f"{name.removesuffix('_port')} {server.address(port)}" for name, port in server.ports.items()]
        announce(f"ready in {time.monotonic() - started:.0f} s: {', '.join(addresses)}")
        return True

    def _await_phase(self, instance: Instance, name: str, has_ended: Callable[[], bool]) -> bool:
        started = time.monotonic()
        while not self._wait(
            lambda: bool(self._signals or instance.fault() or has_ended()), _SECONDS_BETWEEN_PROGRESS_LINES
        ):
            log.info("still %s (%.0f s)", name, time.monotonic() - started)
        if self._signals:
            return False
        if fault := instance.fault():
            raise SetupError(fault)
        _log_phase(name, started)
        return True

    def _drain(self, instance: Instance) -> None:
        log.info("stopping; running requests may finish")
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


def _log_phase(name: str, started: float) -> None:
    log.info("%s took %.1f s", name, time.monotonic() - started)
