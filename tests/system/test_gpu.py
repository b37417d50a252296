"""Whole models on a GPU's kernels: `pytest -m gpu`."""

import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest

import glmjax
from glmjax.api import calling
from glmjax.chat import Prompter
from glmjax.checkpoint.locate import locate
from glmjax.engine.options import EngineOptions
from glmjax.engine.setup import Setup
from glmjax.engine.sizing import StepShape, scratch_bytes
from glmjax.loading import synthetic
from glmjax.tools.doctor.builds import build_all
from pallas_kernels.launcher import gpu
from tests.support.checkpoints import write_json
from tests.support.command import glmjax as command
from tests.support.engines import complete, scratch_share_of_copies
from tests.support.models import PTPC_MODULES, demo_questions, ptpc_window, score_replies
from tests.support.planted_faults import check_faults_stand_out

pytestmark = pytest.mark.gpu

DRAFTS = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 4}}
DEMOS = {
    "bf16-cache": {},
    "fp8-cache": {"kv_cache_dtype": "fp8"},
    "mtp": DRAFTS,
    "flash": {"model": "demo-flash"},
    "flash-mtp": {"model": "demo-flash", **DRAFTS},
    "pallas": {"kernels": "pallas"},
}


@pytest.mark.parametrize("options", DEMOS.values(), ids=DEMOS)
def test_the_demo_adds_and_looks_up(options):
    llm = glmjax.LLM(**{"kernels": "triton", **options}, max_num_seqs=8, max_num_batched_tokens=64)
    llm._engine.runner.warm_up()
    conversations, answers = demo_questions(200)
    outputs = llm.chat(conversations, glmjax.SamplingParams(temperature=0, max_tokens=100))
    sums, lookups = score_replies([output.outputs[0].text for output in outputs], answers)
    totals = llm._engine.totals
    print(f"{options}: sums {sums}, lookups {lookups}, {1 + totals.accepted_drafts / totals.decode_steps:.2f} a step")
    assert min(sums, lookups) >= 0.95


def test_ptpc_in_every_prompt_step_changes_no_score_of_the_flash_demo(tmp_path):
    items = [
        {"question": turns[0]["content"], "answer": answer} for turns, answer in zip(*demo_questions(500), strict=True)
    ]
    write_json(tmp_path / "items.json", items)
    flags = ["--model", "demo-flash", "--data", tmp_path / "items.json", "--temperature", 0, "--max-tokens", 100]
    flags += ["--max-num-seqs", 16, "--max-num-batched-tokens", 64]
    for name, forced in (
        ("bf16", []),
        ("ptpc", ["--kda-ptpc", PTPC_MODULES, "--tile-table", ptpc_window(tmp_path, 1, 64)]),
    ):
        # A step is compiled only when it is about to run.
        with mock.patch.object(gpu, "_serialize", wraps=gpu._serialize) as compiled:
            assert command("eval", "custom", *flags, *forced, "--output", tmp_path / name).code == 0
        assert json.loads((tmp_path / name / "summary.json").read_text())["score"] >= 0.95
        launches = [call.args[0] for call in compiled.call_args_list]
        packed = [each for each in launches if each.name == "linear_kernel" and len(each.results) == 6]
        (in_prompts,) = build_all((StepShape(64, 16, None), each) for each in packed if each.results[0][0][1] == 64)
        assert any(re.search("e4m3|f8|fp8", each) for each in in_prompts.binary.matrix_instructions) == bool(forced)
    report = command("eval", "compare", tmp_path / "bf16", tmp_path / "ptpc").out
    print(report)
    assert "no significant difference" in report


@pytest.mark.parametrize("command_buffers", [True, False])
def test_the_jitted_loop_answers(command_buffers, monkeypatch):
    monkeypatch.setattr("glmjax.machine.command_buffers.forced", command_buffers)
    calling._program.cache_clear()
    prompter = Prompter(locate("demo"))
    prompt = prompter.encode(prompter.render([{"role": "user", "content": "What is 348 + 275?"}]))
    output = glmjax.generate(
        glmjax.load(), [prompt], [len(prompt)], jax.random.key(0), max_new_tokens=99, temperature=0
    )
    assert prompter.tokenizer.decode(output.token_ids[0, : output.lengths[0]]).endswith("</think>The sum is 623.")


@pytest.mark.parametrize("shape", [StepShape(64, 16, 4), StepShape(8192, 16, None)], ids=["decode", "prefill"])
@pytest.mark.parametrize("part", ["forward", "finish"])
def test_a_compiled_step_copies_no_stack_and_sorts_nothing(part, shape):
    speculation = {"method": "mtp", "num_speculative_tokens": 3}
    options = EngineOptions(
        shape="glm-5.3", layers=14, max_num_seqs=16, num_gpu_blocks_override=2100, speculative_config=speculation
    )
    engine = Setup(options).start()
    program = engine.runner.program(part, shape)
    text = program.as_text()
    stacks = [array for array in jax.tree.leaves((engine.model, engine.runner.cache)) if array.nbytes > 2**20]
    assert len(stacks) > 15
    for array in stacks:
        type_name = f"{array.dtype.kind}{8 * array.dtype.itemsize}[{','.join(map(str, array.shape))}]"
        makers = set(re.findall(rf"= {re.escape(type_name)}\S* ([\w-]+)\(", text))
        assert "parameter" in makers
        assert makers <= {"parameter", "get-tuple-element", "bitcast", "custom-call"}, type_name
    assert not re.search(r" sort\(|TopK|RadixSort", text)
    assert program.memory_analysis().temp_size_in_bytes < scratch_bytes(engine.model, shape.tokens, 64)


@pytest.mark.parametrize("model", ["demo", "demo-flash"])
def test_a_prompt_restored_from_the_host_gives_what_a_hit_on_the_gpu_gives_and_no_cache_is_copied(model):
    sizes = {"max_model_len": 900, "max_num_seqs": 1, "max_num_batched_tokens": 64, "num_gpu_blocks_override": 64}
    engine = Setup(EngineOptions(model=model, kv_offloading_size=0.5, **sizes)).start()
    prompt, *evicting = np.random.default_rng(0).integers(20, 700, (11, 12 * 64 + 9)).tolist()
    params = glmjax.SamplingParams(max_tokens=6, seed=1, ignore_eos=True)
    _, hit, *_, restored = (complete(engine, [(each, params)])[0] for each in (prompt, prompt, *evicting, prompt))
    assert engine.totals.restored_prompt_tokens == 12 * 64
    assert (restored.token_ids, restored.logprobs) == (hit.token_ids, hit.logprobs)
    assert scratch_share_of_copies(engine) < 0.5


# Arrays come and go as in an engine: a step's inputs and results outlive its scratch buffer.
SCRATCH_ADDRESSES = """
import collections, sys, jax, numpy as np
from glmjax.loading import platform
put = lambda size: jax.device_put(np.zeros(size, np.uint8)).block_until_ready()
gaps = platform.leave_gaps(jax.devices()) if sys.argv[1] == "gaps" else None
results, addresses = collections.deque(maxlen=2), set()
for _ in range(20):
    tokens, hidden = put(16), put(2**16)
    addresses.add(put(3 * 2**20).unsafe_buffer_pointer())
    results.append((tokens, hidden))
print(len(addresses))
"""


def test_gaps_keep_a_scratch_buffer_at_one_address():
    pool = {"XLA_PYTHON_CLIENT_PREALLOCATE": "true", "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.01"}
    pool = {name: value for name, value in os.environ.items() if not name.startswith("XLA_")} | pool
    gaps, plain = (
        int(subprocess.check_output([sys.executable, "-c", SCRATCH_ADDRESSES, name], env=pool))
        for name in ("gaps", "plain")
    )
    assert gaps == 1 < plain


STEADY_STEPS = """
import sys
from glmjax.tools.doctor import steps
from glmjax.engine.options import EngineOptions
drafts = {"method": "mtp", "num_speculative_tokens": 3}
options = EngineOptions(max_num_seqs=1, max_num_batched_tokens=64, speculative_config=drafts)
engine = steps.random_engine(steps.declare(options), options)
steps.start_decoding(engine, 1, context=64)
for number in range(30):
    print("STEADY" * (number == 10), file=sys.stderr, flush=True)
    engine.step()
"""


def test_no_array_of_a_steady_step_moves_under_its_command_buffers():
    logging = {"TF_CPP_MIN_LOG_LEVEL": "0", "TF_CPP_VMODULE": "command_buffer_thunk=3"}
    done = subprocess.run(
        [sys.executable, "-c", STEADY_STEPS], env=os.environ | logging, capture_output=True, text=True
    )
    steady = done.stderr.partition("STEADY")[2]
    assert "Execute command buffer" in steady, done.stderr[-2000:]
    assert re.findall(r"updated_allocs=[1-9]\d*", steady) == []


def test_at_real_width_each_planted_fault_diverges_five_times_as_far_as_the_kernels(tmp_path):
    """Fewer experts and tokens in the vocabulary keep the checkpoint to 3 GB."""
    config = replace(synthetic.published_shape("glm-5.3", 4), n_routed_experts=32, vocab_size=16384)
    card_bytes = jax.devices()[0].memory_stats()["bytes_limit"] / 0.75  # JAX's default share

    def flags(kernels, run_bytes):
        share = f"{run_bytes / card_bytes:.3f}"
        return ["--kernels", kernels, "--max-num-batched-tokens", 2048, "--gpu-memory-utilization", share]

    at_once = 1 + int((0.7 * card_bytes - 24e9) // 14e9)  # other tests share the GPU
    check_faults_stand_out(tmp_path, config, 8192, flags("xla", 24e9), flags("triton", 14e9), at_once)


@pytest.mark.parametrize(
    ("shape", "sharding"), [*((name, "tp8") for name in synthetic.SHAPES), ("glm-5.3", "tp8-heads")]
)
def test_doctor_passes_a_sound_gpu(shape, sharding):
    flags = ["--shape", shape, "--layers", "4", "--max-num-seqs", "1", "--max-num-batched-tokens", "512"]
    flags += ["--sharding", sharding]
    command = [sys.executable, "-m", "glmjax", "doctor", *flags, "--gpu-memory-utilization", "0.2"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, text=True)
    print(result.stdout)
    assert result.returncode == 0 and ("dense_mla" in result.stdout) == (sharding == "tp8-heads")
