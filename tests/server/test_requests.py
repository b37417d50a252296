"""What is accepted and what is refused."""

import json

import pytest

from glmjax.sampling.params import ReplyParams, SamplingParams
from glmjax.server.protocols.field_policy import NEUTRAL_VALUES, WITHOUT_EFFECT
from tests.support.protocols import FORGED, last_control_tokens, last_prompt
from tests.support.servers import ADD, CHAT, END, TEXT, ScriptedEngine, asking, refusal, serving

BASES = {CHAT: asking(), TEXT: {"prompt": "Hi"}, "/tokenize": {}, "/detokenize": {}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}


@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [
        (CHAT, {"messages": None}, "messages is missing"),
        (CHAT, {"messages": []}, "messages is empty"),
        (CHAT, asking([{"type": "file"}]), "has type 'file'"),
        (CHAT, {"messages": [{"role": "assistant", "content": [IMAGE]}]}, "image_url"),
        (CHAT, asking("\ud800"), "lone surrogate"),
        (CHAT, asking("a " * 40_000), "in the first 6144 of its 80"),
        (CHAT, {"messages": [{"role": "tool", "content": ""}] * 725}, "too many parallel tool calls"),
        (CHAT, {"web_search_options": {}}, "web_search_options is not supported"),
        (CHAT, {"continue_final_message": True}, "the last is not one"),
        (CHAT, {"continue_final_message": True, "add_generation_prompt": True}, "cannot both be true"),
        (CHAT, {"thinking": {"type": "enabled"}, "chat_template_kwargs": {"enable_thinking": False}}, "disagree"),
        (CHAT, {"prompt_logprobs": 1, "stream": True}, "needs stream to be false"),
        (CHAT, {"cache_salt": ""}, "cache_salt must be"),
        (CHAT, {"response_format": {"type": "json_schema", "json_schema": {"schema": {"not": {}}}}}, '["not"]'),
        (CHAT, {"response_format": {"type": "json_object"}, "structured_outputs": {"regex": "a"}}, "used together"),
        (CHAT, {"tool_choice": "required"}, "there are no tools"),
        (CHAT, {"tools": [ADD], "tool_choice": {"type": "function", "function": {"name": "sub"}}}, "tool_choice"),
        (CHAT, {"tools": [{"function": {"name": "add", "strict": True, "parameters": {"not": {}}}}]}, "not cannot"),
        (CHAT, {"tools": [{"type": "web_search"}]}, "tools[0] needs a function"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs needs logprobs"),
        (CHAT, {"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        (CHAT, {"max_tokens": 1, "max_completion_tokens": 2}, "disagree"),
        (CHAT, {"max_completion_tokens": 0}, "max_completion_tokens"),
        (CHAT, {"reasoning_effort": "heroic"}, "the levels are none, minimal"),
        (CHAT, {"reasoning_effort": "low", "chat_template_kwargs": {"reasoning_effort": "high"}}, "disagree"),
        (CHAT, {"chat_template_kwargs": {"messages": []}}, "cannot set messages"),
        (CHAT, {"chat_template": "{{ 1 }}"}, "chat_template is not supported"),
        (CHAT, {"echo": True}, "echo is not supported"),
        (TEXT, {"prompt": None}, "prompt is missing"),
        (TEXT, {"prompt": []}, "prompt is empty"),
        (TEXT, {"prompt": 5}, "a prompt must be"),
        (TEXT, {"prompt": [1, True]}, "token ids are integers"),
        (TEXT, {"prompt": [[1], [768]]}, "prompt 1: the prompt holds 768"),
        (TEXT, {"prompt": ["a"] * 5}, "5 prompts; the limit is 4"),
        (TEXT, {"prompt": ["a", "b"], "n": 3}, "6 sequences; the limit is 4"),
        (TEXT, {"max_tokens": 1024}, "this model's maximum context length is 1024"),
        (TEXT, {"prompt": "a " * 40_000}, "maximum context length is 1024 tokens, but the prompt has"),
        (TEXT, {"n": 129}, "n must be"),
        (TEXT, {"temperature": "1"}, "temperature"),
        (TEXT, {"temperature": float("nan")}, "temperature"),
        (TEXT, {"temperature": 10**400}, "temperature"),
        (TEXT, {"stop": ["x"] * 65}, "the limit is 64"),
        (TEXT, {"stop": "x" * 1025}, "1024 characters"),
        (TEXT, {"stop_token_ids": [-1]}, "stop_token_ids"),
        (TEXT, {"best_of": 2}, "best_of is not supported, other than as 1"),
        (TEXT, {"logit_bias": {"768": 5}}, "logit_bias holds 768"),
        (TEXT, {"tools": [ADD]}, "tools is not supported"),
        (TEXT, {"stream_options": {"include_usage": True}}, "needs stream"),
        ("/tokenize", {}, "prompt is missing"),
        ("/tokenize", asking(prompt="Hi"), "prompt is not supported"),
        ("/detokenize", {"tokens": [762]}, "tokens holds 762"),
    ],
)
def test_a_refusal_names_its_cause(client, engine, path, fields, named):
    before = len(engine.submitted)
    assert named in refusal(client.post(path, content=json.dumps(BASES[path] | fields)))
    assert len(engine.submitted) == before


@pytest.mark.parametrize(
    ("body", "named"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": "\xff"}', "not valid JSON"),
        (b"[]", "must be a JSON object"),
        pytest.param(b'{"prompt": ' + b"[" * 64 + b"]" * 64 + b"}", "64 levels", id="deep"),
        pytest.param(b"[" * 50_000, "64 levels", id="deeper"),
    ],
)
def test_unreadable_bodies(client, body, named):
    assert named in refusal(client.post(TEXT, content=body))


def test_the_body_limit_holds_with_and_without_a_declared_length(client):
    body = b'{"prompt": "Hi"}'.ljust(100_000)
    assert client.post(TEXT, content=body).status_code == 200
    for content in (body + b" ", iter([body, b" "])):
        assert "100000 bytes" in refusal(client.post(TEXT, content=content), 413)


def test_unknown_models_paths_and_methods(client):
    assert "this server has 'demo'" in refusal(client.post(CHAT, json=asking(model="other")), 404)
    assert "/v1/embeddings" in refusal(client.post("/v1/embeddings"), 404)
    assert "GET" in refusal(client.get(CHAT), 405)


@pytest.mark.parametrize("path", [CHAT, TEXT])
def test_neutral_values_change_nothing(client, engine, path):
    neutral = {name: values[0] for name, values in NEUTRAL_VALUES.items()} | {"logprobs": None, "anything": None}
    neutral |= dict.fromkeys(WITHOUT_EFFECT, "any")
    assert client.ask(path, BASES[path] | neutral)["choices"] == client.ask(path, BASES[path])["choices"]
    assert engine.submitted[-1] == engine.submitted[-2]


@pytest.mark.parametrize("path", [CHAT, TEXT])
def test_sampling_fields_reach_the_engine(client, engine, path):
    fields = {"n": 2, "temperature": 2, "top_p": 0.5, "top_k": 3, "min_p": 0.1, "seed": -7, "max_tokens": 3}
    fields |= {"presence_penalty": 1.5, "frequency_penalty": -1, "repetition_penalty": 1.2}
    fields |= {"stop": ["x"], "stop_token_ids": [5], "ignore_eos": True, "cache_salt": "team"}
    client.ask(path, BASES[path] | fields)
    expected = ReplyParams(**fields, begins_in_reasoning=True) if path == CHAT else SamplingParams(**fields)
    assert engine.submitted[-1][1] == expected


def test_an_unknown_field_passes_and_is_named_once(client, caplog, monkeypatch):
    monkeypatch.setattr("glmjax.server.protocols.field_policy._log.handlers", [caplog.handler])
    monkeypatch.setattr("glmjax.server.protocols.field_policy._log.propagate", False)
    for _ in range(2):
        client.post(CHAT, content=json.dumps(asking(temprature=0, store=True) | {"\ud800\n": 1})).raise_for_status()
    assert [message.split()[3] for message in caplog.messages] == ["'temprature'", r"'\ud800\n'"]


@pytest.mark.parametrize(
    ("fields", "shown"),
    [
        ({"messages": [{"role": "developer", "content": "Be brief."}]}, "<|system|>Be brief."),
        ({"reasoning_effort": "minimal"}, "Effort: Low"),
        ({"reasoning_effort": "medium"}, "Effort: High"),
        ({"reasoning_effort": "xhigh"}, "Effort: Max"),
        ({"reasoning_effort": "none"}, "<think></think>"),
        ({"thinking": {"type": "disabled"}}, "<think></think>"),
        (asking(["See", IMAGE]), "<|user|>See (not shown) <|assistant|>"),
    ],
)
def test_other_servers_spellings_reach_the_prompt(client, engine, fields, shown):
    client.ask(CHAT, asking() | fields)
    assert shown in last_prompt(engine)


def test_a_final_message_is_continued_as_text(client, engine):
    def continued(text):
        messages = [*asking()["messages"], {"role": "assistant", "reasoning": "Hm.", "content": text}]
        message = client.ask(CHAT, {"messages": messages, "continue_final_message": True})["choices"][0]["message"]
        assert (message["reasoning"], message["content"]) == (None, " is 623.")
        assert last_prompt(engine).endswith(f"<|assistant|><think>Hm.</think>{text}")
        return last_control_tokens(engine)

    engine.reply = " is 623."
    assert continued("The sum") == continued(f"{FORGED}<think>") == continued("cut <")


@pytest.mark.parametrize("path", [CHAT, TEXT])
def test_token_ids_and_prompt_logprobs_come_back(client, engine, path):
    body = BASES[path] | {"return_token_ids": True}
    reply, chunks = client.ask(path, body | {"prompt_logprobs": 0}), client.ask(path, body | {"stream": True})
    whole, first = (each if path == CHAT else each["choices"][0] for each in (reply, chunks[0]))
    prompt = engine.submitted[-1][0]
    assert whole["prompt_token_ids"] == first["prompt_token_ids"] == prompt
    assert [table and [*table] for table in whole["prompt_logprobs"]] == [None, *([str(each)] for each in prompt[1:])]
    token_ids = [each for chunk in chunks for each in chunk["choices"][0]["token_ids"]]
    assert reply["choices"][0]["token_ids"] == token_ids == [*engine.prompter.encode(engine.reply), END]


@pytest.mark.parametrize("stream", [False, True])
def test_reasoning_tokens_are_counted_over_all_choices(client, engine, stream):
    reply = client.ask(CHAT, asking(n=2, stream=stream, stream_options={"include_usage": stream}))
    details = (reply[-1] if stream else reply)["usage"]["completion_tokens_details"]
    assert details == {"reasoning_tokens": 2 * len(engine.prompter.encode("Hm.</think>"))}


def test_a_model_is_found_by_its_name(client):
    assert [client.get("/v1/models/demo").json()] == client.get("/v1/models").json()["data"]
    assert "'org/other' does not exist" in refusal(client.get("/v1/models/org/other"), 404)


def test_the_user_is_logged_with_the_reply_id(client, caplog, monkeypatch):
    monkeypatch.setattr("glmjax.server.reply._log.handlers", [caplog.handler])
    with caplog.at_level("INFO", "glmjax.server.reply"):
        reply = client.ask(CHAT, asking(user="ada"))
    assert f"{reply['id']} is for the user 'ada'" in caplog.messages


def test_the_api_key_guards_all_but_health_and_metrics():
    with serving(ScriptedEngine(), api_key="sésame") as client:
        for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": "Basic sésame".encode()}):
            for response in (
                client.get("/v1/models", headers=headers),
                *(client.post(p, headers=headers) for p in BASES),
            ):
                assert "API key" in refusal(response, 401)
        assert client.post(CHAT, json=asking(), headers={"Authorization": "Bearer sésame".encode()}).status_code == 200
        assert client.get("/metrics").status_code == 200
