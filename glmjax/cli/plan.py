"""`glmjax plan`."""

import dataclasses
import json
from typing import Annotated

from typer import Option

from glmjax.cli.options import ENGINE_FLAGS, MODEL_FLAGS, SHAPE_FLAGS, engine_options, with_flags
from glmjax.engine.options import EngineOptions


@with_flags("options", {**MODEL_FLAGS, **SHAPE_FLAGS, **ENGINE_FLAGS}, engine_options)
def plan(
    options: EngineOptions,
    gpu: Annotated[str, Option(help="mi355x, mi350x, mi325x, mi300x, h200 or h100.")] = "mi355x",
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Say whether a model would load, and how much cache it leaves. This needs no GPU and reads no weights."""
    from glmjax.machine import plugins
    from glmjax.tools.plan.planning import make_plan, report

    plugins.start_on_cpu()
    result = make_plan(options, gpu)
    subject = options.shape or str(options.model)
    print(json.dumps(dataclasses.asdict(result), indent=2) if as_json else "\n".join(report(subject, result)))
