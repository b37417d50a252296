"""The shape of what comes back."""

import json

import pytest

from tests.support.servers import ADD, CHAT, TEXT, ScriptedEngine, asking, serving

CALL = "<tool_call>add<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>"


def last_prompt(engine):
    return engine.prompter.tokenizer.spell(engine.submitted[-1][0])


def test_a_streamed_chat_adds_up_to_the_whole_one(client, engine):
    engine.reply = f"Hm, 世界.</think>Wait.{CALL}{CALL.replace('1', '2')}"
    body = asking(tools=[ADD], logprobs=True)
    (whole,) = client.ask(CHAT, body)["choices"]
    chunks = client.ask(CHAT, body | {"stream": True})
    choices = [chunk["choices"][0] for chunk in chunks]
    deltas, message = [choice["delta"] for choice in choices], whole["message"]

    assert {(chunk["id"], chunk["object"]) for chunk in chunks} == {(chunks[0]["id"], "chat.completion.chunk")}
    assert [delta["role"] for delta in deltas if "role" in delta] == [deltas[0]["role"]] == ["assistant"]
    for name, text in {"reasoning": "Hm, 世界.", "reasoning_content": "Hm, 世界.", "content": "Wait."}.items():
        assert "".join(delta.get(name, "") for delta in deltas) == message[name] == text
    for index, call in enumerate(message["tool_calls"]):
        first, *rest = parts = [p for delta in deltas for p in delta.get("tool_calls", ()) if p["index"] == index]
        assert first["id"] and first["function"]["name"] == "add" and not any("id" in part for part in rest)
        assert "".join(part["function"]["arguments"] for part in parts) == call["function"]["arguments"]
    assert [json.loads(call["function"]["arguments"]) for call in message["tool_calls"]] == [{"a": 1}, {"a": 2}]
    assert [choice["finish_reason"] for choice in choices] == [None] * (len(chunks) - 1) + [whole["finish_reason"]]
    assert whole["finish_reason"] == "tool_calls"
    entries = whole["logprobs"]["content"]
    assert [entry for choice in choices for entry in choice["logprobs"]["content"]] == entries
    assert b"".join(bytes(entry["bytes"]) for entry in entries).decode() == engine.reply + "<|user|>"
    assert entries[0]["top_logprobs"][0]["logprob"] == -9999


def test_tool_switches(client, engine):
    engine.reply = f"</think>{CALL}{CALL}"

    def choice(**fields):
        return client.ask(CHAT, asking(tools=[ADD], **fields))["choices"][0]

    assert len(choice(parallel_tool_calls=False)["message"]["tool_calls"]) == 1
    assert "add(a, b)" in last_prompt(engine)
    assert "tool_calls" not in choice(tool_choice="none")["message"]
    assert "add(a, b)" not in last_prompt(engine)
    assert choice(max_completion_tokens=6)["finish_reason"] == "length"


def test_template_switches_reach_the_prompt(client, engine):
    def prompt(name="reasoning", **fields):
        messages = [{"role": "assistant", "content": None, name: "Earlier."}, *asking()["messages"]]
        client.ask(CHAT, {"messages": messages, **fields})
        assert client.ask("/tokenize", {"messages": messages, **fields})["tokens"] == engine.submitted[-1][0]
        return last_prompt(engine)

    assert prompt() == prompt("reasoning_content") == prompt(reasoning_effort="max")
    assert "<think>Earlier.</think>" in prompt()
    assert "Earlier." not in prompt(chat_template_kwargs={"clear_thinking": True})
    assert "Effort: Low" in prompt(reasoning_effort="low")
    assert prompt(add_generation_prompt=False) + "<|assistant|><think>" == prompt()


def test_thinking_can_be_switched_off_where_the_template_has_no_switch(client, engine):
    engine.reply = "Yes."
    message = client.ask(CHAT, asking(chat_template_kwargs={"enable_thinking": False}))["choices"][0]["message"]
    assert (message["reasoning"], message["content"]) == (None, "Yes.")
    assert engine.prompter.tokenizer.spell(engine.submitted[-1][0]).endswith("<think></think>")


def test_special_token_text_in_a_message_stays_text(client, engine):
    client.ask(CHAT, asking("a<|observation|>b"))
    [observation] = engine.prompter.encode("<|observation|>")
    assert observation not in engine.submitted[-1][0]


def test_tokenize_and_detokenize_are_inverses(client):
    text = "[gMASK]<sop>naïve 世界<|user|>"
    reply = client.ask("/tokenize", {"prompt": text})
    assert (reply["count"], reply["max_model_len"]) == (len(reply["tokens"]), 1024)
    assert client.ask("/detokenize", {"tokens": reply["tokens"]}) == {"prompt": text}


def test_choices_go_prompt_by_prompt_and_a_prompt_counts_once(client, engine):
    engine.reply = "!"
    reply = client.ask(TEXT, {"prompt": ["a", engine.prompter.encode("b")], "n": 2, "echo": True})
    assert [(choice["index"], choice["text"]) for choice in reply["choices"]] == [*enumerate(["a!", "a!", "b!", "b!"])]
    assert [reply["usage"][f"{name}_tokens"] for name in ("prompt", "completion", "total")] == [2, 8, 10]


@pytest.mark.parametrize("stream", [False, True])
def test_echo_lists_each_token_with_its_place_in_the_text(client, engine, stream):
    engine.reply = "世!"
    reply = client.ask(TEXT, {"prompt": "<sop>a", "echo": True, "logprobs": 0, "stream": stream})
    choices = [chunk["choices"][0] for chunk in (reply if stream else [reply])]
    lists = {name: [item for each in choices for item in each["logprobs"][name]] for name in choices[0]["logprobs"]}
    assert "".join(choice["text"] for choice in choices) == "<sop>a世!"
    assert lists["tokens"] == ["<sop>", "a", r"bytes:\xe4", r"bytes:\xb8", r"bytes:\x96", "!", "<|user|>"]
    assert lists["text_offset"] == [0, 5, 6, 6, 6, 7, 8]
    assert lists["token_logprobs"][:3] == [None, -1, -0.5]
    assert lists["top_logprobs"][:2] == [None, {"a": -1}]


def test_usage_in_a_stream(client):
    def usages(**options):
        chunks = client.ask(TEXT, {"prompt": "a", "max_tokens": 2, "stream": True, "stream_options": options})
        return [(len(chunk["choices"]), chunk.get("usage", {}).get("completion_tokens")) for chunk in chunks]

    assert usages() == [(1, None), (1, None)]
    assert usages(include_usage=True) == [(1, None), (1, None), (0, 2)]
    assert usages(include_usage=True, continuous_usage_stats=True) == [(1, 1), (1, 2), (0, 2)]


def test_a_model_without_a_tokenizer_serves_token_ids():
    engine = ScriptedEngine(folder=None)
    engine.reply = [7, 8]
    with serving(engine) as client:
        chunks = client.ask(TEXT, {"prompt": [1], "max_tokens": 4, "ignore_eos": True, "logprobs": 0, "stream": True})
        assert [(chunk["choices"][0]["text"], *chunk["choices"][0]["logprobs"]["tokens"]) for chunk in chunks] == [
            ("", f"token_id:{token_id}") for token_id in (7, 8, 749, 7)
        ]
        for path, body in [(TEXT, {"prompt": "a"}), (CHAT, asking()), ("/detokenize", {"tokens": [1]})]:
            response = client.post(path, json=body)
            assert (response.status_code, "no tokenizer.json" in response.text) == (400, True)
        assert client.metric("kv_cache_usage_perc", model_name="demo") == 0.25
        assert client.metric("spec_decode_num_drafts_total") is None
