"""What a tool's JSON Schema says about its arguments. A part that is not a valid schema says nothing."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any
from urllib.parse import unquote

from pydantic_core import SchemaError, SchemaValidator, core_schema

from glmjax.chat.tool_calls.arguments import Allowed

Schema = Mapping[str, Any]
Written = Mapping[str, str]  # a call's arguments, each as the model spelled it

_MAX_STEPS, _MAX_DEPTH = 200_000, 64
_STEPS_TO_COMPILE, _STEPS_TO_UNROLL = 1_000, 20_000  # a pattern; one with a count such as {500} can grow huge
_UNDERSTOOD_IN_CONDITIONS = {"properties", "required", "type", "const", "enum", "allOf", "$ref", "description", "title"}


class SchemaTooComplex(Exception):
    def __init__(self) -> None:
        super().__init__(f"its schema takes over {_MAX_STEPS:,} steps or {_MAX_DEPTH} levels of choices to follow")


def tool_parameters(tools: Sequence[Schema]) -> dict[str, "Parameters"]:
    """Each tool's schema, by its name."""
    functions = (tool.get("function", tool) for tool in tools)
    return {function["name"]: Parameters(function.get("parameters")) for function in functions}


class Parameters:
    """Serves one reply, for which it does a bounded amount of work. Past that it raises `SchemaTooComplex`."""

    def __init__(self, schema: object) -> None:
        self._root, self._steps = _mapping(schema), 0
        self._allowed: dict[str, Allowed] = {}
        self._patterns: dict[str, SchemaValidator | None] = {}

    @cached_property
    def names(self) -> set[str]:
        """Of the arguments that any branch declares."""
        parts = self._reachable(self._root, lambda part: [*self._joined(part), *_branches(part)])
        return {name for part in parts for name in (*_mapping(part.get("properties")), *_required(part))}

    @cached_property
    def required(self) -> set[str]:
        """The arguments that every call needs."""
        return {name for part in self._parts(self._root) for name in _required(part)}

    @cached_property
    def has_branches(self) -> bool:
        """Whether one argument's type can depend on the others."""
        return any(_branches(part) for part in self._parts(self._root))

    def allowed(self, key: str) -> Allowed:
        """By any branch."""
        if key not in self._allowed:
            self._allowed[key] = self._allowed_beside(key, None)
        return self._allowed[key]

    def depends_on_others(self, key: str, text: str) -> bool:
        allowed = self.allowed(key)
        return self.has_branches and "string" in allowed.type_names and not allowed.as_json(text).startswith('"')

    def as_json(self, key: str, written: Written) -> str:
        text = written[key]
        narrowed = self._allowed_beside(key, written) if self.depends_on_others(key, text) else None
        return (narrowed or self.allowed(key)).as_json(text)

    def _allowed_beside(self, key: str, written: Written | None) -> Allowed:
        declared = self._combine(self._root, partial(self._for_key, key), written, {})
        return declared or self._combine(self._root, self._for_other_keys, written, {})

    def _for_other_keys(self, part: Schema) -> Allowed:
        return self._for_value(part.get("unevaluatedProperties"))

    def _for_key(self, key: str, part: Schema) -> Allowed:
        properties, patterns = _mapping(part.get("properties")), _mapping(part.get("patternProperties"))
        matches = [(self._matches(pattern, key), schema) for pattern, schema in patterns.items()]
        schemas = [properties[key]] if key in properties else []
        if schemas := schemas + [schema for match, schema in matches if match]:
            return self._for_value({"allOf": schemas})
        possible = [schema for match, schema in matches if match is None]
        return self._for_value({"anyOf": [*possible, part.get("additionalProperties")]})

    def _for_value(self, schema: object) -> Allowed:
        allowed = self._combine(schema, _declared, None, {})
        is_nullable = allowed and any(part.get("nullable") is True for part in self._parts(schema))
        return Allowed(allowed.types | {"null"}, allowed.constants) if is_nullable else allowed

    def _combine(
        self,
        schema: object,
        read: Callable[[Schema], Allowed],
        written: Written | None,
        known: dict[int, Allowed],
        depth: int = 0,
    ) -> Allowed:
        """What `read` finds in all parts of a schema, and in any branch of each of their choices."""
        if id(schema) not in known:
            if depth > _MAX_DEPTH:
                raise SchemaTooComplex
            known[id(schema)] = allowed = Allowed()  # so a cycle adds nothing
            for part in self._parts(schema):
                choices = self._choices(part, written)
                found = [[self._combine(branch, read, written, known, depth + 1) for branch in c] for c in choices]
                for options in ([read(part)], *found):
                    self._spend((len(allowed) + sum(map(len, options))) // 8)
                    allowed &= Allowed.by_any(options)
            known[id(schema)] = allowed
        return known[id(schema)]

    def _choices(self, part: Schema, written: Written | None) -> Iterator[list[object]]:
        """Each without the branches that the call's arguments rule out."""
        for branches in filter(None, (_listed(part.get("anyOf")), _listed(part.get("oneOf")))):
            self._spend(len(branches))
            yield [branch for branch in branches if self._holds(branch, written) is not False] or branches
        if "if" in part:
            holds = self._holds(part["if"], written)
            yield [part.get(name) for name, unless in (("then", False), ("else", True)) if holds is not unless]
        for key, schema in _dependents(part):
            self._spend(1)
            if written is None or key in written:
                yield [schema]

    def _holds(self, schema: object, written: Written | None) -> bool | None:
        """Whether the arguments meet a schema. None if that takes more than their names, types and constants."""
        if written is None:
            return None
        consulted = []
        for part in self._parts(schema):
            properties = _mapping(part.get("properties"))
            self._spend(len(written) + len(_listed(part.get("required"))))
            is_closed = part.get("additionalProperties") is False and "patternProperties" not in part
            if any(key not in written for key in _required(part)) or (is_closed and written.keys() - properties.keys()):
                return False
            consulted.append(part)
            for key in written.keys() & properties.keys():
                self._spend(len(written[key]) // 1000)
                if (allowed := self._for_value(properties[key])) and not allowed.admits(written[key]):
                    return False
                consulted += self._parts(properties[key])
        return all(part.keys() <= _UNDERSTOOD_IN_CONDITIONS for part in consulted) or None

    def _matches(self, pattern: str, key: str) -> bool | None:
        """None for a pattern that needs backtracking: with `re`, a caller's pattern could take for ever."""
        self._spend(1)
        if pattern not in self._patterns:
            self._spend(len(pattern) * 10 + (_STEPS_TO_UNROLL if "{" in pattern else _STEPS_TO_COMPILE))
            try:
                self._patterns[pattern] = SchemaValidator(core_schema.str_schema(pattern=pattern))
            except (SchemaError, UnicodeError):
                self._patterns[pattern] = None
        validator = self._patterns[pattern]
        return validator.isinstance_python(key) if validator else None

    def _parts(self, schema: object) -> Iterator[Schema]:
        """A schema, and all that apply along with it."""
        return self._reachable(schema, self._joined)

    def _joined(self, part: Schema) -> list[object]:
        references = [part[name] for name in ("$ref", "$dynamicRef") if isinstance(part.get(name), str)]
        return [*_listed(part.get("allOf")), *map(self._target, references)]

    def _target(self, reference: str) -> object:
        base, _, fragment = reference.partition("#")
        target: object = self._labelled.get(base) if base else self._root
        anchor, *path = unquote(fragment).split("/")
        if anchor:
            return self._labelled.get(f"#{anchor}")
        self._spend(len(reference) // 64)
        for name in path:
            if isinstance(target, list):
                self._spend(len(target) // 8)
                target = {str(index): item for index, item in enumerate(target)}
            target = _mapping(target).get(name.replace("~1", "/").replace("~0", "~"))
        return target

    @cached_property
    def _labelled(self) -> dict[str, Schema]:
        labels = {"$id": "", "$anchor": "#", "$dynamicAnchor": "#"}
        parts = self._reachable(self._root, lambda part: [item for value in part.values() for item in _listed(value)])
        return {f"{mark}{part[name]}": part for part in parts for name, mark in labels.items() if name in part}

    def _reachable(self, start: object, neighbours: Callable[[Schema], list[object]]) -> Iterator[Schema]:
        pending, seen = [start], set()
        while pending:
            self._spend(1)
            if isinstance(part := pending.pop(), Mapping) and id(part) not in seen:
                seen.add(id(part))
                self._spend(sum(len(_listed(part.get(name))) for name in ("enum", "type", "required")) // 32)
                yield part
                pending += neighbours(part)

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MAX_STEPS:
            raise SchemaTooComplex


def _declared(part: Schema) -> Allowed:
    constant = Allowed.of_values([part["const"]] if "const" in part else [])
    return Allowed.of_types(_listed(part.get("type"))) & Allowed.of_values(_listed(part.get("enum"))) & constant


def _branches(part: Schema) -> list[object]:
    listed = [branch for name in ("anyOf", "oneOf", "then", "else") for branch in _listed(part.get(name))]
    return listed + [schema for _, schema in _dependents(part)]


def _dependents(part: Schema) -> list[tuple[str, object]]:
    return [item for name in ("dependentSchemas", "dependencies") for item in _mapping(part.get(name)).items()]


def _required(part: Schema) -> list[str]:
    return [name for name in _listed(part.get("required")) if isinstance(name, str)]


def _mapping(value: object) -> Schema:
    return value if isinstance(value, Mapping) else {}


def _listed(value: object) -> list[object]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]
