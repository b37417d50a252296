"""Decides which tool calls a finished reply holds. Nothing is escaped, so only its end shows where a value ends."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from glmjax.chat.arguments import quoted
from glmjax.chat.markup import Markup, WrittenCall
from glmjax.chat.mending import read_mending
from glmjax.chat.quoting import read_quoting
from glmjax.chat.schema import Parameters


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


def read_calls(text: str, tools: Mapping[str, Parameters], *, cut_off: bool, follows_markup: bool) -> Reading:
    """`text` begins with a call. With `follows_markup`, it may be no more than the rest of an earlier value."""
    markup, place = Markup(text, tools), 0
    found: list[tuple[int, WrittenCall]] = []
    while place < len(markup.shape) and (call := read_mending(markup, place) or read_quoting(markup, place)):
        if call.quotes_an_ending and (found or follows_markup):
            return Reading(unread=text)  # that ending may be an earlier call's, which then quotes this one
        following = markup.prose_end(call.end)
        if cut_off and following == len(markup.shape):
            break  # what looks like its end may be text in a value
        found.append((place, call))
        place = following
    if any(call.is_mended for _, call in found) and any(call.quotes_tags for _, call in found):
        return Reading(unread=text)  # what one call lacks may have strayed into another
    unsure = next((index for index, (_, call) in enumerate(found) if not call.ends_soundly), None)
    if unsure is not None and place < len(markup.shape):  # only the calls after it showed that it had ended
        place, found = found[unsure][0], found[:unsure]

    reading = Reading(unread=markup.rest(place))
    for (start, call), following in zip(found, [*(start for start, _ in found), place][1:], strict=True):
        pairs = (f"{quoted(key)}: {tools[call.name].as_json(key, call.arguments)}" for key in call.arguments)
        source, after = markup.between(start, call.end).strip(), markup.between(call.end, following)
        reading.calls.append(Call(call.name, f"{{{', '.join(pairs)}}}", source, after, call.is_mended))
    return reading
