"""Two real servers behind the shipped nginx configuration."""

import signal
import subprocess
import threading
import tomllib
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import yaml

from draftline_client import Client
from tests.support.image import ROOT
from tests.support.server import Server, free_ports, wait_for
from tests.support.tiny_vision import image_file, picture, tiny

pytestmark = pytest.mark.deployment

REQUEST = {"prompt": "What is this?", "images": [image_file(picture(90, 60))], "max_tokens": 24}
CLIENTS = 8
MOST_REQUESTS_PER_CLIENT = 1000


@pytest.fixture
def replicas():
    """They take the manifests' arguments for Triton, which nothing else would try."""
    config_map = yaml.safe_load((ROOT / "deploy" / "kubernetes" / "settings.yaml").read_text())
    arguments = tomllib.loads(config_map["data"]["draftline.toml"])["server"]["triton_args"]
    with ExitStack() as stack:
        yield [
            stack.enter_context(Server(tiny("idefics3").folder, "ngram", colocate=True, server__triton_args=arguments))
            for _ in range(2)
        ]


@pytest.fixture
def balancer(replicas, tmp_path):
    url = f"127.0.0.1:{free_ports(1)[0]}"
    site = (ROOT / "deploy" / "nginx.conf").read_text()
    for shipped, ours in {8001: url, 8101: replicas[0].url, 8201: replicas[1].url}.items():
        assert f"127.0.0.1:{shipped} " in site
        site = site.replace(f"127.0.0.1:{shipped} ", f"{ours} ")
    folders = "".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    config = tmp_path / "nginx.conf"
    config.write_text(f"daemon off; pid nginx.pid; events {{}} http {{ access_log off; {folders} {site} }}")
    with subprocess.Popen(["nginx", "-e", "stderr", "-p", tmp_path, "-c", config]) as nginx, Client(url) as client:
        try:
            client.wait_until_ready(60)
            yield url
        finally:
            nginx.terminate()


def test_requests_keep_succeeding_while_a_replica_stops(replicas, balancer):
    leaving, staying = replicas
    expected = staying.client.generate(**REQUEST).token_ids
    answers, enough = [], threading.Event()

    def keep_asking(client):
        for _ in range(MOST_REQUESTS_PER_CLIENT):
            if enough.is_set():
                return
            answers.append(client.stream(**REQUEST).answer().token_ids)

    def await_more_answers():
        goal = len(answers) + 4 * CLIENTS
        wait_for(lambda: len(answers) >= goal or any(worker.done() for worker in workers))

    # One connection for all, so that only balancing by call can reach both replicas.
    with Client(balancer, retries=10, timeout=120) as client, ThreadPoolExecutor(CLIENTS) as pool:
        workers = [pool.submit(keep_asking, client) for _ in range(CLIENTS)]
        try:
            await_more_answers()
            assert all(replica.client.status()["generated_tokens"] > 2 * len(expected) for replica in replicas)
            leaving.process.send_signal(signal.SIGTERM)
            assert leaving.process.wait(120) == 0
            await_more_answers()
        finally:
            enough.set()
    for worker in workers:
        worker.result()

    with Client(balancer, timeout=120) as without_retries:
        answers += [without_retries.generate(**REQUEST).token_ids for _ in range(4)]
    assert answers == [expected] * len(answers)
