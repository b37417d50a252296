"""`glmjax bench serve` and `glmjax bench compare`."""

import logging
import tempfile
import time
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context, Exit, Option

from glmjax.cli.options import (
    ENGINE_FLAGS,
    MODEL_FLAGS,
    SERVER_FLAGS,
    SHAPE_FLAGS,
    engine_or_server,
    integer_list,
    with_flags,
)
from glmjax.engine.options import EngineOptions
from glmjax.errors import InputError
from glmjax.io.textfiles import writing
from glmjax.sampling.params import SamplingParams

if TYPE_CHECKING:
    from glmjax.clients.openai import ServerClient
    from glmjax.tools.bench.serving import Target, Workload

_log = logging.getLogger(__name__)


@with_flags("flags", {**SERVER_FLAGS, **MODEL_FLAGS, **SHAPE_FLAGS, **ENGINE_FLAGS})
def bench_serve(
    invocation: Context,
    flags: dict[str, Any],
    input_len: Annotated[int, Option(min=1, help="Random tokens in each prompt.")] = 8192,
    output_len: Annotated[int, Option(min=1, help="Tokens in each reply.")] = 1024,
    concurrency: Annotated[str, Option(help="The numbers of requests in flight to sweep.")] = "4,8,16,32,64",
    num_prompts: Annotated[int | None, Option(min=1, help="Requests in a run.  [default: 4 x concurrency]")] = None,
    num_warmups: Annotated[
        int | None, Option(min=0, help="Untimed requests of 16 new tokens, before the runs.  [default: concurrency]")
    ] = None,
    repeats: Annotated[int, Option(min=1, help="Runs at each concurrency; two or more show the spread.")] = 3,
    temperature: Annotated[float | None, Option(help="0 is greedy.  [default: the checkpoint's]")] = None,
    output: Annotated[
        Path | None, Option(help="A .json file. The plot goes beside it.  [default: serving-DATE-TIME.json]")
    ] = None,
) -> None:
    """Measure latency and throughput under load, in this process or of a server."""
    from glmjax.tools.bench import report
    from glmjax.tools.bench.results import Results
    from glmjax.tools.bench.serving import Workload, sweep

    workload = Workload(
        input_len=input_len,
        output_len=output_len,
        concurrency=list(dict.fromkeys(integer_list("--concurrency", concurrency))),
        num_prompts=num_prompts,
        num_warmups=num_warmups,
        repeats=repeats,
        temperature=SamplingParams(temperature=temperature).temperature,  # checked before any model loads
    )
    output = output or Path(time.strftime("serving-%Y%m%d-%H%M%S.json"))
    _check_writable(output)
    target = _start(engine_or_server(invocation, flags), workload)

    results = Results(**target.description, workload=asdict(workload) | {"vocab_size": target.vocab_size})
    print(report.table_header(results), flush=True)
    for figures in sweep(target, workload):
        results.runs.append(figures)
        if len(results.runs) % repeats == 0:
            print(report.table_row(results, figures["concurrency"]), flush=True)
        results.save(output)
    try:
        report.plot(results, output.with_suffix(".png"))
        _log.info("saved %s and %s", output, output.with_suffix(".png"))
    except ImportError as error:
        _log.warning("saved %s, but no plot: %s", output, error)
    if any(run["failed"] for run in results.runs):
        raise Exit(1)


def bench_compare(
    a: Annotated[Path, Argument(help="The baseline: a .json file of `glmjax bench serve`.")],
    b: Annotated[Path, Argument(help="The result to compare with it.")],
) -> None:
    """Show how two serving benchmarks differ, beside their run-to-run spread."""
    from glmjax.tools.bench.report import comparison
    from glmjax.tools.bench.results import Results

    print("\n".join(comparison(Results.read(a), Results.read(b))))


def _check_writable(output: Path) -> None:
    if output.suffix.lower() != ".json" or output.is_dir():
        raise InputError(f"--output must name a .json file, not {output}")
    with writing(output):
        output.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=output.parent).close()


def _start(source: "EngineOptions | ServerClient", workload: "Workload") -> "Target":
    if isinstance(source, EngineOptions):
        from glmjax.tools.bench.engine_target import EngineTarget

        return EngineTarget(source, workload)

    from glmjax.tools.bench.server_target import ServerTarget

    return ServerTarget(source, workload)
