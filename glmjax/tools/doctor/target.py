"""`glmjax doctor --target`: builds every launch for a GPU that need not be here, and prints what each binary holds."""

from glmjax.engine.options import EngineOptions
from glmjax.errors import InputError
from glmjax.machine import plugins
from glmjax.tools.doctor import builds, programs
from pallas_kernels.launcher.compiler import quietly


def check_builds(options: EngineOptions, target: str) -> bool:
    if target not in builds.TARGETS:
        raise InputError(f"--target cannot be {target!r}; the choices are {', '.join(builds.TARGETS)}")
    plugins.start_on_cpu()
    model, sizes = programs.declare_for(options, target)
    if model.runtime.backend.kernels != "triton":
        raise InputError("--target builds the triton kernels, which these options do not use")
    shapes = sizes.step_shapes()
    subject = f"{options.shape or options.model}, {len(model.config.layers)} layers"
    print(f"{subject}: {len(shapes)} step shapes for {target}", flush=True)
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
