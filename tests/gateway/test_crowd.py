"""A gateway that has no room: under a crowd of streams, and while the server drains."""

import asyncio
import json
import resource
import time
from collections import Counter

import pytest

from draftline.gateway.admission import raise_open_files_limit
from tests.support.server import Server, wait_for
from tests.support.tiny_vision import tiny

pytestmark = pytest.mark.slow

STREAMS, TOKENS = 2500, 16
USUAL_SOFT_LIMIT = ["sh", "-c", 'ulimit -S -n 1024 && exec "$@"', "sh"]


async def fetch(port, request_line, body=b""):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(f"{request_line} HTTP/1.1\r\nHost: test\r\nConnection: close\r\n".encode())
    writer.write(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))
    head, _, content = (await reader.read()).partition(b"\r\n\r\n")
    writer.close()
    return int(head.split()[1]), head.lower(), content


async def crowd(port):
    request = {"prompt": "Hello", "max_tokens": TOKENS, "ignore_eos": True, "stream": True}
    body = json.dumps(request | {"stream_options": {"include_usage": True}}).encode()
    return await asyncio.gather(*(fetch(port, "POST /v1/completions", body) for _ in range(STREAMS)))


async def probe_during_a_crowd(port):
    """The crowd has an event loop of its own, or the probes would wait for it there."""
    replies, probes = asyncio.create_task(asyncio.to_thread(asyncio.run, crowd(port))), []
    while not replies.done():
        start = time.monotonic()
        status, *_ = await fetch(port, "GET /health")
        probes.append((status, time.monotonic() - start))
        await asyncio.sleep(0.05)
    return await replies, probes


def test_each_of_a_crowd_is_answered_or_refused_and_the_probe_never_waits():
    raise_open_files_limit()
    if resource.getrlimit(resource.RLIMIT_NOFILE)[0] < STREAMS + 500:
        pytest.skip("needs a higher limit on open files")
    with Server(tiny("byte_level").folder, openai=True, colocate=True, prefix=USUAL_SOFT_LIMIT) as server:
        replies, probes = asyncio.run(asyncio.wait_for(probe_during_a_crowd(server.openai_port), 300))
        assert server.client.status()["requests"] == 0
        assert "Traceback" not in server.log, server.log

    statuses, slowest = Counter(status for status, *_ in replies), max(seconds for _, seconds in probes)
    print(f"{dict(statuses)}; {len(probes)} probes, the slowest in {slowest:.2f} s")
    assert statuses.keys() == {200, 503} and statuses[200] >= 1024
    for status, head, content in replies:
        if status == 200:
            assert b'"completion_tokens":%d' % TOKENS in content and b"data: [DONE]" in content
        else:
            assert b"retry-after: 1" in head and "the queue is full" in json.loads(content)["error"]["message"]
    assert {status for status, _ in probes} == {200} and slowest < 1


def test_sigterm_lets_a_stream_finish_and_tells_newcomers_to_retry():
    body = json.dumps({"prompt": "Hello", "max_tokens": 1500, "ignore_eos": True, "stream": True}).encode()

    async def stop_while_streaming(server):
        running = asyncio.create_task(fetch(server.openai_port, "POST /v1/completions", body))
        await asyncio.to_thread(wait_for, lambda: server.client.status()["generated_tokens"])
        server.process.terminate()
        await asyncio.to_thread(wait_for, lambda: not server.client.is_ready())
        while (await fetch(server.openai_port, "POST /tokenize", b'{"prompt": "Hi"}'))[0] == 200:
            await asyncio.sleep(0.02)  # The frontend hears of the drain by itself, within 0.2 s.
        refusals = [fetch(server.openai_port, *call) for call in (["GET /health"], ["POST /v1/completions", body])]
        return await asyncio.gather(running, *refusals)

    with Server(tiny("byte_level").folder, openai=True, colocate=True) as server:
        (status, _, events), *refusals = asyncio.run(stop_while_streaming(server))
        assert server.process.wait(60) == 0 and "Traceback" not in server.log, server.log

    assert status == 200 and b'"finish_reason":"length"' in events and b"data: [DONE]" in events
    assert [(status, b"retry-after" in head) for status, head, _ in refusals] == [(503, True)] * 2
