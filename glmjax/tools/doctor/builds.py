"""Builds launches for their architecture, and reads from each binary whether it suits that GPU."""

import re
import subprocess
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import triton
from triton.compiler import CompiledKernel

from glmjax.engine.sizing import StepShape
from glmjax.io.progress import item_progress
from pallas_kernels.launcher import compiler
from pallas_kernels.launcher.spec import Launch, Specialization


class Products(NamedTuple):
    fp8_product: str  # patterns for the instructions that multiply FP8, and blocks under their own scales
    scaled_product: str | None
    may_spill: bool = False  # where tiles were chosen by timing them, some of the fastest do
    fp8_dot: str = r"tt\.dot .*xf8E4M3"  # the products that must use an FP8 instruction


TARGETS = {
    "gfx950": Products(r"f8f6f4|fp8_fp8", r"v_mfma_scale"),
    "gfx942": Products(r"fp8_fp8", None),
    # Hopper's takes neither slices nor fewer than 16 tokens. Those tiles meet as FP16, which holds every FP8 value.
    "sm_90": Products(r"e4m3", None, may_spill=True, fp8_dot=r"tt\.dot .*\* tensor<\d+x\d\d+xf8E4M3"),
}


@dataclass(frozen=True)
class Build:
    specialization: Specialization
    tokens: range  # from the smallest step that launches it to the largest
    problems: tuple[str, ...]
    matrix_instructions: tuple[str, ...] = ()
    registers: int = 0
    spills: int = 0  # registers
    shared_bytes: int = 0

    @property
    def name(self) -> str:
        return self.specialization.kernel.__name__


def build_all(launches: Iterable[tuple[StepShape, Launch]]) -> list[Build]:
    """One for each distinct binary, by kernel and size of step."""
    steps: dict[Specialization, list[int]] = {}
    for shape, launch in launches:
        compiler.start_build(launch.specialization)
        steps.setdefault(launch.specialization, []).append(shape.tokens)
    builds = []
    with item_progress("Building", len(steps)) as advance:
        for specialization, tokens in steps.items():
            builds.append(_inspect(specialization, range(min(tokens), max(tokens) + 1)))
            advance(1)
    return sorted(builds, key=lambda build: (build.name, build.tokens.start, build.tokens.stop))


def _inspect(specialization: Specialization, tokens: range) -> Build:
    try:
        binary = compiler.build(specialization)
    except OSError:  # the machine's fault, not the kernel's
        raise
    except Exception as error:  # Triton's passes raise all kinds
        return Build(specialization, tokens, (f"does not build: {cause_of(error)}",))

    target, shared = TARGETS[specialization.architecture.name], binary.metadata.shared
    instructions, registers, spills = _read_amd(binary) if "amdgcn" in binary.asm else _read_nvidia(binary)
    problems = ["spills"] * (spills > 0 and not target.may_spill)
    if shared > (room := specialization.architecture.shared_bytes):
        problems.append(f"exceeds the {room // 1024} KiB of LDS")
    # Where it finds no instruction for a product, Triton widens the operands and says nothing. Gluon never does.
    source, used = binary.asm.get("ttir", ""), " ".join(instructions)
    if re.search(target.fp8_dot, source) and not re.search(target.fp8_product, used):
        problems.append("multiplies FP8 without an FP8 instruction")
    narrow_and_scaled = re.search(r"tt\.dot_scaled .*lhs = e\dm\d rhs = e\dm\d", source)
    if target.scaled_product and narrow_and_scaled and not re.search(target.scaled_product, used):
        problems.append("multiplies scaled blocks without a scaled instruction")
    return Build(specialization, tokens, tuple(problems), tuple(sorted(set(instructions))), registers, spills, shared)


def cause_of(error: BaseException) -> str:
    """Triton ends a message with its cause, but follows the assembler's complaints with a command line."""
    while error.__cause__ is not None:
        error = error.__cause__
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return next((line for line in lines if re.match(r"ptxas\b.*\b(error|fatal) *:", line)), lines[-1])


def _read_amd(binary: CompiledKernel) -> tuple[list[str], int, int]:
    assembly = binary.asm["amdgcn"]
    registers, spills = (_number(rf"\.{name}:\s+(\d+)", assembly) for name in ("vgpr_count", "vgpr_spill_count"))
    return re.findall(r"^\s+(v_mfma\w+)", assembly, re.MULTILINE), registers, spills


def _read_nvidia(binary: CompiledKernel) -> tuple[list[str], int, int]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    products = re.findall(r"\b(wgmma|mma)\.[\w.]*?(m\d+n\d+k\d+)[\w.]*?\.(e4m3|bf16|f16|tf32)", binary.asm["ptx"])
    return [".".join(parts) for parts in products], _number(r"REG:(\d+)", usage), _number(r"STACK:(\d+)", usage) // 4


def _number(pattern: str, text: str) -> int:
    (found,) = re.findall(pattern, text)
    return int(found)
