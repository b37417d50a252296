"""`glmjax doctor`: checks this machine. Each check runs in a process of its own, and a failure stops no other."""

import dataclasses
from collections import Counter
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from glmjax.engine.options import EngineOptions
from glmjax.engine.setup import Setup
from glmjax.errors import InputError
from glmjax.loading import platform
from glmjax.loading.choices import choose_sharding
from glmjax.machine import command_buffers, installation, probing
from glmjax.model.parts.runtime import Runtime
from glmjax.parallel.sharding import Sharding
from glmjax.tools.doctor.collectives import COLLECTIVES, SIZES
from glmjax.tools.doctor.comparison import Finding

Tell = Callable[[str], None]  # takes each line of the account
COLLECTIVE_SECONDS, MODEL_SECONDS = 300, 3600
_MARGIN = 20


def check_machine(options: EngineOptions, tell: Tell, *, with_times: bool = False) -> bool:
    """Returns whether everything passed."""
    if options.kernels == "xla" or options.dtype == "float32":
        raise InputError(
            "doctor checks the kernels against their references, and the xla kernels and float32 are those references"
        )
    platform.start_jax(options.gpu_memory_utilization)
    if jax.default_backend() != "gpu" and options.kernels == "auto":
        raise InputError(
            "JAX sees no GPU: one needs glmjax's rocm or cuda extra, and its driver. Without one, "
            "--target builds the kernels, and --kernels triton runs them in Triton's interpreter"
        )
    declared, devices = Setup(options).declared, jax.local_devices()
    for name, version in installation.versions().items():
        tell(labelled(name, version))
    for kind, count in Counter(device.device_kind for device in devices).items():
        tell(labelled("devices", f"{count} x {kind}"))

    sharding, runtime = choose_sharding(options), declared.runtime
    used = sharding.device_count if 1 < sharding.device_count <= len(devices) else len(devices)
    passed = {"collectives": all([_check_collectives(groups, tell) for groups in device_groups(sharding, used)])}  # noqa: C419
    passed["command buffers"] = buffers = _check_command_buffers(runtime, used, tell)
    subject = f"{options.shape or options.model}, {len(declared.config.layers)} layers"
    tell(f"\n{subject} on {runtime.backend.architecture}: each kernel against its reference")
    if runtime.backend.kernels == "pallas":
        tell("Only the indexer, its logits and the experts have Pallas kernels: the rest meet themselves.")
    passed["kernels"] = _check_kernels({"options": dataclasses.asdict(options), "command_buffers": buffers}, tell)
    if with_times:
        passed["step times"] = _time_steps(options, tell)
    failed = [name for name, each in passed.items() if not each]
    tell(f"\nFAILED: {', '.join(failed)}." if failed else "\nEverything passes.")
    return not failed


def labelled(name: str, text: str) -> str:
    return f"{name + ' ':{_MARGIN}}" + text.replace("\n", "\n" + " " * _MARGIN)


def device_groups(sharding: Sharding, devices: int) -> list[list[list[int]]]:
    """Each way in which the sharding's collectives divide the devices into groups. All of them together come first."""
    ways = [np.arange(devices).reshape(1, -1)]
    if sharding.device_count == devices:
        names, grid = list(sharding.mesh), np.arange(devices).reshape(tuple(sharding.mesh.values()))
        for split in sharding.splits.values():
            last = np.moveaxis(grid, [names.index(name) for name in split], range(-len(split), 0))
            ways.append(last.reshape(-1, int(np.prod([sharding.mesh[name] for name in split]))))
    distinct = {frozenset(map(frozenset, way)): way.tolist() for way in reversed(ways) if way.shape[1] > 1}
    return sorted(distinct.values(), key=len)


def _check_collectives(groups: list[list[int]], tell: Tell) -> bool:
    sizes = [f"{size >> 20} MiB" if size >> 20 else f"{size >> 10} KiB" for size in SIZES]
    tell(f"\nCollectives among devices {' and '.join(map(str, groups))}, in microseconds")
    tell(labelled("", "".join(f"{size:>10}" for size in sizes)))
    passed = True
    for name in COLLECTIVES:
        times: list[float | None] = []
        arguments = {"name": name, "groups": groups, "command_buffers": False}
        failure = probing.run("collective", arguments, times.append, COLLECTIVE_SECONDS, **probing.SMALL)
        tell(labelled(name, "".join(f"{'wrong':>10}" if each is None else f"{each * 1e6:10.1f}" for each in times)))
        if wrong := [size for size, each in zip(sizes, times, strict=False) if each is None]:
            tell(labelled("", f"FAILED: the {name} gives wrong results at {', '.join(wrong)}"))
        if failure:
            tell(labelled("", f"FAILED: the {name} of {sizes[min(len(times), len(sizes) - 1)]} {failure}"))
        passed &= not wrong and not failure
    if not passed:
        tell(
            "Run again with NCCL_DEBUG=INFO for the library's account. "
            "A container needs all of the GPUs, and the host's shared memory (--ipc=host)."
        )
    return passed


def _check_command_buffers(runtime: Runtime, devices: int, tell: Tell) -> bool:
    passed, account = command_buffers.probe(command_buffers.Setting.of(runtime, devices))
    remedy = f"Turn them off with XLA_FLAGS=--{command_buffers.FLAG}="
    if account.startswith("even without"):
        remedy = "Mend the other failures first, or report this."
    elif runtime.backend.architecture.vendor == "amd":
        remedy = "They stay off unless XLA_FLAGS sets them, which costs only speed. Try again after an upgrade."
    tell("\n" + labelled("command buffers", account if passed else f"FAILED: {account}\n{remedy}"))
    return passed


def _check_kernels(arguments: dict[str, Any], tell: Tell) -> bool:
    findings: list[Finding] = []
    if failure := probing.run("kernels", arguments, lambda each: findings.append(Finding(*each)), MODEL_SECONDS):
        tell(f"FAILED: the check {failure}")
        if "RESOURCE_EXHAUSTED" in failure:
            tell("The references take more memory than serving does: check a --shape with fewer --layers.")
        return False
    tell(f"{'worst error':>11}{'limit':>8}{'at rows':>11}  operation")
    for finding in findings:
        verdict = "" if finding.passed else "  FAILED"
        tell(f"{finding.error:11.4f}{finding.limit:8.2f}{finding.rows:11}  {finding.operation}{verdict}")
    if not (passed := all(finding.passed for finding in findings)):
        tell("Do not trust this model's output on these kernels. Use --kernels xla, and send us a --report.")
    return passed


def _time_steps(options: EngineOptions, tell: Tell) -> bool:
    runs = {"Steps with command buffers off": (False, False), "Steps with command buffers on": (True, False)}
    if jax.default_backend() == "gpu":
        runs["Kernels, with command buffers off"] = False, True
    passed = True
    for title, (on, by_kernel) in runs.items():
        tell(f"\n{title}: random weights, {options.drafts} drafts")
        arguments = {"options": dataclasses.asdict(options), "command_buffers": on, "by_kernel": by_kernel}
        if failure := probing.run("steps", arguments, tell, MODEL_SECONDS):
            tell(f"FAILED: the run {failure}")
            passed = False
    return passed
