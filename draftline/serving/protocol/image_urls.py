"""Fetches images from the hosts that the operator lists, within bounds on redirects, size and time."""

import http.client
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from urllib.parse import SplitResult, urljoin, urlsplit, urlunsplit

from draftline.config import Settings
from draftline.errors import InvalidRequest

_DEFAULT_PORTS = {"http": 80, "https": 443}
_REDIRECTS = (301, 302, 303, 307, 308)


class ImageFetcher:
    def __init__(self, settings: Settings) -> None:
        self._server = settings.server
        self._limits = settings.limits

    def fetch_all(self, urls: Sequence[bytes]) -> list[bytes]:
        """Data URLs come back as they are."""
        if len(urls) > self._limits.max_images:
            raise InvalidRequest(f"{len(urls)} images came, above limits.max_images ({self._limits.max_images})")
        deadline = time.monotonic() + self._server.image_url_seconds
        return [
            url if url[:5].lower() == b"data:" else self._fetch(url.decode(errors="replace"), deadline) for url in urls
        ]

    def _fetch(self, first_url: str, deadline: float) -> bytes:
        url = first_url
        for _ in range(self._server.image_url_redirects + 1):
            try:
                location, body = self._get(self._allowed(url), deadline)
                if location is None:
                    return body
                url = urljoin(url, location)
            except InvalidRequest:
                raise
            except (OSError, ValueError, http.client.HTTPException) as error:
                self._time_left(deadline)
                raise InvalidRequest(f"image_url_input {url!r:.200} cannot be fetched: {error}") from error
        raise InvalidRequest(
            f"image_url_input {first_url!r:.200} redirects more often than "
            f"server.image_url_redirects ({self._server.image_url_redirects})"
        )

    def _allowed(self, url: str) -> SplitResult:
        parts = urlsplit(url)
        if parts.scheme not in _DEFAULT_PORTS or not parts.hostname or "@" in parts.netloc:
            raise InvalidRequest(
                f"image_url_input must be a data URL, or an http(s) URL with no user name; got {url!r:.200}"
            )
        if not is_listed(url, self._server.image_url_hosts):
            raise InvalidRequest(
                f"image_url_input names {parts.netloc:.200}, which server.image_url_hosts does not list; "
                "send the file instead"
            )
        return parts

    def _get(self, url: SplitResult, deadline: float) -> tuple[str | None, bytes]:
        """Where the URL redirects to, or else its body."""
        kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
        with closing(kind(url.hostname or "", _port(url), timeout=self._time_left(deadline))) as connection:
            connection.connect()
            # A socket's timeout starts again with each byte, so it does not bound a host that drips.
            watchdog = threading.Timer(self._time_left(deadline), _hang_up, [connection.sock])
            watchdog.start()
            try:
                connection.request("GET", urlunsplit(("", "", url.path or "/", url.query, "")))
                with connection.getresponse() as response:
                    if response.status in _REDIRECTS and (location := response.getheader("Location")):
                        return location, b""
                    body = self._read_body(response, url.geturl())
            finally:
                watchdog.cancel()
        self._time_left(deadline)
        return None, body

    def _read_body(self, response: http.client.HTTPResponse, url: str) -> bytes:
        if response.status != 200:
            raise InvalidRequest(f"image_url_input {url!r:.200} answered with HTTP status {response.status}")
        most = self._limits.max_image_bytes
        if (response.length or 0) > most or len(body := response.read(most + 1)) > most:
            raise InvalidRequest(f"image_url_input {url!r:.200} is above limits.max_image_bytes ({most})")
        return body

    def _time_left(self, deadline: float) -> float:
        if (left := deadline - time.monotonic()) <= 0:
            seconds = self._server.image_url_seconds
            raise InvalidRequest(f"image_url_input took longer than server.image_url_seconds ({seconds:g})")
        return left


def is_listed(url: str, hosts: Sequence[str]) -> bool:
    return any(_matches(urlsplit(url), entry) for entry in hosts)


def _port(url: SplitResult) -> int:
    return url.port or _DEFAULT_PORTS[url.scheme]


def _matches(url: SplitResult, entry: str) -> bool:
    """An entry without a port allows only the scheme's usual one."""
    allowed = urlsplit(f"{url.scheme}://{entry}")
    host, pattern = url.hostname or "", allowed.hostname or ""
    is_same_host = host.endswith(pattern[1:]) if pattern.startswith("*.") else host == pattern
    return is_same_host and _port(url) == _port(allowed)


def _hang_up(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
