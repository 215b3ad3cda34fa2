"""Unchanged clients go round with a tool. The model chooses to call it, and only its result holds the answer."""

import asyncio
import json

import httpx2
import openai
import pytest

from tests.support.agent_requests import claude_code_request, codex_request, streamed_message, streamed_response

pytestmark = [pytest.mark.agents, pytest.mark.real_weights]

QUESTION = "What is the temperature in Oslo right now?"
DESCRIPTION = "Get the current temperature in a city."
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "get_temperature", "description": DESCRIPTION, "parameters": CITY}
DEGREES, MOST_TOKENS = "17", 80


def get_temperature(city: str) -> str:
    """Get the current temperature in a city."""
    return json.dumps({"city": city, "celsius": int(DEGREES)} if "Oslo" in city else {"error": "no such city"})


@pytest.fixture
def api(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0) as api:
        yield api


@pytest.mark.parametrize("is_streamed", [False, True])
def test_openai_on_chat_completions(api, model, is_streamed):
    messages = [{"role": "user", "content": QUESTION}]
    tools = [{"type": "function", "function": FUNCTION}]
    request = {"model": model, "messages": messages, "tools": tools, "temperature": 0, "max_tokens": MOST_TOKENS}

    def ask():
        if not is_streamed:
            return api.chat.completions.create(**request).choices[0]
        with api.chat.completions.stream(**request) as stream:
            return stream.get_final_completion().choices[0]

    first = ask()
    assert first.finish_reason == "tool_calls", first
    (call,) = first.message.tool_calls
    result = get_temperature(**json.loads(call.function.arguments))
    messages += [first.message, {"role": "tool", "tool_call_id": call.id, "content": result}]

    assert DEGREES in ask().message.content


@pytest.mark.parametrize("is_streamed", [False, True])
def test_openai_on_responses(api, model, is_streamed):
    items = [{"role": "user", "content": QUESTION}]
    tools = [{"type": "function", **FUNCTION}]
    request = {"model": model, "input": items, "tools": tools, "temperature": 0, "max_output_tokens": MOST_TOKENS}

    def ask():
        if not is_streamed:
            return api.responses.create(**request)
        with api.responses.stream(**request) as stream:
            return stream.get_final_response()

    (call,) = ask().output
    assert call.type == "function_call", call
    result = get_temperature(**json.loads(call.arguments))
    items += [call, {"type": "function_call_output", "call_id": call.call_id, "output": result}]

    assert DEGREES in ask().output_text


@pytest.mark.parametrize("is_streamed", [False, True])
def test_anthropic(url, model, is_streamed):
    import anthropic

    client = anthropic.Anthropic(base_url=url, api_key="unused", max_retries=0)
    messages = [{"role": "user", "content": QUESTION}]
    tools = [{"name": FUNCTION["name"], "description": DESCRIPTION, "input_schema": CITY}]
    prompt = {"model": model, "messages": messages, "tools": tools}
    request = prompt | {"max_tokens": MOST_TOKENS, "extra_body": {"temperature": 0}}

    def ask():
        if not is_streamed:
            return client.messages.create(**request)
        with client.messages.stream(**request) as stream:
            return stream.get_final_message()

    first = ask()
    assert first.stop_reason == "tool_use", first
    counted = client.messages.count_tokens(**prompt).input_tokens
    assert counted == first.usage.input_tokens + first.usage.cache_read_input_tokens
    (call,) = first.content
    result = {"type": "tool_result", "tool_use_id": call.id, "content": get_temperature(**call.input)}
    messages += [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]

    assert DEGREES in ask().content[0].text


@pytest.mark.parametrize(
    ("kind", "is_streamed"),
    [("OpenAIResponsesModel", False), ("OpenAIResponsesModel", True), ("OpenAIChatCompletionsModel", True)],
)
def test_the_agents_sdk(url, model, kind, is_streamed):
    import agents

    agents.set_tracing_disabled(True)

    async def run():
        async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0) as client:
            agent = agents.Agent(
                name="Forecaster",
                model=getattr(agents, kind)(model, client),
                model_settings=agents.ModelSettings(temperature=0, max_tokens=MOST_TOKENS),
                tools=[agents.function_tool(get_temperature)],
            )
            if not is_streamed:
                return await agents.Runner.run(agent, QUESTION, max_turns=2)
            result = agents.Runner.run_streamed(agent, QUESTION, max_turns=2)
            async for _ in result.stream_events():
                pass
            return result

    result = asyncio.run(run())

    assert [item.type for item in result.new_items] == [
        "tool_call_item",
        "tool_call_output_item",
        "message_output_item",
    ]
    assert DEGREES in result.final_output


def test_langchain(url, model):
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    thermometer, messages = tool(get_temperature), [("user", QUESTION)]
    chat = ChatOpenAI(model=model, base_url=f"{url}/v1", api_key="unused", temperature=0, max_tokens=MOST_TOKENS)
    chat = chat.bind_tools([thermometer])

    first = chat.invoke(messages)
    (call,) = first.tool_calls

    assert DEGREES in chat.invoke([*messages, first, thermometer.invoke(call)]).content


def test_the_first_requests_of_coding_agents_get_valid_streams(url):
    with httpx2.Client(base_url=url, timeout=None) as http:
        response = streamed_response(http.post("/v1/responses", json=codex_request(temperature=0)))
        message = streamed_message(http.post("/v1/messages?beta=true", json=claude_code_request(temperature=0)))

    assert response["status"] == "completed" and response["output"]
    assert message["stop_reason"] in ("end_turn", "tool_use") and message["content"]
