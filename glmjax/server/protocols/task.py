"""What a generation route hands on: the engine's work, and how to word its results."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Protocol

from glmjax.engine.completion import Delta
from glmjax.sampling.params import SamplingParams
from glmjax.server.errors import ApiError
from glmjax.server.http.wire import Json


class ReplyWriter(Protocol):
    """Words one request's reply: either `whole`, or as server-sent events from `step` and then `end`."""

    id: str

    def whole(self, choices: Iterable[Delta]) -> Json:
        """Each choice comes as one delta, which holds everything."""

    def step(self, index: int, delta: Delta) -> str: ...

    def end(self, error: ApiError | None) -> str: ...


@dataclass(frozen=True, kw_only=True)
class GenerationTask:
    prompts: list[list[int]]
    params: SamplingParams
    new_writer: Callable[[str], ReplyWriter]  # is given the model's name
    stream: bool
    user: str | None = None
    repeats_prompt: bool = False  # a choice's first delta and the end may then take as long to write as the prompt is


@dataclass
class Usage:
    """In tokens. A prompt counts once, whatever `n` is."""

    prompt: int
    cached: int = 0
    output: int = 0

    def add(self, delta: Delta, *, is_first: bool) -> None:
        if is_first and delta.completion.index == 0:
            self.cached += delta.completion.cached_tokens
        self.output += len(delta.token_ids)
