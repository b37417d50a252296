"""Typed access to a JSON object, with errors that name the file and the field."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar

from glmjax.errors import InputError, located
from glmjax.io.textfiles import read_json_object
from glmjax.io.validation import Must, checked

T = TypeVar("T")
_Words = Annotated[list[str] | str, Must("a list", lambda value: isinstance(value, list | str))]


@dataclass(frozen=True)
class Fields:
    """A field that is null counts as absent."""

    path: Path
    values: dict[str, Any]
    prefix: str = ""

    @staticmethod
    def read(path: Path) -> "Fields":
        return Fields(path, read_json_object(path))

    def __contains__(self, name: str) -> bool:
        return self.values.get(name) is not None

    def error(self, name: str, problem: str) -> InputError:
        return InputError(f"{self.path}: {self.prefix}{name} {problem}")

    def get(self, name: str, kind: Any) -> Any:
        if name not in self:
            raise self.error(name, "is missing")
        with located(str(self.path)):
            return checked(kind, self.values[name], self.prefix + name, _show)

    def build(self, kind: type[T], **others: Any) -> T:
        """A dataclass, from the fields that have its names. `others` take their place."""
        given = {name: value for name, value in self.values.items() if name in self}
        with located(str(self.path)):
            return checked(kind, given | others, self.prefix.removesuffix("."), _show)

    def section(self, name: str) -> "Fields":
        return Fields(self.path, self.get(name, dict), f"{self.prefix}{name}.")

    def per_layer(self, name: str, layers: int, meanings: Mapping[str, T]) -> list[T]:
        """The meaning of each word in a list, or each letter in a string, that has one for every layer."""
        words = self.get(name, _Words)
        if len(words) != layers:
            raise self.error(name, f"has {len(words)} entries for {layers} layers")
        for layer, word in enumerate(words):
            if not isinstance(word, str) or word not in meanings:
                raise self.error(f"{name}[{layer}]", f"must be {' or '.join(map(_show, meanings))}, not {_show(word)}")
        return [meanings[word] for word in words]

    def refuse_other_than(self, supported: Mapping[str, Any]) -> None:
        """Each of these fields must be absent or have the one value given."""
        for name, value in supported.items():
            if name in self and self.values[name] != value:
                raise self.error(name, f"is {_show(self.values[name])}, but only {_show(value)} is supported")


def _show(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) <= 80 else f"{text[:77]}..."
