"""Probes that the launcher answers. Triton's own cannot tell that the engine is starting or draining."""

import threading
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from draftline.config.server import ServerSettings


def serve_health(server: ServerSettings, is_ready: Callable[[], bool]) -> None:
    """Answers on a thread of its own until the process ends."""
    if server.health_port is None:
        return

    class Probes(BaseHTTPRequestHandler):
        timeout = 5

        def do_GET(self) -> None:
            readiness = HTTPStatus.OK if is_ready() else HTTPStatus.SERVICE_UNAVAILABLE
            self.send_response({"/ready": readiness, "/live": HTTPStatus.OK}.get(self.path, HTTPStatus.NOT_FOUND))
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, *_: Any) -> None:
            """Probes come every few seconds, and would drown the log."""

    listener = ThreadingHTTPServer((server.host, server.health_port), Probes)
    threading.Thread(target=listener.serve_forever, name="health", daemon=True).start()
