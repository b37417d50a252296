"""The real ROCm plugin on eight stand-in GPUs (tests/rigs/rocm). Programs compile and launch, but no kernel runs."""

import json
import os
import shutil
import subprocess
import sys

import jax
import pytest

from glmjax.tools.doctor.collectives import COLLECTIVES
from tests.rigs.rocm.build import build, plugin_files
from tests.rigs.rocm.machine import Log, faults, variables
from tests.support.processes import served
from tests.support.servers import TEXT, Client

pytestmark = [pytest.mark.rocm, pytest.mark.skipif(not plugin_files(), reason="the rocm extra is not installed")]
GRAPHS_TAKE_ALL_REDUCES = jax.__version_info__ >= (0, 12)
needs_new_jax = pytest.mark.skipif(not GRAPHS_TAKE_ALL_REDUCES, reason="all-reduces join the graphs in JAX 0.12.0")

DRAFTS = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 3}}
README_FLAGS = ["--sharding", "tp8", "--speculative-config", json.dumps(DRAFTS["speculative_config"])]
FEW_SHAPES = ["--max-num-seqs", "2", "--max-num-batched-tokens", "128"]
MODELS = {
    "glm-5.3": {"shape": "glm-5.3"},
    "glm-5.3-drafts": {"shape": "glm-5.3", **DRAFTS},
    "mxfp4-dp8-ep8": {"shape": "glm-5.3-mxfp4", "sharding": "dp8-ep8"},
    "dcp8-drafts": {"shape": "glm-5.3", "sharding": "tp8-dcp8", **DRAFTS},
    "flash-dcp8": {"shape": "glm-5.3-flash", "sharding": "tp8-dcp8"},
    "flash": {"shape": "glm-5.3-flash"},
}


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    return build(tmp_path_factory.mktemp("rocm"))


class Machine:
    """New, so nothing is compiled on it."""

    def __init__(self, libraries, folder):
        self.libraries, self.folder, self.log = libraries, folder, Log(folder / "calls.log")

    def environment(self, gib=2, **more):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("JAX_", "XLA_"))}
        return inherited | variables(self.libraries, self.folder, gib) | more

    def run(self, module, *arguments, status=0, **settings):
        command = [sys.executable, "-m", module, *map(str, arguments)]
        done = subprocess.run(command, env=self.environment(**settings), capture_output=True, text=True, timeout=3000)
        assert done.returncode == status, done.stderr[-4000:]
        return done

    def census(self, options, *flags, gib=288, **settings):
        done = self.run("tests.rigs.rocm.census", json.dumps(options), *flags, gib=gib, **settings)
        found = json.loads(done.stdout)
        assert found["faults"] == []
        return found | {"messages": done.stderr}


@pytest.fixture
def machine(libraries, tmp_path):
    return Machine(libraries, tmp_path)


def most_calls(census, kind):
    """Of any device in any steady step."""
    devices = [calls for step in census["steps"] for calls in step]
    return max(sum(count for call, count in calls.items() if call.startswith(kind)) for calls in devices)


def test_the_stand_in_refuses_a_bad_launch(machine):
    machine.run("tests.rigs.rocm.launches", "too_tall_a_grid", status=1)
    assert faults(machine.log.new_calls()) == ["check_launch: add_kernel has a grid of 1 x 70000 x 1"]


def test_programs_that_share_new_kernels_compile_side_by_side(machine):
    machine.run("tests.rigs.rocm.launches", "side_by_side")
    calls = machine.log.new_calls()
    assert faults(calls) == [] and sum(call.details == "add_kernel" for call in calls) == 8 * 10 * 4


def serve_one_request(machine, *flags):
    command = [sys.executable, "-m", "glmjax", "serve", *README_FLAGS, *flags]
    # By default, JAX would not keep a step that happened to compile in under a second.
    environment = machine.environment(JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0")
    with served(command, env=environment) as server, Client(server.url) as client:
        assert client.ask(TEXT, {"prompt": "hi", "max_tokens": 5})["usage"]["completion_tokens"] == 5
        messages = server.log.read_text()
    calls = machine.log.new_calls()
    assert faults(calls) == [] and {call.device for call in calls if call.function == "hipGraphLaunch"} == {*range(8)}
    return messages


def test_serve_starts_cold_and_then_from_the_cache_and_says_what_an_old_jax_costs(machine):
    machine.run("tests.rigs.rocm.launches", "pass_command_buffers")
    messages = serve_one_request(machine, *FEW_SHAPES)
    assert "8 x gfx950" in messages and "command buffers are on" in messages
    assert ("outside the command buffers" in messages) != GRAPHS_TAKE_ALL_REDUCES
    steps = set(machine.folder.glob("glmjax/xla/jit_forward*"))
    serve_one_request(machine, *FEW_SHAPES)
    assert steps and set(machine.folder.glob("glmjax/xla/jit_forward*")) == steps


@pytest.mark.slow
@pytest.mark.parametrize("attempt", range(20))
def test_serve_starts_cold_every_time(machine, attempt):
    machine.run("tests.rigs.rocm.launches", "pass_command_buffers")
    serve_one_request(machine, *FEW_SHAPES)


def test_a_first_start_probes_and_is_not_fooled_by_kernels_that_never_ran(machine):
    messages = machine.run("glmjax", "generate", "hi", "--max-tokens", 2, "--max-num-batched-tokens", 64).stderr
    assert "probing command buffers" in messages
    assert "command buffers are off" in messages and "even without them, the demo model ended its answer" in messages


@pytest.mark.slow
def test_doctor_passes_nothing_where_no_kernel_runs_and_still_reports(machine):
    machine.run("glmjax", "doctor", *README_FLAGS, *FEW_SHAPES, "--report", machine.folder / "report", status=1)
    report = (machine.folder / "report").read_text()
    assert "FAILED: collectives, command buffers, kernels" in report and report.count("decode, batch 2") == 2
    calls = machine.log.new_calls()
    assert {call.details for call in calls if call.function == "ncclAllReduce"} == {
        f"{8 * 2**20} bytes",
        f"{64 * 2**20} bytes",
    }


@pytest.mark.parametrize("platforms", ["", "rocm"])
def test_missing_libraries_get_one_message_that_names_them(machine, platforms):
    machine.libraries = shutil.copytree(machine.libraries, machine.folder / "libraries", symlinks=True)
    for name in ("librccl.so.1", "libMIOpen.so.1"):
        (machine.libraries / name).unlink()
    (message,) = machine.run("glmjax", "generate", "hi", status=2, JAX_PLATFORMS=platforms).stderr.splitlines()
    assert "cannot find librccl.so.1, libMIOpen.so.1: install" in message
    assert "Traceback" not in machine.run("glmjax", "plan", "--shape", "glm-5.3").stderr


@needs_new_jax
@pytest.mark.parametrize("name", ["glm-5.3", "glm-5.3-drafts"])
def test_a_steady_decode_step_makes_at_most_100_calls_for_each_gpu(machine, name):
    """Every launch, copy, collective, event, wait and callback counts."""
    assert 50 < most_calls(machine.census(MODELS[name] | {"max_num_batched_tokens": 64}), "queue") <= 100


@needs_new_jax
@pytest.mark.slow
def test_so_does_one_over_a_split_cache_if_xla_may_capture_its_collectives(machine):
    flags = "--xla_gpu_autotune_level=0 --xla_gpu_enable_command_buffer=+COLLECTIVES"
    census = machine.census(MODELS["dcp8-drafts"] | {"max_num_batched_tokens": 64}, XLA_FLAGS=flags)
    assert 50 < most_calls(census, "queue") <= 100


def test_under_the_usual_allocator_a_steady_step_updates_no_graph_and_a_full_card_brings_no_warning(machine):
    options = MODELS["glm-5.3-drafts"] | {"layers": 6, "max_num_seqs": 4, "max_num_batched_tokens": 64}
    census = machine.census(options, gib=12, TF_CPP_MIN_LOG_LEVEL="1")
    assert most_calls(census, "queue hipGraphLaunch") > 0
    assert most_calls(census, "graph") == most_calls(census, "memory") == 0
    assert "hlo_" not in census["messages"]


@needs_new_jax
@pytest.mark.slow
def test_a_restore_beside_a_short_step_updates_no_graph_and_takes_few_calls(machine):
    """With fewer layers, a block would be smaller than the step's scratch buffer."""
    options = {"shape": "glm-5.3-mxfp4", "layers": 10, "max_num_batched_tokens": 512, "kv_offloading_size": 3, **DRAFTS}
    census = json.loads(machine.run("tests.rigs.rocm.restoring", json.dumps(options), gib=16).stdout)
    assert census["faults"] == [] and len(census["steps"]) == 8
    assert most_calls(census, "graph") < 20  # for the step's inputs; a scratch buffer that moves takes hundreds
    assert most_calls(census, "queue") < 200 and census["scratch_share"] < 0.25


@pytest.mark.parametrize("name", ["mxfp4-dp8-ep8", "flash"])
def test_a_full_size_model_launches_recomputes_nothing_and_uses_only_probed_collectives(machine, name):
    census = machine.census(MODELS[name] | {"max_num_batched_tokens": 64})
    assert len(census["kernels"]) > 12 and census["recomputed"] == []
    assert ("full_attention_kernel" in census["kernels"]) == (name == "flash")  # for an image of 8,000 tokens
    assert "all-gather" in census["collectives"] and set(census["collectives"]) <= COLLECTIVES.keys()


@pytest.mark.slow
def test_xla_would_recompute_if_it_were_let(machine):
    flags = "--xla_gpu_autotune_level=0 --xla_disable_hlo_passes="
    options = MODELS["mxfp4-dp8-ep8"] | {"max_num_batched_tokens": 64}
    census = machine.census(options, XLA_FLAGS=flags, TF_CPP_MIN_LOG_LEVEL="1")
    assert any("all" in name for name in census["recomputed"]) and "hlo_rematerialization" in census["messages"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["glm-5.3-drafts", "mxfp4-dp8-ep8", "flash", "dcp8-drafts", "flash-dcp8"])
def test_every_step_shape_of_a_full_size_model_launches(machine, name):
    census = machine.census(MODELS[name], "--every-shape")
    assert len(census["kernels"]) > 15 and census["recomputed"] == []


@pytest.mark.parametrize("sharding", ["tp8", pytest.param("tp8-heads", marks=pytest.mark.slow)])
def test_the_compiled_prompt_step_asks_rccl_for_what_bench_counts(machine, sharding):
    options = {"shape": "glm-5.3", "layers": 11, "sharding": sharding, "max_num_batched_tokens": 2048}
    found = json.loads(machine.run("tests.rigs.rocm.traffic", json.dumps(options), gib=288).stdout)
    assert found["faults"] == [] and found["rccl"] == found["counted"]
