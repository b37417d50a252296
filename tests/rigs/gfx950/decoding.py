"""Turns a line of assembly into a function that carries it out.

A decoder gets an `Instruction`, takes each modifier that it implements, and returns a step: a function of the `Waves`.
Names are matched whole and a modifier that is left over is an error, so nothing runs on a guess.
"""

import functools
from collections.abc import Callable
from typing import Any

from tests.rigs.gfx950.assembly import Instruction, Unsupported, read_instruction
from tests.rigs.gfx950.waves import Waves

Step = Callable[[Waves], Any]  # only those of control.py return anything
_DECODERS: dict[str, Callable[[Instruction], Step]] = {}


def decodes(*names: str, **rows: Any) -> Callable[[Callable[..., Step]], Callable[..., Step]]:
    """Makes a function the decoder of these instructions. For one given as `name=row`, it gets the row too."""

    def register(decoder: Callable[..., Step]) -> Callable[..., Step]:
        new = dict.fromkeys(names, decoder)
        new |= {name: lambda instruction, row=row: decoder(instruction, row) for name, row in rows.items()}
        assert not new.keys() & _DECODERS.keys()
        _DECODERS.update(new)
        return decoder

    return register


@functools.lru_cache(2**16)  # kernels have many lines in common
def decode(line: str) -> Step:
    instruction = read_instruction(line)
    try:
        if instruction.name not in _DECODERS:
            raise Unsupported(f"the instruction {instruction.name}")
        step = _DECODERS[instruction.name](instruction)
        if instruction.modifiers:
            raise Unsupported(f"the modifier {', '.join(instruction.modifiers)}")
    except Unsupported as error:
        raise Unsupported(f"the emulator does not know {error}, in `{line}`") from None
    except ValueError as error:  # from unpacking them
        raise Unsupported(f"the emulator does not know these operands, in `{line}`") from error
    return step
