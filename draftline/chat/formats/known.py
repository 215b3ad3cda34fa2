"""The formats by name, and which one a checkpoint uses."""

from collections.abc import Collection
from dataclasses import replace

from draftline.chat.formats.base import Call, CallFormat, Thinking
from draftline.chat.formats.gemma_calls import GemmaCalls
from draftline.chat.formats.json_calls import JsonCalls, NamedCalls
from draftline.chat.formats.tagged_calls import TaggedCalls
from draftline.chat.template import PROBE_CALL, ChatTemplate

_BAR = "\uff5c"


def _deepseek(words: str) -> str:
    return f"<{_BAR}{words.replace(' ', '▁')}{_BAR}>"


def _dsml(block: str, space: str = "") -> TaggedCalls:
    tag = f"{_BAR}DSML{_BAR}{space}"
    invoke = f'\n<{tag}invoke name="'
    return TaggedCalls(
        lead="\n\n",
        opener=f"<{tag}{block}>",
        first=invoke,
        name_end='">\n',
        key_open=f'<{tag}parameter name="',
        key_end='"',
        value_open=' string="true">',
        json_open=' string="false">',
        value_end=f"</{tag}parameter>",
        gap="\n",
        end=f"</{tag}invoke>",
        between=invoke,
        last=f"\n</{tag}{block}>",
    )


_GLM = TaggedCalls(
    opener="<tool_call>",
    name_end="",
    key_open="<arg_key>",
    key_end="</arg_key>",
    value_open="<arg_value>",
    value_end="</arg_value>",
    end="</tool_call>",
    between="<tool_call>",
)
_DEEPSEEK = NamedCalls(
    opener=_deepseek("tool calls begin"),
    first=_deepseek("tool call begin"),
    name_end=_deepseek("tool sep"),
    close=_deepseek("tool call end"),
    between=_deepseek("tool call begin"),
    last=_deepseek("tool calls end"),
)
_DEEPSEEK_FUNCTION = f"{_DEEPSEEK.first}function{_DEEPSEEK.name_end}"

FORMATS: dict[str, CallFormat] = {
    "qwen3.5": TaggedCalls(
        lead="\n\n",
        opener="<tool_call>",
        first="\n<function=",
        name_end=">\n",
        key_open="<parameter=",
        key_end=">",
        padding="\n",
        value_end="</parameter>",
        gap="\n",
        end="</function>",
        close="\n</tool_call>",
        between="\n<tool_call>\n<function=",
    ),
    "glm4.5": replace(_GLM, lead="\n", name_end="\n", value_open="\n<arg_value>", gap="\n", between="\n<tool_call>"),
    "glm4.7": _GLM,
    "gemma4": GemmaCalls(
        opener="<|tool_call>", first="call:", quote='<|"|>', close="<tool_call|>", between="<|tool_call>call:"
    ),
    "mistral": NamedCalls(
        opener="[TOOL_CALLS]",
        name_end="[ARGS]",
        id_marker="[CALL_ID]",
        between="[TOOL_CALLS]",
        id_length=9,
        clue="[ARGS]",
    ),
    "mistral-json": JsonCalls(
        opener="[TOOL_CALLS]", first="[", between=", ", last="]", id_length=9, clue="[TOOL_CALLS]"
    ),
    "deepseek-v3": replace(
        _DEEPSEEK,
        first=_DEEPSEEK_FUNCTION,
        name_end="\n```json\n",
        close=f"\n```{_DEEPSEEK.close}",
        between=f"\n{_DEEPSEEK_FUNCTION}",
        clue=_DEEPSEEK.opener,
    ),
    "deepseek-v3.1": _DEEPSEEK,
    "deepseek-v3.2": _dsml("function_calls"),
    "deepseek-v4": _dsml("tool_calls"),
    "deepseek-v4.1": _dsml("calls", " "),
    # Its template asks for <|tool_call|>, but the model spells another marker and sorts the keys.
    "granite3.1": JsonCalls(
        opener="<tool_call>",
        other_openers=("<|tool_call|>",),
        first="[",
        between=", ",
        last="]",
        is_name_last=True,
        clue="<|start_of_role|>tools<|end_of_role|>",
    ),
    "granite": JsonCalls(
        opener="<|tool_call|>", other_openers=("<tool_call>",), first="[", between=", ", last="]", clue="<|tool_call|>"
    ),
    "qwen": JsonCalls(
        lead="\n",
        opener="<tool_call>",
        first="\n",
        close="\n</tool_call>",
        between="\n<tool_call>\n",
        clue='<tool_call>{"name"',
    ),
    "llama3": JsonCalls(
        opener="",
        other_openers=("<|python_tag|>",),
        bare_starts=('{"name"', '{"type": "function"'),
        key="parameters",
        between="; ",
        is_parallel=False,
    ),
}
_THINKING = (
    Thinking("<|channel>thought", "<channel|>", "\n"),
    Thinking("[THINK]", "[/THINK]", ""),
    Thinking("<think>", "</think>", "\n"),
)


def find_format(template: ChatTemplate) -> str | None:
    """The format that writes a call as the template does. A template that knows no tools is taught Qwen's."""
    shown = template.shown_call
    written = {name: calls.write_all([Call(*PROBE_CALL)]) for name, calls in FORMATS.items()}
    clues = _squeezed(template.source + template.shown_tools)
    matches = [
        *(name for name, text in written.items() if text in shown),
        *(name for name, text in written.items() if _squeezed(text) in _squeezed(shown)),
        *(name for name, calls in FORMATS.items() if calls.clue and calls.clue in clues),
    ]
    return next(iter(matches), None if template.shown_tools or shown else "qwen")


def find_thinking(template_source: str, added_tokens: Collection[str]) -> Thinking | None:
    return next((each for known in (template_source, added_tokens) for each in _THINKING if each.close in known), None)


def _squeezed(text: str) -> str:
    return "".join(text.split())
