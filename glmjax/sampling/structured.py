"""`structured_outputs`: what a reply's text must match, under vLLM's keys."""

import json
from collections import Counter
from collections.abc import Mapping
from typing import Annotated, Any

from glmjax.errors import InputError
from glmjax.io.textfiles import parse_json_object
from glmjax.io.validation import Must, OnlyKeys, Text, checked

MAX_CHARACTERS = 250_000
# The most names under each keyword: in one object, and in a whole schema. Compiling takes the square of their number.
_MAX_NAMES = {"properties": (400, 5000), "required": (400, 5000), "patternProperties": (64, 64)}
# A space, or a new line and its indent. A model that is denied what it wants writes as many blanks as it may.
_JSON_OPTIONS = {"whitespace_pattern": r" |\n( {0,24}|\t{0,8})"}


def _is_choice(texts: Any) -> bool:
    return isinstance(texts, list | tuple) and bool(texts) and all(isinstance(text, str) for text in texts)


_KINDS: dict[str, Any] = {
    "json": Annotated[Any, Must("a JSON Schema", lambda schema: isinstance(schema, dict | str))],
    "json_object": Annotated[bool, Must("true", lambda value: value is True)],
    "regex": Text,
    "choice": Annotated[Any, Must("a list of at least one string", _is_choice)],
    "grammar": Text,
}


def checked_structure(given: Mapping[str, Any]) -> dict[str, Any]:
    """A copy with its one key, and a schema as a mapping."""
    given = {key: value for key, value in given.items() if value is not None and value is not False}
    checked(Annotated[dict, OnlyKeys(tuple(_KINDS))], given, "structured_outputs")
    if len(given) != 1:
        raise InputError(f"structured_outputs needs exactly one of {', '.join(_KINDS)}; this has {len(given)}")
    [(key, value)] = given.items()
    name = f"structured_outputs.{key}"
    value = json.loads(bounded_json(name, checked(_KINDS[key], value, name)))
    return {key: parse_json_object(name, value) if key == "json" and isinstance(value, str) else value}


def bounded_json(name: str, value: object) -> str:
    """Gives up as soon as the limit is passed."""
    pieces, length = [], 0
    try:
        for piece in json.JSONEncoder(ensure_ascii=False, allow_nan=False).iterencode(value):
            pieces.append(piece)
            if (length := length + len(piece)) > MAX_CHARACTERS:
                break
            piece.encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{name} is not valid JSON: {error}") from error
    if length > MAX_CHARACTERS:
        raise InputError(f"{name} is too large to enforce: the limit is {MAX_CHARACTERS} characters of JSON")
    return "".join(pieces)


def json_rule(schema: Mapping[str, Any]) -> str:
    """In llguidance's Lark. The schema's own options are dropped, since they could turn its keywords off."""
    _check_names(schema)
    return f"%json {json.dumps({**schema, 'x-guidance': _JSON_OPTIONS}, ensure_ascii=False)}"


def _check_names(schema: Mapping[str, Any]) -> None:
    pending: list[Any] = [schema]
    totals = Counter[str]()
    while pending:
        if isinstance(part := pending.pop(), list):
            pending += part
        elif isinstance(part, Mapping):
            pending += part.values()
            for keyword, (in_one, in_all) in _MAX_NAMES.items():
                count = len(part[keyword]) if isinstance(part.get(keyword), list | dict) else 0
                totals[keyword] += count
                if count > in_one or totals[keyword] > in_all:
                    raise InputError(
                        f"the schema is too large to enforce: {keyword} may have {in_one} names in one object, "
                        f"and {in_all} in all"
                    )
