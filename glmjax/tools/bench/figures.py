"""From the times of a run's requests to its figures."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

Figures = dict[str, Any]


@dataclass
class Trace:
    """One request, on the clock of `time.perf_counter`."""

    sent: float
    arrivals: list[float] = field(default_factory=list)  # of each chunk; with MTP one holds several tokens
    tokens: int = 0
    turn: int = 0
    prompt_tokens: int = 0
    cached_tokens: int | None = None  # if the server says
    error: str | None = None

    @property
    def ttft(self) -> float:
        return self.arrivals[0] - self.sent

    @property
    def decoding(self) -> float:
        return self.arrivals[-1] - self.arrivals[0]


def figures_of(traces: list[Trace], assumed_acceptance_length: float | None = None) -> Figures:
    """A figure that these requests cannot give is None."""
    done = [trace for trace in traces if not trace.error]
    later, streamed = [trace for trace in done if trace.turn], [trace for trace in done if len(trace.arrivals) > 1]
    seconds = max(trace.arrivals[-1] for trace in done) - min(trace.sent for trace in traces)
    tokens, prompt_tokens = sum(trace.tokens for trace in done), sum(trace.prompt_tokens for trace in done)
    # Some servers leave the count out where it is zero.
    knows_hits = any(trace.cached_tokens is not None for trace in done)
    figures: Figures = {
        "completed": len(done),
        "failed": len(traces) - len(done),
        "seconds": seconds,
        "prompt_tokens": prompt_tokens,
        "output_tokens": tokens,
        "cached_prompt_tokens": _cached(done) if knows_hits else None,
        "cache_hit_rate": _hit_rate(done) if knows_hits else None,
        "later_cache_hit_rate": _hit_rate(later) if knows_hits else None,
        "output_throughput": tokens / seconds,
        "total_token_throughput": (prompt_tokens + tokens) / seconds,
    }
    latencies = {
        "ttft": [trace.ttft for trace in done],
        "first_ttft": [trace.ttft for trace in done if not trace.turn],
        "later_ttft": [trace.ttft for trace in later],
        "itl": np.concatenate([np.diff(trace.arrivals) for trace in done]).tolist(),
        "step": [trace.decoding / (len(trace.arrivals) - 1) for trace in streamed],
        "tpot": [trace.decoding / (trace.tokens - 1) for trace in done if trace.tokens > 1],
        "e2el": [trace.arrivals[-1] - trace.sent for trace in done],
    }
    for name, values in latencies.items():
        statistics = [np.mean(values), *np.percentile(values, [50, 99])] if values else [None] * 3
        for statistic, value in zip(("mean", "median", "p99"), statistics, strict=True):
            figures[f"{statistic}_{name}_ms"] = None if value is None else float(value) * 1e3
    assumed_tpot = _ratio(figures["median_step_ms"], assumed_acceptance_length)
    return figures | {
        "user_throughput": _ratio(1e3, figures["median_tpot_ms"]),
        "assumed_tpot_ms": assumed_tpot,
        "assumed_user_throughput": _ratio(1e3, assumed_tpot),
    }


def _cached(traces: list[Trace]) -> int:
    return sum(trace.cached_tokens or 0 for trace in traces)


def _hit_rate(traces: list[Trace]) -> float | None:
    return _ratio(_cached(traces), sum(trace.prompt_tokens for trace in traces))


def _ratio(dividend: float | None, divisor: float | None) -> float | None:
    return dividend / divisor if dividend is not None and divisor else None
