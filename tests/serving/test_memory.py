"""What a server's memory does under load, and after it."""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from tritonclient.utils import InferenceServerException

from draftline.serving.heap import SECONDS_TO_REST
from scripts.checking.footprint import ServerProcesses
from tests.support.server import wait_for
from tests.support.tiny_vision import image_file

CLIENTS = 8


def at_once(function, items):
    with ThreadPoolExecutor(CLIENTS) as pool:
        return list(pool.map(function, items))


@pytest.mark.parametrize("count", [200, pytest.param(2000, marks=pytest.mark.slow)])
def test_shared_memory_stays_flat_under_image_requests_by_every_route(server, count):
    routes = [(server.stream, "orchestrator"), (server.stream, "ensemble"), (server.infer, "orchestrator_unary")]

    def is_answered(index):
        """Each picture is new to the caches. It takes 40 KB, so that even the invalid ones would show if kept."""
        noise = np.random.default_rng([count, index]).integers(256, size=(115, 115, 3), dtype=np.uint8)
        file = image_file(Image.fromarray(noise))
        call, model = routes[index % len(routes)]
        try:
            return bool(call(model, text_input="Hi", image=file if index % 10 else file[:-2000], max_tokens=2))
        except InferenceServerException as error:
            assert "INVALID_ARGUMENT" in str(error)
            return False

    processes = ServerProcesses(server.grpc_port, None)
    idle = processes.footprint()
    at_once(is_answered, range(count // 4))
    warm = processes.footprint()

    assert sum(at_once(is_answered, range(count // 4, count))) == count * 3 // 4 * 9 // 10

    assert processes.footprint().shared_memory_mib <= warm.shared_memory_mib + 2
    wait_for(lambda: processes.footprint().held_shared_mib < idle.held_shared_mib + 1 / 32, seconds=30)


def test_memory_goes_back_after_a_burst_of_large_pictures(server):
    def ask(shade):
        server.client.generate("Hi", images=[image_file(Image.new("RGB", (1800, 1400), (shade, 9, 9)))], max_tokens=1)

    processes = ServerProcesses(server.grpc_port, None)
    ask(0)
    time.sleep(SECONDS_TO_REST)
    before = processes.footprint().memory_mib

    at_once(ask, range(1, 17))

    # The burst takes over 100 MiB. MKL keeps a buffer of about 9 for each thread that has resized a picture.
    wait_for(lambda: processes.footprint().memory_mib < before + 45, seconds=30)


@pytest.mark.slow
def test_refused_unary_calls_leave_nothing_in_triton(server):
    (triton_id,) = (pid for pid, command in server.descendants().items() if "--grpc-port" in command)

    def refuse(_):
        with pytest.raises(InferenceServerException, match="max_tokens must be"):
            server.infer("orchestrator_unary", text_input="Hi", max_tokens=0)

    def resident_kib_after(count):
        at_once(refuse, range(count))
        return int(Path(f"/proc/{triton_id}/status").read_text().partition("RssAnon:")[2].split()[0])

    sizes = [resident_kib_after(2000) for _ in range(4)]

    assert min(np.diff(sizes)) < 400  # An error that crosses BLS costs Triton 0.4 KiB.
