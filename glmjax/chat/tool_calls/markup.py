"""The tags and words of a reply's tool calls, spelled a letter each so that their order can be matched.

C, K and V open a call, a key and a value; c, k and v close them; w is text that is not blank.
A sound call with two arguments is `CwKwkVwvKwkVwvc`.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from glmjax.chat.tags import CALL_TAGS, END_VALUE
from glmjax.chat.tool_calls.arguments import Allowed, is_json
from glmjax.chat.tool_calls.schema import Parameters

MAX_HEAD = 512  # characters from a call's opening tag to the next tag: a name, and at worst a key

_LETTERS = dict(zip(CALL_TAGS, "CcKkVv", strict=True))
_CALL_TAG = re.compile(f"({'|'.join(CALL_TAGS)})")
_HEAD = re.compile("C{0,2}w")
_CALL_OF_ANY_TOOL = re.compile("Cw[KkVc]")
_JSON_LIKE = re.compile(rf'(?:[^"<\\]++|"(?:[^"\\]++|\\.)*+")*+(?={END_VALUE})')


@dataclass
class WrittenCall:
    name: str
    arguments: dict[str, str]
    end: int  # the first place after it
    is_mended: bool = False
    ends_soundly: bool = True
    quotes_tags: bool = False
    quotes_an_ending: bool = False  # a value has the two tags that end a call, without those that begin one


def openings(head: str, tag: str, tools: Mapping[str, Parameters]) -> list[tuple[str, str]]:
    """Each tool that a call's first text may name, with the key that has run into the name, if any.

    `tag` follows that text, and is empty at the end of the reply.
    """
    head, letter = head.strip(), _LETTERS.get(tag, "")
    found = [(head, "")] if head in tools and (letter not in ("", "C") or not tools[head].names) else []
    if letter in ("k", "V") and len(head) <= MAX_HEAD:
        splits = ((head[:at], head[at:].strip()) for at in range(1, len(head)))
        found += [(name, key) for name, key in splits if name in tools and key in tools[name].names]
    return found


class Markup:
    """A place is an index into `shape`."""

    def __init__(self, text: str, tools: Mapping[str, Parameters]) -> None:
        self.text, self.tools = text, tools
        letters, self._starts, self._ends, offset = [], [], [], 0
        for piece in _CALL_TAG.split(text):
            if piece.strip():
                letters.append(_LETTERS.get(piece, "w"))
                self._starts.append(offset)
                self._ends.append(offset + len(piece))
            offset += len(piece)
        self.shape = "".join(letters)
        self._starts.append(offset)
        self._ends.append(offset)

    @cached_property
    def spare_closers(self) -> list[int]:
        """For each place, how many of the tags from there on close a value that was opened before it."""
        counts = [0] * (len(self.shape) + 1)
        for place in reversed(range(len(self.shape))):
            opens_value = self.shape.startswith(("KwkV", "KkV"), place)
            counts[place] = max(counts[place + 1] + (self.shape[place] == "v") - opens_value, 0)
        return counts

    def at(self, place: int) -> str:
        return self.text[self._starts[place] : self._ends[place]]

    def between(self, start: int, end: int) -> str:
        """The text at these places, with the blanks on both sides."""
        return self.text[self._ends[start - 1] if start else 0 : self._starts[end]]

    def has_blanks(self, start: int, end: int) -> bool:
        """Between the tags at these places."""
        return any(self.between(place, place) for place in range(start + 1, end))

    def rest(self, place: int) -> str:
        return self.text[self._starts[place] :]

    def opening(self, place: int) -> tuple[list[tuple[str, str]], int]:
        """The `openings` of a call here, and the place after its name. With no text before it, it may lack its tag."""
        head = _HEAD.match(self.shape, place)
        may_lack_tag = (place == 0 or self.shape[place - 1] == "c") and self.shape.startswith(("wK", "wc"), place)
        if not head or (head[0] == "w" and not may_lack_tag):
            return [], place
        return openings(self.at(head.end() - 1), self.at(head.end()), self.tools), head.end()

    def opens_call(self, place: int) -> bool:
        return bool(self.opening(place)[0])

    def opens_any_call(self, place: int) -> bool:
        """Of a tool that is offered or not."""
        return bool(_CALL_OF_ANY_TOOL.match(self.shape, place)) and len(self.at(place + 1).split()) == 1

    def is_boundary(self, place: int) -> bool:
        return place == len(self.shape) or self.opens_call(place)

    def prose_end(self, start: int) -> int:
        """Where the text after a call stops: at a boundary, or else at a tag that can only belong to that call."""
        if self.shape.startswith(tuple("KkVv"), start) or self.opens_call(start):
            return start
        open_calls = 0
        for place in range(start, len(self.shape)):
            letter = self.shape[place]
            if (letter == "C" and self.opens_call(place)) or (letter in "vc" and not open_calls):
                return place
            open_calls += self.opens_any_call(place) - (letter == "c")
        return len(self.shape)

    def json_end(self, start: int, allowed: Allowed) -> int | None:
        """Where an array or object ends. Tags inside its strings are beyond doubt its own."""
        if not allowed.is_structure:
            return None
        match = _JSON_LIKE.match(self.text, self._starts[start])
        return self._starts.index(match.end(), start) if match and is_json(match[0]) else None
