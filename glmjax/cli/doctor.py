"""`glmjax doctor`."""

import functools
from pathlib import Path
from typing import Annotated, Any

from typer import Context, Exit, Option

from glmjax.cli.options import ENGINE_FLAGS, MODEL_FLAGS, SHAPE_FLAGS, engine_options, refuse_flags, with_flags

_STEP_FLAGS = {name: ENGINE_FLAGS[name] for name in ("max_num_seqs", "max_num_batched_tokens", "speculative_config")}


@with_flags("flags", {**MODEL_FLAGS, **SHAPE_FLAGS, **_STEP_FLAGS})
def doctor(
    context: Context,
    flags: dict[str, Any],
    target: Annotated[str | None, Option(help="Only build, for gfx950, gfx942 or sm_90. This needs no GPU.")] = None,
    report: Annotated[
        Path | None, Option(help="Also time steps and kernels, and write it all to this file, to send to us.")
    ] = None,
) -> None:
    """Check this machine, and every kernel of a model against its reference. Exits 1 if anything fails."""
    if target is not None:
        refuse_flags(context, ["gpu_memory_utilization", "report"], "with --target, which uses no GPU")
    options = engine_options(**flags)

    from glmjax.tools.doctor.machine import check_machine
    from glmjax.tools.doctor.report import write_report
    from glmjax.tools.doctor.target import check_builds

    if target is not None:
        passed = check_builds(options, target)
    elif report is not None:
        passed = write_report(options, report.expanduser())
    else:
        passed = check_machine(options, functools.partial(print, flush=True))
    if not passed:
        raise Exit(1)
