"""GLM writes strings without quotes, so the schema decides what a value is."""

import json

import pytest

from tests.support.tool_calls import STRING, call, parse, parse_both_ways

INTEGER = {"type": "integer"}


def read(parameters, **arguments):
    [(_, found)] = parse_both_ways(call("f", **arguments), tools=[{"name": "f", "parameters": parameters}]).usable
    return found


def having(**properties):
    return {"properties": properties}


@pytest.mark.parametrize(
    ("schema", "raw", "value"),
    [
        (STRING, "42", "42"),
        (INTEGER, " 42 ", 42),
        (INTEGER, "many", "many"),
        (INTEGER, "NaN", "NaN"),
        ({"anyOf": [STRING, {"type": "null"}]}, "null", None),
        ({"anyOf": [STRING, {"type": "null"}]}, "42", "42"),
        (STRING | {"nullable": True}, "null", None),
        ({"type": ["string", "number"]}, "42", 42),
        ({"type": ["string", "number"]}, "true", "true"),
        ({"type": ["string", "number"]}, '"quoted"', '"quoted"'),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"enum": ["true", 1]}, "true", "true"),
        ({"const": "1.0"}, "1.0", "1.0"),
        ({"type": ["string", "integer"], "enum": ["1"]}, "1", "1"),
        ({"allOf": [{"type": ["string", "integer"]}, STRING]}, "1", "1"),
        ({"if": {"minLength": 1}, "then": STRING}, "1", "1"),
        ({"$ref": "#/properties/x"}, "1", 1),
        ({"anyOf": [{"$ref": "#/properties/x"}, STRING]}, "1", "1"),
        ({"type": [{}], "anyOf": 3, "$ref": "#/nowhere/at/all", "enum": {}}, "1.5", 1.5),
        (True, '{"a": [true]}', {"a": [True]}),
    ],
)
def test_a_value_follows_its_schema(schema, raw, value):
    assert json.dumps(read(having(x=schema), x=raw)) == json.dumps({"x": value})


@pytest.mark.parametrize(
    "parameters",
    [
        {"oneOf": [having(town=STRING), having(code=STRING)]},
        {"anyOf": [{"allOf": [{"oneOf": [having(code=STRING)]}]}]},
        {"allOf": [having(code={"type": ["string", "integer"]}), having(code=STRING)]},
        {"$ref": "#/definitions/A", "definitions": {"A": having(code=STRING)}},
        having(code={"$ref": "#/$defs/a~1b%20c~0"}) | {"$defs": {"a/b c~": STRING}},
        having(code={"$ref": "#/properties/other/anyOf/1"}, other={"anyOf": [INTEGER, STRING]}),
        having(code={"$ref": "#zip"}) | {"$defs": {"A": STRING | {"$anchor": "zip"}}},
        having(code={"$ref": "zip.json"}) | {"$defs": {"A": STRING | {"$id": "zip.json"}}},
        {"additionalProperties": STRING},
        {"unevaluatedProperties": STRING},
        {"patternProperties": {"od": STRING, "^x": INTEGER}, "additionalProperties": INTEGER},
        {"patternProperties": {"^x": INTEGER}, "additionalProperties": STRING},
        {"patternProperties": {"^(?!x)": STRING}},
        {"if": {"required": ["town"]}, "else": having(code=STRING)},
        {"dependentSchemas": {"code": having(code=STRING)}},
        {"allOf": [{"$ref": "#"}], "anyOf": [{"$ref": "#"}, having(code=STRING)]},
    ],
)
def test_a_type_is_found_wherever_it_is_declared(parameters):
    assert read(parameters, code="10115") == {"code": "10115"}


def test_additional_properties_leave_declared_ones_alone():
    assert read(having(a={}) | {"additionalProperties": STRING}, a="1", b="1") == {"a": 1, "b": "1"}


@pytest.mark.parametrize(
    "parameters",
    [
        {"oneOf": [having(kind={"const": "zip"}, code=STRING), having(kind={"enum": ["row"]}, code=INTEGER)]},
        {"if": having(kind={"const": "zip"}), "then": having(code=STRING), "else": having(code=INTEGER)},
    ],
)
@pytest.mark.parametrize(("kind", "code"), [("zip", "10115"), ("row", 10115)])
def test_the_other_arguments_pick_the_branch(parameters, kind, code):
    expected = {"kind": kind, "code": code}
    assert read(parameters, kind=kind, code="10115") == read(parameters, code="10115", kind=kind) == expected


def chain(length, link):
    links = {str(number): link({"$ref": f"#/$defs/{number + 1}"}) for number in range(length)}
    return having(code={"$ref": "#/$defs/0"}) | {"$defs": links | {str(length): STRING}}


def parse_with(parameters, **arguments):
    return parse([call("f", **arguments)], tools=[{"name": "f", "parameters": parameters}])


@pytest.mark.parametrize(
    "parameters",
    [chain(5000, lambda ref: ref), chain(50, lambda ref: {"anyOf": [ref, dict(ref)]})],
    ids=["long", "wide"],
)
def test_a_large_schema_is_followed(parameters):
    assert parse_with(parameters, code="1").usable == [("f", {"code": "1"})]


def test_a_pattern_cannot_backtrack():
    key = "a" * 60 + "!"
    assert parse_with({"patternProperties": {"^(a+)+$": STRING}}, **{key: "1"}).usable == [("f", {key: 1})]


def test_deep_nesting_is_a_string():
    assert parse_with({}, x="[" * 5000).usable == [("f", {"x": "[" * 5000})]


@pytest.mark.parametrize(
    "parameters", [chain(100, lambda ref: {"anyOf": [ref]}), {"allOf": [STRING] * 300_000}], ids=["deep", "huge"]
)
def test_no_type_is_guessed_for_a_schema_past_the_limits(parameters, caplog):
    assert parse_with(parameters, code="1") == ("", call("f", code="1"), [], False)
    assert "its schema takes over" in caplog.text
