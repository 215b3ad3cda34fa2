import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

from draftline.engine.request import Guide
from draftline.engine.sampling.grammar_trials import GrammarTrials
from draftline.errors import InvalidRequest
from tests.chat.families import family, tool

PAIR = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "boolean"}}, "required": ["a", "b"]}


def schema_guide(schema, strict=False):
    return Guide("json_schema", json.dumps(schema), strict)


def chain(length, link=lambda reference: reference):
    links = {f"d{n}": link({"$ref": f"#/$defs/d{n + 1}"}) for n in range(length)}
    return {"$defs": links | {f"d{length}": {"type": "integer"}}, "$ref": "#/$defs/d0"}


def chain_of_rules(count):
    links = "".join(f'r{n} ::= "a" r{n + 1}\n' for n in range(count - 2))
    return f'root ::= r0\n{links}r{count - 2} ::= "b"'


@pytest.mark.parametrize("guide", [schema_guide(PAIR), Guide("json")])
@pytest.mark.parametrize("space", [" ", "\n"])
def test_a_model_that_favours_whitespace_still_ends_its_json(qwen, guide, space):
    matcher, (favourite,), ids = qwen.compiler.compile(guide).matcher, qwen.ids(space), []
    for wanted in qwen.spelled('{"a":1,"b":true}'):
        while (
            len(ids) < 1000
            and matcher.compute_logit_bias()[favourite]
            and qwen.tokenizer.decode(ids).count('"') % 2 == 0
        ):
            ids.append(favourite)
            matcher.consume_token(favourite)
        assert matcher.consume_token(wanted)
        ids.append(wanted)
    assert matcher.is_stopped()
    assert 40 < len(ids) < 1000
    assert json.loads(qwen.tokenizer.decode(ids)) == {"a": 1, "b": True}


@pytest.mark.parametrize(
    ("schema", "answer", "cause"),
    [
        ({"type": "string", "format": "directory-path"}, '"/tmp"', "directory-path"),
        ({"type": "object", "propertyNames": {"pattern": "^a"}}, '{"a": 1}', "propertyNames"),
        ({"type": "array", "uniqueItems": True}, "[1, 2]", "uniqueItems"),
        ({"type": "integer", "not": {"const": 1}}, "2", "not"),
    ],
)
def test_a_keyword_that_cannot_be_enforced_is_refused_only_if_strict(qwen, schema, answer, cause):
    assert qwen.allows(qwen.compiler.compile(schema_guide(schema)).matcher, answer)
    with pytest.raises(InvalidRequest, match=f"strict schema: .*{cause}"):
        qwen.compiler.compile(schema_guide(schema | {"x-guidance": {"lenient": True}}, strict=True))


def test_one_of_is_served_where_a_field_tells_the_objects_apart(qwen):
    kinds = [{"type": "object", "properties": {"kind": {"const": kind}}, "required": ["kind"]} for kind in "ab"]
    matcher = qwen.compiler.compile(schema_guide({"oneOf": kinds}, strict=True)).matcher
    assert [qwen.allows(matcher, f'{{"kind": "{kind}"}}') for kind in "abc"] == [True, True, False]


@pytest.mark.parametrize("name", ["qwen", "qwen3.5", "gemma4"])
def test_a_pattern_with_look_ahead_is_named(name):
    model, schema = family(name, True), {"type": "string", "pattern": "(?!x).+"}
    with pytest.raises(InvalidRequest, match=r"\(\?!x\)\.\+.*look-ahead"):
        model.compiler.compile(schema_guide(schema))
    with pytest.raises(InvalidRequest, match=r"\(\?!x\)\.\+.*look-ahead"):
        model.matcher(tools=[tool("f", {"a": schema})], tool_choice="required")


def test_deep_and_recursive_schemas_are_served_up_to_the_limit(qwen):
    assert qwen.allows(qwen.compiler.compile(schema_guide(chain(250))).matcher, "1")
    assert qwen.allows(qwen.compiler.compile(schema_guide({"type": "array", "items": {"$ref": "#"}})).matcher, "[[]]")


@pytest.mark.parametrize(
    ("guide", "error"),
    [
        (schema_guide(chain(5000)), "more than 256 levels deep"),
        (schema_guide({"enum": [0] * 2**17}), "more than 131072 JSON values"),
        (Guide("json_schema", "[" * 100_000), "not a valid json_schema"),
        (Guide("ebnf_grammar", f"start: %json {json.dumps(chain(5000))}"), "nested too deeply"),
        (Guide("ebnf_grammar", chain_of_rules(20_000)), "may have 10000 rules, got 20000"),
        (Guide("ebnf_grammar", chain_of_rules(10_000)), "takes more than 1.5 s to compile"),
        (Guide("ebnf_grammar", "root ::= missing"), "not a valid ebnf_grammar: .*missing"),
    ],
    ids=["references", "values", "brackets", "references in a grammar", "rules", "time", "undefined"],
)
def test_a_guide_that_is_too_much_costs_only_its_request(qwen, guide, error):
    with pytest.raises(InvalidRequest, match=error):
        qwen.compiler.compile(guide)
    assert qwen.allows(qwen.compiler.compile(Guide("regex", "a+")).matcher, "aa")


def test_requests_of_one_salt_share_a_grammars_trial(qwen, monkeypatch):
    tried, all_wait, try_anew = [], threading.Barrier(4), GrammarTrials._verdict
    monkeypatch.setattr(GrammarTrials, "_verdict", lambda *given: tried.append(1) or try_anew(*given))

    def refuse(salt, is_in_crowd=False):
        if is_in_crowd:
            all_wait.wait()
        with pytest.raises(InvalidRequest, match="nested too deeply"):
            qwen.compiler.compile(Guide("ebnf_grammar", f"start: %json {json.dumps(chain(5001))}"), salt)
        return len(tried)

    qwen.compiler.warm_up()
    tried.clear()
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(refuse, "aaaa", [True] * 4)) == [1] * 4
    assert [refuse("a"), refuse("b")] == [1, 2]


def test_a_trial_that_the_host_spoils_is_made_again(qwen, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(GrammarTrials, "_process", Mock(side_effect=OSError("out of processes")))
        with pytest.raises(OSError, match="out of processes"):
            qwen.compiler.compile(Guide("regex", "again+"))
    assert qwen.allows(qwen.compiler.compile(Guide("regex", "again+")).matcher, "againn")


def test_a_chain_of_references_in_a_tool_is_refused_by_name(each):
    deep = {"type": "function", "function": {"name": "deep", "parameters": chain(5000)}}
    with pytest.raises(InvalidRequest, match="tool deep is more than 256 levels"):
        each.matcher(tools=[deep], tool_choice="required")
    assert each.parse(each.sample.replace("forecast", "deep"), tools=[deep]).calls[0][0] == "deep"


@pytest.mark.parametrize("name", ["qwen", "qwen3.5", "gemma4", "deepseek-v3.2"])
def test_any_schema_is_served_or_refused(name):
    model, draws, outcomes = family(name, True), random.Random(0), set()
    keywords = "type properties required items anyOf oneOf allOf enum const $ref minLength maxItems pattern format"
    words = ["string", "object", "array", "integer", "null", "#", "#/properties/a", "#/no", "(", "a", "", '"', "\n"]

    def junk(depth):
        if not depth or draws.random() < 0.3:
            return draws.choice([*words, 0, 2, -1, 1.5, True, False, None])
        if draws.random() < 0.25:
            return [junk(depth - 1) for _ in range(draws.randrange(3))]
        return {key: junk(depth - 1) for key in draws.sample([*keywords.split(), "additionalProperties", "a"], 2)}

    for _ in range(200):
        tools = [tool("forecast", {"city": junk(3)}, strict=draws.random() < 0.5)]
        assert model.parse(model.sample, tools=tools).calls
        try:
            model.matcher(tools=tools, tool_choice="required")
            outcomes.add("served")
        except InvalidRequest:
            outcomes.add("refused")
    assert outcomes == {"served", "refused"}
