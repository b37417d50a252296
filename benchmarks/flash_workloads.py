"""The work that GLM-5.3-Flash adds, on random data: KDA, mHC, and the two paths on which PTPC can replace BF16."""

import jax
import numpy as np
from jaxtyping import Array

from benchmarks.workloads import Weights, Workload, last_rows, noise, stored_noise
from pallas_kernels.arrays.history import Ring, Spans
from pallas_kernels.arrays.paging import PAGE_SIZE, Rows
from pallas_kernels.backend import BFLOAT16, FLOAT32, Backend
from pallas_kernels.formats.activations import Activations, Forms
from pallas_kernels.formats.stacks import PER_CHANNEL, Layer, Vector, WeightFormat
from pallas_kernels.kda.chunked import KDAMetadata
from pallas_kernels.kda.gated_norm import gated_norm
from pallas_kernels.kda.inputs import KDAInputs, KDAWeights
from pallas_kernels.kda.reference import kda
from pallas_kernels.kda.state import KDAState
from pallas_kernels.linear.projection import linear
from pallas_kernels.residual.hyper import Mixing, MixingRule, hyper_connect

HIDDEN, STREAMS, ALL_HEADS, HEAD_WIDTH, TAPS, DECAY_FLOOR = 4096, 4, 64, 128, 4, -5.0
_PLAIN = WeightFormat(BFLOAT16)


def delta_attention(backend: Backend, sequences: int, queries: int) -> Workload:
    """One prompt from its start, or a token for each sequence. The convolution and the gates are part of it."""

    def operation(
        backend: Backend, inputs: KDAInputs, stacks: list[Array], rows: Rows, spans: Spans, state: KDAState
    ) -> tuple[Array, KDAState]:
        weights = KDAWeights(*map(_vector, stacks), TAPS, DECAY_FLOOR)
        return kda(backend, KDAMetadata.of(backend, rows, spans, state), inputs, weights, state.at(Layer.at(0)))

    heads, tokens, context = ALL_HEADS // 8, sequences * queries, max(queries, PAGE_SIZE)
    channels, owners = heads * HEAD_WIDTH, np.arange(sequences, dtype=np.int32)
    inputs = KDAInputs(*(noise((tokens, channels), BFLOAT16, seed) for seed in range(4)), noise((tokens, heads)))
    stacks = [noise((1, channels, 1, TAPS), FLOAT32, seed) / 2 for seed in range(3)]
    stacks += [noise((1, heads), FLOAT32) / 4, 2 * noise((1, channels), FLOAT32) - 5]  # channels that forget slowly too
    counts, past = np.full_like(owners, queries), np.full_like(owners, context - queries)
    spans = jax.device_put(Spans(owners * queries, counts, past, np.random.default_rng(0).permutation(owners)))
    matrices = noise((1, sequences, heads, HEAD_WIDTH, HEAD_WIDTH), FLOAT32) / 4
    history = Ring(stored_noise((1, sequences, 3, TAPS, channels), BFLOAT16), BFLOAT16)
    return Workload(
        operation,
        (inputs, stacks, last_rows(sequences, queries, context), spans),
        state=KDAState(matrices, history, None),
        least_bytes=2 * matrices.nbytes + 5 * inputs.value.nbytes,
    )


def hyper(backend: Backend, tokens: int) -> Workload:
    """From one block's output to the next one's normed input."""

    def operation(
        backend: Backend, update: Array, mixing: Mixing, projection: Weights, stacks: list[Array], streams: Array
    ) -> tuple[tuple[Activations, Mixing], Array]:
        weights = projection.matrix(), *map(_vector, stacks)
        rule = MixingRule(1e-5, 1e-6, 20)
        x, streams, mixing = hyper_connect(backend, streams, update, mixing, *weights, rule, Forms())
        return (x, mixing), streams

    outputs, update = STREAMS * (2 + STREAMS), noise((tokens, HIDDEN))
    carry = jax.nn.softmax(noise((STREAMS, STREAMS, tokens), FLOAT32), axis=0)
    mixing = Mixing(2 * jax.nn.sigmoid(noise((STREAMS, tokens), FLOAT32)), carry)
    projection = Weights.random(_PLAIN, outputs, STREAMS * HIDDEN)
    return Workload(
        operation,
        (update, mixing, projection, [_gains(size) for size in (3, outputs, HIDDEN)]),
        state=noise((tokens, STREAMS, HIDDEN), BFLOAT16, 1),
        least_bytes=(2 * STREAMS + 2) * update.nbytes + projection.values.nbytes,
    )


def first_stage(backend: Backend, tokens: int, ranks: int, ptpc: bool) -> Workload:
    """The projections q, k, v, f_a, g_a and beta of a BF16 input.

    PTPC first quantises that in a launch of its own. In the model, the mHC step does so as it writes it.
    """
    heads = ALL_HEADS // ranks
    widths = [heads * HEAD_WIDTH] * 3 + [HEAD_WIDTH] * 2
    weights = [Weights.random(_format(backend, ptpc), width, HIDDEN, seed=seed) for seed, width in enumerate(widths)]
    return Workload(
        lambda backend, x, weights: linear(backend, Activations(x), [each.matrix() for each in weights]),
        (noise((tokens, HIDDEN)), [*weights, Weights.random(_PLAIN, heads, HIDDEN)]),
        flops=2 * tokens * (sum(widths) + heads) * HIDDEN,
    )


def output_path(backend: Backend, tokens: int, ranks: int, ptpc: bool) -> Workload:
    """The gated norm, which under PTPC writes FP8, and o_proj."""

    def operation(backend: Backend, x: Array, gate: Array, gains: Array, weights: Weights) -> Array:
        o_proj = [weights.matrix()]
        gated = gated_norm(backend, x, gate, _vector(gains), 1e-5, Forms.read_by(backend, o_proj))
        return linear(backend, gated, o_proj)[0]

    channels = ALL_HEADS // ranks * HEAD_WIDTH
    x, gate = (noise((tokens, channels), BFLOAT16, seed) for seed in range(2))
    weights = Weights.random(_format(backend, ptpc), HIDDEN, channels)
    return Workload(operation, (x, gate, _gains(HEAD_WIDTH), weights), flops=2 * tokens * HIDDEN * channels)


def _format(backend: Backend, ptpc: bool) -> WeightFormat:
    return WeightFormat(backend.fp8, PER_CHANNEL) if ptpc else _PLAIN


def _gains(size: int) -> Array:
    return 1 + noise((1, size), FLOAT32) / 4


def _vector(stack: Array) -> Vector:
    return Vector(stack, Layer.at(0))
