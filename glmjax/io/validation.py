"""Checks input against type annotations, and words what is wrong: the field, what is wanted and what was given.

Pydantic walks the structure, and the markers here judge single values, since its own rules would take "3" for 3.
It is imported at the first check, so that `glmjax --help` does not wait for it.
"""

import dataclasses
import functools
import math
import reprlib
from collections.abc import Callable, Collection, Mapping
from numbers import Integral, Real
from typing import Annotated, Any, get_type_hints

from glmjax.errors import InputError

_WANTED = {
    "bool_type": "true or false",
    "string_type": "a string",
    **dict.fromkeys(["list_type", "tuple_type"], "a list"),
    **dict.fromkeys(["dict_type", "dataclass_type", "model_type"], "a mapping"),
}
_PROBLEMS = {"missing": "is missing", "extra_forbidden": "is not supported", "string_unicode": "is not valid Unicode"}


class FieldError(InputError):
    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


@dataclasses.dataclass(frozen=True)
class Must:
    """As in `Annotated[str, Must("a colour", is_colour)]`. The test sees the value as given, whatever its type."""

    wanted: str
    holds: Callable[[Any], object]
    convert: Callable[[Any], Any] = lambda value: value

    def __get_pydantic_core_schema__(self, *_: Any) -> Any:
        from pydantic_core import core_schema

        return core_schema.no_info_plain_validator_function(self._check)

    def _check(self, value: Any) -> Any:
        if not self.holds(value):
            raise ValueError(self.wanted)
        return self.convert(value)


@dataclasses.dataclass(frozen=True)
class OnlyKeys:
    """Refuses a mapping's other keys. For a dataclass, the keys are its fields."""

    keys: Collection[str] = ()

    def __get_pydantic_core_schema__(self, kind: Any, handler: Any) -> Any:
        from pydantic_core import PydanticCustomError, core_schema

        keys = getattr(kind, "__dataclass_fields__", self.keys)

        def check(value: Any) -> Any:
            if not isinstance(value, Mapping):
                raise ValueError("a mapping")
            if unknown := [key for key in value if key not in keys]:
                choices = {"key": ascii(unknown[0]).strip("'"), "keys": ", ".join(keys) or "none"}
                raise PydanticCustomError("unknown_key", "has the unknown key {key}; the choices are {keys}", choices)
            return dict(value)

        return core_schema.no_info_before_validator_function(check, handler(kind))


def integer(least: float = -math.inf, most: float = math.inf) -> Must:
    """Takes NumPy's too, but not True."""
    wanted = "an integer" if least == -math.inf else f"an integer {_span(least, most)}"
    return Must(wanted, lambda n: _is(Integral, n) and least <= n <= most, int)


def number(least: float, most: float = math.inf) -> Must:
    return Must(f"a number {_span(least, most)}", lambda x: is_number(x) and least <= x <= most, float)


def positive(most: float = math.inf) -> Must:
    wanted = "a number above 0" if most == math.inf else f"a number above 0 and at most {most}"
    return Must(wanted, lambda x: is_number(x) and 0 < x <= most, float)


def is_number(value: Any) -> bool:
    """Finite, and within the range of a float."""
    return _is(Real, value) and (abs(int(value)) < 2**1023 if _is(Integral, value) else math.isfinite(value))


def _is(kind: type, value: Any) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def _span(least: float, most: float) -> str:
    return f"of at least {least}" if most == math.inf else f"from {least} to {most}"


Count = Annotated[int, integer(1)]
Natural = Annotated[int, integer(0)]
Positive = Annotated[float, positive()]
Boolean = Annotated[bool, Must("true or false", lambda value: isinstance(value, bool))]
Text = Annotated[str, Must("a string", lambda value: isinstance(value, str))]


def checked(kind: Any, value: Any, name: str = "", show: Callable[[Any], str] = reprlib.repr) -> Any:
    """The value as a `kind`, which may be a dataclass made from a mapping. Errors call it `name`."""
    from pydantic import ValidationError

    try:
        return _adapter(kind).validate_python(value)
    except ValidationError as error:
        first = error.errors()[0]
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in first["loc"] if step != "[key]")
    field, cause, details = (name + "".join(steps)).lstrip("."), first["type"], first.get("ctx", {})
    wanted = _WANTED.get(cause) or details.get("error") or details.get("expected")
    problem = f"must be {wanted}, not {show(first['input'])}" if wanted else _PROBLEMS.get(cause, first["msg"])
    raise FieldError(f"{field or 'the file'} {problem}", field or None)


def check_fields(options: Any, spell: Callable[[str], str] = str) -> None:
    """For a frozen dataclass's `__post_init__`: checks and converts each field that has a marker."""
    for name, kind in marked_fields(options.__class__).items():
        object.__setattr__(options, name, checked(kind, getattr(options, name), spell(name)))


def flag(default: Any, text: str, **details: Any) -> Any:
    """A dataclass field that the commands offer as a flag, with this help."""
    return dataclasses.field(default=default, metadata={"help": text, **details})


def as_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@functools.cache
def marked_fields(cls: type) -> dict[str, Any]:
    plain = get_type_hints(cls)
    return {name: kind for name, kind in get_type_hints(cls, include_extras=True).items() if kind != plain[name]}


@functools.cache
def _adapter(kind: Any) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(kind)
