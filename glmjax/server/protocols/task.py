"""What a generation route hands on: the engine's work, and how to word its results."""

from collections.abc import Callable
from dataclasses import dataclass

from glmjax.engine.completion import Delta
from glmjax.sampling.params import SamplingParams
from glmjax.server.http.wire import Json
from glmjax.server.protocols.fields import GenerationFields

# Is given one choice's deltas in order. Without streaming there is just one, which holds everything.
ChoiceWriter = Callable[[Delta], Json]


@dataclass(frozen=True, kw_only=True)
class GenerationTask:
    fields: GenerationFields
    prompts: list[list[int]]
    params: SamplingParams
    id_prefix: str
    object_name: str
    new_writer: Callable[[], ChoiceWriter]
    echoes: bool = False  # a choice's first delta then takes as long to write as its prompt is
