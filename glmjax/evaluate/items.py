"""What a model is asked and what it replies, wherever it runs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from glmjax.errors import NOT_FINITE
from glmjax.sampling.params import SamplingParams


@dataclass(frozen=True)
class Item:
    """A question with its answer; or, with no `expected`, a text or its token ids to be scored."""

    id: str | int
    prompt: str | list[int]
    expected: str | None = None
    error: str | None = None  # why its record cannot be used


@dataclass(frozen=True, kw_only=True)
class Reply:
    finish_reason: str = "error"  # or "stop" or "length"
    error: str | None = None
    reasoning: str = ""
    content: str = ""
    prompt_tokens: int | None = None  # a server need not say
    completion_tokens: int | None = None
    log_likelihood: float | None = None  # of a scored text's tokens after the first


Deliver = Callable[[int, Reply], None]  # takes an item's index and its reply


class Responder(Protocol):
    """An engine in this process, or a server."""

    settings: dict[str, Any]  # those that can change a reply
    max_model_len: int | None
    tokenize: Callable[[str], list[int]]

    def prepare(self, items: dict[int, Item]) -> dict[int, str]:
        """Takes the items to run, by index. Returns the error of each that is known not to run."""

    def start(self) -> None:
        """Loads what the prepared items need."""

    def run(self, deliver: Deliver) -> None: ...


def params_for(index: int, params: SamplingParams) -> SamplingParams:
    """Items that shared a seed would share their luck, and the interval takes them to be independent."""
    return params if params.seed is None else replace(params, seed=(params.seed + index) % 2**63)


def scored_reply(logprobs: Sequence[float | None]) -> Reply:
    """From a log-probability for each of a text's tokens, of which the first has none."""
    if len(logprobs) < 2:
        return Reply(error="a text needs two tokens or more to be scored")
    if not all(logprob is not None and math.isfinite(logprob) for logprob in logprobs[1:]):
        return Reply(error=NOT_FINITE)
    return Reply(
        finish_reason="stop", prompt_tokens=len(logprobs), log_likelihood=math.fsum(filter(None, logprobs[1:]))
    )
