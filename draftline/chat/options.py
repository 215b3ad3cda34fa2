"""A request's tools and template options."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from draftline.chat.json_values import JsonBudget, short, to_json
from draftline.config.limits import Limits
from draftline.errors import InvalidRequest

NAME = re.compile(r"[\w.:/-]*")
"""Most formats write a tool's name bare, so it cannot be free text."""
_LONGEST_NAME = 256
MOST_TOOLS = 1024


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: dict[str, Any]
    strict: bool
    definition: dict[str, Any]
    """As the template gets it."""


@dataclass(frozen=True)
class ChatOptions:
    tools: tuple[Tool, ...] = ()
    tool_choice: Literal["auto", "none", "required"] = "auto"
    named_tool: str | None = None
    """Makes the choice `required`, for one call of this tool."""
    parallel_tool_calls: bool = True
    thinking_budget: int | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    @property
    def callable_tools(self) -> tuple[Tool, ...]:
        if self.tool_choice == "none":
            return ()
        return tuple(tool for tool in self.tools if self.named_tool in (None, tool.name))


NO_OPTIONS = ChatOptions()


def parse_options(given: Mapping[str, Any], limits: Limits) -> ChatOptions:
    """`given` has OpenAI's and vLLM's field names. None counts as absent."""
    given, budget = _without_nulls(given), JsonBudget(limits)
    for name, value in given.items():
        budget.spend(value, name)
    tools = _tools(given.get("tools", []))
    choice, named_tool = _choice(given.get("tool_choice", "auto"), tools)
    continues = bool(given.get("continue_final_message"))
    if continues and given.get("add_generation_prompt"):
        raise InvalidRequest("give continue_final_message or add_generation_prompt, got both")
    if (thinking_budget := given.get("thinking_token_budget")) is not None and thinking_budget < 0:
        raise InvalidRequest(f"thinking_budget must be 0 or more, got {thinking_budget}")
    return ChatOptions(
        tools,
        choice,
        named_tool,
        parallel_tool_calls=bool(given.get("parallel_tool_calls", True)) and not named_tool,
        thinking_budget=thinking_budget,
        variables=_variables(given.get("chat_template_kwargs", {}), given.get("reasoning_effort")),
        add_generation_prompt=bool(given.get("add_generation_prompt", not continues)),
        continue_final_message=continues,
    )


def tool_name(name: Any, place: str) -> str:
    if not isinstance(name, str) or not 0 < len(name) <= _LONGEST_NAME or not NAME.fullmatch(name):
        raise InvalidRequest(f"{place} must be 1 to {_LONGEST_NAME} letters, digits or _.:/-, got {short(name)}")
    return name


def _tools(given: Any) -> tuple[Tool, ...]:
    if not isinstance(given, list):
        raise InvalidRequest(f"tools must be a JSON list, got {short(given)}")
    if len(given) > MOST_TOOLS:
        raise InvalidRequest(f"tools may hold {MOST_TOOLS} tools, got {len(given)}")
    tools: dict[str, Tool] = {}
    for index, item in enumerate(given):
        tool = _tool(item, f"tools[{index}]")
        if tools.setdefault(tool.name, tool) is not tool:
            raise InvalidRequest(f"tools[{index}] repeats the name {tool.name}")
    return tuple(tools.values())


def _tool(given: Any, place: str) -> Tool:
    match given:
        case {"function": dict(function)} if given.get("type", "function") == "function":
            function = _without_nulls(function)
        case _:
            raise InvalidRequest(f'{place} must be {{"type": "function", "function": {{...}}}}, got {short(given)}')
    for key, kind, wanted in (
        ("description", str, "a string"),
        ("parameters", dict, "a JSON schema"),
        ("strict", bool, "true or false"),
    ):
        if not isinstance(function.get(key, kind()), kind):
            raise InvalidRequest(f"{place}.function.{key} must be {wanted}, got {short(function[key])}")
    try:
        to_json(function)
    except ValueError as error:
        raise InvalidRequest(f"{place} must be JSON, which has no NaN or infinity") from error
    parameters = function.get("parameters", {"properties": {}})
    if parameters.get("type", "object") != "object":
        raise InvalidRequest(f"{place}.function.parameters must have the type object, got {short(parameters['type'])}")
    name = tool_name(function.get("name"), f"{place}.function.name")
    return Tool(name, parameters, function.get("strict", False), {"type": "function", "function": function})


def _choice(given: Any, tools: tuple[Tool, ...]) -> tuple[Literal["auto", "none", "required"], str | None]:
    match given:
        case "required" if not tools:
            raise InvalidRequest("tool_choice required needs tools, got none")
        case "auto" | "none" | "required":
            return given, None
        case {"function": {"name": str(name)}}:
            if all(tool.name != name for tool in tools):
                raise InvalidRequest(f"tool_choice names {short(name)}, which is not in tools")
            return "required", name
    raise InvalidRequest(f"tool_choice must be auto, none, required or an object that names a tool, got {short(given)}")


def _variables(given: Any, effort: str | None) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise InvalidRequest(f"chat_template_kwargs must be a JSON object, got {short(given)}")
    if effort is None:
        return given
    thinks = given.get("enable_thinking", effort != "none")
    # DeepSeek's and Granite's templates call the switch `thinking`.
    return {"reasoning_effort": effort, "enable_thinking": thinks, "thinking": thinks} | given


def _without_nulls(given: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in given.items() if value is not None}
