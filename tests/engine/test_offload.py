"""The host tier, with the real model: a restored prompt is a cold one."""

import os
import sys
from dataclasses import replace

import jax
import numpy as np
import pytest

from glmjax.engine.device import offload
from glmjax.engine.device.blocks import Packing
from glmjax.engine.options import EngineOptions
from glmjax.engine.scheduling.host_tier import UNUSED
from glmjax.engine.setup import Setup
from glmjax.engine.sizing import bytes_per_page, choose_sizes
from glmjax.errors import InputError
from glmjax.loading import host_memory
from glmjax.model.parts.cache import Cache
from glmjax.parallel.stand_in import StandIn
from glmjax.sampling.params import SamplingParams
from tests.support.engines import complete, scratch_share_of_copies
from tests.support.models import abstract_rank
from tests.support.processes import run

DRAFTS = {"method": "mtp", "num_speculative_tokens": 2}
GIB = 2**30


def start(model, sharding=None, **options):
    sizes = {"max_model_len": 300, "max_num_seqs": 1, "max_num_batched_tokens": 64, "num_gpu_blocks_override": 5}
    options = {"speculative_config": DRAFTS, "kv_offloading_size": 0.25, **sizes} | options
    setup = Setup(EngineOptions(model=model, sharding=sharding, **options))
    setup.sizes = replace(setup.sizes, snapshots=min(setup.sizes.snapshots, 1))
    return setup.start()


@pytest.mark.parametrize(
    ("model", "sharding", "options"),
    [
        pytest.param("demo-flash", None, {}, marks=pytest.mark.ci),
        pytest.param("demo", "tp4", {"speculative_config": None}, marks=pytest.mark.slow),
        pytest.param("demo", None, {"kv_cache_dtype": "fp8"}, marks=pytest.mark.slow),
        *(pytest.param(model, "tp8", {}, marks=pytest.mark.slow) for model in ("demo", "demo-flash")),
        *(pytest.param(model, "tp8-dcp8", {}, marks=pytest.mark.slow) for model in ("demo", "demo-flash")),
        *(pytest.param(model, "dp8-ep8", {}, marks=pytest.mark.slow) for model in ("demo", "demo-flash")),
    ],
)
def test_a_restored_prompt_gives_a_cold_ones_tokens_wherever_the_tiers_split_it(model, sharding, options):
    engine, random = start(model, sharding, **options), np.random.default_rng(0)

    def text(length):
        return random.integers(20, 700, length).tolist()

    # Each rank gets a prompt, and then others that leave 3 to 0 of its four pages on the device.
    prompts = [text(4 * 64 + 9) for _ in range(engine.sizes.ranks)]
    params = SamplingParams(max_tokens=6, seed=1, ignore_eos=True)

    def replies(prompts):
        return complete(engine, [(prompt, params) for prompt in prompts])

    cold = replies(prompts)
    if sharding == "tp8-dcp8":  # where a cold prompt itself goes another way
        [alone] = complete(start(model), [(prompts[0], params)])
        assert (cold[0].token_ids, cold[0].logprobs) == (alone.token_ids, pytest.approx(alone.logprobs, abs=1e-4))
    for evicted in range(1, 5):
        replies([text(64 * evicted + 9) for _ in prompts])
        restored = engine.totals.restored_prompt_tokens
        for again, first in zip(replies(prompts), cold, strict=True):
            assert (again.token_ids, again.cached_tokens) == (first.token_ids, 4 * 64)
            assert again.logprobs == pytest.approx(first.logprobs, abs=1e-4)
        assert engine.totals.restored_prompt_tokens - restored == len(prompts) * 64 * evicted

    held = jax.tree.leaves(list(engine.runner._offload._blocks.values()))
    assert {piece.sharding.memory_kind for piece in held} == {"pinned_host"}
    assert 0.95 * GIB / 4 < sum(piece.nbytes for piece in held) <= GIB / 4


@pytest.mark.parametrize(
    "sharding",
    [pytest.param(None, marks=pytest.mark.ci), *(pytest.param(x, marks=pytest.mark.slow) for x in ("tp8", "dp8-ep8"))],
)
def test_a_sequence_decodes_beside_a_restore_and_its_inputs_travel_first(sharding, monkeypatch):
    engine = start("demo", sharding, speculative_config=None, max_num_seqs=2, num_gpu_blocks_override=6)
    random, ranks = np.random.default_rng(0), engine.sizes.ranks
    prompts, evicting = random.integers(20, 700, (2, ranks, 4 * 64 + 9)).tolist()
    params = SamplingParams(max_tokens=12, seed=1, ignore_eos=True)
    requests = [(prompt, params) for prompt in (*prompts, [30, 40, 50])]
    cold = complete(engine, requests)
    complete(engine, [(prompt, params) for prompt in evicting])

    transfers, program, moved = [], engine.runner.program, offload._moved

    def move(block, memory):
        if memory == "device":
            transfers.append(block[0][0].sharding.memory_kind)
        return moved(block, memory)

    monkeypatch.setattr(offload, "_moved", move)
    monkeypatch.setattr(engine.runner, "program", lambda part, shape: transfers.append(part) or program(part, shape))
    for again, first in zip(complete(engine, requests), cold, strict=True):
        assert (again.token_ids, again.logprobs) == (first.token_ids, pytest.approx(first.logprobs, abs=1e-4))
    assert transfers[transfers.index("pinned_host") - 1] == "send"
    assert "device" not in transfers  # no block is fetched twice


@pytest.mark.parametrize("kind", ["pages", "state"])
def test_a_gpus_way_to_pack_blocks_moves_the_same_bits(kind):
    model = Setup(EngineOptions(model="demo-flash", dtype="bfloat16", kv_cache_dtype="fp8")).declared
    empty, random, copies = model.new_cache(6, 6, 2), np.random.default_rng(0), Cache(*[StandIn((), 1)] * 4)
    full = jax.tree.map(lambda x: random.integers(1, 99, x.shape).astype(x.dtype), empty)
    places = np.array([[[4, UNUSED], [0, 2]]])

    def moved(in_words):
        packing = Packing(kind, 6, copies, in_words)
        return jax.jit(lambda full: packing.put(empty, places, packing.take(full, places)))(full)

    jax.tree.map(np.testing.assert_array_equal, in_words := moved(True), moved(False))
    written = (jax.tree.leaves(x.recurrent if kind == "state" else x[:2]) for x in (in_words, full))
    for actual, source in zip(*written, strict=True):
        actual, source = (np.asarray(x).reshape(len(x), 6, -1) for x in (actual, source))
        assert (actual[:, ::2] == source[:, ::2]).all() and not actual[:, 1::2].any()


def test_moving_pages_copies_no_cache():
    assert scratch_share_of_copies(start("demo", kv_cache_dtype="fp8", num_gpu_blocks_override=1024)) < 0.5


def test_a_page_is_stored_once_and_not_once_a_gpu():
    model, options = abstract_rank("gfx950"), EngineOptions(kv_offloading_size=1024)
    sizes, without = (choose_sizes(model, each, 100 * 10**9) for each in (options, EngineOptions()))
    assert sizes.host == (1024 * GIB // (64 * bytes_per_page(model)), 64, 0)
    assert 0 < without.pages - sizes.pages <= 256  # room for the blocks on their way


def test_snapshots_fill_their_quarter_of_the_host_memory():
    setup = Setup(EngineOptions(model="demo-flash", sharding="tp8", kv_offloading_size=1))
    state = jax.tree.leaves(jax.eval_shape(lambda: setup.declared.new_cache(0, 1)).recurrent)
    assert setup.sizes.host.snapshots == GIB // 4 // sum(each.size * each.dtype.itemsize for each in state)


@pytest.mark.ci
def test_xlas_limits_are_set_before_jax_starts():
    program = """
import os
from glmjax.engine.options import EngineOptions
from glmjax.engine.setup import Setup
from glmjax.machine import plugins
from jax._src import xla_bridge

def start():
    print(xla_bridge.backends_are_initialized(), os.environ["XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"])
    os._exit(0)

plugins.start = start
Setup(EngineOptions(sharding="tp8", kv_offloading_size=800))
"""
    environment = {name: value for name, value in os.environ.items() if name != host_memory.LIMIT_VARIABLE}
    assert run([sys.executable, "-u", "-c", program], env=environment).split() == ["False", "104"]


def test_a_split_cache_takes_the_same_host_memory_for_a_page():
    options = EngineOptions(kv_offloading_size=1024)
    whole, split = (
        choose_sizes(abstract_rank("gfx950", sharding=name), options, 10**11) for name in ("tp8", "tp8-dcp8")
    )
    assert split.host == whole.host


def test_sizes_that_cannot_be_had_are_refused(monkeypatch):
    monkeypatch.setattr(os, "environ", {name: value for name, value in os.environ.items() if "PJRT" not in name})
    with pytest.raises(InputError, match=r"needs up to 100004.0 GiB of this host's memory.*GiB are available"):
        Setup(EngineOptions(model="demo", kv_offloading_size=10**5))
    assert os.environ[host_memory.LIMIT_VARIABLE] == "100004"
    with pytest.raises(InputError, match="kv_offloading_size is 1e-06 GiB, and must be over"):
        Setup(EngineOptions(model="demo", kv_offloading_size=1e-6))
    with pytest.raises(InputError, match="kv_offloading_size is memory for the prefix cache, which is off"):
        EngineOptions(kv_offloading_size=1, enable_prefix_caching=False)
    with pytest.raises(InputError, match="kv_offloading_size must be a number above 0 and at most"):
        EngineOptions(kv_offloading_size=1e308)


@pytest.mark.parametrize(
    ("groups", "limited"),
    [
        ("0::/", "memory.max"),  # a container
        ("0::/slurm/job/task", "slurm/job/memory.max"),
        ("5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n0::/", "memory/memory.limit_in_bytes"),
        ("4:memory:/slurm/job", "memory/slurm/job/memory.limit_in_bytes"),
    ],
)
def test_a_control_groups_limit_counts(monkeypatch, tmp_path, groups, limited):
    files = {"own": groups, "slurm/job/task/memory.max": "max", "slurm/memory.max": 9 * GIB, limited: GIB // 10}
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(host_memory, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(host_memory, "_GROUPS", tmp_path)
    with pytest.raises(InputError, match=r"and 0\.1 GiB are available"):
        host_memory.check_can_pin(0.1, 1)
    (tmp_path / "own").unlink()  # a kernel without control groups
    host_memory.check_can_pin(0.1, 1)
