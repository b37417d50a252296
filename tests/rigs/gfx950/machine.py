"""Launches a kernel: sets its waves up as the hardware would, and takes them from barrier to barrier."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np

from tests.rigs.gfx950 import conversions, lanes, matrix, scalar, transfers, vector  # noqa: F401 (their decoders)
from tests.rigs.gfx950.assembly import Unsupported, read_listing
from tests.rigs.gfx950.control import Stop
from tests.rigs.gfx950.decoding import decode
from tests.rigs.gfx950.memory import POISON, Fault, Lds, Memory
from tests.rigs.gfx950.waves import LANES, SCALAR_REGISTERS, U8, U32, Waves

_WORKGROUPS_AT_ONCE = 128
_POISONED_WORD = POISON * 0x01010101
_ASSUMED_SETTINGS = {
    "enable_private_segment": 0,  # no spills to memory
    "float_denorm_mode_32": 3,  # subnormals are kept
    "float_denorm_mode_16_64": 3,
    "float_round_mode_32": 0,  # to nearest
    "float_round_mode_16_64": 0,
    "fp16_overflow": 0,
    "user_sgpr_kernarg_preload_offset": 0,
}


class Kernel:
    """Decodes every instruction, so one that is not known is an error even where no wave would reach it."""

    def __init__(self, assembly: str, warps: int, lds_bytes: int) -> None:
        self._lines, self._labels, self._settings, self._arguments = read_listing(assembly)
        for name, assumed in _ASSUMED_SETTINGS.items():
            if self._settings[name] != assumed:
                raise Unsupported(f"the emulator does not know .amdhsa_{name} {self._settings[name]}")
        self._steps = [decode(line) for line in self._lines]
        self._warps, self._lds_bytes = warps, lds_bytes + self._settings["group_segment_fixed_size"]

    def launch(self, grid: tuple[int, int, int], arguments: Sequence[np.ndarray | int]) -> None:
        """Arrays are read and written in place."""
        memory = Memory()
        user_registers = self._user_registers(memory, self._argument_segment(memory, grid, arguments))
        ids = np.indices(grid[::-1]).reshape(3, -1)[::-1].T
        ids = ids[:, [bool(self._settings[f"system_sgpr_workgroup_id_{axis}"]) for axis in "xyz"]]
        registers = np.concatenate([np.tile(user_registers, (len(ids), 1)), ids], axis=1)
        with np.errstate(all="ignore"):
            for first in range(0, len(registers), _WORKGROUPS_AT_ONCE):
                running = list(self._start(memory, registers[first : first + _WORKGROUPS_AT_ONCE]))
                while running:
                    running = [waiting for waves in running for waiting in self._run_to_barrier(waves)]

    def _argument_segment(
        self, memory: Memory, grid: tuple[int, int, int], arguments: Sequence[np.ndarray | int]
    ) -> np.ndarray:
        # The runtime pads it, and the compiler widens loads on the strength of that.
        segment = np.full(-(-self._settings["kernarg_size"] // 64) * 64, POISON, U8)
        values = [
            memory.place(f"argument {number}", value) if isinstance(value, np.ndarray) else value
            for number, value in enumerate(arguments)
        ]
        values += [0, 0]  # Triton's two scratch buffers, which no kernel of ours has
        given = [argument for argument in self._arguments if not argument.kind.startswith("hidden_")]
        counts = {f"hidden_block_count_{axis}": count for axis, count in zip("xyz", grid, strict=True)}
        hidden = [(argument, counts[argument.kind]) for argument in self._arguments if argument.kind in counts]
        for (offset, size, _), value in [*zip(given, values, strict=True), *hidden]:
            segment[offset : offset + size] = list(value.to_bytes(size, "little", signed=True))
        return segment

    def _user_registers(self, memory: Memory, segment: np.ndarray) -> np.ndarray:
        """Of the pointers that a kernel can ask for, only that to its arguments leads anywhere."""
        address = memory.place("the argument segment", segment)
        pointers = {"dispatch_ptr": -1, "queue_ptr": -1, "kernarg_segment_ptr": address, "dispatch_id": -1}
        wanted = np.array([value for name, value in pointers.items() if self._settings[f"user_sgpr_{name}"]], np.int64)
        preloaded = segment.view(U32)[: self._settings["user_sgpr_kernarg_preload_length"]]
        registers = np.concatenate([wanted.view(U32), preloaded])
        if len(registers) != self._settings["user_sgpr_count"]:
            raise Unsupported("the emulator does not know all of the kernel's user SGPRs")
        return registers

    def _start(self, memory: Memory, first_registers: np.ndarray) -> Iterator[Waves]:
        count = len(first_registers)
        lds, workgroups = Lds(count, self._lds_bytes), np.arange(count)[:, None]
        agprs = self._settings["next_free_vgpr"] - self._settings["accum_offset"]
        vector_count = 256 + agprs if agprs > 0 else self._settings["accum_offset"]
        for turn in range(self._warps):
            vectors = np.full((vector_count, count, 64), _POISONED_WORD, U32)
            # Odd workgroups run their waves in the opposite order, since a race may show in only one.
            vectors[0] = 64 * np.where(workgroups % 2, self._warps - 1 - turn, turn) + LANES
            scalars = np.full((count, SCALAR_REGISTERS), _POISONED_WORD, U32)  # which is right for EXEC
            scalars[:, : first_registers.shape[1]] = first_registers
            yield Waves(memory, lds, workgroups, vectors, scalars, np.ones((count, 64), bool))

    def _run_to_barrier(self, waves: Waves) -> Iterator[Waves]:
        """Gives those that wait at one. Waves that part at a branch stay apart."""
        steps, runnable = self._steps, [waves]
        while runnable:
            waves = runnable.pop()
            at = waves.next
            try:
                while (request := steps[at](waves)) is None:
                    at += 1
            except Fault as fault:
                raise Fault(f"{fault}, in `{self._lines[at]}`") from None
            waves.next = at + 1
            if request is Stop.BARRIER:
                yield waves
            elif request is not Stop.END:
                if request.taken.any():
                    if not request.taken.all():
                        runnable.append(waves.subset(~request.taken))
                        waves = waves.subset(request.taken)
                    waves.next = self._labels[request.label]
                runnable.append(waves)


load_kernel = functools.cache(Kernel)
