"""What the full-size programs are made of. Nothing here runs them, so nothing here needs a GPU."""

import json
import re
from unittest import mock

import jax
import pytest
from jax.extend.core import Jaxpr, Var

from glmjax.engine.image_sizes import tower_scratch_bytes
from glmjax.engine.options import EngineOptions
from glmjax.engine.sizing import StepShape, bytes_per_page, choose_sizes, scratch_bytes
from glmjax.errors import InputError
from glmjax.loading import platform
from glmjax.tools.doctor.budgets import breaches
from glmjax.tools.doctor.builds import TARGETS, build_all
from glmjax.tools.doctor.comparison import Comparison
from glmjax.tools.doctor.target import declare_for, step_launches, tower_launches, traced_step, traced_tower
from pallas_kernels.architecture import FP8_OCP
from pallas_kernels.backend import BFLOAT16
from pallas_kernels.formats.stacks import MatrixRef
from pallas_kernels.launcher.call import launches_in
from pallas_kernels.launcher.spec import Constant
from pallas_kernels.tiles import SHAPES, bundled_tables
from tests.support.kernels.inputs import all_kernels
from tests.support.models import abstract_rank

PREFILL = StepShape(8192, 64, None)
PRODUCTS = {"linear_kernel", "swiglu_kernel", "expert_down_kernel"}
DRAFTS = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 3}}
PTPC = {"kda_ptpc": "qkv_proj,f_a_proj,g_a_proj,o_proj"}
MXFP4, FLASH = {"shape": "glm-5.3-mxfp4"}, {"shape": "glm-5.3-flash"}
MODELS = {
    "fp8": {},
    "fp8-drafts": {**DRAFTS, "kv_cache_dtype": "fp8"},
    "fp8-dcp8": {**DRAFTS, "sharding": "tp8-dcp8"},
    "flash-dcp8": {**FLASH, "sharding": "tp8-dcp8", "kv_cache_dtype": "fp8"},
    "mxfp4": MXFP4,
    "mxfp4-drafts": {**MXFP4, **DRAFTS, "kv_cache_dtype": "fp8"},
    "mxfp4-tp8-ep8": {**MXFP4, "sharding": "tp8-ep8"},
    "mxfp4-dp8-ep8": {**MXFP4, "sharding": "dp8-ep8"},
    "flash": FLASH,
    "flash-ptpc": FLASH | PTPC,
    "flash-drafts": {**FLASH, **DRAFTS, "kv_cache_dtype": "fp8"},
}


def rank(architecture, shape="glm-5.3", **options):
    return declare_for(EngineOptions(shape=shape, **options), architecture)


def arguments_of(specialization):
    values = specialization.arguments(list(specialization.parameters))
    return dict(zip(specialization.kernel.arg_names, values, strict=True))


def weight_types(specialization):
    nodes = jax.tree.leaves(list(arguments_of(specialization).values()), is_leaf=lambda n: isinstance(n, MatrixRef))
    return [node.data.dtype.name for node in nodes if isinstance(node, MatrixRef)]


def is_too_small_for_hopper(specialization):
    """For its FP8 instruction, which takes no slices, and in Triton 3.6 no fewer than 16 tokens."""
    arguments = arguments_of(specialization)
    nodes = jax.tree.leaves(list(arguments.values()), is_leaf=lambda n: isinstance(n, MatrixRef))
    return arguments["BLOCK_M"].value < 16 or any(n.SLICES.value > 1 for n in nodes if isinstance(n, MatrixRef))


def check_builds(architecture, model, sizes, shapes, *others):
    """Besides what `glmjax doctor` asks: narrow weights meet narrow activations, so no kernel has widened them."""
    target, builds = TARGETS[architecture], build_all([*step_launches(model, sizes, shapes), *others])
    assert [(build.name, build.tokens, build.problems) for build in builds if build.problems] == []
    for build in builds:
        assert build.binary.registers > 0
        one_token = arguments_of(build.specialization).get("BLOCK_M") == Constant(1)
        types = " ".join(weight_types(build.specialization)) if build.name in PRODUCTS and not one_token else ""
        if architecture == "sm_90" and "float8" in types and is_too_small_for_hopper(build.specialization):
            assert {"mma.m16n8k16.f16", "wgmma.m64n8k32.e4m3"} & set(build.binary.matrix_instructions), build
        elif "float8" in types or build.name == "mqa_logits_kernel":
            assert re.search(target.fp8_product, " ".join(build.binary.matrix_instructions)), build
        if "uint8" in types and target.scaled_product:
            assert re.search(target.scaled_product, " ".join(build.binary.matrix_instructions)), build
    return builds


@pytest.fixture
def quick_sharding(tmp_path):
    path = tmp_path / "quick.yaml"
    path.write_text(
        "{format_version: 1, mesh: {tp: 8}, axes: {heads: tp, mlp: tp, expert_mlp: tp, vocab: tp},"
        " quick_all_reduce: {codec: int4}}"
    )
    return path


def test_a_decode_step_builds_for_gfx950_on_scaled_and_fp8_instructions():
    builds = check_builds("gfx950", *rank("gfx950", **MXFP4), [StepShape(16, 16, 1)])
    used = {instruction for build in builds for instruction in build.binary.matrix_instructions}
    assert {"v_mfma_scale_f32_16x16x128_f8f6f4", "v_mfma_f32_16x16x128_f8f6f4"} <= used


IN_CI = [("gfx950", name) for name in ("fp8", "mxfp4-drafts", "flash", "flash-drafts")]
BUILDS = [*(("gfx950", name) for name in MODELS), ("gfx942", "mxfp4"), ("gfx942", "flash")]
BUILDS += [("sm_90", "fp8"), ("sm_90", "mxfp4"), ("sm_90", "fp8-dcp8"), ("gfx942", "fp8-dcp8"), ("sm_90", "flash")]


@pytest.mark.parametrize(
    ("architecture", "name"),
    [pytest.param(*each, marks=pytest.mark.ci if each in IN_CI else pytest.mark.slow) for each in BUILDS],
)
def test_every_launch_builds_and_suits_its_gpu(architecture, name):
    model, sizes = rank(architecture, **MODELS[name])
    builds = check_builds(architecture, model, sizes, sizes.step_shapes(), *tower_launches(model))
    if "sharding" not in MODELS[name]:  # the budgets are for TP8
        found = [(build.name, build.tokens, breach) for build in builds for breach in breaches(build)]
        assert [each for each in found if not each[2].reason] == []


@pytest.mark.ci
def test_tiles_that_waste_the_chip_are_over_budget(tmp_path):
    rule = {"block_h": 16, "block_n": 16, "splits": 1, "num_warps": 4, "num_stages": 1, "matrix_instr_nonkdim": 16}
    (tmp_path / "tiles.yaml").write_text(json.dumps({"format_version": 1, "operations": {"sparse_mla": [rule]}}))
    launches = step_launches(*rank("gfx950", layers=1, tile_table=tmp_path / "tiles.yaml"), [StepShape(4, 4, 1)])
    (build,) = build_all(each for each in launches if each[1].name == "sparse_mla_kernel")
    assert [reason for _, reason in breaches(build)] == [None, None]
    assert re.fullmatch(
        r"4 workgroups .*; [\d.]+ times the matrix .*", "; ".join(each.finding for each in breaches(build))
    )
    assert build.binary.inner_loop.matrix > 0 and build.binary.waves >= 1


@pytest.mark.ci
def test_the_quick_all_reduce_builds(quick_sharding):
    builds = check_builds("gfx950", *rank("gfx950", sharding=quick_sharding), [PREFILL])
    assert [build.name for build in builds].count("codec_kernel") == 3


def test_those_programs_hold_every_kernel_and_doctor_compares_each(quick_sharding, monkeypatch):
    models = rank("gfx950", sharding=quick_sharding), rank("gfx950", **FLASH, **DRAFTS), rank("gfx950", **FLASH, **PTPC)
    programs = [(*model, [PREFILL, StepShape(64, 16, None)]) for model in models]
    programs += [(*model, [StepShape(1, 1, 1)]) for model in models[::2]]
    programs.append((*rank("gfx950", sharding="tp8-dcp8", layers=1), [StepShape(1, 1, 1)]))
    launched = {launch.name for program in programs for _, launch in step_launches(*program)}
    launched |= {launch.name for _, launch in tower_launches(models[1][0])}
    assert launched == (all_kernels() - {"quantize_kernel", "sparse_mla_kernel"}) | {"sparse_mla_cdna4_kernel"}

    comparison, compared = Comparison(), set()

    def hear(operation, backend, *arguments, **keywords):
        traced = jax.make_jaxpr(lambda: operation(backend, *arguments, **keywords) is None)
        compared.update(launch.name for launch in launches_in(traced().jaxpr))
        return operation(backend, *arguments, **keywords)

    monkeypatch.setattr(comparison, "_both", hear)
    for model, sizes, shapes in programs:
        model.runtime = comparison.listening(model.runtime)
        list(step_launches(model, sizes, shapes))
    traced_tower(models[1][0], 64)
    assert compared == launched


def test_every_tile_table_has_a_last_rule_for_every_operation():
    for architecture, table in bundled_tables().items():
        assert {rule.operation for rule in table.rules if not rule.up_to} == set(SHAPES), architecture


@pytest.mark.parametrize(("architecture", "name"), [("gfx90a", "fp8-drafts"), ("sm_80", "flash"), ("sm_100", "mxfp4")])
def test_the_xla_kernels_need_no_tile_table(architecture, name, quick_sharding):
    model, sizes = rank(architecture, **MODELS[name], layers=4, kernels="xla", sharding=quick_sharding)
    shapes = sizes.step_shapes()
    assert list(step_launches(model, sizes, [shapes[0], shapes[-1]])) == []


def bodies(jaxpr):
    yield jaxpr
    for inner in jax.tree.leaves([equation.params for equation in jaxpr.eqns]):
        if isinstance(inner := getattr(inner, "jaxpr", inner), Jaxpr):
            yield from bodies(inner)


def kernel_of(equation):
    return equation.params["spec"].name if equation.primitive.name == "triton_launch" else equation.primitive.name


def readers(body, value):
    """What reads a value, or a view of the whole of it, perhaps with its decoding rows overwritten."""
    assert value not in [each for each in body.outvars if isinstance(each, Var)]
    for equation in body.eqns:
        if any(each is value for each in equation.invars):
            result = equation.outvars[0]
            if (
                kernel_of(equation) in ("squeeze", "reshape", "slice", "scatter")
                and result.aval.size == value.aval.size
            ):
                yield from readers(body, result)
            else:
                yield kernel_of(equation)


def test_ptpc_quantises_once_for_one_packed_product_whose_results_are_read_in_place():
    model, sizes = rank("gfx950", **FLASH, **PTPC, sharding="tp8-heads")  # or an all-gather would follow the norm
    kda_layers = 0
    for body in bodies(traced_step(model, sizes, PREFILL).jaxpr.jaxpr):
        makers = {value: equation for equation in body.eqns for value in equation.outvars}
        names = [kernel_of(equation) for equation in body.eqns]
        assert "quantize_kernel" not in names
        products = [equation for equation in body.eqns if kernel_of(equation) == "linear_kernel"]
        packed = [each for each in products if [v.aval.shape[1:] for v in each.outvars][:3] == [(8192, 1024)] * 3]
        assert len(packed) == names.count("kda_factor_kernel")
        for product in packed:
            kda_layers += 1
            assert [value.aval.shape[2] for value in product.outvars] == [1024, 1024, 1024, 128, 128, 8]
            assert weight_types(product.params["spec"].specialization) == [FP8_OCP.name] * 5 + [BFLOAT16.name]
            (codes,) = (value for value in product.invars if value.aval.dtype == FP8_OCP)
            assert kernel_of(makers[codes]) == "hyper_pre_kernel"  # the norm in front of it
            assert (8192, 1) in [value.aval.shape for value in makers[codes].outvars]  # a scale for each token
            in_kda, widened = {"kda_factor_kernel", "kda_decode_kernel"}, {"linear_kernel"}
            assert [set(readers(body, value)) for value in product.outvars] == [in_kda] * 3 + [widened] * 2 + [in_kda]
    assert kda_layers >= 3


def test_decoding_under_ptpc_launches_what_it_does_without():
    with_ptpc, without = (
        [launch for _, launch in step_launches(*rank("gfx950", **FLASH, **options), [StepShape(64, 64, 1)])]
        for options in (PTPC, {})
    )
    assert with_ptpc == without


def test_a_decode_step_sorts_nothing():
    primitives = set(re.findall(r"= (\w+)\[", str(traced_step(*rank("sm_90"), StepShape(16, 16, 1)).jaxpr)))
    assert {"triton_launch", "argmax"} <= primitives
    assert not {"sort", "top_k", "approx_top_k"} & primitives


@pytest.mark.parametrize(("sharding", "most"), [("tp8", 6e9), pytest.param("tp8-dcp8", 8e9, marks=pytest.mark.slow)])
def test_scratch_memory_stays_within_its_budget_at_a_million_tokens(sharding, most):
    """A copy of the cache, of the experts, or scores for all queries at once would each be ten times too much."""
    model, sizes = rank("gfx950", sharding=sharding, num_gpu_blocks_override=17000)
    assert sizes.max_model_len == 2**20
    memory = traced_step(model, sizes, PREFILL).lower().compile().memory_analysis()
    assert memory.temp_size_in_bytes < scratch_bytes(model, 8192, 64) < most
    assert memory.alias_size_in_bytes > 17000 * bytes_per_page(model)


@pytest.mark.parametrize(("sharding", "kernels", "most"), [("tp8", "triton", 5e8), ("single", "xla", 4e9)])
def test_the_largest_image_stays_within_its_scratch_memory(sharding, kernels, most):
    """All of its attention scores at once would take 65 GB."""
    model, _ = rank("gfx950", **FLASH, layers=4, sharding=sharding, kernels=kernels)
    memory = traced_tower(model, 8000).lower().compile().memory_analysis()
    assert memory.temp_size_in_bytes < tower_scratch_bytes(model) < most


def test_an_allocator_that_reports_a_limit_of_0_is_not_taken_for_a_full_card():
    model = mock.Mock(bytes_on_device=1)
    model.runtime.layout.mesh.local_devices = [mock.Mock(memory_stats=lambda: {"bytes_limit": 0, "bytes_in_use": 0})]
    assert platform.bytes_left_by_weights(model) is None


def test_the_pool_takes_the_memory_that_is_left():
    model = abstract_rank("gfx950")
    assert bytes_per_page(model) == 64 * 92_628
    assert bytes_per_page(abstract_rank("gfx950", FP8_OCP)) == 64 * 47_700
    sizes = choose_sizes(model, EngineOptions(), free_bytes=40 * 10**9)
    assert 33e9 < sizes.pages * bytes_per_page(model) < 40e9 - scratch_bytes(model, 8192, 64)
    assert sizes.max_model_len == sizes.pages * 64 - 1
    with pytest.raises(InputError, match=r"room for \d+ tokens, fewer than max_model_len \(1000000\)"):
        choose_sizes(model, EngineOptions(max_model_len=10**6), free_bytes=40 * 10**9)
    with pytest.raises(InputError, match="does not report this device's free memory"):
        choose_sizes(model, EngineOptions(), free_bytes=None)
