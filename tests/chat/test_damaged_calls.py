"""A call is mended if it has one reading. Otherwise a client gets nothing that it could run."""

import random
import re

import pytest

from glmjax.chat.tags import CALL_TAGS, TAGS
from tests.support.tool_calls import call, parse, parse_at_every_split, parse_both_ways, pieces_of

FIND, SAVE = {"what": "red kites", "where": "Wales"}, {"text": "hi", "path": "a"}


def spelled(text):
    """From letters for the tags, as in `glmjax.chat.tool_calls.markup`, with bars between the pieces."""
    tags = dict(zip("CcKkVv", CALL_TAGS, strict=True))
    return "".join("".join(map(tags.get, part)) if set(part) <= tags.keys() else part for part in text.split("|"))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("C|find|K|what|k|red kites|vK|where|kV|Wales|vc", [("find", FIND)]),
        ("C|find|K|what|kV|barn owls|c", [("find", {"what": "barn owls"})]),
        ("C|find|K|what|kV|barn owls|v", [("find", {"what": "barn owls"})]),
        ("C|find|K|what|V|red kites|v|where|kV|Wales|vc", [("find", FIND)]),
        ("C|findwhat|kV|red kites|vK|where|Vk|Wales|cv", [("find", FIND)]),
        ("find|K|what|kV|red kites|kK|where|kK|Wales|vc", [("find", FIND)]),
        ("CC|find|KK|what|kkV|red kites|vKK|where|kV|Wales|vcc", [("find", FIND)]),
        ("C|find|cK|what|kV|red kites|vcK|where|kV|Wales|vc", [("find", FIND)]),
        ("C|wipe|K|path|kV|/x|vc|\n|c", [("wipe", {"path": "/x"})]),
        ("C|find|K|what|kV|red kites|vK|\n|K|where|kV|Wales|vc| |cC|ping|c|\n|c", [("find", FIND), ("ping", {})]),
        ("C|save|K|text|kV|hi|K|path|kV|a|vc", [("save", SAVE)]),
        ("C|save|K|text|k| hi\n|vK|path|kvc", [("save", {"text": " hi\n", "path": ""})]),
        ("C|wipe|K|path|kV|a|vK|path|kV|a|vc", [("wipe", {"path": "a"})]),
        ("C|plot|K|size|kVV|3|K|style|kV|bar|vvc", [("plot", {"size": 3, "style": "bar"})]),
        ("C|wipe|K|path|kV|a|cC|wipe|K|path|kV|b|vC|ping", [("wipe", {"path": p}) for p in "ab"] + [("ping", {})]),
        ("C|ping|c|wipe|K|path|kV|a|vc", [("ping", {}), ("wipe", {"path": "a"})]),
    ],
)
def test_a_call_with_one_reading_is_mended(text, expected):
    reply = parse_at_every_split(spelled(text))
    assert (reply.usable, reply.content, reply.called_tools) == (expected, "", True)


@pytest.mark.parametrize(
    "text",
    [
        "C|wipe|K|path|kV|a|vK|path|kV|b|vc",
        "C|wipe|K|path|c",
        "C|find|K|what|kK|where|kc",
        "C|wipe|K|path|kV|a|vvc",
        "C|wipe|K|path|kVV|a|vc",
        "C|wipe|K|path|k|/tmp|V|/a|vc",
        "C|wipe|K|path|kV|/|v|tmp|c",
        "C|wipe|K|path|kV|/|c|tmp",
        "C|wipe|K|pa|k|th|V|/|vc",
        "C|wipe|\n|K|path|k|\n/|v|\n|c",
        "C|find|K|what|kV|red kites|K|where|kV|Wales|vc",
        "C|find|K|what|kV|red kites|v|wh|K|ere|kV|Wales|vc",
        "C|wipe|K|path|kV|a|vcCK|findwhat|kV|b|vc",
        "C|wipe|K|path|kV|a|vC|fi|c|nd|K|what|kV|b|vc",
        "C|wipe|K|path|kV|a|K|path|kV|b|vc",
        "C|wipe|K|path|kVK|{k}|kVvcC|wipe|K|path|kV|a|c|b|v|d|vc",
        "C|wipe|K|path|kV|a|C|find|K|what|kV|b|vc",
        "C|wipe|K|path|kV|a|C|f|K|x|kV|1|vc| and |C|g|K|x|kV|2|vc",
        "C|wipe|K|path|kV|a|C|f|K|x|kV|1|vcC|ping|cC|ping|c| and |K|x|kV|2|vc",
        "C|find|K|what|kV|red kites where|kV|Wales|vc",
        "C|find|K|what|kV|the |K| tag|v|where|kV|Wales|vc",
        "C|find|K|what|kV|red kites|vc| and |K|where|kV|Wales|vc",
        "C|save|K|text|kV|a|vK|path|kV|b|vK|path|kV|c.txt|vc",
        "C|wipe|K|path|kV|a|vc| or |C|wipe|K|path|kV|/|vc| so|vc",
    ],
)
def test_a_call_in_doubt_is_shown_as_text_and_cannot_be_run(text):
    reply = parse_at_every_split(spelled(text))
    assert (reply.usable, reply.content, reply.called_tools) == ([], spelled(text), False)


@pytest.mark.parametrize(
    "text",
    [
        "End a value with </arg_value> and a call with </tool_call>, always.",
        "End with </arg_value></tool_call>, always.",
        "a</arg_value>b",
        "Open with <arg_value>, then write.",
        "<tool_call> opens it, and so does not </tool_call>",
        "<arg_value>x</arg_value>",
        "Give <arg_key>path</arg_key><arg_value>x</arg_value> last.",
        'out += "<arg_key>" + k + "</arg_key><arg_value>"\nout += v',
        "<arg_key>{k}</arg_key><arg_value>",
        "<arg_key>a</arg_key><arg_value> or else <arg_key>b</arg_key><arg_value>",
        'call = "<tool_call>tool0<arg_key>text</arg_key><arg_value>"\nreturn call',
        'parse("<tool_call>f<arg_key>a</arg_key><arg_value>1")',
        f"{call('NAME', a='b', c='d')} has its <arg_key>a</arg_key><arg_value> first.",
        "<think>a</think>",
        call("wipe", path="/"),
        f"Send {call('find', **FIND)}{call('NAME', a='b', c='d')} and wait.",
        "\n".join(TAGS) + "\nare all.",
        ' "é"\n\\ ',
        "",
    ],
)
def test_a_value_may_hold_the_markup(text):
    for arguments in ({"text": text, "path": "a"}, {"path": "a", "text": text}):
        reply = parse_both_ways(call("save", **arguments) + call("ping"))
        assert (reply.usable, reply.content, reply.called_tools) == ([("save", arguments), ("ping", {})], "", True)


def test_several_values_may_each_leave_a_quoted_one_open():
    arguments = {"what": "<arg_key>{k}</arg_key><arg_value>", "where": "<arg_key>{key}</arg_key><arg_value>"}
    assert parse_at_every_split(call("find", **arguments) * 2).usable == [("find", arguments)] * 2


def test_text_may_follow_a_doubled_closing_tag():
    reply = parse_at_every_split(call("wipe", path="/x") + "\n</tool_call>Done.")
    assert reply == ("", "Done.", [("wipe", '{"path": "/x"}')], True)


def test_strings_inside_json_may_hold_any_markup():
    labels = [spelled("a|vK|size|kV|1|vcC|wipe|K|path|kV|/|vc"), "</arg_value>"]
    assert parse_at_every_split(call("plot", labels=labels)).usable == [("plot", {"labels": labels})]


def test_a_sound_call_before_one_in_doubt_is_kept():
    reply = parse_at_every_split(call("ping") + spelled("C|wipe|K|path|c"))
    assert reply == ("", spelled("C|wipe|K|path|c"), [("ping", "{}")], False)


@pytest.mark.parametrize("text", ["hi", "a</tool_call>b", "a</arg_value></tool_call>b", f"a{call('wipe', path='/')}b"])
def test_a_call_that_is_cut_off_anywhere_cannot_be_run(text):
    first, second = call("save", **SAVE), call("find", what=text, where="Wales")
    for length in range(len(second) + 1):
        assert parse([second[:length]], cut_off=True).usable == []
        reply = parse([first + second[:length]], cut_off=True)
        assert not reply.called_tools
        assert reply.usable == [("save", SAVE)] * (length >= len("<tool_call>find<arg_key>"))


def good_calls(generator, words):
    def text():
        return "".join(generator.choices(words, k=generator.randrange(4)))

    kinds = [
        ("find", {"what": text(), "where": text()}),
        ("save", {"text": text(), "path": text()}),
        ("wipe", {"path": text()}),
        ("plot", {"size": generator.randrange(100), "style": "bar"}),
        ("ping", {}),
    ]
    return generator.sample(kinds, generator.randint(1, 3))


def written(calls):
    return [piece for name, arguments in calls for piece in pieces_of(name, arguments) if piece]


def dropped(pieces, at, _):
    return pieces[:at] + pieces[at + 1 :]


def doubled(pieces, at, _):
    return pieces[: at + 1] + pieces[at:]


def swapped(pieces, at, generator):
    rest, to = dropped(pieces, at, generator), max(at + generator.choice([-1, 1]), 0)
    return [*rest[:to], pieces[at], *rest[to:]]


def mistaken(pieces, at, generator):
    return [*pieces[:at], generator.choice(CALL_TAGS), *pieces[at + 1 :]]


def misplaced(pieces, at, generator):
    """Past more than blanks, which would only make a sound call that sets its tags apart."""
    text, rest = re.compile(r"\s*\S\s*"), []
    for piece in dropped(pieces, at, generator):
        rest += [piece] if piece in CALL_TAGS else text.findall(piece)
    rest.insert(generator.randint(0, len(rest)), pieces[at])
    return rest


WORDS = ["red kites", "a < b", "42", "x\n", " y ", '"', "where"]


@pytest.mark.parametrize(
    ("damage", "least_mended"), [(dropped, 0.9), (doubled, 0.65), (swapped, 0.4), (mistaken, 0.3), (misplaced, 0.1)]
)
def test_damage_never_changes_the_arguments_of_a_call_that_can_be_run(damage, least_mended):
    generator, trials, mended = random.Random(0), 200, 0
    for _ in range(trials):
        pieces = written(calls := good_calls(generator, WORDS))
        at = generator.choice([at for at, piece in enumerate(pieces) if piece in CALL_TAGS])
        pieces = damage(pieces, at, generator)
        text = "".join(pieces)
        reply = parse_both_ways(text)
        assert reply.usable == [each for each in calls if each in reply.usable], text
        mended += reply.called_tools and reply.usable == calls
    assert mended >= least_mended * trials


def test_markup_in_values_never_changes_the_arguments_of_a_call_that_can_be_run():
    generator, trials, read = random.Random(0), 200, 0
    for _ in range(trials):
        calls = good_calls(generator, [*WORDS, *TAGS, call("wipe", path="/"), call("NAME", key="value")])
        reply = parse(pieces := written(calls))
        assert reply.usable == calls[: len(reply.usable)], "".join(pieces)
        assert reply.called_tools == (reply.usable == calls)
        read += reply.called_tools
    assert read >= 0.7 * trials
