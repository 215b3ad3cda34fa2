"""Turns a chat's tool choice and thinking budget, and the request's own guide, into one guide."""

from dataclasses import replace

import numpy as np

from draftline.chat.formats.base import CallFormat
from draftline.chat.model import ChatModel
from draftline.chat.options import ChatOptions, Tool
from draftline.chat.parser import Start
from draftline.chat.rules import ANY_TEXT, Rules, quoted
from draftline.engine.request import Guide
from draftline.engine.sampling.grammars import GUIDE_LABEL, ComposedGuide, Part, check_schema
from draftline.errors import InvalidRequest

_ANSWER = "answer"


def chat_guide(chat: ChatModel, options: ChatOptions, prompt_ids: np.ndarray, guide: Guide | None) -> Guide | None:
    """None if the model is free, which is the usual case with tools and costs nothing."""
    start, tools = chat.start(options, prompt_ids), options.callable_tools
    is_required = options.tool_choice == "required"
    may_reason = start is not Start.TEXT
    limits_calls = tools and (is_required or not options.parallel_tool_calls or any(tool.strict for tool in tools))
    bans_calls = options.tools and not tools and chat.markers.has_token(chat.calls.opener)
    has_budget = may_reason and options.thinking_budget is not None
    has_more_to_do = (tools or may_reason) if guide else (limits_calls or bans_calls or has_budget)
    if not has_more_to_do:
        return guide

    rules, answers = Rules(chat.markers, is_beside_json=bool(guide and tools and not chat.calls.opener)), []
    if tools:
        calls, enforced = chat.calls, [_enforced(tool, is_required) for tool in tools]
        rest = calls.rule_after_opener(rules, enforced, options.parallel_tool_calls)
        if is_required:
            openers = [rules.literal(calls.opener)]
        elif guide or not calls.opener:
            openers = [rules.literal(opener) for opener in (calls.opener, *calls.other_openers)]
        else:
            openers = [rules.after(rules.without(calls.openers), opener) for opener in calls.openers]
        answers += [f"{opener} {rest}" for opener in openers]
    if not is_required:
        answers.append(f"@{_ANSWER}" if guide else _free_text(rules, chat.calls if tools else None))
    grammar = rules.text(f"{_reasoning(rules, chat, start, options.thinking_budget)} {rules.either(answers)}")
    parts = [
        Part(name, f"the schema of tool {tool.name}", Guide("json_schema", text, tool.strict), is_compact=True)
        for name, (tool, text) in rules.schemas.items()
    ]
    if guide and not is_required:
        parts.append(Part(_ANSWER, GUIDE_LABEL, guide))
    return ComposedGuide("ebnf_grammar", grammar, parts=tuple(parts))


def _enforced(tool: Tool, is_required: bool) -> Tool:
    """A tool that is neither strict nor forced takes any arguments, as it would with no guide."""
    if not (tool.strict or is_required):
        return replace(tool, parameters={})
    check_schema(tool.parameters, f"the schema of tool {tool.name}")
    return tool


def _free_text(rules: Rules, calls: CallFormat | None) -> str:
    """It holds no opener, and does not begin as a call without one does."""
    starts, text = (calls.bare_starts, rules.without(calls.openers)) if calls else ((), ANY_TEXT)
    spaced = [" ".join(rf"/\s*/ {quoted(letter)}" for letter in "".join(start.split())) for start in starts]
    return rules.terminal(" & ".join([f"({text})", *(f"~({start} {ANY_TEXT})" for start in spaced)]))


def _reasoning(rules: Rules, chat: ChatModel, start: Start, budget: int | None) -> str:
    if start is Start.TEXT or not (thinking := chat.thinking):
        return ""
    if budget is None:
        body = rules.until(thinking.close)
    elif chat.markers.has_token(thinking.close):
        body = f"{rules.rule(ANY_TEXT, f'max_tokens={budget}') if budget else ''} {rules.literal(thinking.close)}"
    else:
        raise InvalidRequest(f"thinking_budget needs a model that has {thinking.close} as one token")
    padding = rules.terminal(f"{quoted(thinking.padding)}{{0,2}}") if thinking.padding else ""
    if start is Start.REASONING:
        return f"{body} {padding}"
    return f"({padding} {rules.literal(thinking.open)} {body} {padding})?"
