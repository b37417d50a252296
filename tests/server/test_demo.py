"""`glmjax serve` as a real process with the demo model, and the openai client against it."""

import json
import os
import signal
import sys
from typing import Literal

import anthropic
import openai
import pydantic
import pytest

from tests.support.processes import served
from tests.support.servers import ADD, CHAT, PATIENCE, TEXT, Client, asking, events_of, wait_until

pytestmark = pytest.mark.ci

MTP = '{"method": "mtp", "num_speculative_tokens": 3}'
SUM = asking(model="demo", temperature=0)


@pytest.fixture(scope="module")
def demo():
    """A client, which also has the server's `process`."""
    flags = ["--api-key", "key", "--max-num-seqs", "4", "--max-num-batched-tokens", "64", "--speculative-config", MTP]
    command, environment = [sys.executable, "-m", "glmjax", "serve", *flags], os.environ | {"JAX_NUM_CPU_DEVICES": "1"}
    with served(command, env=environment) as process, Client(process.url) as client:
        client.headers["Authorization"], client.process = "Bearer key", process
        yield client


@pytest.fixture(scope="module")
def sdk(demo):
    direct = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=f"{demo.base_url}/v1", api_key="key", max_retries=0, http_client=direct) as client:
        yield client


def test_openai_chat(sdk):
    assert [(model.id, model.max_model_len) for model in sdk.models.list()] == [("demo", 1024)]
    reply = sdk.chat.completions.create(**SUM, logprobs=True, top_logprobs=2)
    [choice] = reply.choices
    assert (choice.message.content, choice.finish_reason) == ("The sum is 623.", "stop")
    assert choice.message.reasoning == choice.message.reasoning_content
    assert choice.message.reasoning.startswith("Line up 348 and 275.")
    assert len(choice.logprobs.content) == reply.usage.completion_tokens
    for entry in choice.logprobs.content:
        best, _ = entry.top_logprobs
        assert (best.token, best.logprob) == (entry.token, pytest.approx(entry.logprob, abs=1e-4))
    with pytest.raises(openai.BadRequestError, match="uniqueItems"):
        sdk.chat.completions.create(**SUM, extra_body={"structured_outputs": {"json": {"uniqueItems": True}}})


class Verdict(pydantic.BaseModel):
    sure: bool
    parity: Literal["odd", "even"]


class Operands(pydantic.BaseModel):
    a: int
    b: int


def test_typed_answers_and_strict_tools(sdk):
    [choice] = sdk.chat.completions.parse(**SUM, response_format=Verdict).choices
    assert isinstance(choice.message.parsed, Verdict) and choice.message.reasoning.startswith("Line up 348 and 275.")
    typed = sdk.responses.parse(model="demo", input=SUM["messages"], temperature=0, text_format=Verdict)
    assert typed.output_parsed == choice.message.parsed
    tools = [openai.pydantic_function_tool(Operands, name="add")]
    for tool_choice in ("auto", "required", {"type": "function", "function": {"name": "add"}}):
        [choice] = sdk.chat.completions.parse(**SUM, tools=tools, tool_choice=tool_choice).choices
        [call] = choice.message.tool_calls
        assert (call.function.parsed_arguments, choice.finish_reason) == (Operands(a=348, b=275), "tool_calls")


def test_a_forced_call_and_a_thinking_budget_in_messages(demo):
    body = SUM | {"max_tokens": 200, "thinking": {"type": "enabled", "budget_tokens": 3}}
    tools = [{"name": "judge", "input_schema": Verdict.model_json_schema()}]
    reply = demo.ask("/v1/messages", body | {"tools": tools, "tool_choice": {"type": "tool", "name": "judge"}})
    thought, call = reply["content"]
    assert demo.ask("/tokenize", {"prompt": thought["thinking"]})["count"] == 3
    assert Verdict(**call["input"]) and (call["name"], reply["stop_reason"]) == ("judge", "tool_use")


def test_openai_stream(sdk):
    *chunks, last = sdk.chat.completions.create(**SUM, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "The sum is 623."
    assert last.usage.completion_tokens > len(chunks) > 1  # a step yields several tokens


@pytest.mark.parametrize("stream", [False, True])
def test_openai_tool_round_trip(sdk, stream):
    def turn(*later):
        request = SUM | {"messages": [*SUM["messages"], *later], "tools": [ADD]}
        if not stream:
            return sdk.chat.completions.create(**request).choices[0]
        with sdk.chat.completions.stream(**request) as events:
            return events.get_final_completion().choices[0]

    calling = turn()
    [call] = calling.message.tool_calls
    arguments = json.loads(call.function.arguments)
    assert (calling.finish_reason, call.function.name, arguments) == ("tool_calls", "add", {"a": 348, "b": 275})
    answer = turn(calling.message, {"role": "tool", "tool_call_id": call.id, "content": str(sum(arguments.values()))})
    assert (answer.message.content, answer.finish_reason) == ("The sum is 623.", "stop")


def test_anthropic_tool_round_trip_and_typed_answer(demo):
    tools, messages = [{"name": "add", "input_schema": ADD["function"]["parameters"]}], asking()["messages"]
    request = {"model": "demo", "max_tokens": 200, "tools": tools, "extra_body": {"temperature": 0}}
    direct = anthropic.DefaultHttpxClient(trust_env=False)
    with anthropic.Anthropic(base_url=str(demo.base_url), api_key="key", http_client=direct) as client:
        with client.messages.stream(**request, messages=messages) as stream:
            calling = stream.get_final_message()
        call = calling.content[-1]
        assert (calling.stop_reason, call.name, call.input) == ("tool_use", "add", {"a": 348, "b": 275})
        result = {"type": "tool_result", "tool_use_id": call.id, "content": "623"}
        messages += [{"role": "assistant", "content": calling.content}, {"role": "user", "content": [result]}]
        assert client.messages.create(**request, messages=messages).content[-1].text == "The sum is 623."
        typed = client.messages.parse(**request | {"tools": []}, messages=messages[:1], output_format=Verdict)
        assert isinstance(typed.parsed_output, Verdict)


def test_responses_tool_round_trip(sdk):
    request = {"model": "demo", "temperature": 0, "tools": [{"type": "function", **ADD["function"]}]}
    with sdk.responses.stream(**request, input=SUM["messages"]) as stream:
        output = stream.get_final_response().output
    assert (output[-1].name, json.loads(output[-1].arguments)) == ("add", {"a": 348, "b": 275})
    result = {"type": "function_call_output", "call_id": output[-1].call_id, "output": "623"}
    assert sdk.responses.create(**request, input=[*SUM["messages"], *output, result]).output_text == "The sum is 623."


def test_a_salt_separates_the_prefix_cache(demo):
    def usage(salt):
        return demo.ask("/v1/messages", asking("salted " * 60, max_tokens=1, cache_salt=salt))["usage"]

    usages = [usage(salt) for salt in (None, "a", "b", "a", None)]
    assert [each["cache_read_input_tokens"] > 0 for each in usages] == [False, False, False, True, True]
    assert len({each["input_tokens"] + each["cache_read_input_tokens"] for each in usages}) == 1


def test_scoring_a_text_agrees_with_generating_it(demo):
    prompt = demo.ask("/tokenize", asking())["tokens"]
    [made] = demo.ask(TEXT, {"prompt": prompt, "temperature": 0, "max_tokens": 8, "logprobs": 1})["choices"]
    whole = prompt + demo.ask("/tokenize", {"prompt": made["text"]})["tokens"]
    reply = demo.ask(TEXT, {"prompt": [whole], "max_tokens": 0, "echo": True, "logprobs": 1})
    scored = reply["choices"][0]["logprobs"]
    assert (len(scored["tokens"]), reply["usage"]["completion_tokens"]) == (len(whole), 0)
    assert scored["token_logprobs"][-8:] == pytest.approx(made["logprobs"]["token_logprobs"], abs=1e-4)
    assert scored["token_logprobs"][-8:] == [max(top.values()) for top in scored["top_logprobs"][-8:]]


@pytest.mark.parametrize(
    "change",
    [
        {"seed": 2},
        {"temperature": 0},
        {"top_p": 0.05},
        {"top_k": 2},
        {"min_p": 0.9},
        {"presence_penalty": -2},
        {"frequency_penalty": -2},
        {"repetition_penalty": 0.01},
        {"max_tokens": 3},
    ],
    ids=str,
)
def test_each_sampling_field_changes_the_text(demo, change):
    def text(**fields):
        body = {"prompt": "a", "temperature": 1.5, "top_p": 1, "seed": 1, "max_tokens": 24, "ignore_eos": True}
        return demo.ask(TEXT, body | fields)["choices"][0]["text"]

    assert text() == text() != text(**change)


def test_stops(demo):
    def reply(**fields):
        [choice] = demo.ask(CHAT, SUM | fields)["choices"]
        return choice["message"]["content"], choice["finish_reason"]

    assert reply(stop=" is") == ("The sum", "stop")
    assert reply(stop_token_ids=demo.ask("/tokenize", {"prompt": "</think>"})["tokens"]) == (None, "stop")
    assert reply(ignore_eos=True, max_tokens=80)[1] == "length"


def test_metrics_count_what_requests_did(demo):
    counters = ["prompt_tokens", "generation_tokens", "prefix_cache_queries", "prefix_cache_hits", "num_preemptions"]
    counters += [f"spec_decode_num_{name}" for name in ("drafts", "draft_tokens", "accepted_tokens")]
    names = {name: f"{name}_total" for name in [*counters, "request_success"]}
    names |= {name: f"{name}_seconds_count" for name in ("time_to_first_token", "inter_token_latency")}
    names |= {"e2e": "e2e_request_latency_seconds_count"}
    before = {name: demo.metric(full) for name, full in names.items()}
    body = asking(", ".join(f"apple={number}" for number in range(20)) + ". What is apple?", temperature=0)
    first, second = (demo.ask(CHAT, body)["usage"] for _ in range(2))
    added = {name: demo.metric(full) - before[name] for name, full in names.items()}

    assert added["prompt_tokens"] == added["prefix_cache_queries"] == 2 * first["prompt_tokens"]
    assert added["generation_tokens"] == 2 * first["completion_tokens"]
    assert added["prefix_cache_hits"] == second["prompt_tokens_details"]["cached_tokens"] > 0
    assert added["request_success"] == added["time_to_first_token"] == added["e2e"] == 2
    assert added["spec_decode_num_drafts"] == added["inter_token_latency"] == added["spec_decode_num_draft_tokens"] / 3
    assert 0 < added["spec_decode_num_accepted_tokens"] <= added["spec_decode_num_draft_tokens"]
    assert added["num_preemptions"] == demo.metric("num_requests_waiting") == 0


def test_hanging_up_frees_the_pages(demo):
    with demo.stream("POST", TEXT, json={"prompt": "a", "max_tokens": 1000, "ignore_eos": True, "stream": True}):
        assert demo.metric("kv_cache_usage_perc") > 0
    wait_until(lambda: demo.metric("request_success_total", finished_reason="abort") == 1)
    assert demo.metric("kv_cache_usage_perc") == demo.metric("num_requests_running") == 0


def test_sigterm_drains(demo):
    """It ends the module's server, so it comes last."""
    body = {"prompt": "a", "max_tokens": 100, "ignore_eos": True, "stream": True}
    with demo.stream("POST", TEXT, json=body | {"stream_options": {"include_usage": True}}) as response:
        demo.process.send_signal(signal.SIGTERM)
        assert events_of(response.iter_lines())[-1]["usage"]["completion_tokens"] == 100
    assert demo.process.wait(PATIENCE) == 0
