"""The clients are imported inside the tests, since only `make test-agents` installs them."""

import pytest

from tests.support.server import Server

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    monkeypatch.setenv("LANGCHAIN_TRACING_V2", "false")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setenv("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture(scope="module")
def granite():
    with Server(GRANITE, "ngram", openai=True, colocate=True, engine__kv_cache_gib=1, threads=None) as server:
        yield server
        assert "Traceback" not in server.log, server.log


@pytest.fixture
def model():
    return GRANITE


@pytest.fixture
def url(granite):
    return f"http://127.0.0.1:{granite.openai_port}"
