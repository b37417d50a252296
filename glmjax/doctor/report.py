"""The two examinations, as the command prints them. Each returns whether everything passed."""

from collections import Counter

import jax

from glmjax import compiling, platform
from glmjax.doctor import builds, probes, programs
from glmjax.doctor.trial import check_kernels
from glmjax.engine.options import EngineOptions
from glmjax.engine.setup import Setup
from glmjax.errors import InputError
from glmjax.model.decoder import Decoder
from pallas_kernels.launcher.compiler import quietly

_NO_KERNELS = "doctor checks the kernels against their references, and the xla kernels and float32 are those references"


def check_builds(options: EngineOptions, target: str) -> bool:
    if target not in builds.TARGETS:
        raise InputError(f"--target cannot be {target!r}; the choices are {', '.join(builds.TARGETS)}")
    jax.config.update("jax_platforms", "cpu")  # leave any GPU to its work
    model, sizes = programs.declare_for(options, target)
    if model.runtime.backend.kernels != "triton":
        raise InputError("--target builds the triton kernels, which these options do not use")
    shapes = sizes.step_shapes()
    print(f"{_subject(options, model)}: {len(shapes)} step shapes for {target}", flush=True)
    with quietly():
        built = builds.build_all(programs.step_launches(model, sizes, shapes))

    print(f"{'kernel':22}{'tokens':>11}{'registers':>11}{'spills':>8}{'LDS, KiB':>10}  matrix instructions")
    for build in built:
        tokens = "-".join(map(str, dict.fromkeys([build.tokens[0], build.tokens[-1]])))
        print(
            f"{build.name.removesuffix('_kernel'):22}{tokens:>11}{build.registers:11}{build.spills:8}"
            f"{build.shared_bytes / 1024:10.1f}  {' '.join(build.matrix_instructions) or '-'}"
        )
        if build.problems:
            print(f"  FAILED: {'; '.join(build.problems)}")
    failed = sum(bool(build.problems) for build in built)
    if failed:
        print(f"{failed} of {len(built)} builds FAILED. --tile-table gives a kernel other tiles.")
    else:
        print(f"All {len(built)} builds pass. They were built for {target}, not run.")
    return not failed


def check_machine(options: EngineOptions) -> bool:
    if options.kernels == "xla" or options.dtype == "float32":
        raise InputError(_NO_KERNELS)
    platform.start_jax(options.gpu_memory_utilization)
    if jax.default_backend() != "gpu" and options.kernels == "auto":
        raise InputError(
            "JAX sees no GPU: one needs glmjax's rocm or cuda extra, and its driver. Without one, "
            "--target builds the kernels, and --kernels triton runs them in Triton's interpreter"
        )
    for name, version in compiling.versions().items():
        print(f"{name:20}{version}")
    devices = jax.local_devices()
    for kind, count in Counter(device.device_kind for device in devices).items():
        print(f"{'devices':20}{count} x {kind}", flush=True)

    setup = Setup(options)  # the probes come before the weights, which may leave them no memory
    passed = _print_outcome("collectives", probes.probe_collectives(len(devices)))
    architecture = setup.declared.runtime.backend.architecture
    passed &= _print_outcome("command buffers", probes.probe_command_buffers(architecture, len(devices)))

    print(f"\n{_subject(options, setup.declared)} on {architecture}: each kernel against its reference", flush=True)
    if setup.declared.runtime.backend.pallas:
        print("Only the indexer, its logits and the experts have Pallas kernels: the rest meet themselves.")
    try:
        findings = check_kernels(setup)
    except jax.errors.JaxRuntimeError as error:
        print(f"FAILED: {error}")
        if "RESOURCE_EXHAUSTED" in str(error):
            print("The references take more memory than serving does: check a --shape with fewer --layers.")
        return False
    print(f"{'worst error':>11}{'limit':>8}{'at rows':>11}  operation")
    for finding in findings:
        verdict = "" if finding.passed else "  FAILED"
        print(f"{finding.error:11.4f}{finding.limit:8.2f}{finding.rows:11}  {finding.operation}{verdict}")
    if not all(finding.passed for finding in findings):
        print("Do not trust this model's output on these kernels. Use --kernels xla, and report the lines above.")
        return False
    print("Everything passes." if passed else "The kernels pass, but a probe FAILED.")
    return passed


def _subject(options: EngineOptions, model: Decoder) -> str:
    return f"{options.shape or options.model}, {len(model.config.layers)} layers"


def _print_outcome(name: str, outcome: probes.Outcome) -> bool:
    report = outcome.report.replace("\n", "\n" + " " * 20)
    print(f"{name:20}{'' if outcome.passed else 'FAILED: '}{report}", flush=True)
    return outcome.passed
