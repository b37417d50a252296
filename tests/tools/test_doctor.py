"""`glmjax doctor`. Triton's interpreter stands in for the GPU."""

import itertools
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import triton
import triton.language as tl

from glmjax.machine import probing
from glmjax.parallel.stand_in import StandIn, ThoroughStandIn
from glmjax.tools.doctor import builds, probes
from glmjax.tools.doctor.comparison import Comparison
from glmjax.tools.doctor.distance import distances
from pallas_kernels.arrays.paging import PagedCache
from pallas_kernels.backend import BFLOAT16
from pallas_kernels.create import create_backend
from pallas_kernels.formats.stacks import Layer
from pallas_kernels.moe.router import Routing
from pallas_kernels.operation import Operation
from pallas_kernels.residual import norm
from tests.support.checkpoints import DATA
from tests.support.command import glmjax
from tests.support.models import edited_copy

ROCM = create_backend("triton", BFLOAT16, "gfx950")
SMALL_STEPS = ["--kernels", "triton", "--max-num-seqs", 1, "--max-num-batched-tokens", 8]


@pytest.fixture(autouse=True)
def own_records(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("XLA_FLAGS", "")


@pytest.fixture
def only_the_kernels(monkeypatch):
    """Their check runs in this process, where a test can break a kernel. Every other probe passes."""

    def run(probe, arguments, hear, seconds, **variables):
        if probe == "kernels":
            with monkeypatch.context() as patch:
                patch.setattr(probing, "say", hear)
                probes.kernels(arguments["options"])

    monkeypatch.setattr(probing, "run", run)


@pytest.fixture
def two_layers(tmp_path):
    kinds = {"indexer_types": ["full"] * 2, "mlp_layer_types": ["dense", "sparse"]}
    layers = {"num_hidden_layers": 2, "layer_types": ["indexed_attention"] * 2, "num_nextn_predict_layers": 0}
    return edited_copy("tiny-fp8", tmp_path / "model", index_topk=4, **kinds, **layers)


def operations_in(out):
    """Whether each passed."""
    rows = re.findall(r"^ +(?:[\d.]+|inf) +[\d.]+ +\d+  .*", out.partition("operation\n")[2], re.MULTILINE)
    return {row.split(maxsplit=3)[3].removesuffix("  FAILED"): not row.endswith("FAILED") for row in rows}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "JAX sees no GPU"),
        (["--kernels", "xla"], "are those references"),
        (["--target", "gfx90a"], "the choices are gfx950, gfx942, sm_90"),
        (["--target", "gfx950", "--dtype", "float32"], "builds the triton kernels"),
        (["--target", "gfx950", "--gpu-memory-utilization", 0.5], "uses no GPU"),
        (["--target", "gfx950", "--report", "report.txt"], "uses no GPU"),
        (["--target", "gfx950", "--shape", "glm-5.3", "-tp", 7], "does not divide"),
        (["--target", "gfx950", "--model", "/no/such/folder"], "does not exist"),
    ],
)
def test_refusals(words, message, monkeypatch):
    monkeypatch.setattr("jax.default_backend", lambda: "cpu")
    status, out, err = glmjax("doctor", *words)
    assert (status, out) == (2, "")
    assert message in err


def test_a_wrong_row_shows_however_much_the_cache_holds():
    before = PagedCache(jnp.ones((2, 4096, 8)), None, np.dtype(np.float32))
    actual, expected = (before.at(Layer.at(1)).write(jnp.array([5]), jnp.full((1, 8), value)) for value in (2.2, 2.0))
    (distance,) = distances("prepare_mla", {"cache": before}, actual, expected)
    assert distance.error == pytest.approx(0.1, rel=1e-3) and distance.limit < 0.1


def test_steps_that_leave_an_operation_idle_do_not_dilute_its_error():
    attend, comparison = Operation(lambda backend, x, skipped: x), Comparison()
    attend.register("triton")(lambda backend, x, skipped: 1.02 * x)
    for skipped in (0, *[1] * 8):
        comparison._both(attend, ROCM, jnp.ones((4, 8)), jnp.full(4, skipped))
    (finding,) = comparison.worst()
    assert finding.error == pytest.approx(0.02, rel=1e-3) and not finding.passed


def test_one_rank_selects_for_every_row_in_shares_of_the_real_size():
    """So dense attention and the gather, its reference, get selections on which they must agree."""
    rows, sizes = jnp.arange(70)[:, None], set()

    def work(share):
        sizes.add(len(share))
        return 2 * share

    assert (StandIn((), 4).share_rows(work, (rows,), 8) != 2 * rows).any()
    np.testing.assert_array_equal(ThoroughStandIn((), 4).share_rows(work, (rows,), 8), 2 * rows)
    assert sizes == {24}


@pytest.mark.parametrize(("tokens", "swapped", "passes"), [(64, 1, True), (64, 2, False), (1, 1, False)])
def test_only_a_rare_tie_between_experts_is_excused(tokens, swapped, passes):
    expected = Routing(jnp.tile(jnp.arange(8), (tokens, 1)), jnp.ones((tokens, 8)))
    actual = expected._replace(experts=expected.experts.at[:swapped, 7].set(9))
    assert all(each.error <= each.limit for each in distances("route", {}, actual, expected)) == passes


@pytest.mark.slow
def test_a_sound_machine_passes_with_the_real_probes_on_two_devices(tmp_path, monkeypatch):
    monkeypatch.setattr(jax, "local_devices", lambda: jax.devices()[:2])
    config = json.loads((DATA / "tiny-flash-fp8/config.json").read_text())["text_config"]
    kinds = {name: config[name][:3] for name in ("layer_types", "mlp_layer_types", "indexer_types")}
    model = edited_copy("tiny-flash-fp8", tmp_path / "model", num_hidden_layers=3, index_topk=4, **kinds)
    status, out, _ = glmjax("doctor", "--model", model, *SMALL_STEPS, "--kda-ptpc", "o_proj")
    assert status == 0, out
    assert "jaxlib" in out and "among devices [0, 1], in" in out and "gives the right answers with them" in out
    assert len(re.findall(r"^\w+-\S+( +[\d.]+){4}$", out, re.MULTILINE)) == 5
    assert {"kda", "hyper_connect", "gated_norm", "prepare_pooled_index", "sparse_mla"} <= operations_in(out).keys()


def test_a_failed_build_is_told_by_its_cause():
    complaint = "ptxas fatal   : (C7602) Insufficient registers (64) to compile instruction at line 310"
    assembler = f"`ptxas` failed with error code 255\n`ptxas` stderr:\n{complaint}\n\nRepro command: ptxas a.ptx\n"
    assert builds.cause_of(triton.runtime.errors.PTXASError(assembler)) == complaint
    outer = RuntimeError("at 3:4")
    outer.__cause__ = ValueError("x = tl.arange(0, 3)\nthe range must be a power of 2")
    assert builds.cause_of(outer) == "the range must be a power of 2"
    assert builds.cause_of(AssertionError()) == "AssertionError"


@triton.jit
def three_percent_off(values, gain, WIDTH: tl.constexpr, EPS: tl.constexpr):
    values = values.to(tl.float32)
    return 1.03 * values * tl.rsqrt(tl.sum(tl.sum(values * values, 1)) / WIDTH + EPS) * gain


@pytest.mark.slow
def test_a_wrong_kernel_is_named_and_no_other_is_blamed(two_layers, only_the_kernels, monkeypatch):
    monkeypatch.setattr(norm, "normalize_row", three_percent_off)
    status, out, _ = glmjax("doctor", "--model", two_layers, *SMALL_STEPS)
    assert status == 1 and "--kernels xla" in out
    # Both are built on that function.
    assert {name for name, passed in operations_in(out).items() if not passed} == {"rms_norm", "norm_linear"}


@pytest.mark.slow
def test_a_build_that_does_not_suit_the_target_is_named(two_layers, tmp_path):
    """On one device, for a sharding of eight."""
    flags = ["--target", "gfx942", "--model", two_layers, "--sharding", "tp8", *SMALL_STEPS]
    status, out, _ = glmjax("doctor", *flags)
    assert status == 0 and "v_mfma_f32_16x16x32_fp8_fp8" in out, out

    rules = {
        "sparse_mla": [
            {"block_h": 16, "block_n": 512, "splits": 1, "num_warps": 1, "num_stages": 1, "matrix_instr_nonkdim": 16}
        ],
        "linear": [{"block_m": 16, "block_n": 2**20, "splits": 1, "num_warps": 4, "num_stages": 1}],
    }
    (tmp_path / "tiles.yaml").write_text(json.dumps({"format_version": 1, "operations": rules}))
    status, out, _ = glmjax("doctor", *flags, "--tile-table", tmp_path / "tiles.yaml")
    lines = out.splitlines()
    problems = {row.split()[0]: line for row, line in itertools.pairwise(lines) if "FAILED:" in line}
    assert status == 1 and problems.keys() == rules.keys()
    assert "does not build" in problems["linear"]
    assert "spills; exceeds the 64 KiB of LDS" in problems["sparse_mla"]
