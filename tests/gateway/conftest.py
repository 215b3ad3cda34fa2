import httpx2
import openai
import pytest

from tests.support.gateway_server import API_KEY
from tests.support.server import wait_for


@pytest.fixture
def server(gateway_server):
    yield gateway_server
    wait_for(lambda: gateway_server.client.status()["requests"] == 0)
    assert "Traceback" not in gateway_server.log, gateway_server.log


@pytest.fixture
def api(server):
    with openai.OpenAI(base_url=f"http://127.0.0.1:{server.openai_port}/v1", api_key=API_KEY, max_retries=0) as api:
        yield api


@pytest.fixture
def http(server):
    url, headers = f"http://127.0.0.1:{server.openai_port}", {"x-api-key": API_KEY}
    with httpx2.Client(base_url=url, headers=headers, timeout=None, trust_env=False) as http:
        yield http


@pytest.fixture
def model(server):
    return server.client.status()["model"]


@pytest.fixture
def chat(api, model):
    def create(content="Tell me about the sea.", **options):
        usual = {"model": model, "messages": [{"role": "user", "content": content}], "max_tokens": 12, "temperature": 0}
        return api.chat.completions.create(**usual | options)

    return create


@pytest.fixture
def complete(api, model):
    def create(prompt="The ferry leaves at", **options):
        return api.completions.create(**{"model": model, "prompt": prompt, "max_tokens": 8, "temperature": 0} | options)

    return create
