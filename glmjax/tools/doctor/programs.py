"""The engine's step programs for a named architecture, traced from shapes alone."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from glmjax.engine.device.step import SequenceInputs, empty_state, step
from glmjax.engine.options import EngineOptions
from glmjax.engine.sizing import AMPLE_BYTES, Sizes, StepShape, choose_sizes
from glmjax.loading import checkpoints
from glmjax.model.decoder import Decoder
from pallas_kernels.launcher.call import launches_in
from pallas_kernels.launcher.spec import Launch


def declare_for(options: EngineOptions, architecture: str) -> tuple[Decoder, Sizes]:
    """One rank, which launches what every rank does, with shapes in place of weights."""
    declared = checkpoints.declare_one_rank(options, architecture, mtp=options.drafts > 0)
    sizes = choose_sizes(declared, options, AMPLE_BYTES)
    return declared.with_shapes(), sizes


def traced_step(model: Decoder, sizes: Sizes, shape: StepShape) -> Any:
    state = jax.eval_shape(lambda: empty_state(model, sizes))
    inputs = np.zeros(shape.tokens, np.int32), np.zeros((len(SequenceInputs._fields), shape.sequences), np.int32)
    return jax.jit(step, static_argnums=5, donate_argnums=(1, 2)).trace(model, *state, *inputs, shape.per_sequence)


def step_launches(model: Decoder, sizes: Sizes, shapes: list[StepShape]) -> Iterator[tuple[StepShape, Launch]]:
    for shape in shapes:
        yield from ((shape, launch) for launch in launches_in(traced_step(model, sizes, shape).jaxpr.jaxpr))
