"""One case of each kernel as gfx950 code. The `emulated` pair runs all the others, among the slow tests."""

from dataclasses import replace

import pytest

from pallas_kernels.architecture import FP8_OCP
from pallas_kernels.backend import BFLOAT16
from pallas_kernels.catalog import create_backend
from pallas_kernels.formats.activations import Forms
from tests.kernels.attention import test_dense_mla, test_mla
from tests.kernels.comm import test_codec
from tests.kernels.indexer import test_indexer, test_pooled_keys
from tests.kernels.kda import test_kda
from tests.kernels.linear import test_flash_projections, test_mxfp4, test_projections
from tests.kernels.moe import test_moe
from tests.kernels.residual import test_hyper
from tests.kernels.sampling import test_filtered_argmax
from tests.rigs import gfx950
from tests.support.kernels.flash import REAL_FLASH, SMALL_FLASH
from tests.support.kernels.inputs import FP8_BLOCKS, PLAIN, REAL, SMALL, Pair, all_kernels

WIDE = Pair(*(create_backend(kernels, BFLOAT16, "gfx950") for kernels in ("triton", "xla")))
FOUR_BIT = Pair(*(replace(backend, fp4_activations=True) for backend in WIDE))
# The kernels that a case is here for, then a test and its arguments.
CASES = {
    "codec": (test_codec.test_each_side_reads_the_others_bytes, WIDE, SMALL, 4),
    "rms_norm": (test_projections.test_rms_norm, WIDE, SMALL, True),
    "norm_linear": (test_projections.test_one_token_is_normed_in_the_launch_that_projects_it, WIDE, SMALL, True),
    "linear": (test_projections.test_projections_of_mixed_formats_share_a_launch, WIDE, SMALL, "prefill"),
    "quantize": (
        test_flash_projections.test_wide_activations_are_quantised_for_per_channel_weights,
        WIDE,
        SMALL_FLASH,
        "few",
    ),
    "gated_norm": (test_flash_projections.test_gated_norm, WIDE, SMALL_FLASH, Forms(group=128), 128),
    "route": (test_moe.test_router, WIDE, SMALL, "few"),
    "group swiglu expert_down weighted_sum": (
        test_mxfp4.test_routed_experts,
        FOUR_BIT,
        test_mxfp4.SMALL_FP4,
        "decode",
    ),
    "down_and_sum": (test_moe.test_routed_experts, WIDE, SMALL, "one", FP8_BLOCKS),
    "prepare_index": (test_indexer.test_fused_indexer, WIDE, SMALL),
    "pooled_index": (test_pooled_keys.test_pooling_and_cache_write, WIDE, SMALL_FLASH, [9, 1, 2], [62, 7, 1], None, 0),
    "mqa_logits": (test_indexer.test_logits, WIDE, SMALL, None),
    # gfx950's tiles split only a choice of more than 256.
    "top_k top_k_merge": (
        test_indexer.test_top_k_is_exact_and_breaks_ties_by_position,
        WIDE,
        replace(SMALL, top_k=272),
    ),
    "sparse_mla merge_splits": (test_mla.test_sparse_attention, WIDE, SMALL, "decode", FP8_OCP),
    "prepare_mla mask expand_keys dense_mla expand_values": (
        test_dense_mla.test_a_step_with_dense_and_gathered_rows,
        WIDE,
        SMALL,
        1,
        FP8_BLOCKS,
        BFLOAT16,
    ),
    "hyper_post hyper_pre": (test_hyper.test_from_one_block_to_the_next, WIDE, SMALL_FLASH, 19, 128, PLAIN),
    "kda_decode kda_factor kda_summarize kda_chain kda_scan": (
        test_kda.test_prompt_chunks_beside_decoding_rows,
        WIDE,
        SMALL_FLASH,
    ),
    "kda_keep": (test_kda.test_keeping_each_number_of_tokens, WIDE, SMALL_FLASH),
    "filtered_argmax": (test_filtered_argmax.test_the_best_kept_token_wins, WIDE, SMALL, True),
}
# One GPU's share of the real models, with few tokens and experts: other code than the small sizes get.
SHARE = replace(REAL, experts=9, context=2300, tokens={"one": 1, "decode": 19, "prefill": 261})
REAL_CASES = {
    "linear": (test_projections.test_projections_of_mixed_formats_share_a_launch, WIDE, SHARE, "decode"),
    "down_and_sum": (test_moe.test_routed_experts, WIDE, SHARE, "one", FP8_BLOCKS),
    "swiglu expert_down": (test_mxfp4.test_routed_experts, FOUR_BIT, SHARE, "decode"),
    "mqa_logits": (test_indexer.test_logits, WIDE, SHARE, 1),
    "sparse_mla": (test_mla.test_sparse_attention, WIDE, SHARE, "decode", FP8_OCP),
    "mask": (
        test_dense_mla.test_the_mask_has_a_bit_for_each_selected_token,
        WIDE,
        replace(SHARE, heads=SMALL.heads),
        4,
    ),
    "kda_scan": (test_kda.test_a_long_prompt_under_each_tile_rule, WIDE, REAL_FLASH, 200),
}


def kernels_of(case):
    return {f"{name}_kernel" for name in case.split()}


def check(test, *arguments):
    test(*arguments)


def test_every_kernel_has_a_case():
    assert set().union(*map(kernels_of, CASES)) == all_kernels()


@pytest.mark.ci
@pytest.mark.filterwarnings("ignore:All-NaN")
@pytest.mark.parametrize("case", CASES)
def test_a_case_runs_its_kernels_and_agrees_with_their_references(emulator, case):
    check(*CASES[case])
    assert kernels_of(case) <= set(emulator)


@pytest.mark.slow
@pytest.mark.parametrize("case", REAL_CASES)
def test_a_case_at_real_widths(emulator, case):
    check(*REAL_CASES[case])
    assert kernels_of(case) <= set(emulator)


@pytest.mark.ci
@pytest.mark.usefixtures("emulator")
@pytest.mark.parametrize("instruction", ["s_barrier", "s_waitcnt vmcnt"])
def test_a_kernel_fails_its_case_without(instruction):
    """The product of a prompt step, whose waves load their tiles straight into the LDS and share them."""
    with (
        gfx950.emulating(lambda assembly: assembly.replace(instruction, ";")) as launched,
        pytest.raises(AssertionError),
    ):
        check(*CASES["linear"])
    assert launched == {"linear_kernel": 1}
