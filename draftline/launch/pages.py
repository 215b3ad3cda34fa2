"""The launcher's own ports, which stay open while the server starts, drains and restarts."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

Page = Callable[[], tuple[HTTPStatus, bytes]]

_PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"
_SECONDS_TO_CLOSE = 0.1


@contextmanager
def serving_pages(host: str, port: int, pages: Mapping[str, Page]) -> Iterator[None]:
    """Answers `GET` by path, on threads of its own."""

    class Handler(BaseHTTPRequestHandler):
        timeout = 5

        def handle(self) -> None:
            with suppress(ConnectionError):  # The caller's patience has run out.
                super().handle()

        def do_GET(self) -> None:
            page = pages.get(self.path.partition("?")[0].removesuffix("/"))
            status, body = page() if page else (HTTPStatus.NOT_FOUND, b"")
            self.send_response(status)
            self.send_header("Content-Type", _PROMETHEUS_TEXT)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_: Any) -> None:
            """Probes and scrapes come every few seconds, and would drown the log."""

    with ThreadingHTTPServer((host, port), Handler) as listener:
        threading.Thread(target=listener.serve_forever, args=[_SECONDS_TO_CLOSE], daemon=True).start()
        try:
            yield
        finally:
            listener.shutdown()
