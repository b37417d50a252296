"""Turns what a caller demands of a reply (a call, valid arguments, a JSON answer) into its parameters."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from glmjax.chat.messages import normalize_tools
from glmjax.chat.tool_calls.grammar import ANY_TEXT, CallGrammar
from glmjax.errors import InputError, located
from glmjax.sampling.params import ReplyParams
from glmjax.sampling.structured import json_rule


@dataclass(frozen=True)
class NamedTool:
    name: str


ToolChoice = Literal["auto", "none", "required"] | NamedTool


def read_tool_choice(choice: Any) -> ToolChoice:
    """From the form that OpenAI's chat route takes."""
    match choice:
        case "auto" | "none" | "required":
            return choice
        case {"type": "function", "function": {"name": str(name)}}:
            return NamedTool(name)
    named = '{"type": "function", "function": {"name": NAME}}'
    raise InputError(f'tool_choice must be "auto", "none", "required" or {named}')


def with_tools(
    params: ReplyParams,
    tools: Sequence[Mapping[str, Any]] | None,
    choice: ToolChoice,
    *,
    strict: Collection[str] = (),
    parallel_calls: bool = True,
) -> ReplyParams:
    """A call follows its schema if it is forced, or its tool sets `strict` or is named there.

    `structured_outputs` then holds for an answer in text.
    """
    functions = {each["name"]: each for each in (tool.get("function", tool) for tool in normalize_tools(tools or []))}
    is_forced = choice not in ("auto", "none")
    if isinstance(choice, NamedTool):
        if choice.name not in functions:
            raise InputError(f"tool_choice names {choice.name[:100]!a}, which is not among the tools")
        functions, parallel_calls = {choice.name: functions[choice.name]}, False
    if is_forced and not functions:
        raise InputError("tool_choice requires a call, but there are no tools")
    enforced = {name for name, function in functions.items() if is_forced or name in strict or function.get("strict")}
    if choice == "none" or not functions or not (enforced or params.structured_outputs):
        return params

    grammar, rules = CallGrammar(), []
    for name, function in functions.items():
        with located(f"the tool {name[:100]!a}"):
            parameters = function.get("parameters")
            rules.append(grammar.strict_call(name, parameters) if name in enforced else grammar.loose_call(name))
    calls = f"({' | '.join(rules)}){'+' * parallel_calls}"
    match params.structured_outputs:
        case _ if is_forced:
            start = calls
        case None:
            start = f"{grammar.rule(ANY_TEXT, is_terminal=True)} ({calls})?"
        case {"json": schema}:
            start = f"{grammar.rule(json_rule(schema))} | {calls}"
        case {"json_object": _}:
            start = f"{grammar.rule(json_rule({'type': 'object'}))} | {calls}"
        case _:
            raise InputError("beside tools that the model may call, structured_outputs must be json or json_object")
    return replace(params, structured_outputs=None, call_grammar=grammar.text(start))
