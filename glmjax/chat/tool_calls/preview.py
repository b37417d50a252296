"""Passes tool calls on while they are written, since a string argument can be a whole file.

It goes only as far as the tags are in order, and leaves the last call's JSON open: `read_calls` has the last word.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto

from glmjax.chat.tags import CALL, CALL_TAGS, END_CALL, END_KEY, END_VALUE, KEY, VALUE
from glmjax.chat.tool_calls.arguments import quoted
from glmjax.chat.tool_calls.schema import Parameters, SchemaTooComplex


@dataclass
class CallPart:
    index: int
    name: str | None  # in a call's first part only
    arguments: str = ""  # a call's parts add up to a JSON object, unless it is cut off or in doubt


class _In(Enum):
    GAP = auto()
    NAME = auto()
    KEY = auto()
    AFTER_KEY = auto()
    VALUE = auto()
    AFTER_VALUE = auto()
    DOUBT = auto()


_NEXT = {
    (_In.GAP, CALL): _In.NAME,
    (_In.NAME, KEY): _In.KEY,
    (_In.KEY, END_KEY): _In.AFTER_KEY,
    (_In.AFTER_KEY, VALUE): _In.VALUE,
    (_In.VALUE, END_VALUE): _In.AFTER_VALUE,
    (_In.AFTER_VALUE, KEY): _In.KEY,
    (_In.AFTER_VALUE, END_CALL): _In.GAP,
}


class CallPreview:
    def __init__(self, tools: Mapping[str, Parameters], parts: list[CallPart], content: list[str]) -> None:
        """It adds to the reply's `parts`, and to its `content` the blanks between two calls."""
        self._parts, self._content = parts, content
        self.closed_calls = 0
        self.source: list[str] = []  # all since the calls that are closed
        self.sent: list[str] = []  # of the open call's arguments
        self._tools, self._state = tools, _In.GAP
        self._text: list[str] = []  # since the last tag
        self._name = self._key = self._blanks = ""
        self._keys: set[str] = set()
        self._start = 0  # of the newest call, in `source`
        self._value_end = ""  # waits until the value is seen to be over
        self._is_string = self._is_mended = False

    def feed(self, piece: str) -> None:
        """Takes a tag, or text without one."""
        self.source.append(piece)
        try:
            self._on_piece(piece)
        except SchemaTooComplex:  # `read_calls` meets the same limit
            self._state = _In.DOUBT

    def _on_piece(self, piece: str) -> None:
        if piece in CALL_TAGS:
            self._on_tag(piece)
        elif self._state is not _In.DOUBT:
            lacks_tag = self._state is _In.AFTER_KEY and not self._text and not piece[0].isspace()
            if lacks_tag and self._key in self._tools[self._name].names:  # the commonest slip
                self._on_tag(VALUE)
                self._is_mended = True
            if self._state is _In.VALUE and self._is_string:
                self._send(quoted(piece)[1:-1])
            else:
                self._text.append(piece)

    def _on_tag(self, tag: str) -> None:
        state, text, self._text = self._state, "".join(self._text), []
        self._state = _NEXT.get((state, tag), _In.DOUBT)
        if self._state is not _In.DOUBT and not self._take(state, text):
            self._state = _In.DOUBT

    def _take(self, state: _In, text: str) -> bool:
        """Whether the text before a tag is what belongs there."""
        if state is _In.NAME:
            self._name, self._keys = text.strip(), set()
            return self._name in self._tools
        if state is _In.KEY:
            self._key = text.strip()
            return bool(self._key) and self._key not in self._keys
        if state is _In.VALUE:
            return self._end_value(text)
        if text.strip():
            return False
        if state is _In.GAP:
            self._start, self._blanks = len(self.source) - 1, text
        elif state is _In.AFTER_KEY:
            self._begin_value()
        elif self._state is _In.GAP:  # the next call will close this one for good
            return not self._is_mended and self._tools[self._name].required <= self._keys
        return True

    def _begin_value(self) -> None:
        self._is_string = self._tools[self._name].allowed(self._key).type_names == {"string"}
        if self._keys:
            self._send(f"{self._value_end}, ")
        else:
            if self.sent:
                self._send(self._value_end + "}")
                self.closed_calls += 1
                self.source, self.sent = self.source[self._start :], []
                self._content.append(self._blanks)
            self._send("{")
        self._keys.add(self._key)
        self._send(f"{quoted(self._key)}: " + '"' * self._is_string)

    def _end_value(self, text: str) -> bool:
        if self._is_string:
            self._value_end = '"'
            return True
        parameters = self._tools[self._name]
        allowed = parameters.allowed(self._key)
        self._value_end = allowed.as_json(text)
        return not allowed.is_open_structure(text) and not parameters.depends_on_others(self._key, text)

    def _send(self, arguments: str) -> None:
        self._parts.append(CallPart(self.closed_calls, None if self.sent else self._name, arguments))
        self.sent.append(arguments)
