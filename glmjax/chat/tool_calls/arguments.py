"""A tool call's argument values as JSON. GLM writes strings raw, so only the tool's schema tells "42" from 42."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NoReturn

_TYPE_NAMES = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    list: "array",
    dict: "object",
    type(None): "null",
}
_NOT_JSON = object()


@dataclass(frozen=True)
class Allowed:
    """What a schema lets a value be: anything of one of `types`, or one of `constants`. Empty if it does not say."""

    types: frozenset[str] = frozenset()
    constants: frozenset[tuple[str, object]] = frozenset()  # each with its type, since True == 1

    @staticmethod
    def of_types(names: Iterable[object]) -> "Allowed":
        types = frozenset(name for name in names if isinstance(name, str) and name in _TYPE_NAMES.values())
        return Allowed(types | {"integer"} if "number" in types else types)

    @staticmethod
    def of_values(values: Iterable[object]) -> "Allowed":
        return Allowed(constants=frozenset(map(_constant, values)))

    @staticmethod
    def by_any(options: list["Allowed"]) -> "Allowed":
        return Allowed(
            frozenset().union(*(option.types for option in options)),
            frozenset().union(*(option.constants for option in options)),
        )

    def __len__(self) -> int:
        return len(self.types) + len(self.constants)

    def __and__(self, other: "Allowed") -> "Allowed":
        if not self or not other:
            return self or other
        constants = (each for each in self.constants | other.constants if self._has(each) and other._has(each))
        return Allowed(self.types & other.types, frozenset(constants))

    @cached_property
    def type_names(self) -> set[str]:
        return {*self.types, *(name for name, _ in self.constants)}

    @property
    def is_structure(self) -> bool:
        return "string" not in self.type_names and bool(self.type_names & {"array", "object"})

    def is_open_structure(self, text: str) -> bool:
        """Whether an array or object is wanted, and the text may be no more than its beginning."""
        return self.is_structure and text.lstrip().startswith(("[", "{")) and not is_json(text)

    def admits(self, text: str) -> bool:
        return self._has(_constant(text)) or self._has(_constant(_parsed(text)))

    def is_free_text(self, text: str) -> bool:
        """Whether the value would be no less valid with a tag added to it."""
        return not self or "string" in self.types or not self.admits(text)

    def as_json(self, text: str) -> str:
        """Where a string is allowed, the text is one unless it spells another allowed value."""
        if (value := _parsed(text)) is _NOT_JSON:
            return quoted(text)
        spells_other = not isinstance(value, str) and self._has(_constant(value))
        return text.strip() if spells_other or "string" not in self.type_names else quoted(text)

    def _has(self, constant: tuple[str, object]) -> bool:
        return constant[0] in self.types or constant in self.constants


def is_json(text: str) -> bool:
    return _parsed(text) is not _NOT_JSON


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _constant(value: object) -> tuple[str, object]:
    """Arrays and objects are told apart by their type alone."""
    name = "integer" if isinstance(value, float) and value.is_integer() else _TYPE_NAMES.get(type(value), "")
    return name, value if isinstance(value, str | int | float) else None


def _parsed(text: str) -> object:
    try:
        return json.loads(text, parse_constant=_refuse)
    except (ValueError, RecursionError):
        return _NOT_JSON


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")
