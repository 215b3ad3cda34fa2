import httpx2
import pytest

from tests.support.monitored_server import MonitoredServer
from tests.support.server import wait_for


@pytest.fixture(scope="package")
def shared_server(tmp_path_factory):
    with MonitoredServer(tmp_path_factory.mktemp("projector")) as server:
        yield server


@pytest.fixture
def server(shared_server):
    yield shared_server
    shared_server.broken.unlink(missing_ok=True)
    wait_for(lambda: (now := shared_server.client.status())["requests"] == now["running"] == now["waiting"] == 0)


@pytest.fixture
def http(server):
    with httpx2.Client(base_url=f"http://127.0.0.1:{server.openai_port}", timeout=None, trust_env=False) as http:
        yield http
