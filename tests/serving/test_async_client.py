"""AsyncClient answers as Client does."""

import asyncio

import numpy as np
import pytest

from draftline_client import AsyncClient, CancelledError, InvalidRequestError, UnavailableError
from tests.support.server import free_ports, wait_for
from tests.support.tiny_vision import HIDDEN, user_message

LONG = {"max_tokens": 2000, "ignore_eos": True, "num_draft_tokens": 0}
ROWS = np.random.default_rng(0).normal(size=(300, HIDDEN)).astype(np.float32)


def run(url, use, **arguments):
    async def with_a_client():
        async with AsyncClient(url, **arguments) as client:
            return await use(client)

    return asyncio.run(with_a_client())


@pytest.mark.parametrize(
    ("options", "arguments"),
    [
        ({"prompt": "Hello"}, {}),
        ({"prompt": "Hello"}, {"model": "ensemble"}),
        ({"prompt": "Hello", "echo": True}, {}),
        ({"prompt": "Go", "regex": "é ü 日本 d e f g", "stop_words": [" e"]}, {}),
        ({"messages": user_message(None, "What is it?"), "images": True}, {}),
        ({"input_embeds": ROWS}, {"shared_memory": True}),
        ({"prompt": "Hello", "temperature": 1.0, "seed": 5, "num_return_sequences": 2}, {}),
        ({"prompt": "Hello", "beam_width": 3}, {}),
        ({"prompt": "Hello", "return_token_bytes": True}, {}),
    ],
)
def test_answers_equal_the_blocking_clients(server, photo, options, arguments):
    options = options | {"max_tokens": 20, "num_draft_tokens": 3, "images": [photo] * ("images" in options)}

    async def both(client):
        return [await client.generate(**options), await (await client.stream(**options)).answer()]

    answers = run(server.url, both, **arguments)

    assert answers == [server.client.generate(**options)] * 2


def test_64_streams_each_get_their_own_tokens_as_they_come(server):
    options = {"max_tokens": 24, "ignore_eos": True, "num_draft_tokens": 0}

    async def chunks(client, token):
        return [chunk async for chunk in await client.stream(input_ids=[token], **options)]

    streams = run(server.url, lambda client: asyncio.gather(*(chunks(client, 40 + index % 8) for index in range(64))))

    alone = [server.client.generate(input_ids=[40 + index], **options) for index in range(8)]
    for stream, answer in zip(streams, alone * 8, strict=True):
        assert [id_ for chunk in stream for id_ in chunk.token_ids] == answer.token_ids
        assert "".join(chunk.text for chunk in stream) == answer.text
        assert [chunk.finish_reason for chunk in stream] == [None] * (len(stream) - 1) + ["length"]
    assert sum(map(len, streams)) > 2 * 64


def test_nothing_is_lost_or_repeated_when_the_feed_breaks(server):
    options = LONG | {"max_tokens": 200}

    async def break_the_feed(client):
        others = asyncio.all_tasks()
        stream = await client.stream("Hello", **options)
        (feed,) = asyncio.all_tasks() - others - {stream._call}
        await anext(stream), await anext(stream)
        feed.cancel()
        return await stream.answer()

    assert run(server.url, break_the_feed) == server.client.generate("Hello", **options)


def test_encode_and_status(server):
    async def ask(client):
        await client.wait_until_ready()
        return await client.encode("Hello"), await client.status()

    encoded, status = run(server.url, ask)

    assert np.array_equal(encoded["input_embeds"], server.client.encode("Hello")["input_embeds"])
    assert status == server.client.status()


def test_errors_are_the_blocking_clients(server):
    async def ask_badly(client):
        with pytest.raises(TypeError, match="did you mean 'max_tokens'"):
            await client.stream("Hello", max_token=1)
        with pytest.raises(InvalidRequestError, match="cannot read image"):
            await client.stream("Hello", images=["missing.png"])
        stream = await client.stream("Hello", max_tokens=0)
        with pytest.raises(InvalidRequestError, match=r"^max_tokens must be"):
            await anext(stream)

    run(server.url, ask_badly)
    with pytest.raises(CancelledError):
        run(server.url, lambda client: client.generate("Hello", **LONG), timeout=0.5)


def test_no_server_is_unavailable():
    async def ask(client):
        assert not await client.is_ready()
        with pytest.raises(UnavailableError, match="cannot reach a server"):
            await (await client.stream("Hello")).answer()

    run(f"127.0.0.1:{free_ports(1)[0]}", ask)


@pytest.mark.parametrize("how", ["cancel", "drop", "close", "cancel the task"])
def test_a_stream_that_is_left_stops(server, how):
    def generated():
        return server.client.status()["generated_tokens"] - before

    async def leave(client):
        if how == "cancel the task":
            task = asyncio.create_task(client.generate("Hello", **LONG))
            await asyncio.to_thread(wait_for, generated)
            task.cancel()
        else:
            stream = await client.stream("Hello", **LONG)
            await anext(stream)
        if how == "cancel":
            stream.cancel()
            assert (await stream.answer()).finish_reason is None
        elif how == "drop":
            del stream
        elif how == "close":
            await client.close()
            with pytest.raises(CancelledError):
                await stream.answer()
        await asyncio.to_thread(wait_for, lambda: server.client.status()["requests"] == 0)

    before = server.client.status()["generated_tokens"]
    run(server.url, leave)
    assert 0 < generated() < 1500
