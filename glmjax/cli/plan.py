"""`glmjax plan`."""

import dataclasses
import json
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated

from typer import Option

from glmjax.cli.options import ENGINE_FLAGS, MODEL_FLAGS, SHAPE_FLAGS, engine_options, with_flags
from glmjax.engine.options import EngineOptions

if TYPE_CHECKING:
    from glmjax.tools.plan.planning import Plan


@with_flags("options", {**MODEL_FLAGS, **SHAPE_FLAGS, **ENGINE_FLAGS}, engine_options)
def plan(
    options: EngineOptions,
    gpu: Annotated[str, Option(help="mi355x, mi350x, mi325x, mi300x, h200 or h100.")] = "mi355x",
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Say whether a model would load, and how much cache it leaves. This needs no GPU and reads no weights."""
    from glmjax.machine import plugins
    from glmjax.tools.plan.planning import make_plan

    plugins.start_on_cpu()
    result = make_plan(options, gpu)
    subject = options.shape or str(options.model)
    print(json.dumps(dataclasses.asdict(result), indent=2) if as_json else "\n".join(_lines(subject, result)))


def _lines(subject: str, plan: "Plan") -> Iterator[str]:
    yield from _listed("Missing tensors", plan.missing_tensors)
    yield from _listed("Tensors with no place in the model, which are not read", plan.unused_tensors)
    yield "Memory on each GPU"
    yield f"  usable   {plan.usable_bytes_per_device / 1e9:9.2f} GB"
    yield f"  weights  {plan.weight_bytes_per_device / 1e9:9.2f} GB"
    yield f"  scratch  {plan.scratch_bytes_per_device / 1e9:9.2f} GB"
    yield f"  cache    {plan.cache_bytes_per_device / 1e9:9.2f} GB\n"
    if plan.cache_tokens:
        yield f"The cache holds {plan.cache_tokens:,} tokens in all, and a sequence up to {plan.max_model_len:,}.\n"
    if plan.skipped_tensor_count:
        yield f"{plan.skipped_tensor_count:,} tensors are skipped on purpose (a vision tower, or an idle MTP layer).\n"
    if plan.roofline_estimate:
        yield "Roofline estimate, not a measurement: datasheet peaks, without collectives, launch times or drafts"
        for row in plan.roofline_estimate:
            work = f"{row.step}, {row.sequences} x {row.context:,} tokens"
            yield f"  {work:28}{row.milliseconds:9g} ms at best, bound by {row.bound}"
        yield ""
    yield from _listed("Problems", plan.problems)
    verdict = "fits and would load" if plan.loads else "fits, but would not load" if plan.fits else "does not fit"
    yield f"On {plan.devices} x {plan.gpu.upper()}, {subject} {verdict}."


def _listed(title: str, items: Sequence[str]) -> Iterator[str]:
    if items:
        yield from (f"{title} ({len(items):,})", *(f"  {item}" for item in items), "")
