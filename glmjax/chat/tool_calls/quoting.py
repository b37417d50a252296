"""Reads a call on the view that its own tags are sound, and that any others are text in its values."""

import re
from dataclasses import dataclass, field

from glmjax.chat.tool_calls.markup import Markup, WrittenCall
from glmjax.chat.tool_calls.schema import Parameters

_MAX_KEY = 64
_QUOTED_KEY = re.compile("Kw?kV")
# Three of the four tags that stand around a key.
_SLIP_AROUND_KEY = re.compile("(?<=[^w]{2})w(?=[^w])|(?<=[^w])w(?=[^w]{2})")


@dataclass
class _Value:
    end: int
    near_keys: set[str] = field(default_factory=set)  # declared ones, that it has next to a key's tags
    quotes_an_ending: bool = False
    leaves_one_open: bool = False  # so its closing tag may be that of the value it quotes


def read_quoting(markup: Markup, start: int) -> WrittenCall | None:
    """None if there is no such reading, or if a value's tags could as well be slips."""
    names, place = markup.opening(start)
    if not names or names[0][1]:
        return None
    call = WrittenCall(names[0][0], {}, place, is_mended=markup.shape[start] != "C", quotes_tags=True)
    parameters = markup.tools[call.name]
    expected = set(parameters.required)  # if one of these is missing, a value may have swallowed it
    while markup.shape.startswith("KwkV", place):
        key, first = markup.at(place + 1).strip(), place + 4
        allowed = parameters.allowed(key)
        json_end = markup.json_end(first, allowed)
        value = _Value(json_end) if json_end else _find_value(markup, first, key, parameters)
        if value is None or key in call.arguments:
            return None
        call.arguments[key] = text = markup.between(first, value.end)
        if not json_end and markup.shape[first : value.end] not in ("", "w"):
            next_key = markup.at(value.end + 2).strip() if markup.shape[value.end + 1] == "K" else None
            is_next_key_odd = next_key and parameters.names and next_key not in parameters.names
            if is_next_key_odd or (allowed and not allowed.admits(text)):
                return None
        expected |= value.near_keys
        call.quotes_an_ending |= value.quotes_an_ending
        call.ends_soundly &= not value.leaves_one_open
        place = value.end + 1
    call.end = place + 1
    is_closed = markup.shape.startswith("c", place) and markup.is_boundary(markup.prose_end(call.end))
    return call if is_closed and expected <= call.arguments.keys() else None


def _find_value(markup: Markup, first: int, own_key: str, parameters: Parameters) -> _Value | None:
    """It ends at the first closing tag that closes no quoted value, and is followed by a key or the call's end.

    Where too few closing tags are left for that, a quoted value may stay open, unless it could be a real one.
    """
    shape, value, keys = markup.shape, _Value(first), parameters.names
    open_values: list[bool] = []  # whether each, or one around it, could be an argument of this call
    open_calls: list[bool] = []  # whether each, or one around it, is to an offered tool
    unquoted: list[int] = []  # the places of text outside quoted calls
    stray = first  # up to a stray tag, no ending can be the real one
    has_spare_closer = False
    for place in range(first, len(shape)):
        letter, in_value, in_call = shape[place], any(open_values[-1:]), any(open_calls[-1:])
        if letter == "v" and open_values and (in_value or in_call or markup.spare_closers[place] > len(open_values)):
            if not open_calls and shape.startswith("vc", place) and markup.opens_call(place + 2):
                return None  # this may be the real end, and the spare tag text in a later call
            open_values.pop()
        elif letter == "v":
            is_last = False
            if (ends_call := shape.startswith("vc", place)) and place >= stray:
                is_last = markup.is_boundary(stray := markup.prose_end(place + 2))
            if open_values and has_spare_closer:
                return None  # that tag may be the real end, and the open value part of what is damaged after it
            if is_last and open_values and open_calls and "v" in shape[place + 2 : stray]:
                return None  # either of two quoted calls may be the one left open
            has_next = shape.startswith("vKwkV", place) and (not open_values or markup.at(place + 2).strip() in keys)
            if is_last or has_next:
                value.end, value.leaves_one_open = place, bool(open_values)
                value.near_keys = {key for word in unquoted for key in _near_keys(markup, word, first, place) & keys}
                return None if in_call or _has_slip(markup, first, place, unquoted) else value
            if open_values:
                open_values.pop()
            else:
                has_spare_closer = True
                value.quotes_an_ending |= ends_call
        elif _QUOTED_KEY.match(shape, place):
            key = markup.at(place + 1).strip() if shape[place + 1] == "w" else ""
            is_declared = not keys or key in keys or bool(parameters.allowed(key))
            open_values.append(in_value or (is_declared and not (open_calls and key == own_key)))
        elif markup.opens_any_call(place) and markup.at(place + 1).strip() not in keys:
            open_calls.append(in_call or markup.opens_call(place))
        elif letter == "c" and open_calls:
            open_calls.pop()
        elif letter == "w" and not open_calls:
            unquoted.append(place)
    return None


def _near_keys(markup: Markup, place: int, first: int, end: int) -> set[str]:
    """What might be a key in a value's text: all of it between two tags, or the edge that touches a key's tag."""
    word = markup.at(place).strip()
    lengths = range(1, min(len(word), _MAX_KEY) + 1)
    found = {word} if first < place < end - 1 else set()
    if place > first and markup.shape[place - 1] == "K":
        found |= {word[:length] for length in lengths}
    if place < end - 1 and markup.shape[place + 1] == "k":
        found |= {word[-length:] for length in lengths}
    return found


def _has_slip(markup: Markup, first: int, end: int, words: list[int]) -> bool:
    shape = markup.shape[first:end]
    if (shape.startswith("V") or shape.endswith("v")) and shape.count("V") != shape.count("v"):
        return True  # a doubled tag reads the same
    for at in (place - first for place in words):
        is_quoted_soundly = shape.startswith("KwkV", at - 1) or shape.startswith("kVwv", max(at - 2, 0))
        if _SLIP_AROUND_KEY.match(shape, at) and markup.at(first + at).strip().isidentifier() and not is_quoted_soundly:
            return True
    return False
