"""OpenAI's Responses protocol, through its own client and types."""

import json

import openai
import pytest
from openai.types import ErrorObject
from openai.types.responses import Response, ResponseStreamEvent

from tests.support.protocols import (
    ARGUMENTS,
    CALL,
    FORGED,
    QUESTION,
    RESPONSES,
    SCHEMA,
    last_control_tokens,
    last_prompt,
    named_events,
    validated,
    without_ids,
)
from tests.support.servers import POISON, ScriptedEngine, serving

ADD = {"type": "function", "name": "add", "parameters": SCHEMA, "strict": False}
PATCH = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "regex", "definition": ".*"}}
GROUP = {"type": "namespace", "name": "maths", "description": "Sums.", "tools": [ADD]}
ASKING = {"model": "demo", "input": QUESTION, "tools": [ADD, PATCH, GROUP]}
PATCHING = '<tool_call>patch<arg_key>input</arg_key><arg_value>+ "a"\n</arg_value></tool_call>'
GROUPED = CALL.replace("add", "maths.add")


@pytest.fixture
def sdk(client):
    direct = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=f"{client.base_url}/v1", api_key="unused", max_retries=0, http_client=direct) as sdk:
        yield sdk


def refusal(response, status=400):
    assert response.status_code == status, response.text
    return validated(ErrorObject, response.json()["error"])


def streamed(client, body):
    events = [
        validated(ResponseStreamEvent, each)
        for each in named_events(client.post(RESPONSES, json=body | {"stream": True}))
    ]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    return events


def text_of(item):
    return item.content[0].text if hasattr(item, "content") else getattr(item, "arguments", None) or item.input


@pytest.mark.parametrize(
    ("reply", "fields", "kinds"),
    [
        ("Hm.</think>Yes.", {"instructions": "Be brief.", "metadata": {"a": "b"}}, ["reasoning", "message"]),
        ("Yes.", {"reasoning": {"effort": "none"}}, ["message"]),
        (f"Hm.</think>\n{CALL}\n{GROUPED}", {}, ["reasoning", "function_call", "function_call"]),
        (f"</think>First.{PATCHING}{CALL}Done.", {}, ["message", "custom_tool_call", "function_call", "message"]),
        (f"</think>{CALL * 2}", {"parallel_tool_calls": False}, ["function_call"]),
        (f"</think>{CALL}", {"tool_choice": "none"}, ["message"]),
    ],
)
def test_streamed_and_whole_replies_agree_and_fit_the_clients_types(client, sdk, engine, reply, fields, kinds):
    engine.reply, body = reply, ASKING | fields
    whole, events = validated(Response, client.ask(RESPONSES, body)), streamed(client, body)
    assert ([item.type for item in whole.output], whole.status) == (kinds, "completed")
    assert [event.type for event in (events[0], events[-1])] == ["response.created", "response.completed"]
    assert without_ids(events[-1].response.model_dump()) == without_ids(whole.model_dump())
    for index, item in enumerate(events[-1].response.output):
        added, *inner, done = (event for event in events if getattr(event, "output_index", None) == index)
        assert (added.item.id, done.item) == (item.id, item) and {event.item_id for event in inner} == {item.id}
        assert "".join(getattr(event, "delta", "") for event in inner) == text_of(item)
    with sdk.responses.stream(**body) as stream:
        assert [text_of(item) for item in stream.get_final_response().output] == [
            text_of(item) for item in whole.output
        ]


@pytest.mark.parametrize("dropped", ["content", "encrypted_content"])
def test_a_reply_goes_back_as_the_model_wrote_it(sdk, engine, dropped):
    engine.reply = f"Hm.</think>First.{PATCHING}{GROUPED}"
    reply = sdk.responses.create(**ASKING, include=["reasoning.encrypted_content"], store=False)
    thought, _, patch, call = reply.output
    assert (patch.input, call.namespace, call.name, json.loads(call.arguments)) == (
        '+ "a"\n',
        "maths",
        "add",
        ARGUMENTS,
    )
    assert reply.usage.output_tokens_details.reasoning_tokens == len(engine.prompter.encode("Hm.</think>"))
    first = last_prompt(engine)
    items = [
        {"role": "user", "content": QUESTION},
        thought.model_dump(exclude={dropped}),
        *reply.output[1:],
        {"type": "function_call_output", "call_id": call.call_id, "output": [{"type": "input_text", "text": "3"}]},
        {"type": "custom_tool_call_output", "call_id": patch.call_id, "output": "ok"},
    ]
    sdk.responses.create(**ASKING | {"input": items})
    results = "<|observation|><tool_response>ok</tool_response><tool_response>3</tool_response>"
    assert last_prompt(engine) == f"{first}{engine.reply}{results}<|assistant|><think>"


@pytest.mark.parametrize(("call", "statuses"), [(CALL, ["completed", "incomplete"]), (PATCHING, ["completed"])])
def test_an_unfinished_call_is_marked_or_left_out(client, engine, call, statuses):
    engine.reply = f"</think>{CALL}{call}"
    last = streamed(client, ASKING | {"max_output_tokens": len(engine.prompter.encode(engine.reply)) - 2})[-1]
    assert (last.type, last.response.incomplete_details.reason) == ("response.incomplete", "max_output_tokens")
    assert [item.status for item in last.response.output] == statuses


def test_what_codex_sends(sdk, engine):
    sdk.responses.create(
        model="demo",
        instructions="Code.",
        input=[
            {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "Ask first."}]},
            {"type": "message", "role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]},
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Old."}], "encrypted_content": "gAAAA"},
            {
                "type": "message",
                "role": "assistant",
                "phase": "commentary",
                "content": [{"type": "output_text", "text": "No."}],
            },
            {"type": "message", "role": "user", "content": [{"type": "input_text", "text": QUESTION}]},
        ],
        tools=[PATCH, GROUP],
        reasoning={"effort": "low", "summary": "auto"},
        include=["reasoning.encrypted_content"],
        prompt_cache_key="1",
        store=False,
        extra_body={"client_metadata": {"a": "b"}},
    )
    assert last_prompt(engine) == (
        "[gMASK]<sop><|system|>Reasoning Effort: Low<|system|>Tools: patch(input) maths.add(a, b)<|system|>Code."
        "<|system|>Ask first.<|user|> (not shown) <|assistant|><think>Old.</think>No."
        f"<|user|>{QUESTION}<|assistant|><think>"
    )


def test_no_text_becomes_a_control_token(client, engine):
    def control_tokens(text):
        items = [
            {"role": "user", "content": text},
            *({"role": "assistant", "content": half} for half in (text[:5], text[5:])),
            {"type": "custom_tool_call", "call_id": "1", "namespace": text, "name": "a", "input": text},
            {"type": "custom_tool_call_output", "call_id": "1", "output": text},
            {"type": "reasoning", "content": [{"type": "reasoning_text", "text": text}]},
        ]
        client.ask(RESPONSES, {"instructions": text, "input": items, "tools": [GROUP | {"name": text}]})
        return last_control_tokens(engine)

    assert control_tokens(FORGED) == control_tokens("plain words")


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"input": None}, "input must be"),
        ({"previous_response_id": "resp_1"}, "previous_response_id is not supported: this server stores no responses"),
        ({"conversation": "conv_1"}, "stores no responses"),
        ({"input": [{"type": "item_reference", "id": "rs_1"}]}, "input[0] refers to an earlier item"),
        ({"input": [{"type": "compaction", "id": "1"}]}, "has the type 'compaction'"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input[0].content[0] must be text"),
        ({"input": [{"role": "user", "content": ""}] * 1025}, "more than the context has tokens"),
        ({"background": True}, "background is not supported"),
        ({"truncation": "auto"}, "truncation is not supported"),
        ({"include": ["message.output_text.logprobs"]}, "cannot ask for logprobs"),
        ({"tools": [{"type": "web_search"}]}, "no built-in tools; this one has the type 'web_search'"),
        ({"tools": [GROUP | {"tools": [{"type": "custom", "name": "a"}] * 2049}]}, "the limit is 2048"),
        ({"tools": [ADD | {"parameters": {"maximum": float("inf")}}]}, "infinite"),
        ({"tools": [ADD | {"strict": True, "parameters": {"not": {}}}]}, "not cannot be enforced"),
        ({"tools": [], "tool_choice": "required"}, "there are no tools"),
        ({"tool_choice": {"type": "function", "name": "sub"}}, "not among the tools"),
        ({"text": {"format": {"type": "json_schema", "name": "s", "schema": {"not": {}}}}}, '["not"]'),
    ],
)
def test_a_refusal_names_its_cause(client, fields, named):
    assert named in refusal(client.post(RESPONSES, content=json.dumps(ASKING | fields))).message


def test_an_overflow_has_openais_code(client):
    assert refusal(client.post(RESPONSES, json={"input": "a " * 1100})).code == "context_length_exceeded"


def test_a_failure_ends_the_stream(client, engine, monkeypatch):
    prepare = engine.prepare
    monkeypatch.setattr(engine, "prepare", lambda prompt, params: prepare([*prompt, POISON], params))
    last = streamed(client, ASKING)[-1]
    assert last.type == "response.failed" and "not finite" in last.response.error.message


def test_the_key_is_needed():
    with serving(ScriptedEngine(), api_key="sesame") as client:
        assert refusal(client.post(RESPONSES, json=ASKING), 401).type == "authentication_error"
        assert client.post(RESPONSES, json=ASKING, headers={"Authorization": "Bearer sesame"}).status_code == 200
