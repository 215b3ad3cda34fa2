"""The gateway's process, which `draftline serve --openai-port` starts."""

import os
import ssl
import sys
from pathlib import Path

import grpc
import uvicorn

from draftline.config.server import ServerSettings
from draftline.gateway.app import create_app
from draftline.serving.environment import settings_from_environment
from draftline_client import Client

# Not a setting: those reach the command line and files that get checked in.
_KEY_VARIABLE = "DRAFTLINE_API_KEY"


def main() -> None:
    settings = settings_from_environment()
    server = settings.server
    if server.openai_port is None:
        sys.exit("server.openai_port is not set; start the gateway with: draftline serve --openai-port PORT")
    with Client(server.address(server.grpc_port), credentials=_credentials(server)) as client:
        uvicorn.run(
            create_app(client, settings, os.environ.get(_KEY_VARIABLE, "")),
            host=server.host,
            port=server.openai_port,
            log_level="warning",
            ssl_certfile=server.tls_cert,
            ssl_keyfile=server.tls_key,
            # Otherwise the gateway would be a way around the gRPC port's client certificates.
            ssl_ca_certs=server.tls_client_ca,
            ssl_cert_reqs=ssl.CERT_REQUIRED if server.tls_client_ca else ssl.CERT_NONE,
        )


def _credentials(server: ServerSettings) -> grpc.ChannelCredentials | None:
    """The gateway trusts the server's own certificate, and shows it when asked for one."""
    if not (server.tls_cert and server.tls_key):
        return None
    certificate, key = Path(server.tls_cert).read_bytes(), Path(server.tls_key).read_bytes()
    client_ca = Path(server.tls_client_ca).read_bytes() if server.tls_client_ca else b""
    return grpc.ssl_channel_credentials(certificate + b"\n" + client_ca, key, certificate)


if __name__ == "__main__":
    main()
