"""Sub-dword addressing: sources and results that are a byte or a half of their register."""

from dataclasses import replace

import numpy as np

from tests.rigs.gfx950.assembly import Instruction, Operand, Unsupported
from tests.rigs.gfx950.waves import U32, Reader, Waves, Writer, modified, reader, writer

# The first bit and the bytes.
_FIELDS = {**{f"BYTE_{n}": (8 * n, 1) for n in range(4)}, "WORD_0": (0, 2), "WORD_1": (16, 2), "DWORD": (0, 4)}


def source_reader(instruction: Instruction, number: int, operand: Operand, dtype: np.dtype) -> Reader:
    field = instruction.take(f"src{number}_sel")
    if field is None:
        return reader(operand, dtype)
    if isinstance(operand.value, float) and dtype.itemsize == 2:
        raise Unsupported("a part of a 16-bit float constant")
    (shift, size), whole = _FIELDS[field], reader(replace(operand, modifiers=frozenset()), U32)
    part, bits = np.dtype(f"{'i' if 'sext' in operand.modifiers else 'u'}{size}"), np.dtype(f"u{dtype.itemsize}")

    def read(waves: Waves) -> np.ndarray:
        return (whole(waves) >> shift).astype(part).astype(bits).view(dtype)

    return modified(read, operand.modifiers - {"sext"}, dtype)


def target_writer(instruction: Instruction, dtype: np.dtype) -> Writer:
    target = instruction.operands[0]
    field, rest = instruction.take("dst_sel", "DWORD"), instruction.take("dst_unused")
    if field == "DWORD":
        return writer(target, dtype)
    if rest != "UNUSED_PAD":
        raise Unsupported(f"the modifier dst_unused:{rest}")
    return field_writer(target, dtype, field, preserve=False)


def field_writer(target: Operand, dtype: np.dtype, field: str, preserve: bool) -> Writer:
    (shift, size), read, write = _FIELDS[field], reader(target, U32), writer(target, U32)
    mask, bits = np.uint32(256**size - 1 << shift), np.dtype(f"u{dtype.itemsize}")

    def write_field(waves: Waves, value: np.ndarray) -> None:
        placed = value.astype(dtype).view(bits).astype(U32) << shift & mask
        write(waves, placed | read(waves) & ~mask if preserve else placed)

    return write_field
