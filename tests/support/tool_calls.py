"""Writes tool calls as GLM does, and reads replies as a streaming client does."""

import json
from typing import NamedTuple

from glmjax.chat.parser import ReplyParser

THINKING, PLAIN = "<|assistant|><think>", "<|assistant|><think></think>"
STRING = {"type": "string"}


def tool(name, required=(), **properties):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


TOOLS = [
    tool("find", what=STRING, where=STRING),
    tool("save", ["text", "path"], text=STRING, path=STRING),
    tool("wipe", path=STRING),
    tool("plot", size={"type": "integer"}, labels={"type": "array"}, style={"enum": ["bar", "pie"]}),
    tool("ping"),
]


def pieces_of(name, arguments):
    yield from ("<tool_call>", name)
    for key, value in arguments.items():
        text = value if isinstance(value, str) else json.dumps(value)
        yield from ("<arg_key>", key, "</arg_key>", "<arg_value>", text, "</arg_value>")
    yield "</tool_call>"


def call(name, **arguments):
    return "".join(pieces_of(name, arguments))


class Parsed(NamedTuple):
    reasoning: str
    content: str
    calls: list  # of names and their arguments' text
    called_tools: bool

    @property
    def usable(self):
        """The calls that a client could run."""
        found = []
        for name, arguments in self.calls:
            try:
                found.append((name, json.loads(arguments)))
            except ValueError:
                assert (name, arguments) == self.calls[-1] and not self.called_tools
        return found


def parse(chunks, prompt=PLAIN, tools=TOOLS, cut_off=False):
    parser, calls = ReplyParser(prompt, tools), []
    parts = [*map(parser.feed, chunks), parser.feed("", last=True, cut_off=cut_off)]
    for piece in (piece for part in parts for piece in part.calls):
        if piece.name is not None:
            calls.append((piece.name, ""))
        assert piece.index == len(calls) - 1
        calls[-1] = (calls[-1][0], calls[-1][1] + piece.arguments)
    reasoning, content = "".join(part.reasoning for part in parts), "".join(part.content for part in parts)
    return Parsed(reasoning, content, calls, parser.called_tools)


def parse_both_ways(text, *args, **kwargs):
    """Whole, and a character at a time."""
    whole = parse([text], *args, **kwargs)
    assert parse(text, *args, **kwargs) == whole, text
    return whole


def parse_at_every_split(text, *args, **kwargs):
    whole = parse_both_ways(text, *args, **kwargs)
    for at in range(1, len(text)):
        assert parse([text[:at], text[at:]], *args, **kwargs) == whole
    return whole
