"""Products with MXFP4 weights. They meet 4-bit activations in one instruction on gfx950, and wide ones as BF16."""

import triton
import triton.language as tl

from pallas_kernels.activations import ActivationsRef
from pallas_kernels.fp4 import MOST_EXPONENT, quantize_groups, tile_powers, unpack_tile
from pallas_kernels.stacks import MatrixRef, matrix_rows, scale_rows

_SIGNS_AND_SIZES = tl.constexpr(0x81C081C0 - 2**32)  # the bits of two BF16 values that codes fill
_HEADROOM = tl.constexpr(MOST_EXPONENT)  # which leaves activations room up to 2^79


@triton.jit
def _load_run(rows: tl.tensor, live: tl.tensor, step: tl.tensor, RUN: tl.constexpr, SIZE: tl.constexpr) -> tl.tensor:
    """Each row's run of this step. Past the row's SIZE it is zeros."""
    columns = step * RUN + tl.arange(0, RUN)[None, :]
    return tl.load(rows[:, None] + columns, live if SIZE % RUN == 0 else live & (columns < SIZE), 0)


@triton.jit
def load_fp4_inputs(
    x: ActivationsRef, rows: tl.tensor, live: tl.tensor, step: tl.tensor, STEP: tl.constexpr
) -> "tuple[tl.tensor, tl.tensor]":
    """One step of the activations and their scales. Wide ones come with a stand-in for scales."""
    ROWS: tl.constexpr = rows.shape[0]
    rows, live = rows.to(tl.int64), live[:, None]
    if not x.FP4:
        return _load_run(x.wide + rows * x.WIDTH, live, step, STEP, x.WIDTH), rows
    elif x.codes is None:
        wide = _load_run(x.wide + rows * x.WIDTH, live, step, STEP, x.WIDTH)
        codes, scales = quantize_groups(wide.reshape(ROWS * STEP // 32, 32))
        return codes.reshape(ROWS, STEP // 2), scales.reshape(ROWS, STEP // 32)
    else:
        codes = _load_run(x.codes + rows * (x.WIDTH // 2), live, step, STEP // 2, x.WIDTH // 2)
        return codes, _load_run(x.scales + rows * (x.WIDTH // 32), live, step, STEP // 32, x.WIDTH // 32)


@triton.jit
def _load_weights(
    weight: MatrixRef, entry: tl.tensor, outputs: tl.tensor, step: tl.tensor, STEP: tl.constexpr
) -> "tuple[tl.tensor, tl.tensor]":
    outputs, live = tl.minimum(outputs, weight.OUTPUTS - 1), tl.full((1, 1), True, tl.int1)
    codes = _load_run(matrix_rows(weight, entry, outputs), live, step, STEP // 2, weight.INPUTS // 2)
    return codes, _load_run(scale_rows(weight, entry, outputs), live, step, STEP // 32, weight.INPUTS // 32)


@triton.jit
def multiply_add_fp4(
    accumulator: tl.tensor,
    a: tl.tensor,
    a_scales: tl.tensor,
    weight: MatrixRef,
    entry: tl.tensor,
    first_output: tl.tensor,
    step: tl.tensor,
) -> tl.tensor:
    """The accumulator is [outputs, tokens]: Hopper takes only the first operand from registers."""
    outputs = first_output + tl.arange(0, accumulator.shape[0])
    if a.dtype == tl.uint8:
        w, w_scales = _load_weights(weight, entry, outputs, step, weight.STEP)
        return tl.dot_scaled(w, w_scales, "e2m1", tl.trans(a), a_scales, "e2m1", accumulator, fast_math=True)
    else:
        return tl.dot(_widened_weights(weight, entry, outputs, step), tl.trans(_to_meet_widened(a)), accumulator)


@triton.jit
def _widened_weights(weight: MatrixRef, entry: tl.tensor, outputs: tl.tensor, step: tl.tensor) -> tl.tensor:
    """BF16, times 2^-HEADROOM, with each group in the order that costs least: a word gives codes i and i + 4 at once.

    Unpacking sets the time, and on Hopper this takes about half as long as `tl.dot_scaled` does.
    """
    N: tl.constexpr = outputs.shape[0]
    GROUPS: tl.constexpr = weight.STEP // 32
    outputs, live = tl.minimum(outputs, weight.OUTPUTS - 1), tl.full((1, 1), True, tl.int1)
    rows = weight.data.to(tl.pointer_type(tl.int32)) + (entry * weight.OUTPUTS + outputs) * (weight.INPUTS // 8)
    words = _load_run(rows, live, step, 4 * GROUPS, weight.INPUTS // 8).reshape(N, GROUPS, 4)
    scales = _load_run(scale_rows(weight, entry, outputs), live, step, GROUPS, weight.INPUTS // 32)
    # A product makes two copies of a code, and one lends its sign. In those bits it means 2^-126 times its value.
    words = tl.join(words, words >> 8)
    pairs = tl.join((words & 0x000F000F) * 0x1040, (words & 0x00F000F0) * 0x104) & _SIGNS_AND_SIZES
    pairs = pairs.reshape(N, GROUPS, 4, 4).permute(0, 1, 3, 2)
    # High first, or NVIDIA's assembler swaps the halves before and after multiplying them.
    values = tl.join((pairs >> 16).to(tl.int16), pairs.to(tl.int16)).to(tl.bfloat16, bitcast=True)
    high, low = tl.split(values * _bf16_powers(scales.to(tl.int16) + (126 - _HEADROOM))[:, :, None, None, None])
    return tl.join(low, high).reshape(N, weight.STEP)


@triton.jit
def _to_meet_widened(a: tl.tensor) -> tl.tensor:
    ROWS: tl.constexpr = a.shape[0]
    STEP: tl.constexpr = a.shape[1]
    a *= _bf16_powers(tl.full((1, 1), 127 + _HEADROOM, tl.int16))
    return a.reshape(ROWS, STEP // 32, 4, 2, 4).permute(0, 1, 4, 2, 3).reshape(ROWS, STEP)


@triton.jit
def _bf16_powers(biased_exponents: tl.tensor) -> tl.tensor:
    return (biased_exponents << 7).to(tl.bfloat16, bitcast=True)


@triton.jit
def project_row_fp4(
    x: ActivationsRef, row: tl.tensor, weight: MatrixRef, entry: tl.tensor, first_output: tl.tensor, N: tl.constexpr
) -> tl.tensor:
    """One token times N outputs, on tiles of [outputs, groups, bytes of a group]."""
    RUN: tl.constexpr = min(triton.next_power_of_2(weight.INPUTS), 8192)
    GROUPS: tl.constexpr = RUN // 32
    total = tl.zeros((N, GROUPS), tl.float32)
    for step in tl.static_range((weight.INPUTS + RUN - 1) // RUN):
        w, w_scales = _load_weights(weight, entry, first_output + tl.arange(0, N), step, RUN)
        a, a_scales = load_fp4_inputs(x, row, tl.full((1,), True, tl.int1), step, RUN)
        scales = tile_powers(w_scales)
        if x.FP4:
            even, odd = unpack_tile(a.reshape(1, GROUPS, 16))
            scales *= tile_powers(a_scales)
        else:
            even, odd = tl.split(a.to(tl.float32).reshape(1, GROUPS, 16, 2))
        w_even, w_odd = unpack_tile(w.reshape(N, GROUPS, 16))
        total += tl.sum(w_even * even + w_odd * odd, 2) * scales
    return tl.sum(total, 1)[None, :]
