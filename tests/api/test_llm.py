from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

from glmjax import LLM, InputError, SamplingParams
from glmjax.chat import Tokenizer
from glmjax.engine.options import EngineOptions
from glmjax.engine.setup import Setup
from tests.support.models import edited_copy

ADD = {"type": "function", "function": {"name": "add", "parameters": {"properties": {"a": {}, "b": {}}}}}
SUM = [{"role": "user", "content": "What is 348 + 275?"}]
MTP = {"method": "mtp", "num_speculative_tokens": 2}
SMALL = {"max_num_seqs": 1, "max_num_batched_tokens": 64, "max_model_len": 128}


@pytest.fixture(scope="module")
def llm():
    return LLM(**SMALL)


def test_chat_with_the_checkpoints_sampling_defaults(llm):
    (output,) = llm.chat(SUM, SamplingParams(seed=0))
    assert output.outputs[0].text.endswith("</think>The sum is 623.")


def test_chat_with_a_tool(llm):
    (output,) = llm.chat([SUM], SamplingParams(temperature=0), tools=[ADD])
    assert "<tool_call>add<arg_key>a</arg_key><arg_value>348</arg_value>" in output.outputs[0].text


def test_a_forced_call_and_a_constrained_continuation(llm):
    ping, params = {"type": "function", "function": {"name": "ping"}}, SamplingParams(thinking_token_budget=0)
    (output,) = llm.chat(SUM, params, tools=[ADD, ping], tool_choice=ping)
    assert output.outputs[0].text == "</think><tool_call>ping</tool_call>"
    params = SamplingParams(structured_outputs={"choice": ["yes"]}, thinking_token_budget=0)
    assert [each.outputs[0].text for each in llm.generate(["Well?", "<think>"], params)] == ["yes", "</think>yes"]


def test_results_keep_the_prompts_order_and_each_its_own_options(llm):
    params = [SamplingParams(max_tokens=count, n=count, ignore_eos=True) for count in (3, 1, 2)]
    outputs = llm.generate(["a", [1, np.int64(2)], np.array([3])], params)
    assert set(map(type, outputs[1].prompt_token_ids + outputs[1].outputs[0].prompt_token_ids)) == {int}
    assert [[len(choice.token_ids) for choice in output.outputs] for output in outputs] == [[3, 3, 3], [1], [2, 2]]
    assert [output.prompt_token_ids for output in outputs[1:]] == [[1, 2], [3]]
    assert len(llm.generate([1, 2], params[1])) == len(llm.generate("one prompt", params[1])) == 1


def test_a_bad_prompt_is_named_before_any_runs(llm):
    with pytest.raises(InputError, match="prompt 1: this model's maximum context length is 128"):
        llm.generate([[1], [1] * 200])
    with pytest.raises(InputError, match="2 prompts but 1 SamplingParams"):
        llm.generate(["a", "b"], [SamplingParams()])
    for prompts in ({"prompt": "a"}, [{"prompt": "a"}], None):
        with pytest.raises(InputError, match="must be text"):
            llm.generate(prompts)
    assert not llm._engine.busy


@pytest.mark.parametrize("after", ["schedule", "program"])  # which publishes pages; which takes the cache's arrays
def test_an_interrupted_call_leaves_no_unwritten_page_and_no_lost_cache(llm, monkeypatch, after):
    prompt, params, engine = list(range(100, 170)), SamplingParams(temperature=0, max_tokens=1), llm._engine
    cold = llm.generate(prompt, params)[0].outputs[0]
    llm.reset_prefix_cache()

    def interrupted(function):
        def call(*arguments):
            function(*arguments)
            raise KeyboardInterrupt

        return call

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        if after == "schedule":
            patch.setattr(engine.scheduler, "schedule", interrupted(engine.scheduler.schedule))
        else:
            patch.setattr(engine.runner, "_programs", {k: interrupted(v) for k, v in engine.runner._programs.items()})
        llm.generate(prompt, params)
    again = [llm.generate(prompt, params)[0].outputs[0] for _ in range(2)]
    assert [each.cached_tokens for each in again] == [0, 64] and again[0].logprobs == cold.logprobs


def test_calls_from_several_threads_take_turns(llm):
    def reply(number):
        return llm.generate([number] * 9, SamplingParams(temperature=0, max_tokens=4))[0].outputs[0].token_ids

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(reply, range(100, 108))) == list(map(reply, range(100, 108)))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("tiny-bf16", {"dtype": "float32"}),
        pytest.param("tiny-flash-bf16", {"dtype": "float32"}, marks=pytest.mark.slow),
        pytest.param("tiny-flash-fp8", {"dtype": "float32", "speculative_config": MTP}, marks=pytest.mark.slow),
        pytest.param("tiny-fp8", {"dtype": "float32", "sharding": "dp8-ep8"}, marks=pytest.mark.slow),
        pytest.param("tiny-fp8", {"kernels": "triton"}, marks=pytest.mark.slow),
        pytest.param("tiny-flash-fp8", {"kernels": "triton"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_nan_fails_its_own_request_and_spares_its_neighbour_and_its_successor(tmp_path, name, options):
    def poison(tensors):
        tensors[next(key for key in tensors if key.endswith("embed_tokens.weight"))][255] = np.nan

    sizes = {"max_num_seqs": 2, "max_num_batched_tokens": 16, "max_model_len": 32, "num_gpu_blocks_override": 2}
    llm = LLM(edited_copy(name, tmp_path, poison), **options, **sizes)

    def results(*prompts):
        outputs = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=2, ignore_eos=True))
        return [(output.outputs[0].finish_reason, output.outputs[0].token_ids) for output in outputs]

    clean, failed = [1, 2, 3], ("error", [])
    (alone,) = results(clean)
    assert alone[0] == "length"
    assert results([1, 255, 2], clean) == [failed, alone]
    assert results([255] * 8, [255] * 8) == [failed] * 2  # now every page and state holds NaN
    assert results(clean, clean) == [alone] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_model_len": 2000}, "the model's limit is 1024"),
        ({"max_num_seqs": 0}, "max_num_seqs must be an integer of at least 1, not 0"),
        ({"max_num_seqs": 8, "max_num_batched_tokens": 4}, "take 8 tokens a step"),
        ({"max_model_len": 500, "num_gpu_blocks_override": 2}, "room for 127 tokens"),
        ({"num_gpu_blocks_override": 10**8}, "memory has room for"),
        ({"sharding": "tp4", "tensor_parallel_size": 4}, "not both"),
        ({"tensor_parallel_size": 3}, "does not divide"),
        ({"gpu_memory_utilization": 2}, "at most 1"),
        ({"speculative_config": {"method": "ngram"}}, 'must be "mtp"'),
        ({"speculative_config": {"method": "mtp", "num_speculative_tokens": 0}}, "from 1 to 15"),
        ({"speculative_config": {"method": "mtp", "model": "x"}}, "unknown key model; the choices are method"),
    ],
    ids=str,
)
def test_bad_options_are_named(options, message):
    with pytest.raises(InputError, match=message):
        LLM(**options)


def test_a_load_parses_the_tokenizer_once():
    with mock.patch.object(Tokenizer, "__init__", autospec=True, side_effect=Tokenizer.__init__) as parse:
        setup = Setup(EngineOptions())
    assert parse.call_count == 1 and setup.declared.runtime.text_vocab_size == setup.prompter.tokenizer.size
