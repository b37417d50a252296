"""KDA in plain JAX, a token at a time."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int32

from pallas_kernels.arrays.history import Spans
from pallas_kernels.backend import Backend
from pallas_kernels.kda.chunked import KDAMetadata
from pallas_kernels.kda.inputs import NORM_EPS, Channels, KDAInputs, KDAWeights
from pallas_kernels.kda.state import KDAState
from pallas_kernels.operation import operation

_Matrices = Float[Array, "sequences heads value key"]


@operation
def kda(
    backend: Backend, metadata: KDAMetadata, inputs: KDAInputs, weights: KDAWeights, state: KDAState
) -> tuple[Channels, KDAState]:
    """The rows of padding are garbage. If the state has a log, `keep_tokens` must follow the step."""
    (tokens, heads), (rows, spans, _), layer = inputs.beta.shape, metadata, state.layer
    raw = jnp.stack(inputs[:3], axis=1)
    taps = jnp.stack([each.read()[:, 0].T for each in weights[:3]], axis=1)
    mixed = jax.nn.silu((state.history.windows(rows, spans, raw, weights.TAPS) * taps).sum(axis=1))
    queries, keys, values = jnp.unstack(mixed.reshape(tokens, 3, heads, -1), axis=1)
    queries, keys = _unit(queries) * keys.shape[2] ** -0.5, _unit(keys)
    forget = (inputs.forget + weights.forget_bias.read()).reshape(keys.shape)
    decays = jnp.exp(weights.FLOOR * jax.nn.sigmoid(jnp.exp(weights.log_rate.read())[:, None] * forget))
    betas = jax.nn.sigmoid(inputs.beta.astype(jnp.float32))

    def one_token(matrices: _Matrices, token: tuple[Array, ...]) -> tuple[_Matrices, tuple[Array, Array]]:
        sequence, length, query, key, value, decay, beta = token
        before = matrices[sequence]
        matrix = before * decay[:, None]
        update = beta[:, None] * (value - (matrix * key[:, None]).sum(axis=2))
        matrix += update[:, :, None] * key[:, None]
        output = (matrix * query[:, None]).sum(axis=2)
        return matrices.at[sequence].set(jnp.where(length > 0, matrix, before)), (output, update)

    initial = _started(spans, state.matrices[layer.entry, spans.state_indices])
    per_token: tuple[Array, ...] = rows.sequences, rows.lengths, queries, keys, values, decays, betas
    final, results = jax.lax.scan(one_token, initial, per_token)
    outputs, updates = results

    nowhere, log, applied = state.matrices.shape[1], state.log, spans.counts > 0
    if log is not None:
        applied = spans.counts > state.short_span
        indices = jnp.where((rows.lengths > 0) & ~applied[rows.sequences], spans.state_indices[rows.sequences], nowhere)
        entries = 3 * (rows.lengths - 1 - spans.past[rows.sequences])[:, None] + jnp.arange(3)
        log = log.at[layer.entry, indices[:, None], :, entries].set(jnp.stack([decays, keys, updates], 1), mode="drop")
    matrices = state.matrices.at[layer.entry, jnp.where(applied, spans.state_indices, nowhere)].set(final, mode="drop")
    history = state.history.write(rows, spans, raw)
    return outputs.reshape(tokens, -1).astype(backend.dtype), KDAState(matrices, history, log)


@operation
def keep_tokens(backend: Backend, spans: Spans, kept: Int32[Array, " sequences"], state: KDAState) -> KDAState:
    """Applies the first `kept` of each sequence's logged tokens to its state, in every layer."""
    assert state.log is not None
    matrices, log = _started(spans, state.matrices[:, spans.state_indices]), state.log[:, spans.state_indices]
    for token in range(state.short_span):
        decay, key, update = jnp.unstack(log[:, :, :, 3 * token : 3 * token + 3], axis=3)
        applied = matrices * decay[..., None, :] + update[..., None] * key[..., None, :]
        matrices = jnp.where((token < kept)[:, None, None, None], applied, matrices)
    logged = (spans.counts > 0) & (spans.counts <= state.short_span)
    indices = jnp.where(logged, spans.state_indices, state.matrices.shape[1])
    return replace(state, matrices=state.matrices.at[:, indices].set(matrices, mode="drop"))


def _started(spans: Spans, held: Float[Array, "*layers sequences heads value key"]) -> Array:
    return jnp.where(spans.past[:, None, None, None] > 0, held, 0)


def _unit(x: Float[Array, "tokens heads width"]) -> Float[Array, "tokens heads width"]:
    return x * jax.lax.rsqrt((x * x).sum(axis=2, keepdims=True) + NORM_EPS.value)
