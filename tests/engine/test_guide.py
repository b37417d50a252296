"""Masks on the host, with no model: a writer that takes any allowed token must still end with a valid reply."""

import json
import random

import jsonschema
import numpy as np
import pytest

from glmjax import InputError, SamplingParams
from glmjax.chat import Tokenizer
from glmjax.chat.constraints import NamedTool, with_tools
from glmjax.chat.reasoning import reply_params
from glmjax.engine.steering.guide import ALL_TOKENS, Guide, Rules
from tests.support.schemas import random_schema
from tests.support.servers import DEMO, END, VOCAB_SIZE
from tests.support.tool_calls import PLAIN, STRING, THINKING, call, parse_both_ways, tool

TOKENIZER = Tokenizer(DEMO)
(END_THINK,) = TOKENIZER.encode("</think>")


def guide_for(prompt=PLAIN, tools=None, choice="auto", **options):
    params = with_tools(reply_params(SamplingParams(**options), prompt), tools, choice)
    return Guide(Rules(params, TOKENIZER, VOCAB_SIZE, [END]), params.begins_in_reasoning)


def allowed(guide, drafts=()):
    masks = np.full((1 + len(drafts), VOCAB_SIZE // 32), ALL_TOKENS)
    guide.advance([], drafts)
    guide.fill(masks)
    return [np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist() for mask in masks]


def takes(guide, *texts):
    """Whether it lets these pieces be written, each in its usual tokens, and then lets the reply end."""
    for token_id in [*(token_id for text in texts for token_id in TOKENIZER.encode(text)), END]:
        if token_id not in allowed(guide)[0]:
            return False
        guide.advance([token_id], ())
    return True


def random_reply(guide, chance):
    """Favours tags and digits, which are what a parser could misread."""
    written = []
    while END not in written:
        options = allowed(guide)[0]
        assert guide.error is None
        telling = [each for each in options if each >= END or TOKENIZER.token_bytes(each).isdigit()]
        written.append(chance.choice(telling if telling and chance.random() < 0.5 else options))
        guide.advance(written[-1:], ())
    return TOKENIZER.decode(written)


def named(name, parameters, **others):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **others}}


@pytest.mark.parametrize("seeds", [range(15), pytest.param(range(15, 300), marks=pytest.mark.slow)])
def test_whatever_the_masks_allow_is_parsed_as_valid(seeds):
    for chance in map(random.Random, seeds):
        schemas = {"get": random_schema(chance), "get_all": random_schema(chance)}
        answer = random_reply(guide_for(structured_outputs={"json": schemas["get"]}), chance)
        jsonschema.validate(json.loads(answer), schemas["get"], format_checker=jsonschema.FormatChecker())

        tools = [named(*each) for each in schemas.items()]
        text = random_reply(guide_for(tools=tools, choice=chance.choice(["required", NamedTool("get")])), chance)
        reply = parse_both_ways(text, tools=tools)
        assert reply.called_tools and not reply.content and len(reply.calls) == text.count("<tool_call>"), text
        for name, arguments in reply.usable:
            jsonschema.validate(arguments, schemas[name], format_checker=jsonschema.FormatChecker())


def test_the_grammar_starts_inside_a_run_of_drafts_and_rejected_drafts_leave_no_trace():
    guide = guide_for(THINKING, structured_outputs={"regex": "[12][34]"})
    one, two, three, four = (TOKENIZER.encode(digit)[0] for digit in "1234")
    for _ in range(2):
        first, second, *answer = allowed(guide, [three, END_THINK, one, four])
        assert first == second and {three, END_THINK} <= set(first) and END not in first
        assert answer == [[one, two], [three, four], [END]]
    guide.advance([END_THINK, two], ())
    assert allowed(guide, [one])[0] == [three, four]


@pytest.mark.parametrize(
    ("blanks", "passes"),
    [("", True), (" ", True), ("\n    ", True), ("\n\t", True), ("  ", False), (" \t", False), ("\n\n", False)],
)
def test_json_may_be_indented_but_not_padded(blanks, passes):
    assert takes(guide_for(structured_outputs={"json_object": True}), '{"a":', blanks, "1}") == passes


def test_strict_tools_leave_the_choice_to_the_model():
    tools = [named("add", tool("", ["a"], a={"type": "integer"})["function"]["parameters"], strict=True), tool("ping")]

    def takes_reply(text, **options):
        return takes(guide_for(tools=tools, **options), text)

    assert takes_reply("No need.") and takes_reply("First: " + call("add", a=1) + call("ping", any="thing"))
    assert not any(map(takes_reply, [call("add", a="x"), call("add"), call("other")]))
    assert not takes_reply("No need.", choice="required")
    assert not takes_reply(call("add", a=1) * 2, choice=NamedTool("add"))
    as_json = {"structured_outputs": {"json_object": True}}
    assert (
        takes_reply("{}", **as_json) and takes_reply(call("add", a=1), **as_json) and not takes_reply("Hi", **as_json)
    )


@pytest.mark.parametrize(("closing", "is_taken"), [("b", True), ("arg_value", False)])
def test_a_value_cannot_spell_a_tag(closing, is_taken):
    guide = guide_for(tools=[tool("save", text=STRING)], choice="required")
    pieces = "<tool_call>save<arg_key>text</arg_key><arg_value>", "a </", closing, ">", "</arg_value></tool_call>"
    assert takes(guide, *pieces) == is_taken


def test_reasoning_cannot_end_unseen():
    for pieces in (["</", "think", ">"], ["<tool_call>"]):
        assert not takes(guide_for(THINKING, structured_outputs={"regex": "[12]"}), *pieces, "</think>1")
    assert takes(guide_for(THINKING, structured_outputs={"regex": "[12]"}), "a <b>", "</think>1")


def test_min_tokens_yields_only_to_a_grammar_that_has_ended():
    def takes_reply(text):
        return takes(guide_for(structured_outputs={"regex": "[12]{1,3}"}, min_tokens=9), *text)

    assert takes_reply("121") and not takes_reply("12")


@pytest.mark.parametrize(
    ("structure", "good", "bad"),
    [
        ({"choice": ["yes", "no", "né\n"]}, "né\n", "maybe"),
        ({"grammar": 'root ::= [12] ("+" root)?'}, "1+2", "1+"),
        ({"grammar": 'start: "(" start? ")"'}, "(())", "(()"),
        ({"json": '{"type": "integer"}'}, "12", "1.5"),
        ({"json_object": True, "regex": None}, '{"a": [1]}', "[1]"),
    ],
)
def test_each_kind_of_structure(structure, good, bad):
    assert takes(guide_for(structured_outputs=structure), good)
    assert not takes(guide_for(structured_outputs=structure), bad)


def test_a_long_chain_of_references_does_not_end_the_process():
    chain = {f"d{number}": {"$ref": f"#/$defs/d{number + 1}"} for number in range(5000)}
    schema = {"$ref": "#/$defs/d0", "$defs": chain | {"d5000": {"type": "integer"}}}
    assert takes(guide_for(structured_outputs={"json": schema}), "12")


def forcing(schema):
    return {"tools": [tool("f", x=schema)], "choice": "required"}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"structured_outputs": {"json": {"type": "array", "uniqueItems": True}}}, "uniqueItems"),
        ({"structured_outputs": {"json": {"not": {}, "x-guidance": {"lenient": True}}}}, '"not"'),
        ({"structured_outputs": {"json": {"$ref": "#"}}}, "no token can continue"),
        ({"structured_outputs": {"json": {"enum": list(range(100_000))}}}, "too large"),
        ({"structured_outputs": {"json": {"required": list(map(str, range(401)))}}}, "required may have 400"),
        ({"structured_outputs": {"regex": "("}}, "the regex cannot be enforced"),
        ({"structured_outputs": {"grammar": "start: missing"}}, "missing"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "exactly one"),
        ({"structured_outputs": {"structural_tag": "a"}}, "unknown key structural_tag"),
        ({"structured_outputs": {"choice": []}}, "choice must be"),
        ({"structured_outputs": {"regex": "a"}, "ignore_eos": True}, "ignore_eos"),
        ({"logit_bias": {1: 101}}, "logit_bias must be"),
        ({"min_tokens": 3, "max_tokens": 2}, "more than max_tokens"),
        (forcing({"type": "array", "uniqueItems": True}), "uniqueItems"),
        (forcing({"type": "string", "not": {"const": "a"}}), "the tool 'f': not cannot"),
        (forcing({"type": "string", "format": "colour"}), "format"),
        (forcing({"type": "string", "pattern": "(?=a)"}), "look-ahead"),
        (forcing({"type": "string", "$ref": "#/nowhere"}), r"\$ref"),
        ({"tools": [named("f", {"minProperties": 1})], "choice": "required"}, "minProperties"),
        ({"tools": [tool("f")], "choice": NamedTool("g")}, "not among the tools"),
        ({"choice": "required"}, "no tools"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(options, cause):
    with pytest.raises(InputError, match=cause):
        guide_for(**options)
