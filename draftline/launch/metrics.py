"""The one page of metrics: the launcher's, the counts of requests from every process, and Triton's."""

import socket
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

from draftline.launch.ports import LOOPBACK

_SECONDS_FOR_TRITON = 2


class ServerMetrics(Collector):
    """It outlives each start of the server."""

    def __init__(self, is_ready: Callable[[], bool]) -> None:
        self.restarts = 0
        self._is_ready = is_ready
        self._folder = tempfile.TemporaryDirectory(prefix="draftline-metrics-")
        self.environment = {"PROMETHEUS_MULTIPROC_DIR": self._folder.name}
        # Bound but not listening: Triton can take the port, and the system gives it to no one else before then.
        self._reservation = socket.socket()
        self._reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reservation.bind((LOOPBACK, 0))
        self.triton_port: int = self._reservation.getsockname()[1]
        self._registry = CollectorRegistry()
        self._registry.register(self)
        MultiProcessCollector(self._registry, self._folder.name)

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("draftline_ready", "1 while the engine can answer", self._is_ready())
        yield CounterMetricFamily("draftline_restarts_total", "Times that a fault stopped the server", self.restarts)

    def page(self) -> tuple[HTTPStatus, bytes]:
        return HTTPStatus.OK, generate_latest(self._registry) + self._tritons_page()

    def close(self) -> None:
        self._reservation.close()
        self._folder.cleanup()

    def _tritons_page(self) -> bytes:
        """As it is, since the library's parser would rename the counters. There is none while Triton is down."""
        try:
            with closing(HTTPConnection(LOOPBACK, self.triton_port, timeout=_SECONDS_FOR_TRITON)) as connection:
                connection.request("GET", "/metrics")
                response = connection.getresponse()
                return response.read() if response.status == HTTPStatus.OK else b""
        except (OSError, HTTPException):
            return b""
