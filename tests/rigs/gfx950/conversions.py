"""Vector instructions that change a number's format."""

import ml_dtypes
import numpy as np

from tests.rigs.gfx950.arithmetic import multiply_add
from tests.rigs.gfx950.assembly import Instruction, Operand, Unsupported
from tests.rigs.gfx950.decoding import Step, decodes
from tests.rigs.gfx950.sdwa import field_writer
from tests.rigs.gfx950.vector import lane_by_lane, to_pair
from tests.rigs.gfx950.waves import F16, F32, F64, I32, U8, U16, U32, Reader, Waves, reader, writer

BF16, FP8 = np.dtype(ml_dtypes.bfloat16), np.dtype(ml_dtypes.float8_e4m3fn)
# The value of each code.
FP8_VALUES = np.arange(256, dtype=U8).view(FP8).astype(F32)
FP4_VALUES = np.arange(16, dtype=U8).view(ml_dtypes.float4_e2m1fn).astype(F32)
SCALE_VALUES = np.arange(256, dtype=U8).view(ml_dtypes.float8_e8m0fnu).astype(F32)


def _to_integer(value: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Truncates and saturates. NaN gives 0."""
    return np.where(np.isnan(value), 0, value.astype(F64).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)).astype(dtype)


def _pack(low: np.ndarray, high: np.ndarray, dtype: np.dtype) -> np.ndarray:
    low, high = (value.astype(dtype).view(f"u{dtype.itemsize}").astype(U32) for value in (low, high))
    return low | high << 8 * dtype.itemsize


decodes(
    v_cvt_f32_f16=(F32, [F16], lambda a: a.astype(F32)),
    v_cvt_f32_i32=(F32, [I32], lambda a: a.astype(F32)),
    v_cvt_f32_u32=(F32, [U32], lambda a: a.astype(F32)),
    **{f"v_cvt_f32_ubyte{n}": (F32, [U32], lambda a, n=n: (a >> 8 * n & 255).astype(F32)) for n in range(4)},
    v_cvt_i32_f32=(I32, [F32], lambda a: _to_integer(a, I32)),
    v_cvt_u32_f32=(U32, [F32], lambda a: _to_integer(a, U32)),
    v_cvt_pk_bf16_f32=(U32, [F32] * 2, lambda low, high: _pack(low, high, BF16)),
    v_cvt_pk_f16_f32=(U32, [F32] * 2, lambda low, high: _pack(low, high, F16)),
    v_pack_b32_f16=(U32, [F16] * 2, lambda low, high: _pack(low, high, F16)),
)(lane_by_lane)


def _scale_reader(operand: Operand) -> Reader:
    """Only the exponent of a scale counts."""
    read = reader(operand, U32)
    return lambda waves: SCALE_VALUES[read(waves) >> 23 & 255]


@decodes(
    v_cvt_scalef32_pk_f32_fp8=(F32, FP8_VALUES),
    v_cvt_scalef32_pk_f16_fp8=(F16, FP8_VALUES),
    v_cvt_scalef32_pk_bf16_fp8=(BF16, FP8_VALUES),
    v_cvt_scalef32_pk_bf16_fp4=(BF16, FP4_VALUES),
)
def _widen_pair(instruction: Instruction, row: tuple) -> Step:
    (target, source, scale), (dtype, values) = instruction.operands, row
    read, read_scale, bits = reader(source, U32), _scale_reader(scale), len(values).bit_length() - 1
    first = 2 * bits * sum(chosen << place for place, chosen in enumerate(instruction.take("op_sel", ())))
    if first >= 32:
        raise Unsupported("this op_sel")

    def widen(waves: Waves) -> list[np.ndarray]:
        codes, scales = read(waves), read_scale(waves)
        return [values.take(codes >> shift & len(values) - 1) * scales for shift in (first, first + bits)]

    if dtype == F32:
        return to_pair(target, widen)
    write = writer(target, U32)
    return lambda waves: write(waves, _pack(*widen(waves), dtype))


@decodes("v_cvt_scalef32_pk_fp8_f32")
def _narrow_pair(instruction: Instruction) -> Step:
    target, *sources, scale = instruction.operands
    *others, half = instruction.take("op_sel", (0,))
    if any(others):
        raise Unsupported("this op_sel")
    reads, read_scale = [reader(source, F32) for source in sources], _scale_reader(scale)
    write, largest = field_writer(target, U16, f"WORD_{half}", preserve=True), float(ml_dtypes.finfo(FP8).max)

    def step(waves: Waves) -> None:
        values = [read(waves) / read_scale(waves) for read in reads]
        if waves.saturating:
            values = [np.where(np.isinf(value), value, value.clip(-largest, largest)) for value in values]
        write(waves, _pack(*values, FP8))

    return step


@decodes("v_fma_mix_f32")
def _mixed_multiply_add(instruction: Instruction) -> Step:
    """op_sel_hi says which sources are FP16."""
    target, *sources = instruction.operands
    narrow = instruction.take("op_sel_hi", (0, 0, 0))
    reads = [reader(source, F16 if half else F32) for source, half in zip(sources, narrow, strict=True)]
    write = writer(target, F32)
    return lambda waves: write(waves, multiply_add(*[read(waves) for read in reads]))
