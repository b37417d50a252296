"""The serving benchmark: a closed loop of random prompts at each concurrency, and the figures of each run."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from glmjax.errors import InputError
from glmjax.io.progress import Advance, item_progress
from glmjax.sampling.params import SamplingParams

_log = logging.getLogger(__name__)
_PROMPTS_PER_CLIENT = 4
_WARM_UP_TOKENS = 16

Figures = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Workload:
    input_len: int
    output_len: int
    concurrency: list[int]
    num_prompts: int | None  # of each run
    num_warmups: int | None  # before each concurrency's first run
    repeats: int
    temperature: float | None

    def __post_init__(self) -> None:
        if self.num_prompts is not None and self.num_prompts < max(self.concurrency):
            raise InputError(
                f"--num-prompts {self.num_prompts} cannot keep {max(self.concurrency)} requests in flight: "
                "raise it, or lower --concurrency"
            )

    @property
    def params(self) -> SamplingParams:
        return SamplingParams(max_tokens=self.output_len, temperature=self.temperature, ignore_eos=True)

    def check_fits(self, max_model_len: int | None) -> None:
        if max_model_len and (needed := self.input_len + self.output_len) > max_model_len:
            raise InputError(
                f"--input-len {self.input_len} and --output-len {self.output_len} need {needed} tokens, but the "
                f"maximum context length is {max_model_len}: try --input-len {max_model_len // 2} "
                f"--output-len {max(max_model_len // 8, 1)}"
            )


@dataclass
class Trace:
    """One request, on the clock of `time.perf_counter`."""

    sent: float
    arrivals: list[float] = field(default_factory=list)  # of each chunk; with MTP one holds several tokens
    tokens: int = 0
    cached_tokens: int = 0
    error: str | None = None


class Target(Protocol):
    """What is measured: an engine in this process, or a server."""

    vocab_size: int  # prompts are drawn below it
    description: dict[str, Any]

    def run(
        self, prompts: list[list[int]], params: SamplingParams, concurrency: int, advance: Advance
    ) -> list[Trace]: ...

    def draft_counts(self) -> tuple[float, float]:
        """So far: how often a sequence has had drafts verified, and how many were accepted."""


def sweep(target: Target, workload: Workload) -> Iterator[Figures]:
    """Yields each run's figures as it ends."""
    rng = np.random.default_rng()  # never seeded: a server may still have an earlier benchmark's prompts cached

    def run(title: str, count: int, params: SamplingParams, concurrency: int) -> list[Trace]:
        prompts = rng.integers(target.vocab_size, size=(count, workload.input_len)).tolist()
        with item_progress(f"Concurrency {concurrency}, {title}", count) as advance:
            traces = target.run(prompts, params, concurrency, advance)
        errors = [trace.error for trace in traces if trace.error]
        if len(errors) == count:
            raise InputError(f"every request failed at concurrency {concurrency}: {errors[0]}")
        if errors:
            _log.error("%d of %d requests failed, and the figures leave them out: %s", len(errors), count, errors[0])
        if short := sum(not trace.error and trace.tokens < (params.max_tokens or 0) for trace in traces):
            _log.warning("%d of %d replies ended early, though ignore_eos was set", short, count)
        return traces

    brief = replace(workload.params, max_tokens=min(workload.output_len, _WARM_UP_TOKENS))
    for concurrency in workload.concurrency:
        if warmups := concurrency if workload.num_warmups is None else workload.num_warmups:
            run("warm-up", warmups, brief, concurrency)
        for repeat in range(1, workload.repeats + 1):
            count, before = workload.num_prompts or _PROMPTS_PER_CLIENT * concurrency, target.draft_counts()
            traces = run(f"run {repeat} of {workload.repeats}", count, workload.params, concurrency)
            verified, accepted = np.subtract(target.draft_counts(), before).tolist()
            acceptance_length = 1 + accepted / verified if verified > 0 else None
            yield {"concurrency": concurrency, **figures_of(traces), "acceptance_length": acceptance_length}


def figures_of(traces: list[Trace]) -> Figures:
    done = [trace for trace in traces if not trace.error]
    seconds = max(trace.arrivals[-1] for trace in done) - min(trace.sent for trace in traces)
    tokens = sum(trace.tokens for trace in done)
    latencies = {
        "ttft": [trace.arrivals[0] - trace.sent for trace in done],
        "itl": np.concatenate([np.diff(trace.arrivals) for trace in done]).tolist(),
        "tpot": [(trace.arrivals[-1] - trace.arrivals[0]) / (trace.tokens - 1) for trace in done if trace.tokens > 1],
        "e2el": [trace.arrivals[-1] - trace.sent for trace in done],
    }
    figures: Figures = {
        "completed": len(done),
        "failed": len(traces) - len(done),
        "seconds": seconds,
        "output_tokens": tokens,
        "cached_prompt_tokens": sum(trace.cached_tokens for trace in done),
        "output_throughput": tokens / seconds,
    }
    for name, values in latencies.items():
        statistics = [np.mean(values), *np.percentile(values, [50, 99])] if values else [None] * 3
        for statistic, value in zip(("mean", "median", "p99"), statistics, strict=True):
            figures[f"{statistic}_{name}_ms"] = None if value is None else float(value) * 1e3
    return figures
