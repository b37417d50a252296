"""Branches, barriers and waits. A step that changes which instruction comes next returns a request to the machine."""

import enum
from typing import NamedTuple

import numpy as np

from tests.rigs.gfx950.assembly import Instruction, Unsupported
from tests.rigs.gfx950.decoding import Step, decodes
from tests.rigs.gfx950.waves import EXEC, SCC, U32, U64, VCC, Waves, reader


class Stop(enum.Enum):
    BARRIER = enum.auto()
    END = enum.auto()


class Jump(NamedTuple):
    label: str
    taken: np.ndarray  # by each wave


@decodes(s_barrier=Stop.BARRIER, s_endpgm=Stop.END, s_nop=None)
def _request(_instruction: Instruction, request: Stop | None) -> Step:
    return lambda waves: request


@decodes("s_branch")
def _branch(instruction: Instruction) -> Step:
    (label,) = instruction.operands
    return lambda waves: Jump(label.value, np.True_)


@decodes(
    s_cbranch_scc0=(reader(SCC, U32), np.equal),
    s_cbranch_scc1=(reader(SCC, U32), np.not_equal),
    s_cbranch_vccz=(reader(VCC, U64), np.equal),
    s_cbranch_vccnz=(reader(VCC, U64), np.not_equal),
    s_cbranch_execz=(reader(EXEC, U64), np.equal),
    s_cbranch_execnz=(reader(EXEC, U64), np.not_equal),
)
def _conditional_branch(instruction: Instruction, row: tuple) -> Step:
    (label,), (read, compare) = instruction.operands, row
    return lambda waves: Jump(label.value, compare(read(waves)[:, 0], 0))


@decodes("s_waitcnt")
def _wait(instruction: Instruction) -> Step:
    () = instruction.operands
    instruction.take("lgkmcnt")  # what it counts is done at once
    allowed = instruction.take("vmcnt", np.inf)

    def step(waves: Waves) -> None:
        while len(waves.in_flight) > allowed:
            if load := waves.in_flight.pop(0):
                waves.lds.items(load.data.itemsize)[load.places[load.active]] = load.data[load.active]

    return step


@decodes("s_setreg_imm32_b32")
def _set_mode(instruction: Instruction) -> Step:
    (value,) = instruction.operands
    if (field := instruction.take("hwreg")) != "HW_REG_MODE, 23, 1":
        raise Unsupported(f"the hardware register {field}")

    def step(waves: Waves) -> None:
        waves.saturating = bool(value.value & 1)

    return step
