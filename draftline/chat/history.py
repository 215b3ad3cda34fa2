"""Rewrites the turns that a template would refuse or pass over into ones that it takes."""

import hashlib
from collections.abc import Callable, Sequence

from draftline.chat.formats.base import Call, CallFormat
from draftline.chat.json_values import to_json
from draftline.chat.messages import parts
from draftline.chat.template import ChatTemplate, Message
from draftline.errors import InvalidRequest

_TOOLS_PROMPT = """You have these tools, each with a JSON schema of its arguments:
{tools}

Only if the request needs a tool, call it like this:
{example}

Otherwise, and once you have the tool's result, reply to the user in plain words."""
_PERSONA = {"role": "system", "content": "You are a helpful assistant."}
_EXAMPLE = Call("tool_name", {"argument_name": "value"})
RESULT_OPEN, RESULT_CLOSE = "<tool_response>", "</tool_response>"


def with_system_turns(messages: list[Message], template: ChatTemplate) -> list[Message]:
    """`developer` becomes `system`, and system turns join the first, for a template that needs it."""
    if not template.names_role("developer") or not template.takes_late_system:
        messages = [each | {"role": "system"} if each["role"] == "developer" else each for each in messages]
    if template.takes_late_system or all(message["role"] != "system" for message in messages[1:]):
        return messages
    system = [message for message in messages if message["role"] == "system"]
    others = [message for message in messages if message["role"] != "system"]
    if any(part["type"] == "image" for message in system for part in parts(message)):
        raise InvalidRequest("a system turn cannot hold an image: the model's chat template moves it to the front")
    return [_joined(system, "\n\n"), *others]


def with_tools_described(
    messages: list[Message], tools: Sequence[Message], calls: CallFormat, template: ChatTemplate
) -> list[Message]:
    """For a template that does not list tools."""
    listed = "\n".join(to_json(tool["function"]) for tool in tools)
    prompt = {"role": "system", "content": _TOOLS_PROMPT.format(tools=listed, example=calls.write_all([_EXAMPLE]))}
    first, *rest = messages
    if first["role"] == "system":
        return [_joined([first, prompt], "\n\n"), *rest]
    if template.takes_system:
        return [_joined([_PERSONA, prompt], " "), *messages]
    return [_joined([first | {"content": prompt["content"]}, first], "\n\n"), *rest]


def with_calls(messages: list[Message], calls: CallFormat | None, template: ChatTemplate) -> list[Message]:
    """Calls that the template cannot write go into the text, as the model wrote them, and results into user turns."""
    turns: list[list[Message]] = []
    names: dict[str, str] = {}
    follows_result = False
    for message in messages:
        if calls and calls.id_length:
            message = _with_ids(message, lambda id_: _short_id(id_, calls.id_length))
        if made := message.get("tool_calls"):
            names |= {call["id"]: call["function"]["name"] for call in made if "id" in call}
            if not template.takes_calls(min(len(made), 2), bool(message["content"])):
                message = _with_calls_as_text(message, calls)
        is_result = message["role"] == "tool"
        if is_result and message.get("tool_call_id") in names:
            message = {"name": names[message["tool_call_id"]]} | message
        if template.takes_results:
            turns.append([message])
            continue
        if is_result:
            wrapped = [{"role": "user", "content": RESULT_OPEN}, message, {"content": RESULT_CLOSE}]
            message = _joined(wrapped, "\n")
        # Many templates insist that user and assistant take turns.
        if (is_result or follows_result) and turns and turns[-1][0]["role"] == message["role"] == "user":
            turns[-1].append(message)
        else:
            turns.append([message])
        follows_result = is_result
    return [turn[0] if len(turn) == 1 else _joined(turn, "\n") for turn in turns]


def _with_calls_as_text(message: Message, calls: CallFormat | None) -> Message:
    if calls is None:
        raise InvalidRequest("tool_calls would be lost: the model's chat template cannot write them; set tool_format")
    made = [Call(call["function"]["name"], call["function"]["arguments"]) for call in message["tool_calls"]]
    if any(part["type"] == "image" for part in parts(message)):
        raise InvalidRequest("an assistant turn with tool_calls cannot hold an image")
    text = "\n".join(part["text"] for part in parts(message))
    return {key: value for key, value in message.items() if key != "tool_calls"} | {
        "content": calls.write_all(made, text)
    }


def _with_ids(message: Message, new: Callable[[str], str]) -> Message:
    if "tool_call_id" in message:
        return message | {"tool_call_id": new(message["tool_call_id"])}
    if "tool_calls" in message:
        return message | {"tool_calls": [call | {"id": new(call.get("id", ""))} for call in message["tool_calls"]]}
    return message


def _short_id(id_: str, length: int | None) -> str:
    return id_ if len(id_) == length and id_.isalnum() else hashlib.sha256(ascii(id_).encode()).hexdigest()[:length]


def _joined(messages: list[Message], separator: str) -> Message:
    """One turn, with the first one's role."""
    runs: list[list[Message]] = []
    for message in messages:
        for index, part in enumerate(parts(message)):
            if index == 0 and runs and runs[-1][0]["type"] == part["type"] == "text":
                runs[-1].append(part)
            else:
                runs.append([part])
    content = [
        run[0] | {"text": separator.join(part["text"] for part in run)} if len(run) > 1 else run[0] for run in runs
    ]
    is_text = len(content) == 1 and content[0]["type"] == "text"
    return messages[0] | {"content": content[0]["text"] if is_text else content}
