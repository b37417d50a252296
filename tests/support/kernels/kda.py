"""Inputs for KDA's kernels, and calls of them."""

import jax
import numpy as np

from pallas_kernels.backend import FLOAT32
from pallas_kernels.kda.chunked import KDAMetadata
from pallas_kernels.kda.inputs import KDAInputs, KDAWeights
from pallas_kernels.kda.reference import kda
from pallas_kernels.kda.state import KDAState
from tests.support.kernels.inputs import Random, layer, vector

TAPS, FLOOR = 4, -5.0


def kda_weights(random, size, forget_bias=None):
    """By default channels range from those that keep a thousand tokens to those that keep one."""
    channels = size.heads * size.kda_width
    taps = [random.normal(2, channels, 1, TAPS, dtype=FLOAT32, scale=0.5) for _ in range(3)]
    bias = random.numpy.uniform(-10, 0, (2, channels)) if forget_bias is None else np.full((2, channels), forget_bias)
    return *taps, random.vector(size.heads, mean=0.0), bias.astype(FLOAT32)


def kda_inputs(random, size, *tokens):
    """The first head writes faintly, so that what it held before a long span still counts after it."""
    beta = random.normal(*tokens, size.heads)
    beta[..., 0] -= 4
    return KDAInputs(*(random.normal(*tokens, size.heads * size.kda_width) for _ in range(4)), beta)


def kda_state(random, size, step, drafts=0):
    """NaN wherever no sequence has left anything, which includes the slots of those that start now."""
    heads, width, slots = size.heads, size.kda_width, len(step.spans.state_indices) + 1
    matrices = np.full((2, slots, heads, width, width), np.nan, FLOAT32)
    for slot in step.spans.state_indices[step.spans.past > 0]:
        matrices[1, slot] = random.normal(heads, width, width, dtype=FLOAT32, scale=0.3)
    log = np.full((2, slots, heads, 3 * (1 + drafts), width), np.nan, FLOAT32) if drafts else None
    return KDAState(matrices, step.ring(random, 3, TAPS + drafts, heads * width, TAPS - 1), log)


def step_inputs(size, step, drafts=0, forget_bias=None):
    """The arguments of `mix`."""
    random = Random()
    inputs = jax.tree.map(step.padded, kda_inputs(random, size, len(step.rows.lengths)))
    return inputs, kda_weights(random, size, forget_bias), step, kda_state(random, size, step, drafts)


def mix(backend, inputs, weights, step, state, state_layer=None):
    weights = KDAWeights(*map(vector, weights), TAPS, FLOOR)
    return kda(backend, KDAMetadata.of(backend, *step, state), inputs, weights, state.at(state_layer or layer()))
