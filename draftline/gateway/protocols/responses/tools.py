"""Function, custom and namespace tools, all shown to the model as plain functions."""

from collections.abc import Iterable
from typing import NamedTuple

from pydantic import Field

from draftline.gateway.errors import ApiError
from draftline.gateway.protocols.base import Json
from draftline.gateway.protocols.conversation import function_tool
from draftline.gateway.protocols.fields import Fields, Items, note_ignored

CUSTOM_ARGUMENT = "input"
_CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {CUSTOM_ARGUMENT: {"type": "string"}},
    "required": [CUSTOM_ARGUMENT],
    "additionalProperties": False,
}


class Tool(Fields):
    without_effect = frozenset({"defer_loading"})

    type: str
    name: str = ""
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: Json = Field(default_factory=dict)
    tools: Items["Tool"] = Field(default_factory=list)


class Origin(NamedTuple):
    """What the client calls a function."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


def flat_name(name: str, namespace: str | None) -> str:
    return f"{namespace}__{name}" if namespace else name


class Toolbox:
    def __init__(self, tools: Iterable[Tool]) -> None:
        self.functions: list[Json] = []
        self.origins: dict[str, Origin] = {}
        for tool in tools:
            for member in tool.tools if tool.type == "namespace" else [tool]:
                self._add(member, tool.name if tool.type == "namespace" else None)

    def _add(self, tool: Tool, namespace: str | None) -> None:
        if tool.type not in ("function", "custom"):
            note_ignored("hosted tool", tool.type)
            return
        if not tool.name:
            raise ApiError(f"a {tool.type} tool needs a name beside its type", "tools")
        name = flat_name(tool.name, namespace)
        self.origins[name] = Origin(tool.name, namespace, is_custom=tool.type == "custom")
        if tool.type == "function":
            self.functions.append(function_tool(name, tool.description, tool.parameters, tool.strict))
            return
        description = tool.description or ""
        if grammar := tool.format.get("definition"):
            description += f"\nThe {CUSTOM_ARGUMENT} follows this grammar:\n{grammar}"
        self.functions.append(function_tool(name, description, _CUSTOM_PARAMETERS, strict=True))
