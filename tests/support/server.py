"""Runs `draftline serve` on free loopback ports, and calls its models with plain tritonclient."""

import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

import numpy as np
import tritonclient.grpc as triton
from tritonclient.utils import np_to_triton_dtype

from draftline.launch.ports import free_ports
from draftline.serving.protocol.catalog import MODELS
from draftline_client import Client
from draftline_client.tensors import DTYPES

START_SECONDS = 600


def wait_for(condition, seconds=120):
    """Returns the condition's first true value. The limit only keeps a failure from hanging."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return value


def free_port_flags():
    return [f"--{name}-port={port}" for name, port in zip(("grpc", "http", "metrics"), free_ports(3), strict=True)]


class Server:
    """`with Server(model, draft, engine__max_batch_size=4) as server:` sets `engine.max_batch_size`.

    It runs on the CPU unless told otherwise. `openai=True` adds the gateway, and `prefix` goes before the command.
    Tiny models are quickest on one thread; `threads=None` leaves the choice to the launcher.
    """

    def __init__(self, model, draft="none", *, openai=False, prefix=(), threads=1, **settings):
        self._threads = threads
        self.grpc_port, self.http_port, self.metrics_port, self.openai_port = free_ports(4)
        self.url, self.http_url = f"127.0.0.1:{self.grpc_port}", f"http://127.0.0.1:{self.http_port}"
        ports = ["grpc_port", "http_port", "metrics_port"] + ["openai_port"] * openai
        values = {"target_device": "cpu", "engine__kv_cache_gib": 0.25, "server__min_shm_mib": 32}
        values["speculation__suffix_draft_tokens"] = 0  # Random models loop, so these would hide the drafter's own.
        values |= {f"server__{name}": getattr(self, name) for name in ports}
        values |= {"model": model, "draft": draft} | settings
        self.command = [*prefix, sys.executable, "-m", "draftline", "serve"]
        for name, value in values.items():
            self.command += ["--set", f"{name.replace('__', '.')}={json.dumps(value, default=str)}"]
        self._log = tempfile.NamedTemporaryFile(prefix="draftline-test-", suffix=".log")  # noqa: SIM115
        self.client = Client(self.url, timeout=START_SECONDS)

    @property
    def log(self):
        return Path(self._log.name).read_text()

    def launch(self):
        environment = os.environ | ({"OMP_NUM_THREADS": str(self._threads)} if self._threads else {})
        self.process = subprocess.Popen(self.command, stdout=self._log, stderr=subprocess.STDOUT, env=environment)
        return self

    def wait_until_ready(self, starts=1):
        def has_started():
            assert self.process.poll() is None, self.log
            return self.log.count("draftline: ready") >= starts

        wait_for(has_started, START_SECONDS)
        return self

    def stop(self):
        self.client.close()
        self.process.send_signal(signal.SIGINT)
        self.process.wait(60)

    def __enter__(self):
        self.launch()
        try:
            return self.wait_until_ready()
        except BaseException:
            self.stop()
            raise

    def __exit__(self, *_):
        self.stop()

    def infer(self, model, request_id="", outputs=None, **inputs):
        """A unary call. Inputs are arrays, or one row's values; returns arrays by name."""
        with triton.InferenceServerClient(self.url) as client:
            wanted = outputs and [triton.InferRequestedOutput(name) for name in outputs]
            return _arrays(client.infer(model, tensors(model, inputs), outputs=wanted, request_id=request_id))

    def stream(self, model, /, request_id="", outputs=None, **inputs):
        """A call on the stream RPC; returns all its responses."""
        events = queue.SimpleQueue()
        with triton.InferenceServerClient(self.url) as client:
            client.start_stream(lambda result, error: events.put(error or result), stream_timeout=START_SECONDS)
            wanted = outputs and [triton.InferRequestedOutput(name) for name in outputs]
            client.async_stream_infer(model, tensors(model, inputs), outputs=wanted, request_id=request_id)
        results = [events.get() for _ in range(events.qsize())]
        for result in results:
            if isinstance(result, Exception):
                raise result
        return [_arrays(result) for result in results]

    def descendants(self):
        """The command lines of all processes under the launcher, by process id."""
        parents, commands = {}, {}
        for folder in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                commands[int(folder.name)] = (folder / "cmdline").read_text(errors="replace")
                parents[int(folder.name)] = int((folder / "stat").read_bytes().rpartition(b")")[2].split()[1])

        def is_below(pid):
            return pid in parents and (parents[pid] == self.process.pid or is_below(parents[pid]))

        return {pid: command for pid, command in commands.items() if is_below(pid)}

    def metrics(self):
        with urllib.request.urlopen(f"http://127.0.0.1:{self.metrics_port}/metrics") as response:
            lines = [line.rsplit(" ", 1) for line in response.read().decode().splitlines() if line[:1] != "#"]
        return {name: float(value) for name, value in lines}


def tensors(model, inputs):
    declared = {name: tensor for tensor in MODELS[model].inputs for name in tensor.names}
    result = []
    for name, value in inputs.items():
        if not isinstance(value, np.ndarray):
            value = np.array(value, DTYPES[declared[name].datatype], ndmin=1)[None]
        result.append(triton.InferInput(name, value.shape, np_to_triton_dtype(value.dtype)).set_data_from_numpy(value))
    return result


def _arrays(result):
    return {output.name: result.as_numpy(output.name) for output in result.get_response().outputs}
