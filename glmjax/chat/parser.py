"""Splits a reply into reasoning, content and tool calls as it arrives. Where the text is cut makes no difference."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from glmjax.chat.reasoning import Reasoning, opens_reasoning
from glmjax.chat.tags import CALL, END_CALL, END_THINK, END_VALUE, KEY, TAGS, THINK, VALUE, TagSplitter
from glmjax.chat.tool_calls.calls import Code, Reading, read_calls
from glmjax.chat.tool_calls.markup import MAX_HEAD, openings
from glmjax.chat.tool_calls.preview import CallPart, CallPreview
from glmjax.chat.tool_calls.schema import SchemaTooComplex, tool_parameters

_log = logging.getLogger(__name__)


@dataclass
class ReplyPart:
    reasoning: str = ""
    content: str = ""
    calls: list[CallPart] = field(default_factory=list)
    calls_at: int = field(default=0, compare=False)  # `content` from here on follows the start of the first call


class ReplyParser:
    """`prompt` is the rendered text: templates ignore some switches, so only its end tells whether the model thinks.

    A call to anything but one of `tools` is plain text, and so is one that the answer shows in code.
    """

    def __init__(self, prompt: str, tools: Sequence[Mapping[str, Any]] | None = None) -> None:
        self.whole_calls = 0  # these come first; one more may have unfinished arguments
        self.called_tools = False  # whether the reply has ended with calls, none of them cut off or in doubt
        self._tools, self._splitter = tool_parameters(tools or ()), TagSplitter()
        self._thinking = Reasoning(opens_reasoning(prompt))
        self._in_quoted_value = False  # as in a call to a tool that was not offered
        self._answer_is_blank = True  # a call there is known by its name, even without its opening tag
        self._head = ""  # what may yet turn out to open a call and name a tool
        self._held: list[str] = []  # from a call on, if it may be only quoted
        self._held_tags: Counter[str] = Counter()
        self._preview: CallPreview | None = None  # from any other call on
        self._answer: list[str] = []  # all of it, to tell whether a call stands in code
        self._reasoning: list[str] = []
        self._content: list[str] = []
        self._calls: list[CallPart] = []
        self._has_sent_calls = False
        self._content_after_calls: list[str] = []

    def feed(self, text: str, *, last: bool = False, cut_off: bool = False) -> ReplyPart:
        """What is now certain. With `last`, all that remains; `cut_off` then says that the model had not finished."""
        for piece in self._splitter.split(text, last=last):
            self._on_piece(piece)
        if last:
            self._finish(cut_off)
        before, after = "".join(self._content), "".join(self._content_after_calls)
        part = ReplyPart("".join(self._reasoning), before + after, calls_at=len(before))
        self._has_sent_calls |= bool(self._calls)
        for index, group in groupby(self._calls, lambda call: call.index):
            pieces = list(group)
            part.calls.append(CallPart(index, pieces[0].name, "".join(piece.arguments for piece in pieces)))
        for pending in (self._reasoning, self._content, self._calls, self._content_after_calls):
            pending.clear()
        return part

    def _on_piece(self, piece: str) -> None:
        if self._preview:
            self._preview.feed(piece)
        elif self._held:
            self._hold(piece)
        elif self._head:
            self._on_head(piece)
        elif self._opens_or_closes_reasoning(piece):
            pass
        elif piece == CALL and self._tools:
            self._head = piece
        elif self._tools and self._answer_is_blank and not self._thinking.is_open and piece not in TAGS:
            name = piece.lstrip()
            self._write(piece[: len(piece) - len(name)])
            self._on_head(name)
        else:
            self._write(piece)

    def _opens_or_closes_reasoning(self, piece: str) -> bool:
        was_open = self._thinking.is_open
        if piece.strip():  # blanks change nothing, and would pile up there
            self._thinking.split(piece)
        return self._thinking.is_open != was_open

    def _write(self, text: str) -> None:
        content = self._content_after_calls if self._calls or self._has_sent_calls else self._content
        (self._reasoning if self._thinking.is_open else content).append(text)
        if not self._thinking.is_open:
            self._answer.append(text)
        self._answer_is_blank &= self._thinking.is_open or not text.strip()
        if text in (VALUE, END_VALUE) and not self._thinking.is_open:
            self._in_quoted_value = text == VALUE

    def _on_head(self, piece: str) -> None:
        is_doubled = piece == CALL and self._head.rstrip() == CALL
        if piece in TAGS and not is_doubled:
            self._end_head(piece)
            self._on_piece(piece)
            return
        self._head += piece
        may_be_call = self._head.startswith(CALL) or any(name.startswith(self._head) for name in self._tools)
        if len(self._head) > MAX_HEAD or not may_be_call:
            self._write(self._head)
            self._head = ""

    def _end_head(self, tag: str) -> None:
        head, name, self._head = self._head, self._head.rpartition(CALL)[2], ""
        is_call = tag not in (THINK, END_THINK) if head.startswith(CALL) else tag in (KEY, END_CALL)
        if not is_call or not self._names_a_tool(name, tag):
            self._write(head)
        elif self._thinking.is_open or self._in_quoted_value or Code("".join(self._answer) + head[0]).open_marks:
            self._held, self._held_tags = [head], Counter()
        else:
            self._preview = CallPreview(self._tools, self._calls, self._content_after_calls)
            for piece in TagSplitter().split(head, last=True):
                self._preview.feed(piece)

    def _names_a_tool(self, name: str, tag: str) -> bool:
        try:
            return bool(openings(name, tag, self._tools))
        except SchemaTooComplex:
            return True  # reading the call fails in the same way, and says so

    def _hold(self, piece: str) -> None:
        tags = self._held_tags
        if piece == END_THINK and self._thinking.is_open and tags[VALUE] <= tags[END_VALUE] and not tags[END_THINK]:
            self._write("".join(self._held))
            self._held = []
            self._thinking.close()
            return
        self._held.append(piece)
        if piece in TAGS:
            tags[piece] += 1

    def _finish(self, cut_off: bool) -> None:
        if self._head:
            self._end_head("")
        if preview := self._preview:
            self.whole_calls = preview.closed_calls
            source = "".join(preview.source)
            self._report(source, self._read(source, cut_off), "".join(preview.sent), cut_off)
        elif self._held:
            source, self._held = "".join(self._held), []
            reading = self._read(source, cut_off)
            if self._thinking.is_open and (end := _end_of_reasoning(source, reading)) is not None:
                self._write(source[:end])
                self._thinking.close()
                self._in_quoted_value = True
                for piece in self._splitter.split(source[end + len(END_THINK) :], last=True):
                    self._on_piece(piece)
                self._finish(cut_off)
            elif cut_off:  # what quotes the call might yet have closed
                self._write(source)
            else:
                self._report(source, reading, "", cut_off)

    def _read(self, source: str, cut_off: bool) -> Reading:
        answer, follows_markup = "".join(self._answer), self._in_quoted_value or self.whole_calls > 0
        try:
            return read_calls(source, self._tools, answer=answer, cut_off=cut_off, follows_markup=follows_markup)
        except SchemaTooComplex as error:
            _log.warning("a tool call cannot be read: %s", error)
            return Reading(unread=source)

    def _report(self, source: str, reading: Reading, sent: str, cut_off: bool) -> None:
        """`sent` is what has gone out of the first call's arguments, and cannot be taken back."""
        if reading.calls and not reading.calls[0].arguments.startswith(sent):
            reading = Reading(unread=source)
        self._write(reading.text_before)
        for call in reading.calls:
            self._calls.append(CallPart(self.whole_calls, None if sent else call.name, call.arguments[len(sent) :]))
            self.whole_calls, sent = self.whole_calls + 1, ""
            self._thinking.close()
            self._write(call.text_after)
        self.called_tools = bool(reading.calls) and not reading.unread
        # An unfinished call speaks for itself, but one in doubt is shown as the model wrote it.
        if not sent or (not cut_off and END_CALL in reading.unread):
            self._write(reading.unread)


def _end_of_reasoning(source: str, reading: Reading) -> int | None:
    """Where the first closing tag stands that is not in the value of a sound call."""
    offset = 0
    for call in reading.calls:
        if call.is_mended or END_THINK in call.text_after:
            offset += 0 if call.is_mended else len(call.source)
            break
        offset += len(call.source) + len(call.text_after)
    return end if (end := source.find(END_THINK, offset)) >= 0 else None
