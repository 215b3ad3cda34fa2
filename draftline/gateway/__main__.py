"""The gateway's process, which `draftline serve --openai-port` starts."""

import asyncio
import gc
import os
import ssl
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path

import grpc
import uvicorn

from draftline.config import Settings
from draftline.config.server import ServerSettings
from draftline.gateway import embeds
from draftline.gateway.accounting import InnerClient
from draftline.gateway.admission import raise_open_files_limit
from draftline.gateway.app import create_app
from draftline.gateway.health import Health
from draftline.logs import logging_to_stderr
from draftline.serving.environment import Notices, settings_from_environment
from draftline.serving.protocol.catalog import FRONTEND
from draftline_client import AsyncClient, UnavailableError

# Not a setting: those reach the command line and files that get checked in.
_KEY_VARIABLE = "DRAFTLINE_API_KEY"
_BACKLOG = 8192  # A connection that finds it full waits a second or more to try again.
_SECONDS_BETWEEN_READY_POLLS, _SECONDS_TO_CONNECT = 0.02, 5


def main() -> None:
    settings = settings_from_environment()
    server = settings.server
    if server.openai_port is None:
        sys.exit("server.openai_port is not set; start the gateway with: draftline serve --openai-port PORT")
    with logging_to_stderr(server, "gateway"):
        _serve(settings, server.openai_port)


def _serve(settings: Settings, port: int) -> None:
    server = settings.server
    raise_open_files_limit()
    sys.setswitchinterval(0.0005)  # The event loop would wait 5 ms at a time for a thread that reads a large body.
    client = InnerClient(server.address(server.grpc_port), model=FRONTEND, credentials=_credentials(server))
    health = Health(client)
    uvicorn.run(
        create_app(client, settings, os.environ.get(_KEY_VARIABLE, ""), health, partial(_lifespan, client, health)),
        host=server.host,
        port=port,
        backlog=_BACKLOG,
        log_config=None,
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        ws="none",
        ssl_certfile=server.tls_cert,
        ssl_keyfile=server.tls_key,
        # Otherwise the gateway would be a way around the gRPC port's client certificates.
        ssl_ca_certs=server.tls_client_ca,
        ssl_cert_reqs=ssl.CERT_REQUIRED if server.tls_client_ca else ssl.CERT_NONE,
    )


@asynccontextmanager
async def _lifespan(client: AsyncClient, health: Health, _: object) -> AsyncIterator[None]:
    await asyncio.to_thread(embeds.warm_up)
    gc.freeze()  # A full collection would walk all of torch, with every stream stopped.
    async with client:
        connecting = asyncio.create_task(_connect(client, health))
        yield
        connecting.cancel()


async def _connect(client: AsyncClient, health: Health) -> None:
    """The launcher's `ready` waits for this. A connection that cannot be made shows in each request's error."""
    notices = Notices.from_environment()
    while notices.read("ready") is None or notices.read("frontend_ready") is None:
        await asyncio.sleep(_SECONDS_BETWEEN_READY_POLLS)
    with suppress(UnavailableError):
        await client.wait_until_ready(_SECONDS_TO_CONNECT)
    await health.refresh()
    notices.post("connected")


def _credentials(server: ServerSettings) -> grpc.ChannelCredentials | None:
    """The gateway trusts the server's own certificate, and shows it when asked for one."""
    if not (server.tls_cert and server.tls_key):
        return None
    certificate, key = Path(server.tls_cert).read_bytes(), Path(server.tls_key).read_bytes()
    client_ca = Path(server.tls_client_ca).read_bytes() if server.tls_client_ca else b""
    return grpc.ssl_channel_credentials(certificate + b"\n" + client_ca, key, certificate)


if __name__ == "__main__":
    main()
