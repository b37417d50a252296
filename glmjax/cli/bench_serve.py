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
    refuse_flags,
    with_flags,
)
from glmjax.engine.options import EngineOptions
from glmjax.errors import InputError
from glmjax.io.textfiles import writing
from glmjax.sampling.params import SamplingParams

if TYPE_CHECKING:
    from glmjax.clients.openai import ServerClient
    from glmjax.tools.bench.serving import Target
    from glmjax.tools.bench.workload import Workload

_log = logging.getLogger(__name__)


@with_flags("flags", {**SERVER_FLAGS, **MODEL_FLAGS, **SHAPE_FLAGS, **ENGINE_FLAGS})
def bench_serve(
    invocation: Context,
    flags: dict[str, Any],
    dataset_name: Annotated[
        str,
        Option(help="random: lone requests. agent: conversations that grow turn by turn from a long prefix."),
    ] = "random",
    prefix_len: Annotated[
        int | None, Option(min=0, help="Random tokens that an agent's conversation starts from.  [default: 90000]")
    ] = None,
    num_turns: Annotated[int | None, Option(min=2, help="Requests in an agent's conversation.  [default: 8]")] = None,
    input_len: Annotated[
        int | None, Option(min=1, help="New random tokens in each prompt.  [default: 8192; agent: 2048]")
    ] = None,
    output_len: Annotated[int | None, Option(min=1, help="Tokens in each reply.  [default: 1024; agent: 400]")] = None,
    concurrency: Annotated[
        str | None, Option(help="The numbers of requests in flight to sweep.  [default: 4,8,16,32,64; agent: 1,4,8]")
    ] = None,
    num_prompts: Annotated[
        int | None,
        Option(min=1, help="Requests in a run, or conversations.  [default: 4 x concurrency; agent: concurrency]"),
    ] = None,
    num_warmups: Annotated[
        int | None,
        Option(min=0, help="Untimed ones with replies of 16 tokens, before the runs.  [default: concurrency]"),
    ] = None,
    repeats: Annotated[int, Option(min=1, help="Runs at each concurrency; two or more show the spread.")] = 3,
    temperature: Annotated[float | None, Option(help="0 is greedy.  [default: the checkpoint's]")] = None,
    assumed_acceptance_length: Annotated[
        float | None, Option(help="Also give one user's speed if each step yielded this many tokens, such as 2.99.")
    ] = None,
    output: Annotated[
        Path | None, Option(help="A .json file. The plot goes beside it.  [default: serving-DATE-TIME.json]")
    ] = None,
) -> None:
    """Measure latency and throughput under load, in this process or of a server."""
    from glmjax.tools.bench import report
    from glmjax.tools.bench.results import Results
    from glmjax.tools.bench.serving import sweep
    from glmjax.tools.bench.workload import DATASETS, Workload

    if dataset_name not in DATASETS:
        raise InputError(f"--dataset-name cannot be {dataset_name!r}; the choices are {', '.join(DATASETS)}")
    if dataset_name != "agent":
        refuse_flags(invocation, ["prefix_len", "num_turns"], "without --dataset-name agent")
    defaults = DATASETS[dataset_name]
    levels = integer_list("--concurrency", defaults.concurrency if concurrency is None else concurrency)
    workload = Workload(
        dataset_name=dataset_name,
        prefix_len=defaults.prefix_len if prefix_len is None else prefix_len,
        input_len=input_len or defaults.input_len,
        output_len=output_len or defaults.output_len,
        num_turns=num_turns or defaults.num_turns,
        concurrency=list(dict.fromkeys(levels)),
        num_prompts=num_prompts,
        num_warmups=num_warmups,
        repeats=repeats,
        temperature=SamplingParams(temperature=temperature).temperature,  # checked before any model loads
        assumed_acceptance_length=assumed_acceptance_length,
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
    for note in report.notes(results):
        print(note, flush=True)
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
