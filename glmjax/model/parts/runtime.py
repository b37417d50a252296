"""The choices that are made once, at load."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from glmjax.model.config import GenerationDefaults
from glmjax.parallel.layout import Layout
from pallas_kernels.backend import Backend


class PTPCWindows(NamedTuple):
    """The token counts of the prompt steps in which KDA's projections run in FP8, scaled per token and per channel."""

    inputs: range = range(0)
    output: range = range(0)


@dataclass(frozen=True)
class Runtime:
    backend: Backend
    layout: Layout
    cache_dtype: np.dtype
    defaults: GenerationDefaults
    text_vocab_size: int  # ids from here up only pad the head, and are never sampled
    ptpc: PTPCWindows
    fusion: str  # of the shared expert: "auto", "on" or "off"
