"""Moves between the lanes of a wave."""

import numpy as np

from tests.rigs.gfx950.assembly import Instruction
from tests.rigs.gfx950.decoding import Step, decodes
from tests.rigs.gfx950.waves import LANES, U32, Reader, Waves, Writer, reader, registers_of, writer

_ROW_START, _IN_ROW = LANES & 48, LANES & 15
# The lane that each lane reads under a DPP control, or -1 for none.
_DPP_SOURCES = {
    "quad_perm": lambda order: LANES & 60 | np.array(order)[LANES & 3],
    "row_shr": lambda count: np.where(count <= _IN_ROW, LANES - count, -1),
    "row_ror": lambda count: _ROW_START | (_IN_ROW - count) & 15,
    "row_bcast": lambda lane: {15: _ROW_START - 1, 31: np.where(LANES >= 32, 31, -1)}[lane],
    "row_half_mirror": lambda _: LANES ^ 7,
}


def with_dpp(instruction: Instruction, read: Reader, write: Writer, dtype: np.dtype) -> tuple[Reader, Writer]:
    """Under a DPP control, the first source comes from another lane, and some lanes keep their old result."""
    control = next((name for name in _DPP_SOURCES if name in instruction.modifiers), None)
    if control is None:
        return read, write
    sources = _DPP_SOURCES[control](instruction.take(control))
    rows, banks = instruction.take("row_mask"), instruction.take("bank_mask")
    enabled = (rows >> LANES // 16 & banks >> _IN_ROW // 4 & 1).astype(bool)
    missing_is_zero, read_old = instruction.take("bound_ctrl"), reader(instruction.operands[0], dtype)
    exists = sources >= 0

    def found(waves: Waves) -> np.ndarray:
        return exists if waves.all_active else exists & waves.active[:, sources]

    def write_enabled(waves: Waves, value: np.ndarray) -> None:
        written = enabled if missing_is_zero else enabled & found(waves)
        write(waves, np.where(written, value, read_old(waves)))

    return lambda waves: np.where(found(waves), read(waves).take(sources, axis=1), 0), write_enabled


@decodes("v_readfirstlane_b32")
def _read_first_lane(instruction: Instruction) -> Step:
    target, source = instruction.operands
    read, write = reader(source, U32), writer(target, U32)

    def step(waves: Waves) -> None:
        values = read(waves)
        write(waves, values[:, :1] if waves.all_active else _from_lanes(values, waves.active.argmax(axis=1)[:, None]))

    return step


@decodes("v_readlane_b32")
def _read_lane(instruction: Instruction) -> Step:
    target, source, lane = instruction.operands
    read, read_lane, write = reader(source, U32), reader(lane, U32), writer(target, U32)
    return lambda waves: write(waves, _from_lanes(read(waves), read_lane(waves) & 63))


@decodes("v_writelane_b32")
def _write_lane(instruction: Instruction) -> Step:
    """Whether the lane is active or not."""
    target, source, lane = instruction.operands
    registers, read, read_lane = registers_of(target, 1), reader(source, U32), reader(lane, U32)
    return lambda waves: np.copyto(waves.vector[registers], read(waves), where=read_lane(waves) & 63 == LANES)


@decodes(v_permlane16_swap_b32=16, v_permlane32_swap_b32=32)
def _swap_rows(instruction: Instruction, width: int) -> Step:
    """The odd rows of the first register change places with the even rows of the second."""
    read_first, read_second = (reader(operand, U32) for operand in instruction.operands)
    write_first, write_second = (writer(operand, U32) for operand in instruction.operands)
    odd, partners = LANES & width != 0, LANES ^ width

    def step(waves: Waves) -> None:
        first, second = read_first(waves), read_second(waves)
        first, second = np.where(odd, second[:, partners], first), np.where(odd, second, first[:, partners])
        write_first(waves, first)
        write_second(waves, second)

    return step


@decodes("ds_bpermute_b32")
def _gather_lanes(instruction: Instruction) -> Step:
    (target, address, source), offset = instruction.operands, instruction.take("offset", 0)
    read_address, read, write = reader(address, U32), reader(source, U32), writer(target, U32)
    return lambda waves: write(waves, _from_lanes(read(waves) * waves.active, (read_address(waves) + offset) >> 2 & 63))


def _from_lanes(values: np.ndarray, lanes: np.ndarray) -> np.ndarray:
    return values[np.arange(len(values))[:, None], lanes]
