"""`glmjax eval` and `glmjax eval compare`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context, Exit, Option

from glmjax.cli.options import (
    ENGINE_FLAGS,
    HOST_FLAGS,
    MODEL_FLAGS,
    SAMPLING_FLAGS,
    SERVER_FLAGS,
    engine_or_server,
    refuse_flags,
    with_flags,
)
from glmjax.engine.options import EngineOptions
from glmjax.errors import InputError
from glmjax.parallel.hosts import Hosts
from glmjax.sampling.params import SamplingParams

if TYPE_CHECKING:
    from glmjax.clients.openai import ServerClient
    from glmjax.evaluate.items import Responder


@with_flags("hosts", HOST_FLAGS, Hosts)
@with_flags("flags", {**SERVER_FLAGS, **MODEL_FLAGS, **ENGINE_FLAGS})
@with_flags("sampling", SAMPLING_FLAGS)
def evaluate(
    invocation: Context,
    flags: dict[str, Any],
    sampling: dict[str, Any],
    hosts: Hosts,
    task: Annotated[str, Argument(help="gsm8k, arithmetic, lookup, perplexity or custom; or compare.")],
    runs: Annotated[list[Path] | None, Argument(metavar="runs", help="For compare: two runs' directories.")] = None,
    output: Annotated[Path | None, Option(help="The run's directory. The same command resumes it.")] = None,
    data: Annotated[
        Path | None, Option(help="JSON Lines, CSV or Parquet, with question and answer; for perplexity, with text.")
    ] = None,
    limit: Annotated[
        int | None, Option(min=1, help="Only the first items. Generated tasks have 200 by default.")
    ] = None,
    context: Annotated[
        int | None, Option(min=2, help="Tokens in each lookup question, or in each window of a perplexity text.")
    ] = None,
    concurrency: Annotated[int, Option(min=1, help="Requests in flight, with --base-url.")] = 32,
    reasoning_effort: Annotated[str | None, Option(help="For the chat template: low, high or max; or none.")] = None,
) -> None:
    """Score a model on a task, or compare two runs."""
    if task == "compare":
        refuse_flags(invocation, invocation.params.keys() - {"task", "runs"}, "with compare, which only reads two runs")
        _compare(runs or [])
        return
    if runs:
        raise InputError(f"{runs[0]} is one argument too many; a data file follows --data")
    if task == "perplexity":
        refuse_flags(invocation, [*sampling, "reasoning_effort"], "with perplexity, which samples nothing")
    if flags["base_url"] is None:
        refuse_flags(invocation, ["concurrency"], "without --base-url; in process, --max-num-seqs sets the batch")
    else:
        refuse_flags(invocation, HOST_FLAGS, "with --base-url, since the server has its own engine")
    params = SamplingParams(**sampling)
    if params.max_tokens == 0:
        raise InputError("--max-tokens 0 leaves no room for an answer")

    from glmjax.evaluate.report import figures
    from glmjax.evaluate.run import run_task
    from glmjax.evaluate.tasks.catalog import Task
    from glmjax.offline.runs import open_run

    if output is None:
        raise InputError("give --output DIR, where the samples and the summary go")
    chosen, source = Task(task, data, limit, context), engine_or_server(invocation, flags)
    with hosts.joined(), open_run(output, hosts) as run:
        responder = _responder(source, params, reasoning_effort, concurrency)
        summary = run_task(chosen, responder, sampling | {"reasoning_effort": reasoning_effort}, run)
        for name, value in figures(summary).items():
            print(f"{name:16}{value}")
    if summary["error_rate"]:
        raise Exit(1)


def _compare(runs: list[Path]) -> None:
    if len(runs) != 2:
        raise InputError("compare takes two runs' directories: glmjax eval compare A B")

    from glmjax.evaluate.report import comparison

    print("\n".join(comparison(*runs)))


def _responder(
    source: "EngineOptions | ServerClient", params: SamplingParams, reasoning_effort: str | None, concurrency: int
) -> "Responder":
    if isinstance(source, EngineOptions):
        from glmjax.evaluate.responders.engine import EngineResponder

        return EngineResponder(source, params, reasoning_effort)

    from glmjax.evaluate.responders.server import ServerResponder

    return ServerResponder(source, params, reasoning_effort, concurrency)
