"""Which parts of a reply are reasoning, content and calls, and when a streaming client gets them."""

import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from glmjax.chat.parser import ReplyParser
from glmjax.chat.tags import TAGS
from tests.support.tool_calls import PLAIN, THINKING, TOOLS, call, parse, parse_at_every_split, parse_both_ways

WIPE, WIPED = call("wipe", path="/"), ("wipe", '{"path": "/"}')
PING, PINGED = call("ping"), ("ping", "{}")
OPEN_VALUE = "<tool_call>save<arg_key>text</arg_key><arg_value>"
FORMAT = f"Write `{call('NAME', KEY='VALUE')}`."


@pytest.mark.parametrize(
    ("prompt", "text", "expected"),
    [
        (THINKING, "a < b</think>So <b>b</b>.", ("a < b", "So <b>b</b>.", [], False)),
        (THINKING, "cut off </thi", ("cut off </thi", "", [], False)),
        (THINKING, "a</think>b</think><think>", ("a", "b</think><think>", [], False)),
        (PLAIN, "just </think> text", ("", "just </think> text", [], False)),
        ("<|assistant|>", " <think>a</think>b", ("a", " b", [], False)),
        (THINKING, f"a</think>b{WIPE}\n{WIPE}{PING}c", ("a", "b\nc", [WIPED, WIPED, PINGED], True)),
        (THINKING, f"I write <tool_call> here</think>{PING}", ("I write <tool_call> here", "", [PINGED], True)),
        (PLAIN, WIPE.replace("<arg", "\n<arg").replace("</tool", "\n</tool"), ("", "", [WIPED], True)),
        (PLAIN, f"{WIPE}{FORMAT}", ("", FORMAT, [WIPED], True)),
        (PLAIN, f"{FORMAT}{WIPE}", ("", FORMAT, [WIPED], True)),
        (PLAIN, f"An <arg_value> tag.{WIPE}", ("", "An <arg_value> tag.", [WIPED], True)),
        (PLAIN, f"{OPEN_VALUE}cu", ("", "", [("save", '{"text": "cu')], False)),
    ],
)
def test_a_transcript_reads_the_same_wherever_it_is_split(prompt, text, expected):
    assert parse_at_every_split(text, prompt) == expected


@pytest.mark.parametrize(
    "text",
    [
        FORMAT,
        call("wiped", path="/"),
        call("unknown", text=WIPE),
        call("unknown", text=f"Send {WIPE} at once", path="a"),
        "<tool_call> and then </tool_call>",
        "<tool_call>wipe",
        "<tool_call>wipe<arg_key> starts a call, and its key comes next.",
        f"<tool_call>{'long ' * 120}",
        " ping",
        "wipe it",
    ],
)
def test_what_calls_no_offered_tool_stays_text(text):
    assert parse_both_ways(text) == ("", text, [], False)


SHOWN = [
    f"You could send `{WIPE}` but I will not.",
    f"Example:\n```\n{WIPE}\n```\nShall I?",
    f"Like so: ```xml\n{WIPE}\n\nor `this`:\n{PING}```",
    f"~~~\n{WIPE}\n~~~\n",
    f"````\n```\n{WIPE}\n```\n{PING}\n````\n",
    f"```{WIPE}``` or `` ` {PING} `` or `{WIPE}\n\n{PING}`.",
    f"A stray ` or ``, and then `{WIPE}`.",
    f"A stray (`).\n\nSend (`{WIPE}`).",
    f"```\n{call('save', text='```', path='`')}\n```\n",
]


@pytest.mark.parametrize("text", SHOWN)
def test_a_call_that_the_answer_shows_in_code_is_text(text):
    assert parse_at_every_split(text) == ("", text, [], False)
    assert parse_both_ways(f"a</think>{text}", THINKING) == ("a", text, [], False)
    assert parse_both_ways(text + WIPE) == ("", text, [WIPED], True)
    assert parse_both_ways(WIPE + text) == ("", text, [WIPED], True)
    for length in range(len(text) + 1):
        assert parse([text[:length]], cut_off=True) == ("", text[:length], [], False)
        assert parse([PING + text[:length]], cut_off=True).usable in ([], [("ping", {})])


@pytest.mark.parametrize("text", [f"`{WIPE}` ends in </arg_value></tool_call>", f"`{WIPE}{OPEN_VALUE}` and so on."])
def test_a_call_that_may_be_only_shown_is_text(text):
    assert parse_at_every_split(text) == ("", text, [], False)


@pytest.mark.parametrize("before", ["A stray ` here.", "`", "```\nnever closed\n", "Use `ls`", "```\nls\n```"])
@pytest.mark.parametrize("text", ["hi", "a`b", "```\nls\n```\n", "End with `</arg_value>` and `</tool_call>`."])
@pytest.mark.parametrize("after", ["", " Now `ls` runs."])
def test_backticks_that_do_not_enclose_a_call_leave_it_a_call(before, text, after):
    reply = parse_both_ways(before + call("save", text=text, path="a") * 2 + after)
    assert (reply.content, reply.called_tools) == (before + after, True)
    assert reply.usable == [("save", {"text": text, "path": "a"})] * 2


def test_without_tools_a_call_is_text():
    assert parse([f"{WIPE}</think>{WIPE}"], THINKING, tools=None) == (WIPE, WIPE, [], False)


@pytest.mark.parametrize(
    "reasoning",
    [
        f"I could send {WIPE} but I should ask first.",
        f"{WIPE}{PING}",
        f"Maybe {WIPE.replace('</arg_value>', '')} or not.",
        f"Maybe {WIPE.replace('</tool_call>', '')}",
        f"It starts {OPEN_VALUE} and so on.",
        f"Say {call('wipe', path='a</think>b')} or not.",
    ],
)
@pytest.mark.parametrize(
    ("answer", "content", "calls"), [("Shall I wipe it?", "Shall I wipe it?", []), ("", "", []), (WIPE, "", [WIPED])]
)
def test_a_call_in_reasoning_that_closes_is_no_call(reasoning, answer, content, calls):
    assert parse_both_ways(f"{reasoning}</think>{answer}", THINKING) == (reasoning, content, calls, bool(calls))


@pytest.mark.parametrize("path", ["/", "a</think>b"])
def test_a_call_in_reasoning_that_never_closes_is_a_call(path):
    reply = parse_at_every_split(f"early{call('wipe', path=path)}after", THINKING)
    assert reply == ("early", "after", [("wipe", f'{{"path": "{path}"}}')], True)


def test_reasoning_that_is_cut_off_holds_no_call():
    text = f"I could send {WIPE}{WIPE} but"
    assert parse_at_every_split(text, THINKING, cut_off=True) == (text, "", [], False)


@pytest.mark.parametrize(
    "before",
    [
        OPEN_VALUE,
        WIPE + OPEN_VALUE,
        OPEN_VALUE.removesuffix("<arg_value>") + "a",
        f"{OPEN_VALUE}<think></think>",
        f"```\nls\n```\nSee `a`{OPEN_VALUE}",
    ],
)
def test_a_string_argument_is_passed_on_before_it_ends(before):
    parser = ReplyParser(PLAIN, TOOLS)
    parser.feed(before)
    assert parser.feed("line\n").calls[0].arguments == "line\\n"


def test_the_answer_after_a_quoted_call_is_passed_on_before_it_ends():
    assert ReplyParser(THINKING, TOOLS).feed(f"{WIPE}</think>Shall I").content == "Shall I"


JUMBLE = [*TAGS, WIPE, OPEN_VALUE, "ping", "wipe", "path", "<", "</", " ", '"', "`", "\n```\n"]


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.sampled_from(JUMBLE), max_size=20), st.sampled_from([THINKING, PLAIN, ""]), st.booleans())
def test_any_jumble_of_tags_streams_as_it_parses_whole(pieces, prompt, cut_off):
    text = "".join(pieces)
    whole = parse([text], prompt, cut_off=cut_off)
    assert parse(pieces, prompt, cut_off=cut_off) == parse(text, prompt, cut_off=cut_off) == whole
    assert len(whole.usable) >= len(whole.calls) - (not whole.called_tools)


def calls_made_to_parse(text, prompt):
    count = 0

    def note(*_):
        nonlocal count
        count += 1

    sys.setprofile(note)
    try:
        parse([text], prompt)
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.parametrize("prompt", [THINKING, PLAIN])
@pytest.mark.parametrize(
    "unit",
    [
        WIPE,
        WIPE.replace("</arg_value>", ""),
        call("wipe", path="a</arg_value>b"),
        "<tool_call>x</arg_key>y</arg_value></tool_call>",
        f"{OPEN_VALUE}</think>",
        f"`{WIPE}` ",
        f" `a{WIPE}",
        call("wipe", path="<arg_key>{k}</arg_key><arg_value>"),
    ],
)
def test_work_grows_in_step_with_the_reply(prompt, unit):
    for before, after in [("", ""), (OPEN_VALUE, "</arg_value>.")]:
        short, long = (calls_made_to_parse(before + unit * count + after, prompt) for count in (10, 40))
        assert long < 4.5 * short
