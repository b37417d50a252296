"""What a client gets when a call is damaged or cut off."""

import pytest

from tests.support.servers import CHAT, asking
from tests.support.tool_calls import TOOLS, call

WIPE = call("wipe", path="/")
IN_DOUBT = WIPE.replace("</arg_value>", "</arg_value>" * 2)


@pytest.fixture
def outcome(client, engine):
    def ask(reply, **fields):
        engine.reply, body = reply, asking(tools=TOOLS, **fields)
        [whole] = client.ask(CHAT, body)["choices"]
        arguments = [each["function"]["arguments"] for each in whole["message"].get("tool_calls", ())]
        choices = [chunk["choices"][0] for chunk in client.ask(CHAT, body | {"stream": True})]
        streamed = {}
        for part in (part for choice in choices for part in choice["delta"].get("tool_calls", ())):
            streamed[part["index"]] = streamed.get(part["index"], "") + part["function"]["arguments"]
        assert (choices[-1]["finish_reason"], streamed) == (whole["finish_reason"], dict(enumerate(arguments)))
        return whole["finish_reason"], arguments

    return ask


def test_a_call_is_mended_only_if_the_model_ended_its_turn(outcome, engine):
    assert outcome("</think>" + WIPE.replace("</arg_value>", "")) == ("tool_calls", ['{"path": "/"}'])
    reply = "</think>" + call("wipe", path="/</tool_call>~")
    tokens = engine.prompter.encode(reply)
    [tilde] = engine.prompter.encode("~")
    assert outcome(reply) == ("tool_calls", ['{"path": "/</tool_call>~"}'])
    assert outcome(reply, stop=["~"]) == outcome(reply, stop_token_ids=[tilde]) == ("stop", ['{"path": "/'])
    assert outcome(reply, max_tokens=tokens.index(tilde)) == ("length", ['{"path": "/'])


def test_a_stop_string_in_a_later_call_is_not_reported_as_tool_calls(outcome):
    assert outcome(f"</think>{WIPE}{call('find', what='a~b')}", stop=["~"]) == (
        "stop",
        ['{"path": "/"}', '{"what": "a'],
    )


def test_only_the_calls_that_are_returned_decide_the_finish_reason(outcome):
    assert outcome(f"</think>{WIPE}{IN_DOUBT}") == ("stop", ['{"path": "/"}', '{"path": "/'])
    assert outcome(f"</think>{WIPE}{IN_DOUBT}", parallel_tool_calls=False) == ("tool_calls", ['{"path": "/"}'])
    assert outcome(f"</think>{IN_DOUBT}{WIPE}", parallel_tool_calls=False) == ("stop", ['{"path": "/'])


def test_a_quoted_call_is_not_returned(outcome):
    assert outcome(f"I could send {WIPE} but I should ask first.</think>Shall I wipe it?") == ("stop", [])
