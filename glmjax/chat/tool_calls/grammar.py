"""Grammars, in llguidance's Lark, for calls in GLM's markup that the parser reads back as valid by their schemas."""

import json
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from llguidance import regex_to_lark

from glmjax.chat.tags import CALL, END_CALL, END_KEY, END_VALUE, KEY, VALUE
from glmjax.chat.tool_calls.arguments import Allowed, quoted
from glmjax.chat.tool_calls.schema import Parameters, Schema, SchemaTooComplex
from glmjax.errors import InputError
from glmjax.sampling.structured import MAX_CHARACTERS, bounded_json, json_rule

ANY_TEXT = "/(?s:.*)/"
_MAX_GRAMMAR, _MAX_BRANCHES = 8 * MAX_CHARACTERS, 256
_TYPES = ("string", "number", "boolean", "null", "array", "object")
_OF_STRINGS = {"minLength", "maxLength", "pattern", "format"}
_OF_OTHERS = {
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "minItems", "maxItems", "uniqueItems", "contains"),
    *("properties", "required", "additionalProperties", "patternProperties", "unevaluatedProperties", "propertyNames"),
    *("minProperties", "maxProperties", "dependencies", "dependentRequired", "dependentSchemas"),
}
_COMBINING = {"$ref", "$dynamicRef", "$recursiveRef", "allOf", "anyOf", "oneOf", "not", "if"}
_KEYWORDS = {"type", "enum", "const", *_OF_STRINGS, *_OF_OTHERS, *_COMBINING}  # any other only annotates

_DAY = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_DATE = f"([1-9][0-9]{{3}}-({_DAY})|([1-9][0-9](0[48]|[2468][048]|[13579][26])|2000)-02-29)"
_CLOCK, _BYTE = "([01][0-9]|2[0-3]):[0-5][0-9]", "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_CLOCK})"
_LABEL = "[a-zA-Z0-9]+(-+[a-zA-Z0-9]+)*"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "email": rf"[\w%+-]+(\.[\w%+-]+)*@{_LABEL}(\.{_LABEL})+",
}
# Raw text that the parser may read as JSON of another type.
_NUMBER = r"/\s*-?[0-9]+(\.[0-9]+)?([eE][+-]?[0-9]+)?\s*/"
_LOOKS_LIKE = {"integer": _NUMBER, "number": _NUMBER, "array": r"/\s*\[(?s:.*)\]\s*/", "object": r"/\s*\{(?s:.*)\}\s*/"}


class CallGrammar:
    """Collects the rules of a reply's grammar."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}
        self._characters = 0

    def text(self, start: str) -> str:
        return "\n".join([f"start: {start}", *(f"{name}: {body}" for body, name in self._names.items())])

    def rule(self, body: str, *, is_terminal: bool = False) -> str:
        """Its name."""
        if body not in self._names:
            self._names[body] = f"{'TEXT' if is_terminal else 'rule'}_{len(self._names)}"
            self._characters += len(body)
            if self._characters > _MAX_GRAMMAR:
                raise InputError(f"the tools are too large to enforce: their grammar is over {_MAX_GRAMMAR} characters")
        return self._names[body]

    def loose_call(self, name: str) -> str:
        """With any arguments."""
        key, value = self.rule(r"/\S(.*\S)?/", is_terminal=True), self.rule(ANY_TEXT, is_terminal=True)
        return self.rule(f"{CALL} {_word(name)} ({KEY} {key} {END_KEY} {VALUE} {value} {END_VALUE})* {END_CALL}")

    def strict_call(self, name: str, parameters: object) -> str:
        """With the arguments that the schema declares, in its order."""
        root = json.loads(bounded_json("its schema", {} if parameters is None else parameters))
        try:
            return self.rule(f"{CALL} {_word(name)} {' '.join(self._arguments(root))} {END_CALL}")
        except SchemaTooComplex as error:
            raise InputError(str(error)) from error

    def _arguments(self, root: Any) -> Iterator[str]:
        schema, *others = _branches(root, root)
        _refuse(
            {"anyOf"} if others else schema.keys() - {"type", "properties", "required", "additionalProperties"},
            "at the top of a tool's parameters",
        )
        properties, required, parameters = schema.get("properties", {}), schema.get("required", []), Parameters(root)
        names_keys = isinstance(required, list) and all(isinstance(key, str) for key in required)
        if "object" not in _types(schema) or not isinstance(properties, dict) or not names_keys:
            raise InputError("parameters must be of the type object, with a mapping of properties and a required list")
        undeclared = {key: schema.get("additionalProperties", True) for key in required if key not in properties}
        needed = set(required)
        for key, value in (properties | undeclared).items():
            if value is not False or key in needed:
                options = " | ".join(self._values(_schema(value), root, parameters.allowed(key)))
                if not options:
                    raise InputError(f"the argument {key!r} has no value that GLM's markup can carry")
                argument = f"{KEY} {_word(key)} {END_KEY} {VALUE} ({options}) {END_VALUE}"
                yield argument if key in needed else f"({argument})?"

    def _values(self, schema: Schema, root: Schema, allowed: Allowed) -> Iterator[str]:
        if not schema.keys() & _KEYWORDS:
            yield self.rule(ANY_TEXT, is_terminal=True)
        elif "string" not in allowed.type_names:  # so the parser reads it as JSON
            yield self._json(schema, root)
        else:
            for branch in _branches(schema, root):
                _refuse(branch.keys() & _COMBINING, "for an argument that may be a string")
                types, constants = _types(branch), _constants(branch)
                if "string" in types and (text := _raw_string(branch, allowed)):
                    yield self.rule(text, is_terminal=True)
                others = [each for each in types if each != "string"]
                if others and (constants is None or not all(isinstance(each, str) for each in constants)):
                    rest = {key: value for key, value in branch.items() if key not in _OF_STRINGS}
                    yield self._json(rest | {"type": others}, root)

    def _json(self, schema: Schema, root: Schema) -> str:
        if '"$ref"' in json.dumps(schema):  # its references start from the tool's root, which moves
            moved = {key: value for key, value in root.items() if key not in ("$id", "$schema")}
            text = json.dumps({**schema, "$defs": {"root": moved}})
            schema = json.loads(re.sub(r'("\$ref": "#)(?=["/])', r"\1/$defs/root", text))
        return self.rule(json_rule(schema))


def _branches(schema: object, root: Schema) -> list[dict[str, Any]]:
    """The keywords of each alternative, with references followed where they stand alone."""
    pending, found = [schema], []
    for _ in range(_MAX_BRANCHES):
        part = {key: value for key, value in _schema(pending.pop()).items() if key in _KEYWORDS}
        match list(part.items()):
            case [("$ref", str(reference))]:
                pending.append(_target(reference, root))
            case [("anyOf", [_, *_] as options)] | [("allOf", [_] as options)]:
                pending += reversed(options)
            case _:
                found.append(part)
        if not pending:
            return found
    raise InputError(f"$ref and anyOf give one value over {_MAX_BRANCHES} alternatives, or form a circle")


def _target(reference: str, root: Any) -> object:
    start, *path = unquote(reference).split("/")
    for name in (name.replace("~1", "/").replace("~0", "~") for name in path):
        root = root.get(name) if isinstance(root, dict) else None
    if start != "#" or root is None:
        raise InputError(f"$ref {reference[:100]!r} does not name a part of the schema")
    return root


def _raw_string(schema: Schema, allowed: Allowed) -> str | None:
    """None if there is no such string."""
    if (constants := _constants(schema)) is None:
        lookalikes = sorted({text for name, text in _LOOKS_LIKE.items() if name in allowed.type_names})
        parts = [ANY_TEXT, *(f"~{text}" for text in lookalikes)]
    elif texts := [each for each in constants if isinstance(each, str) and allowed.as_json(each) == quoted(each)]:
        parts = [f"({' | '.join(map(quoted, texts))})"]
    else:
        return None
    if lengths := [schema[key] for key in ("minLength", "maxLength") if key in schema]:
        least, most = schema.get("minLength", 0), schema.get("maxLength", "")
        if not all(type(length) is int and 0 <= least <= length < 2**31 for length in lengths):
            raise InputError("minLength and maxLength must be integers from 0 up, in that order")
        parts.append(f"/(?s:.{{{least},{most}}})/")
    if "format" in schema:
        if str(schema["format"]) not in _FORMATS:
            raise InputError(f"the format of a string argument must be one of {', '.join(_FORMATS)}")
        parts.append(_regex(_FORMATS[schema["format"]]))
    if "pattern" in schema:
        parts.append(_search(schema["pattern"]))
    return " & ".join(parts)


def _search(pattern: object) -> str:
    """A schema's pattern may match anywhere, unless it has anchors."""
    if not isinstance(pattern, str):
        raise InputError("pattern must be a string")
    body = pattern.removeprefix("^")
    is_tied = body.endswith("$") and (len(body) - len(body[:-1].rstrip("\\"))) % 2 == 1
    before, after = "" if pattern.startswith("^") else ANY_TEXT, "" if is_tied else ANY_TEXT
    return f"({before} {_regex(f'(?:{body[:-1] if is_tied else body})')} {after})"


def _regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, 'dw')}/"


def _schema(value: object) -> Schema:
    if value is not True and not isinstance(value, dict):
        raise InputError(f"{str(value)[:40]} stands where a schema must, or is one that nothing meets")
    return value if isinstance(value, dict) else {}


def _types(schema: Schema) -> list[Any]:
    types = schema.get("type", list(_TYPES))
    return types if isinstance(types, list) else [types]


def _constants(schema: Schema) -> list[Any] | None:
    if not isinstance(listed := schema.get("enum"), list | None):
        raise InputError("enum must be a list")
    if "const" in schema:
        return [schema["const"]] if listed is None or schema["const"] in listed else []
    return listed


def _refuse(keywords: set[str], where: str) -> None:
    if keywords:
        raise InputError(f"{min(keywords)} cannot be enforced {where}")


def _word(name: str) -> str:
    if not re.fullmatch(r"[^\s\ud800-\udfff]([^\n\ud800-\udfff]{0,254}[^\s\ud800-\udfff])?", name):
        raise InputError(f"GLM's markup cannot carry the name {name[:40]!a}")
    return quoted(name)
