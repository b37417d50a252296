"""The scalar ALU. A row gives the type of the result, those of the sources, and the operation."""

from collections.abc import Callable

import numpy as np

from tests.rigs.gfx950.arithmetic import (
    RELATIONS,
    bit_field,
    multiply_high,
    reverse_bits,
    shift_left,
    shift_right,
    unchanged,
)
from tests.rigs.gfx950.assembly import Instruction, Operand
from tests.rigs.gfx950.decoding import Step, decodes
from tests.rigs.gfx950.waves import EXEC, I16, I32, I64, SCC, U16, U32, U64, Waves, reader, writer

_read_scc, _write_scc = reader(SCC, U32), writer(SCC, U32)
_RELATIONS = RELATIONS | {"lg": np.not_equal}
_LOGIC = {
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "andn2": lambda a, b: a & ~b,
    "orn2": lambda a, b: a | ~b,
}


def _sources(operands: list[Operand], types: list[np.dtype]) -> Callable[[Waves], list[np.ndarray]]:
    reads = [reader(*each) for each in zip(operands, types, strict=True)]
    return lambda waves: [read(waves) for read in reads]


@decodes(
    s_mov_b32=(U32, [U32], unchanged),
    s_mov_b64=(U64, [U64], unchanged),
    s_movk_i32=(I32, [I16], unchanged),
    s_sext_i32_i8=(I32, [I32], lambda a: a.astype("i1")),
    s_sext_i32_i16=(I32, [I16], unchanged),
    s_brev_b32=(U32, [U32], reverse_bits),
    s_mul_i32=(I32, [I32, I32], np.multiply),
    s_mul_hi_i32=(I32, [I32, I32], multiply_high),
    s_mul_hi_u32=(U32, [U32, U32], multiply_high),
)
def _keeping_scc(instruction: Instruction, row: tuple) -> Step:
    (target, *sources), (result, types, operation) = instruction.operands, row
    read, write = _sources(sources, types), writer(target, result)
    return lambda waves: write(waves, operation(*read(waves)))


@decodes(
    **{f"s_{name}_b32": (U32, [U32, U32], operation) for name, operation in _LOGIC.items()},
    **{f"s_{name}_b64": (U64, [U64, U64], operation) for name, operation in _LOGIC.items()},
    s_not_b32=(U32, [U32], np.invert),
    s_abs_i32=(I32, [I32], np.abs),
    s_lshl_b32=(U32, [U32, U32], shift_left),
    s_lshl_b64=(U64, [U64, U32], shift_left),
    s_lshr_b32=(U32, [U32, U32], shift_right),
    s_lshr_b64=(U64, [U64, U32], shift_right),
    s_ashr_i32=(I32, [I32, U32], shift_right),
    s_ashr_i64=(I64, [I64, U32], shift_right),
    s_bfe_u32=(U32, [U32, U32], lambda a, field: bit_field(a, field & 31, field >> 16 & 127)),
    s_bfe_i32=(I32, [I32, U32], lambda a, field: bit_field(a, field & 31, field >> 16 & 127)),
)
def _scc_if_not_zero(instruction: Instruction, row: tuple) -> Step:
    (target, *sources), (result, types, operation) = instruction.operands, row
    read, write = _sources(sources, types), writer(target, result)

    def step(waves: Waves) -> None:
        value = operation(*read(waves))
        write(waves, value)
        _write_scc(waves, value != 0)

    return step


@decodes(
    s_add_i32=(I32, lambda a, b, _: a + b),
    s_sub_i32=(I32, lambda a, b, _: a - b),
    s_add_u32=(U32, lambda a, b, _: a + b),
    s_sub_u32=(U32, lambda a, b, _: a - b),
    s_addc_u32=(U32, lambda a, b, carry: a + b + carry),
    s_subb_u32=(U32, lambda a, b, borrow: a - b - borrow),
    **{f"s_lshl{n}_add_u32": (U32, lambda a, b, _, n=n: (a << n) + b) for n in (1, 2, 3, 4)},
)
def _scc_on_overflow(instruction: Instruction, row: tuple) -> Step:
    (target, first, second), (dtype, operation) = instruction.operands, row
    a, b, write = reader(first, dtype), reader(second, dtype), writer(target, dtype)

    def step(waves: Waves) -> None:
        exact = operation(a(waves).astype(I64), b(waves), _read_scc(waves))
        write(waves, exact)
        _write_scc(waves, exact != exact.astype(dtype))

    return step


@decodes("s_addk_i32")
def _add_short_constant(instruction: Instruction) -> Step:
    instruction.operands.insert(0, instruction.operands[0])
    return _scc_on_overflow(instruction, (I32, lambda a, b, _: a + b.astype(I16)))


@decodes(
    s_mulk_i32=(I32, [I32, I16], np.multiply),
    s_bitset1_b32=(U32, [U32, U32], lambda a, bit: a | 1 << (bit & 31)),
)
def _in_place(instruction: Instruction, row: tuple) -> Step:
    instruction.operands.insert(0, instruction.operands[0])
    return _keeping_scc(instruction, row)


@decodes(
    s_min_i32=(I32, np.less),
    s_max_i32=(I32, np.greater),
    s_min_u32=(U32, np.less),
)
def _scc_if_first_wins(instruction: Instruction, row: tuple) -> Step:
    (target, *sources), (dtype, wins) = instruction.operands, row
    read, write = _sources(sources, [dtype, dtype]), writer(target, dtype)

    def step(waves: Waves) -> None:
        a, b = read(waves)
        _write_scc(waves, first := wins(a, b))
        write(waves, np.where(first, a, b))

    return step


@decodes(
    **{f"s_cmp_{name}_i32": ([I32, I32], relation) for name, relation in _RELATIONS.items()},
    **{f"s_cmp_{name}_u32": ([U32, U32], relation) for name, relation in _RELATIONS.items()},
    **{f"s_cmpk_{name}_i32": ([I32, I16], relation) for name, relation in _RELATIONS.items()},
    **{f"s_cmpk_{name}_u32": ([U32, U16], relation) for name, relation in _RELATIONS.items()},
    s_cmp_eq_u64=([U64, U64], np.equal),
    s_cmp_lg_u64=([U64, U64], np.not_equal),
    s_bitcmp0_b32=([U32, U32], lambda a, bit: shift_right(a, bit) & 1 == 0),
    s_bitcmp1_b32=([U32, U32], lambda a, bit: shift_right(a, bit) & 1 == 1),
)
def _compare(instruction: Instruction, row: tuple) -> Step:
    types, relation = row
    read = _sources(instruction.operands, types)
    return lambda waves: _write_scc(waves, relation(*read(waves)))


@decodes(s_cselect_b32=U32, s_cselect_b64=U64)
def _select(instruction: Instruction, dtype: np.dtype) -> Step:
    instruction.operands.insert(1, SCC)
    return _keeping_scc(instruction, (dtype, [U32, dtype, dtype], np.where))


@decodes(**{f"s_{name}_saveexec_b64": operation for name, operation in _LOGIC.items()})
def _save_exec(instruction: Instruction, operation: Callable[..., np.ndarray]) -> Step:
    target, source = instruction.operands
    read, save, write_exec = _sources([source, EXEC], [U64, U64]), writer(target, U64), writer(EXEC, U64)

    def step(waves: Waves) -> None:
        mask, before = read(waves)
        after = operation(mask, before)
        save(waves, before)
        write_exec(waves, after)
        _write_scc(waves, after != 0)

    return step
