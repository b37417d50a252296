"""The serving benchmark: a closed loop of conversations at each concurrency."""

import functools
import logging
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

from glmjax.errors import InputError
from glmjax.io.progress import Advance, item_progress
from glmjax.sampling.params import SamplingParams
from glmjax.tools.bench.figures import Figures, Trace, figures_of
from glmjax.tools.bench.workload import Conversation, Workload

_log = logging.getLogger(__name__)
_NO_HITS = (
    "the server's usage has no prompt_tokens_details.cached_tokens, so there is no hit rate "
    "(vLLM needs --enable-prompt-tokens-details, and SGLang --enable-cache-report)"
)
_NO_DRAFTS = "nothing shows that the server drafts, so the assumed figures may be false: each chunk held one token"


class DraftCounts(NamedTuple):
    verified: float  # how often a sequence has had its drafts verified
    accepted: float


class Target(Protocol):
    """What is measured: an engine in this process, or a server."""

    vocab_size: int  # prompts are drawn below it
    description: dict[str, Any]

    def run(
        self, conversations: list[Conversation], params: SamplingParams, concurrency: int, advance: Advance
    ) -> list[Trace]:
        """A trace for each turn. One that fails ends its conversation."""

    def draft_counts(self) -> DraftCounts | None:
        """So far; None if they cannot be read."""


def sweep(target: Target, workload: Workload) -> Iterator[Figures]:
    """Yields each run's figures as it ends."""
    warn_once, assumed = functools.cache(_log.warning), workload.assumed_acceptance_length
    for concurrency in workload.concurrency:
        if warmups := concurrency if workload.num_warmups is None else workload.num_warmups:
            _run(target, workload.warm_up, "warm-up", warmups, concurrency)
        for repeat in range(1, workload.repeats + 1):
            count, before = workload.conversations_at(concurrency), target.draft_counts()
            traces = _run(target, workload, f"run {repeat} of {workload.repeats}", count, concurrency)
            figures, acceptance_length = figures_of(traces, assumed), _acceptance_length(before, target.draft_counts())
            if workload.num_turns > 1 and figures["cache_hit_rate"] is None:
                warn_once(_NO_HITS)
            drafts_show = acceptance_length or any(trace.tokens > len(trace.arrivals) for trace in traces)
            if figures["assumed_tpot_ms"] and assumed != 1 and not drafts_show:
                warn_once(_NO_DRAFTS)
            yield {"concurrency": concurrency, **figures, "acceptance_length": acceptance_length}


def _run(target: Target, workload: Workload, title: str, count: int, concurrency: int) -> list[Trace]:
    conversations = workload.draw(count, target.vocab_size)
    with item_progress(f"Concurrency {concurrency}, {title}", count * workload.num_turns) as advance:
        traces = target.run(conversations, workload.params, concurrency, advance)
    errors, sent = [trace.error for trace in traces if trace.error], len(traces)
    if len(errors) == sent:
        raise InputError(f"every request failed at concurrency {concurrency}: {errors[0]}")
    if errors:
        _log.error("%d of %d requests failed, and the figures leave them out: %s", len(errors), sent, errors[0])
    if short := sum(not trace.error and trace.tokens < workload.output_len for trace in traces):
        _log.warning("%d of %d replies ended early, though ignore_eos was set", short, sent)
    return traces


def _acceptance_length(before: DraftCounts | None, after: DraftCounts | None) -> float | None:
    if before and after and after.verified > before.verified and after.accepted >= before.accepted:
        return 1 + (after.accepted - before.accepted) / (after.verified - before.verified)
    return None
