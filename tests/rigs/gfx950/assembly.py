"""Reads the text of a kernel: its instructions, and what it expects at launch."""

import functools
import re
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

_FIRST_AGPR = 256  # accumulation registers follow the ordinary ones in one file
_SPECIAL = {"vcc": (106, 2), "vcc_lo": (106, 1), "vcc_hi": (107, 1), "m0": (124, 1)}
_SPECIAL |= {"exec": (126, 2), "exec_lo": (126, 1), "exec_hi": (127, 1)}
_TOKEN = re.compile(r"(?:\[[^\]]*\]|\([^)]*\)|[^\s,])+")  # commas and spaces in brackets do not end one


class Unsupported(Exception):
    """The code uses something that the emulator does not know."""


@dataclass(frozen=True)
class Operand:
    kind: Literal["vector", "scalar", "constant", "label", "off"]
    value: Any = None  # the first register, the number, or the label
    count: int = 1  # of registers
    modifiers: frozenset[str] = frozenset()  # of neg, abs and sext


@dataclass
class Instruction:
    name: str  # without the suffix of its encoding
    operands: list[Operand]
    modifiers: dict[str, Any]  # those that no one has taken yet

    def take(self, modifier: str, default: Any = None) -> Any:
        return self.modifiers.pop(modifier, default)


class Argument(NamedTuple):
    offset: int
    size: int
    kind: str


class Listing(NamedTuple):
    lines: list[str]  # an instruction each
    labels: dict[str, int]
    settings: dict[str, int]  # the .amdhsa_ directives
    arguments: list[Argument]


def read_listing(text: str) -> Listing:
    code, _, description = text.partition(".amdhsa_kernel")
    lines, labels = [], {}
    for line in code.splitlines():
        line = line.partition(";")[0].strip()
        if line.endswith(":"):
            labels[line[:-1]] = len(lines)
        elif line and not line.startswith("."):
            lines.append(line)
    settings = {name: int(value) for name, value in re.findall(r"\.amdhsa_(\w+) (\d+)$", description, re.MULTILINE)}
    arguments = re.findall(r"\.offset:\s+(\d+)\s+\.size:\s+(\d+)\s+\.value_kind:\s+(\w+)", description)
    return Listing(lines, labels, settings, [Argument(int(at), int(size), kind) for at, size, kind in arguments])


def read_instruction(line: str) -> Instruction:
    name, *tokens = _TOKEN.findall(line)
    operands = [operand for token in tokens if (operand := read_operand(token))]
    modifiers = dict(_modifier(token) for token in tokens if not read_operand(token))
    return Instruction(re.sub(r"_(e32|e64|dpp|sdwa)$", "", name), operands, modifiers)


@functools.cache
def read_operand(token: str) -> Operand | None:
    if re.fullmatch(r"-?(0x[0-9a-f]+|\d+)", token):
        return Operand("constant", int(token, 0))
    if re.fullmatch(r"-?\d+\.\d+", token):
        return Operand("constant", float(token))
    if match := re.fullmatch(r"([sva])(?:(\d+)|\[(\d+):(\d+)\])", token):
        file, first, last = match[1], int(match[2] or match[3]), int(match[2] or match[4])
        return Operand("scalar" if file == "s" else "vector", first + _FIRST_AGPR * (file == "a"), last - first + 1)
    if token in _SPECIAL:
        return Operand("scalar", *_SPECIAL[token])
    if token.startswith(".L"):
        return Operand("label", token)
    if token == "off":
        return Operand("off")
    for modifier, form in ("neg", r"-(.+)"), ("neg", r"neg\((.+)\)"), ("abs", r"\|(.+)\|"), ("sext", r"sext\((.+)\)"):
        if (match := re.fullmatch(form, token)) and (inner := read_operand(match[1])):
            return Operand(inner.kind, inner.value, inner.count, inner.modifiers | {modifier})
    return None


def _modifier(token: str) -> tuple[str, Any]:
    """`lds`, `offset:16`, `op_sel:[0,1]`, `dst_sel:WORD_1` or `vmcnt(2)`."""
    match = re.fullmatch(r"(\w+):(.+)", token) or re.fullmatch(r"(\w+)\((.+)\)", token)
    if not match:
        return token, True
    name, value = match.groups()
    if value.startswith("["):
        return name, tuple(map(int, value[1:-1].split(",")))
    return name, int(value, 0) if re.match(r"-?\d", value) else value
