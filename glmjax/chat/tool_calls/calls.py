"""Decides which tool calls a finished reply holds. Nothing is escaped, so only its end shows where a value ends."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from glmjax.chat.tags import END_CALL
from glmjax.chat.tool_calls.arguments import quoted
from glmjax.chat.tool_calls.markup import Markup, WrittenCall
from glmjax.chat.tool_calls.mending import read_mending
from glmjax.chat.tool_calls.quoting import read_quoting
from glmjax.chat.tool_calls.schema import Parameters

_CODE_MARK = re.compile(r"(?P<starts_line>^[ \t>]*+)?(?P<mark>`++|~{3,}+)|\n[ \t]*+\n(?=[^\s`~<])", re.MULTILINE)
_FENCE_INFO, _LANGUAGE = re.compile(r"[^`\n]*+\n"), re.compile(r"[\w+-]*+[ \t\r]*+\n")
_LINE_END, _WORD = re.compile(r"[ \t\r]*+$", re.MULTILINE), re.compile(r"\w")
_OPENS_SPAN = re.compile(r"(?<=\s)`++[\w<]")


@dataclass
class Call:
    name: str
    arguments: str  # a JSON object
    source: str
    text_after: str
    is_mended: bool


@dataclass
class Reading:
    calls: list[Call] = field(default_factory=list)
    unread: str = ""  # from the first call that is cut off or in doubt: without its end, none after it is sure
    text_before: str = ""  # from a call that is only shown in code


class Code:
    """Follows Markdown's code spans and fences through the text around calls."""

    def __init__(self, text_before: str) -> None:
        self.open_marks: dict[str, int] = {}  # each with the number of calls before it
        self._fence = ""
        self.read(text_before, 0)

    def may_close_in(self, text: str) -> bool:
        return any(match["mark"] in self.open_marks for match in _CODE_MARK.finditer(text))

    def read(self, text: str, calls: int) -> int:
        """How many of the `calls` before this text are left, without those in code that it closes."""
        for match in _CODE_MARK.finditer(text):
            mark, end, starts_line = match["mark"] or "", match.end(), match["starts_line"] is not None
            if self._fence:
                stands_apart = _LINE_END.match(text, end) or (starts_line and not _WORD.match(text, end))
                if mark.startswith(self._fence) and stands_apart:
                    calls, self._fence = self.open_marks.pop(self._fence), ""
            elif not mark:  # no span outlasts its paragraph
                self.open_marks.clear()
            elif mark in self.open_marks and not _OPENS_SPAN.match(text, match.start("mark")):
                calls = self.open_marks[mark]
                while mark in self.open_marks:
                    self.open_marks.popitem()
            elif len(mark) >= 3 and (_FENCE_INFO if starts_line else _LANGUAGE).match(text, end):
                self.open_marks, self._fence = {mark: calls}, mark
            elif mark[0] == "`":
                self.open_marks.pop(mark, None)  # that one was a stray
                self.open_marks[mark] = calls
        return calls


def read_calls(
    text: str, tools: Mapping[str, Parameters], *, answer: str, cut_off: bool, follows_markup: bool
) -> Reading:
    """`text` follows `answer` and begins with a call. With `follows_markup`, it may be the rest of an earlier value."""
    markup, code, place = Markup(text, tools), Code(answer + text[:1]), 0
    found: list[tuple[int, WrittenCall]] = []
    while place < len(markup.shape) and (call := read_mending(markup, place) or read_quoting(markup, place)):
        if call.quotes_an_ending and (place or follows_markup):
            return Reading(unread=text)  # that ending may be an earlier call's, which then quotes this one
        if call.quotes_an_ending and code.may_close_in(markup.between(place, call.end).partition(END_CALL)[2]):
            return Reading(unread=text)  # or that of a call which is only shown
        following = markup.prose_end(call.end)
        if cut_off and following == len(markup.shape):
            break  # what looks like its end may be text in a value
        found.append((place, call))
        del found[code.read(markup.between(call.end, following) + markup.at(following)[:1], len(found)) :]
        place = following
    if any(call.is_mended for _, call in found) and any(call.quotes_tags for _, call in found):
        return Reading(unread=text)  # what one call lacks may have strayed into another
    # Only what follows shows that such a call had ended, or that the code around it never closes.
    unsure = [index for index, (_, call) in enumerate(found) if not call.ends_soundly]
    sure = min([*unsure, *code.open_marks.values(), len(found)])
    if sure < len(found) and place < len(markup.shape):
        place, found = found[sure][0], found[:sure]

    reading = Reading(unread=markup.rest(place), text_before=markup.between(0, found[0][0] if found else place))
    for (start, call), following in zip(found, [*(start for start, _ in found), place][1:], strict=True):
        pairs = (f"{quoted(key)}: {tools[call.name].as_json(key, call.arguments)}" for key in call.arguments)
        source, after = markup.between(start, call.end).strip(), markup.between(call.end, following)
        reading.calls.append(Call(call.name, f"{{{', '.join(pairs)}}}", source, after, call.is_mended))
    return reading
