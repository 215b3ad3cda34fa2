"""For each format: its marker tokens, an answer as its models write it, and a tiny tokenizer that has the tokens."""

import json
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import count, pairwise

import numpy as np
from tokenizers import AddedToken

from draftline.chat.events import Reasoning, Text, ToolCall
from draftline.chat.options import parse_options
from draftline.config import Settings
from draftline.config.limits import Limits
from draftline.engine.sampling.chat_guides import chat_guide
from draftline.engine.sampling.guides import GuideCompiler
from draftline.prompts.inputs import PromptInput
from draftline.prompts.preprocessor import Preprocessor
from draftline.prompts.text.detokenizer import Detokenizer
from draftline.prompts.text.tokenizer import ChatTokenizer
from tests.support.tiny_tokenizers import CHATML, byte_level_tokenizer, sentencepiece_tokenizer
from tests.support.tiny_vision import new_folder, tiny


def tool(name, properties, required=(), **more):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    return {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": parameters, **more}}


TOOLS = [tool("forecast", {"city": {"type": "string"}, "days": {"type": "integer"}}, ["city"]), tool("clock", {})]
CALLS = [("forecast", {"city": "Łódź", "days": 2}), ("clock", {})]
_ARGUMENTS = '{"city": "Łódź", "days": 2}'
_OBJECTS = f'{{"name": "forecast", "arguments": {_ARGUMENTS}}}', '{"name": "clock", "arguments": {}}'
_THINK = ["<think>", "</think>"]
_GLM = ["<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", *_THINK]


def _bars(text):
    return text.replace("|", "\uff5c")


_DEEPSEEK = _bars("<|tool▁calls▁begin|> <|tool▁call▁begin|> <|tool▁sep|> <|tool▁call▁end|> <|tool▁calls▁end|>").split()


def _dsml(block, space=""):
    text = (
        f'<@{block}>\n<@invoke name="forecast">\n<@parameter name="city" string="true">Łódź</@parameter>\n'
        '<@parameter name="days" string="false">2</@parameter>\n</@invoke>\n'
        f'<@invoke name="clock">\n</@invoke>\n</@{block}>'
    )
    return [_bars("|DSML|"), *_THINK], text.replace("@", _bars("|DSML|") + space)


SAMPLES = {
    "qwen": (
        ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", *_THINK],
        "<tool_call>\n{}\n</tool_call>\n<tool_call>\n{}\n</tool_call>".format(*_OBJECTS),
    ),
    "qwen3.5": (
        ["<tool_call>", "</tool_call>", *_THINK],
        "<tool_call>\n<function=forecast>\n<parameter=city>\nŁódź\n</parameter>\n<parameter=days>\n2\n</parameter>\n"
        "</function>\n</tool_call>\n<tool_call>\n<function=clock>\n</function>\n</tool_call>",
    ),
    "granite": (["<|tool_call|>"], "<|tool_call|>[{}, {}]".format(*_OBJECTS)),
    "granite3.1": (
        ["<|tool_call|>"],
        f'<tool_call>[{{"arguments": {_ARGUMENTS}, "name": "forecast"}}, {{"arguments": {{}}, "name": "clock"}}]',
    ),
    "llama3": (["<|python_tag|>"], f'{{"name": "forecast", "parameters": {_ARGUMENTS}}}'),
    "mistral-json": (["[TOOL_CALLS]"], "[TOOL_CALLS][{}, {}]".format(*_OBJECTS)),
    "mistral": (
        ["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"],
        f"[TOOL_CALLS]forecast[ARGS]{_ARGUMENTS}[TOOL_CALLS]clock[ARGS]{{}}",
    ),
    "gemma4": (
        ["<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"],
        '<|tool_call>call:forecast{city:<|"|>Łódź<|"|>,days:2}<tool_call|><|tool_call>call:clock{}<tool_call|>',
    ),
    "glm4.5": (
        _GLM,
        "<tool_call>forecast\n<arg_key>city</arg_key>\n<arg_value>Łódź</arg_value>\n<arg_key>days</arg_key>\n"
        "<arg_value>2</arg_value>\n</tool_call>\n<tool_call>clock\n</tool_call>",
    ),
    "glm4.7": (
        _GLM,
        "<tool_call>forecast<arg_key>city</arg_key><arg_value>Łódź</arg_value><arg_key>days</arg_key>"
        "<arg_value>2</arg_value></tool_call><tool_call>clock</tool_call>",
    ),
    "deepseek-v3": (
        [*_DEEPSEEK, *_THINK],
        "{0}{1}function{2}forecast\n```json\n{5}\n```{3}\n{1}function{2}clock\n```json\n{{}}\n```{3}{4}".format(
            *_DEEPSEEK, _ARGUMENTS
        ),
    ),
    "deepseek-v3.1": (
        [*_DEEPSEEK, *_THINK],
        "{0}{1}forecast{2}{5}{3}{1}clock{2}{{}}{3}{4}".format(*_DEEPSEEK, _ARGUMENTS),
    ),
    "deepseek-v3.2": _dsml("function_calls"),
    "deepseek-v4": _dsml("tool_calls"),
    "deepseek-v4.1": _dsml("calls", " "),
}
_NUMBERS = count()
_SPECIAL = ("granite", "granite3.1", "llama3", "mistral", "mistral-json", "gemma4")
"""These flag their markers as special, so that decoding skips them."""


@dataclass
class Parsed:
    reasoning: str
    text: str
    calls: list
    reasoning_tokens: int = 0


class Family:
    def __init__(self, name, has_tokens=True, template=CHATML, tool_format=None):
        self.name, (tokens, self.sample) = name, SAMPLES[name]
        self.tokens, self.calls = tokens, CALLS[: 1 if name == "llama3" else 2]
        self.reference = (sentencepiece_tokenizer if name == "gemma4" else byte_level_tokenizer)(chat_template=template)
        if has_tokens:
            self.reference.add_tokens([AddedToken(each, special=name in _SPECIAL, normalized=False) for each in tokens])
        folder = new_folder(f"chat-{next(_NUMBERS)}")
        self.reference.save_pretrained(folder)
        (folder / "config.json").write_text((tiny("byte_level").folder / "config.json").read_text())
        self.settings = Settings(model=str(folder), target_device="cpu", tool_format=tool_format or name)
        self.tokenizer = ChatTokenizer(self.settings)
        self.chat = self.tokenizer.chat

    @cached_property
    def compiler(self):
        return GuideCompiler(self.tokenizer, self.tokenizer.size)

    @cached_property
    def _preprocessor(self):
        return Preprocessor(self.settings)

    def prompt(self, messages, **options):
        given = PromptInput(messages=json.dumps(messages), chat_options=parse_options(options, Limits()))
        return self._preprocessor(given).input_ids.tolist()

    def ids(self, text):
        """As in the middle of a text, where SentencePiece adds no space."""
        return self.tokenizer.encode(f"<|im_start|>{text}", add_special_tokens=False)[1:]

    def spelled(self, text):
        """With no marker token."""
        return [id_ for letter in text for id_ in self.ids(letter)]

    def parse(self, answer, prompt="", cuts=(), is_cut=False, **options):
        ids = self.ids(answer) if isinstance(answer, str) else answer
        context = self.ids(f"Hi{prompt}") if isinstance(prompt, str) else prompt
        parser = self.chat.parser(parse_options({"tools": TOOLS} | options, Limits()), np.array(context))
        text, events, places = Detokenizer(self.tokenizer, context_ids=context), [], [0, *sorted(cuts), len(ids)]
        for start, end in pairwise(places):
            events += parser.feed(text.push_tokens(ids[start:end])[0])
        return gathered(events + parser.finish(text.flush(), is_cut), parser)

    def matcher(self, prompt="", guide=None, **options):
        composed = chat_guide(self.chat, parse_options(options, Limits()), np.array(self.ids(f"Hi{prompt}")), guide)
        return self.compiler.compile(composed).matcher

    def allows(self, matcher, answer):
        matcher, ids = matcher.deep_copy(), self.ids(answer)
        return matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()

    def wander(self, matcher, seed, limit=3000):
        """An answer of a model that picks allowed tokens at random, and likes those that close things."""
        matcher, random, ids = matcher.deep_copy(), np.random.default_rng(seed), []
        weights = np.ones(self.tokenizer.size)
        weights[[id_ for letter in '"]},' for id_ in self.ids(letter)]] = 40
        weights[[*self.chat.markers.ids.values(), *self.tokenizer.end_ids]] = 40
        closer, plan = self.chat.markers.spell(getattr(self.chat.calls, "value_end", "")), []
        while len(ids) < limit:
            allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8)[: len(weights)] > 0
            assert not matcher.is_error(), matcher.get_error()
            if not plan and random.random() < 0.15:
                plan = self.ids("\n" * (self.name == "qwen3.5") + closer)
            if plan and allowed[plan[0]]:
                id_ = plan.pop(0)
            else:
                id_, plan = int(random.choice(len(weights), p=weights * allowed / (weights * allowed).sum())), []
            if id_ in self.tokenizer.end_ids:
                return ids
            assert matcher.consume_token(id_), matcher.get_error()
            ids.append(id_)
        raise AssertionError(f"no end: {self.tokenizer.decode(ids, False)[:500]}")


def gathered(events, parser):
    reasoning, text = ("".join(each.text for each in events if isinstance(each, kind)) for kind in (Reasoning, Text))
    calls = [(each.name, json.loads(each.arguments.encode())) for each in events if isinstance(each, ToolCall)]
    assert parser.call_count == len(calls)
    return Parsed(reasoning, text, calls, parser.reasoning_tokens)


family = cache(Family)
