"""Each limit on a request's size, at its value and past it."""

import json
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from glmjax.server.errors import ApiError
from glmjax.server.http import wire
from glmjax.server.protocols.chat import ChatFields
from tests.support.servers import (
    ADD,
    CHAT,
    PATIENCE,
    TEXT,
    ScriptedEngine,
    asking,
    raw_request,
    refusal,
    serving,
    wait_until,
)

USER = {"role": "user", "content": "a"}
TRICKY_TEXT = st.text('\\",[{a', max_size=6)
JSON = st.recursive(
    st.none() | st.integers() | TRICKY_TEXT,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(TRICKY_TEXT | st.just("index"), inner, max_size=4),
)


@pytest.fixture(scope="module")
def roomy():
    """A server with the default limits."""
    with serving(ScriptedEngine()) as client:
        yield client


def calling(count, arguments="{}"):
    return {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": arguments}}] * count}


@pytest.mark.parametrize(
    ("path", "make_body", "cause"),
    [
        (TEXT, lambda: {"prompt": "a", "stop_token_ids": [1] * 257}, "257 ids; the limit is 256"),
        (TEXT, lambda: {"prompt": ["a"] * 1025}, "1025 prompts; the limit is 1024"),
        (TEXT, lambda: {"prompt": ["a"] * 32, "n": 128}, "4096 sequences; the limit is 1024"),
        (TEXT, lambda: {"prompt": [[1] * 1000] * 2, "n": 128, "echo": True, "logprobs": 20}, "echo has 5376000"),
        (TEXT, lambda: {"prompt": [0] * 2_500_000}, "JSON values; the limit is 2500000"),
        (TEXT, lambda: {"prompt": [[]] * 500_000}, "strings, arrays and objects; the limit is 500000"),
        (TEXT, lambda: {"prompt": [""] * 500_000}, "strings, arrays and objects; the limit is 500000"),
        (TEXT, lambda: {"prompt": "a", "stream_options": dict.fromkeys(range(9999))}, "stream_options has"),
        (CHAT, lambda: {"messages": [USER] * 20_001}, "20001 messages; the limit is 20000"),
        (CHAT, lambda: {"messages": [USER] * 1025}, "more than the context has tokens; the limit is 1024"),
        (CHAT, lambda: asking([""] * 65_537), "65537 content parts; the limit is 65536"),
        (CHAT, lambda: {"messages": [calling(3)] * 6667}, "20001 tool calls; the limit is 20000"),
        (CHAT, lambda: {"messages": [calling(2, json.dumps({"a": [0] * 250_000}))]}, "arguments; the limit is 500000"),
        (CHAT, lambda: asking(tools=[ADD] * 2049), "2049 tools; the limit is 2048"),
        (CHAT, lambda: asking(chat_template_kwargs={"a": "a" * 16_376}), "16385 characters of JSON"),
        (CHAT, lambda: asking(reasoning_effort="a" * 16_384), "reasoning_effort has"),
        ("/tokenize", lambda: {"prompt": "é" * 2**19 + "a"}, "1048577 bytes of text; the limit is 1048576"),
        ("/tokenize", lambda: asking("a" * 2**20), "bytes of text; the limit is 1048576"),
        ("/tokenize", lambda: {"messages": [USER] * 20_001}, "20001 messages"),
        ("/detokenize", lambda: {"tokens": [0] * (2**21 + 1)}, "2097153 tokens; the limit is 2097152"),
    ],
)
def test_past_a_limit(roomy, path, make_body, cause):
    assert cause in refusal(roomy.post(path, json=make_body()))


def test_a_conversation_at_every_limit_is_read():
    messages = [calling(2), {"role": "tool", "content": ["a"] * 6}] * 10_000
    body = json.dumps({"messages": messages, "tools": [ADD] * 2048, "stop_token_ids": [1] * 256})
    fields = ChatFields.read(wire.parse_object(bytearray(body.encode())))
    assert (len(fields.messages), len(fields.sampling_params().stop_token_ids)) == (20_000, 256)


def test_json_inside_a_string_is_text():
    text = '[{"a", \\' * 600_000
    assert wire.parse_object(bytearray(json.dumps({"prompt": text}).encode())) == {"prompt": text}


def test_the_count_holds_in_any_encoding():
    with pytest.raises(ApiError, match="too many strings"):
        wire.parse_object(bytearray(json.dumps(['"'] + [[]] * 500_000).encode("utf-16")))


def size_of(value):
    items = list(value.values()) if isinstance(value, dict) else value if isinstance(value, list) else None
    if items is None:
        return 1, isinstance(value, str)
    sizes, keys = [size_of(item) for item in items], len(value) * isinstance(value, dict)
    return 1 + (sum(values for values, _ in sizes) or 1), 1 + keys + sum(objects for _, objects in sizes)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(value=JSON, step=st.integers(1, 5))
def test_json_is_measured_and_written_alike_wherever_it_is_cut(value, step):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(wire, "_BLOCK", step)
        patch.setattr(wire, "_ITEMS_AT_ONCE", step)
        assert wire.measure(json.dumps(value), wire.JsonSize(9999, 9999)) == size_of(value)
        assert wire.event(value, is_long=True) == wire.event(value)


def test_a_list_of_prompts_is_refused_at_the_one_that_passes_the_limit(roomy, monkeypatch):
    monkeypatch.setattr("glmjax.server.protocols.completions.MAX_TOKENS", 1500)
    response = roomy.post(TEXT, json={"prompt": [[1] * 500] * 9})
    assert refusal(response) == "prompt has 2000 tokens in its first 4 prompts; the limit is 1500"


@pytest.mark.parametrize("field", [{"model": "a" * 9999}, {"cache_salt": "a" * 9999}, {"stop": [1] * 9999}])
def test_an_error_does_not_quote_a_long_value_in_full(roomy, field):
    response = roomy.post(TEXT, json={"prompt": "a"} | field)
    assert response.is_client_error and len(response.content) < 2200


def test_open_requests_hold_only_so_many_tokens(client, engine, monkeypatch):
    monkeypatch.setattr("glmjax.server.driver.MAX_HELD_TOKENS", 100)
    engine.stall_at, body = 0, {"prompt": [1] * 60}
    with client.connect(raw_request(TEXT, body)):
        wait_until(lambda: engine.busy)
        assert "over 100 tokens" in refusal(client.post(TEXT, json=body), 429)
    engine.stall_at = None
    wait_until(lambda: client.post(TEXT, json=body).status_code == 200)


def test_waiting_bodies_hold_only_so_many_bytes_and_short_ones_pass(client, engine, monkeypatch):
    monkeypatch.setattr("glmjax.server.http.intake.MAX_HELD_BODIES", 1)
    entered, released, render = threading.Event(), threading.Event(), engine.prompter.render
    monkeypatch.setattr(engine.prompter, "render", lambda *a: (entered.set(), released.wait(PATIENCE), render(*a))[-1])
    long = b'{"prompt": "a"}'.ljust(70_000)
    with client.connect(raw_request("/tokenize", asking("a" * 90_000))):
        assert entered.wait(PATIENCE)
        assert "over 100000 bytes" in refusal(client.post(TEXT, content=long), 429)
        assert client.post(TEXT, content=long[:20_000]).status_code == 200
    wait_until(lambda: client.post(TEXT, content=long).status_code == 200)
    released.set()
