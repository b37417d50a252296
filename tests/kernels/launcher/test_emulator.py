"""What the gfx950 emulator refuses and notices, on a kernel that is small enough to read."""

import jax
import numpy as np
import pytest
import triton
import triton.language as tl

from pallas_kernels.backend import BFLOAT16
from pallas_kernels.create import create_backend
from pallas_kernels.launcher import InPlace, Output, launch
from tests.rigs.gfx950 import Fault, Unsupported, emulating
from tests.rigs.gfx950.machine import Kernel

# Two waves load 128 words into the LDS, and store them in reverse, so each needs what the other has loaded.
REVERSE = """
    s_load_dwordx4 s[4:7], s[0:1], 0x0
    s_waitcnt lgkmcnt(0)
    v_lshlrev_b32_e32 v1, 2, v0
    v_readfirstlane_b32 s2, v1
    s_mov_b32 m0, s2
    global_load_lds_dword v1, s[4:5]
    s_waitcnt vmcnt(0)
    s_barrier
    v_sub_u32_e32 v2, 0x1fc, v1
    ds_read_b32 v3, v2
    s_waitcnt lgkmcnt(0)
    global_store_dword v1, v3, s[6:7]
    s_endpgm
    .amdhsa_kernel reverse
        .amdhsa_group_segment_fixed_size 0
        .amdhsa_kernarg_size 32
        .amdhsa_user_sgpr_count 2
        .amdhsa_user_sgpr_dispatch_ptr 0
        .amdhsa_user_sgpr_queue_ptr 0
        .amdhsa_user_sgpr_kernarg_segment_ptr 1
        .amdhsa_user_sgpr_dispatch_id 0
        .amdhsa_user_sgpr_kernarg_preload_length 0
        .amdhsa_user_sgpr_kernarg_preload_offset 0
        .amdhsa_enable_private_segment 0
        .amdhsa_system_sgpr_workgroup_id_x 0
        .amdhsa_system_sgpr_workgroup_id_y 0
        .amdhsa_system_sgpr_workgroup_id_z 0
        .amdhsa_next_free_vgpr 8
        .amdhsa_accum_offset 8
        .amdhsa_float_round_mode_32 0
        .amdhsa_float_round_mode_16_64 0
        .amdhsa_float_denorm_mode_32 3
        .amdhsa_float_denorm_mode_16_64 3
        .amdhsa_fp16_overflow 0
""" + "".join(f".offset: {8 * number} .size: 8 .value_kind: global_buffer\n" for number in range(4))
WORDS = np.arange(128, dtype=np.int32)


def reverse(old="", new=""):
    """The result, after a change to the code."""
    assert old in REVERSE
    result = np.zeros_like(WORDS)
    Kernel(REVERSE.replace(old, new), warps=2, lds_bytes=512).launch((1, 1, 1), [WORDS, result])
    return result


def test_the_kernel_as_it_stands_is_right():
    np.testing.assert_array_equal(reverse(), WORDS[::-1])


def test_without_the_barrier_one_wave_reads_before_the_other_has_written():
    assert reverse("s_barrier").tolist() == [-1] * 64 + WORDS[63::-1].tolist()


@pytest.mark.parametrize("wait", ["", "s_waitcnt vmcnt(1)"])
def test_a_load_to_lds_does_not_land_unless_it_is_waited_for(wait):
    assert (reverse("s_waitcnt vmcnt(0)", wait) == -1).all()


def test_a_load_to_lds_that_is_under_way_has_spoilt_what_was_there():
    result = reverse("s_barrier", "s_barrier\n global_load_lds_dword v1, s[4:5]")
    assert result.tolist() == WORDS[:63:-1].tolist() + [-1] * 64


@pytest.mark.parametrize("instruction", ["v_mov_b32_e32 v3, v7", "v_mov_b32_e32 v3, s20"])
def test_a_register_that_was_never_written_is_poisoned(instruction):
    assert (reverse("ds_read_b32 v3, v2", instruction) == -1).all()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("v1, s[4:5]", "v1, s[4:5] offset:-4", "of argument 0, which has 512, in `global_load_lds_dword"),
        ("v3, s[6:7]", "v3, s[6:7] offset:1", "bytes 257 to 513 of argument 1, which has 512, in `global_store_dword"),
        ("v3, s[6:7]", "v3, s[8:9]", "is in no buffer"),
        ("v3, v2", "v3, v2 offset:4", "byte 516 of the LDS, which has 512, in `ds_read_b32"),
    ],
    ids=["before", "past", "wild", "lds"],
)
def test_an_access_out_of_bounds_is_a_fault(old, new, message):
    with pytest.raises(Fault, match=message):
        reverse(old, new)


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("v_sin_f32_e32 v1, v2", "the instruction v_sin_f32"),
        ("v_add_f64 v[2:3], v[2:3], v[4:5]", "the instruction v_add_f64"),  # whose parts are each known
        ("v_add_f32_e64 v1, v2, v3 clamp", "the modifier clamp"),
        ("v_add_f32_e64 v1, v2, v3 mul:2", "the modifier mul"),
        ("v_mov_b32_dpp v1, v2 wave_shr:1 row_mask:0xf bank_mask:0xf", "the modifier wave_shr"),
        ("v_mfma_f32_16x16x128_f8f6f4 v[0:3], v[0:7], v[0:7], 0 cbsz:1", "the modifier cbsz"),
        ("buffer_atomic_or v0, v1, s[8:11], 0 offen sc0", "the modifier sc0"),
        ("v_add_u32_e64 v1, -v2, v3", "neg of a uint32 operand"),
        ("v_add_u32_e32 v1, ttmp0, v3", "these operands"),
        ("s_setreg_imm32_b32 hwreg(HW_REG_MODE, 0, 2), 1", "the hardware register HW_REG_MODE, 0, 2"),
    ],
)
def test_what_is_not_known_is_named_even_if_no_wave_reaches_it(line, named):
    with pytest.raises(Unsupported) as failure:
        reverse("s_endpgm", f"s_endpgm\n {line}")
    assert f"does not know {named}" in str(failure.value) and f"`{line}`" in str(failure.value)


def test_another_floating_point_mode_is_refused():
    with pytest.raises(Unsupported, match="float_denorm_mode_32 0"):
        reverse("float_denorm_mode_32 3", "float_denorm_mode_32 0")


@triton.jit
def halve(source, target):
    tl.store(target + tl.arange(0, 4), tl.load(source + tl.arange(0, 4)) * 0.5)


def halved(values, target, architecture="gfx950"):
    backend = create_backend("triton", BFLOAT16, architecture)
    return np.asarray(launch(backend, halve, (1,), {})(source=values, target=target)["target"])


def test_a_launch_keeps_subnormal_numbers_as_the_hardware_does(emulator):
    values = np.float32([1, 2**-126, -(2**-140), 0])
    assert halved(values, Output((4,), np.float32)).tolist() == [0.5, 2**-127, -(2**-141), 0]
    assert emulator == {"halve": 1}


@pytest.mark.usefixtures("emulator")
def test_a_launch_writes_only_what_it_declares():
    ones, zeros = np.ones(4, np.float32), np.zeros(4, np.float32)
    assert halved(ones, InPlace(zeros, np.float32)).tolist() == [0.5] * 4
    backend = create_backend("triton", BFLOAT16, "gfx950")
    with pytest.raises(jax.errors.JaxRuntimeError, match="argument 1 is written, but is not a result"):
        np.asarray(launch(backend, halve, (1,), {})(source=InPlace(ones, np.float32), target=zeros)["source"])


@pytest.mark.usefixtures("emulator")
def test_a_launch_whose_result_is_dropped_still_ends_in_the_emulator():
    """As that of the step which the engine has queued when a reply ends."""
    backend = create_backend("triton", BFLOAT16, "gfx950")

    @jax.jit
    def step(values):
        for _ in range(20):
            values = launch(backend, halve, (1,), {})(source=values, target=Output((4,), np.float32))["target"]
        return values

    with emulating() as launched:
        step(jax.numpy.sort(np.ones(10**6, np.float32))[:4])  # its input is not ready, so the call returns at once
    assert launched == {"halve": 20}


@pytest.mark.usefixtures("emulator")
def test_a_launch_for_another_gpu_does_not_fall_back_to_the_interpreter():
    with pytest.raises(jax.errors.JaxRuntimeError, match="halve is launched for sm_90"):
        halved(np.ones(4, np.float32), Output((4,), np.float32), "sm_90")
