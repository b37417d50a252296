"""The state of running waves, and access to their operands.

`Waves` holds one wave from each of many workgroups, so that one NumPy call serves them all. A value is therefore an
array that broadcasts to [wave, lane]. The functions that make readers and writers settle all they can at decoding.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from tests.rigs.gfx950.assembly import Operand, Unsupported, read_operand
from tests.rigs.gfx950.memory import Lds, Memory

U8, U16, U32, U64, I16, I32, I64, F16, F32, F64 = map(np.dtype, "u1 u2 u4 u8 i2 i4 i8 f2 f4 f8".split())  # noqa: SIM905
MASK = np.dtype(bool)  # a bit for each lane, in a pair of scalar registers
LANES = np.arange(64)
VCC, M0, EXEC = map(read_operand, ("vcc", "m0", "exec"))
SCC = Operand("scalar", 128)  # the condition bit, kept as one more register
SCALAR_REGISTERS = 130


class LoadToLds(NamedTuple):
    places: np.ndarray  # [wave, lane]
    data: np.ndarray  # [wave, lane], an item of several bytes each
    active: np.ndarray


@dataclass(slots=True)
class Waves:
    memory: Memory
    lds: Lds
    workgroups: np.ndarray  # [wave, 1]: whose part of `lds` each has
    vector: np.ndarray  # [register, wave, lane]
    scalar: np.ndarray  # [wave, register]
    active: np.ndarray  # [wave, lane]: EXEC, unpacked
    all_active: bool = True
    next: int = 0  # the instruction
    saturating: bool = False  # MODE.FP16_OVFL, which conversions to FP8 follow too
    in_flight: list[LoadToLds | None] = field(default_factory=list)  # what vmcnt counts, oldest first

    def subset(self, chosen: np.ndarray) -> "Waves":
        return replace(
            self,
            workgroups=self.workgroups[chosen],
            vector=self.vector.compress(chosen, axis=1),
            scalar=self.scalar[chosen],
            active=self.active[chosen],
            in_flight=[load and LoadToLds(*(part[chosen] for part in load)) for load in self.in_flight],
        )

    def of_active(self, values: np.ndarray) -> np.ndarray:
        """Those of the active lanes, in one row."""
        if values.shape != self.active.shape:
            values = np.broadcast_to(values, self.active.shape)
        return values.ravel() if self.all_active else values[self.active]


Reader = Callable[[Waves], np.ndarray]
Writer = Callable[[Waves, np.ndarray], None]


def reader(operand: Operand, dtype: np.dtype) -> Reader:
    """Gives the operand's bits as `dtype`, perhaps as a view of the register."""
    if operand.modifiers:
        return modified(reader(replace(operand, modifiers=frozenset()), dtype), operand.modifiers, dtype)
    if operand.kind == "constant" and dtype != MASK:
        size = dtype.itemsize
        if isinstance(operand.value, float):
            constant = np.array([[operand.value]], f"f{size}").view(dtype)
        else:
            constant = np.array([[operand.value % 256**size]], f"u{size}").view(dtype)
        return lambda waves: constant

    first = _check_registers(operand, 2 if dtype == MASK or dtype.itemsize == 8 else 1)
    if dtype.itemsize == 2:
        whole = reader(operand, U32)
        return lambda waves: whole(waves).astype(U16).view(dtype)
    if operand.kind == "scalar":
        registers = np.s_[:, first : first + operand.count]
        if dtype == MASK:
            return lambda waves: np.unpackbits(waves.scalar[registers].view(U8), 1, bitorder="little").view(MASK)
        return lambda waves: waves.scalar[registers].view(dtype)
    if dtype.itemsize == 8:
        return lambda waves: (waves.vector[first + 1].astype(U64) << 32 | waves.vector[first]).view(dtype)
    return lambda waves: waves.vector[first].view(dtype)


def modified(read: Reader, modifiers: frozenset[str], dtype: np.dtype) -> Reader:
    if not modifiers:
        return read
    if dtype.kind != "f" or "sext" in modifiers:
        raise Unsupported(f"{' and '.join(sorted(modifiers))} of a {dtype} operand")
    if "abs" in modifiers:
        return modified(lambda waves: np.abs(read(waves)), modifiers - {"abs"}, dtype)
    return lambda waves: -read(waves)


def writer(operand: Operand, dtype: np.dtype) -> Writer:
    """Takes a value of `dtype`, or an integer to cut down to it. Inactive lanes keep a register and clear a mask."""
    first = _check_registers(operand, 2 if dtype == MASK or dtype.itemsize == 8 else 1)
    if dtype == MASK:
        pair = writer(operand, U64)
        return lambda waves, value: pair(waves, np.packbits(value & waves.active, 1, bitorder="little").view(U64))
    if dtype.itemsize == 2:
        whole = writer(operand, U32)
        return lambda waves, value: whole(waves, value.astype(dtype).view(U16))

    def write_scalar(waves: Waves, value: np.ndarray) -> None:
        waves.scalar[:, first : first + operand.count].view(dtype)[...] = value
        if first in (EXEC.value, EXEC.value + 1):
            waves.active = _read_exec(waves)
            waves.all_active = bool(waves.active.all())

    def write_vector(waves: Waves, value: np.ndarray, register: int = first) -> None:
        target = waves.vector[register].view(F32) if dtype == F32 else waves.vector[register]
        if waves.all_active:
            target[...] = value
        else:
            np.copyto(target, value, "unsafe", waves.active)

    def write_vector_pair(waves: Waves, value: np.ndarray) -> None:
        write_vector(waves, value)
        write_vector(waves, value >> 32, first + 1)

    if operand.kind == "scalar":
        return write_scalar
    return write_vector if operand.count == 1 else write_vector_pair


def registers_of(operand: Operand, count: int) -> slice:
    """For the instructions that take a run of registers whole."""
    first = _check_registers(operand, count)
    return slice(first, first + count)


def register(operand: Operand, index: int) -> Operand:
    """One of a run."""
    return replace(operand, value=operand.value + index, count=1)


def bytes_in(waves: Waves, registers: slice) -> np.ndarray:
    """[wave, lane, byte]"""
    return np.ascontiguousarray(waves.vector[registers].transpose(1, 2, 0)).view(U8)


def _check_registers(operand: Operand, count: int) -> int:
    if operand.kind not in ("vector", "scalar") or operand.count != count or operand.modifiers:
        raise Unsupported(f"{operand} in place of {count} plain registers")
    return operand.value


_read_exec = reader(EXEC, MASK)
