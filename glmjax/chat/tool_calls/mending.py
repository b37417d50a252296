"""Reads a call on the view that each of its tags is markup, mending at most one slip where two words meet."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from glmjax.chat.tool_calls.markup import Markup, WrittenCall

_MISTAKEN_FOR = {"K": "kV", "k": "Kv", "V": "vK", "v": "Vk", "c": ""}
_TAG_RUN = re.compile("[^w]{0,8}")


def _slips(joint: str) -> list[str]:
    """Two tags as they should be; then with one dropped, doubled, swapped, mistaken, or put between them."""
    a, b = joint[0], joint[1]
    mistaken = [other + b for other in _MISTAKEN_FOR[a]] + [a + other for other in _MISTAKEN_FOR[b]]
    return [joint, a, b, b + a, *mistaken, *(a + stray + b for stray in "CcKkVv"), a + b + b]


_BEFORE_FIRST_KEY = ("K", "KK", "k", "V", "cK", "CK")
_BEFORE_VALUE, _BEFORE_KEY, _ENDINGS = ({*_slips(joint)} for joint in ("kV", "vK", "vc"))


class _Argument(NamedTuple):
    value: str
    end: int  # the place of the next key, or the first after the call
    is_last: bool
    opening: str
    closing: str


def read_mending(markup: Markup, start: int) -> WrittenCall | None:
    """None unless there is just one such reading, and no slip in it could as well be part of a value."""
    names, place = markup.opening(start)
    calls = [call for name, key in names if (call := _Reader(markup, name).read(place, key))]
    if len(calls) != 1:
        return None
    calls[0].is_mended |= markup.shape[start] != "C"
    return calls[0]


class _Reader:
    def __init__(self, markup: Markup, name: str) -> None:
        self._markup, self._name, self._parameters = markup, name, markup.tools[name]

    def read(self, place: int, key: str) -> WrittenCall | None:
        markup, call, joint = self._markup, WrittenCall(self._name, {}, place), ""
        is_padded = markup.at(place - 1)[-1].isspace()  # a call either sets all its tags apart with blanks, or none
        if not key:
            joint = self._run(place)
            if joint not in _BEFORE_FIRST_KEY or not self._is_key(place + len(joint), joint == "K"):
                return self._without_arguments(place)
            key, place = markup.at(place + len(joint)).strip(), place + len(joint) + 1
        call.is_mended = joint != "K"
        while True:
            readings = [each for each in self._arguments(key, place) if self._is_sure(key, each, place, is_padded)]
            if len({(each.value, each.end) for each in readings}) != 1:
                return None
            argument = readings[0]
            if call.arguments.setdefault(key, argument.value) != argument.value:
                return None
            call.is_mended |= argument.opening != "kV" or argument.closing not in ("vK", "vc")
            if argument.is_last:
                is_inside_json = self._parameters.allowed(key).is_open_structure(argument.value)
                call.end, call.ends_soundly = argument.end, argument.closing == "vc" and not is_inside_json
                return call
            key, place = markup.at(argument.end).strip(), argument.end + 1

    def _without_arguments(self, place: int) -> WrittenCall | None:
        for ending in ("c", "cc", *([] if self._parameters.names else [""])):
            if self._markup.shape.startswith(ending, place) and self._ends(place + len(ending), bool(ending)):
                return WrittenCall(self._name, {}, place + len(ending), ending != "c", ending == "c")
        return None

    def _arguments(self, key: str, place: int) -> Iterator[_Argument]:
        """Each way to go on from the tags after a key."""
        markup, run = self._markup, self._run(place)
        for opening in (run[:length] for length in range(1, len(run) + 1) if run[:length] in _BEFORE_VALUE):
            start = end = place + len(opening)
            if markup.shape.startswith("w", start):
                end = markup.json_end(start, self._parameters.allowed(key)) or start + 1
            after = self._run(end)
            for closing in (after[:length] for length in range(1, len(after) + 1)):
                if start == end and opening != "kV" and closing not in ("vK", "vc"):
                    continue  # nothing shows that a value was meant
                following = end + len(closing)
                if closing in _BEFORE_KEY and self._is_key(following, closing == "vK"):
                    yield _Argument(markup.between(start, end), following, False, opening, closing)
                elif closing in _ENDINGS and self._ends(following, closing.startswith("vc")):
                    yield _Argument(markup.between(start, end), following, True, opening, closing)

    def _is_key(self, place: int, is_opened_soundly: bool) -> bool:
        """Next to a slip, only the schema can vouch for a key."""
        if not self._markup.shape.startswith("w", place) or not {"k", "V"} & {*self._run(place + 1)}:
            return False
        key, closing = self._markup.at(place).strip(), self._run(place + 1)
        takes_others = not self._parameters.names or self._parameters.allowed(key)
        is_enclosed = is_opened_soundly and closing.startswith("k" if takes_others else "kV")
        return key in self._parameters.names or is_enclosed

    def _ends(self, place: int, is_sound: bool) -> bool:
        """Without a sound ending, any further text might be more of the value."""
        return self._markup.is_boundary(self._markup.prose_end(place) if is_sound else place)

    def _is_sure(self, key: str, argument: _Argument, start: int, is_padded: bool) -> bool:
        value, end, _, opening, closing = argument
        if not self._parameters.allowed(key).is_free_text(value):
            return True
        if opening == "kVV" or closing.startswith("vv"):
            return False
        if closing == "K" and self._markup.at(end).strip() not in self._parameters.required:
            return False  # the call is just as valid if the value only quotes that key
        if "V" not in opening and opening != "k" and value.strip() in self._parameters.names:
            return False  # this may be a key without a value, and the next key
        # Blanks next to a slip may or may not belong to the value, unless it has ended soundly before them.
        if is_padded:
            return not (value[:1].isspace() and opening[-1] != "V") and not (value[-1:].isspace() and closing[0] != "v")
        slips = [(start, start + len(opening))] * (opening != "kV")
        slips += [(end - len(closing), end)] * (not closing.startswith(("vK", "vc")))
        return not any(self._markup.has_blanks(*slip) for slip in slips)

    def _run(self, place: int) -> str:
        match = _TAG_RUN.match(self._markup.shape, place)
        return match[0] if match else ""
