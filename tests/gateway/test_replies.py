"""Streams that a tiny model cannot be made to give."""

import json

import httpx2

from draftline.gateway.errors import ApiError
from draftline.gateway.protocols.chat import ChatReply, ChatRequest
from draftline.gateway.protocols.messages.reply import MessagesReply
from draftline.gateway.protocols.responses.reply import ResponsesReply
from draftline_client import Chunk, ToolCall
from tests.support.agent_requests import named_events, streamed_message, streamed_response

CHUNKS = [
    Chunk("", [1], reasoning="Two "),
    Chunk(" I will", [2], reasoning="cities."),
    Chunk(" look.", [3], tool_calls=[ToolCall("a", "weather", '{"city": "Oslo"}')]),
    Chunk("", [4]),
    Chunk("", [5], finish_reason="tool_calls", tool_calls=[ToolCall("b", "weather", '{"city": "Lima"}')]),
]


def responses_reply():
    return ResponsesReply({"model": "m", "parallel_tool_calls": True, "tool_choice": "auto"}, {}, opens_turn=True)


def stream(reply, chunks, error=None):
    events = "".join(reply.events(0, chunk) for chunk in chunks)
    return httpx2.Response(200, text=events + (reply.failure(error) if error else reply.end()))


def test_reasoning_text_and_two_calls_keep_their_order():
    thought, text, *calls = streamed_message(stream(MessagesReply("m", opens_turn=True), CHUNKS))["content"]
    assert (thought["thinking"], text["text"]) == ("Two cities.", "I will look.")
    assert [(call["id"], call["input"]["city"]) for call in calls] == [("a", "Oslo"), ("b", "Lima")]

    *items, first, second = streamed_response(stream(responses_reply(), CHUNKS))["output"]
    assert [item["content"][0]["text"] for item in items] == ["Two cities.", "I will look."]
    assert (first["call_id"], second["call_id"]) == ("a", "b")

    reply = ChatReply(ChatRequest(messages=[], stream=True), "m")
    deltas = [json.loads(reply.events(0, chunk).removeprefix("data: "))["choices"][0]["delta"] for chunk in CHUNKS]
    assert [(call["index"], call["id"]) for each in deltas for call in each.get("tool_calls", ())] == [
        (0, "a"),
        (1, "b"),
    ]


def test_a_failure_in_mid_stream_is_the_last_event():
    error = ApiError("the server is stopping", status=503)

    message = named_events(stream(MessagesReply("m", opens_turn=True), CHUNKS[:2], error))[-1]
    response = named_events(stream(responses_reply(), CHUNKS[:2], error))[-1]

    assert message == {"type": "error", "error": {"type": "overloaded_error", "message": str(error)}}
    assert (response["type"], response["response"]["error"]["message"]) == ("response.failed", str(error))
