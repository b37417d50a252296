"""Sampling from logits, on the device. Every option is an array, so none causes a compilation.

A token is the argmax of its logit plus Gumbel noise, and the noise depends only on the request's key and the token's
position. So given the same logits, a request's tokens depend neither on its batch nor on whether they were drafted.
"""

import collections
from typing import Any, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int32

from glmjax.model.config import GenerationDefaults
from glmjax.model.parts.runtime import Runtime
from glmjax.sampling.params import NEUTRAL
from pallas_kernels.sampling.filtered_argmax import filtered_argmax

# A sequence's history has one integer for each token of the vocabulary: the sum of these marks.
IN_PROMPT, GENERATED = 1, 2

_GREEDY_BELOW = 1e-6

OPTIONS = tuple(NEUTRAL)
_Fields: Any = cast(Any, collections.namedtuple("_Fields", ["key", *OPTIONS]))


class Sampler(_Fields):
    """One request's key (uint32[2]) and a float32 for each option; or with a leading axis on each, a batch's."""


def with_defaults(options: dict[str, Any], defaults: GenerationDefaults) -> dict[str, Any]:
    """Each option as it was given, or else the checkpoint's, or else neutral."""
    return NEUTRAL | dict(defaults.sampling) | {name: options[name] for name in OPTIONS if options[name] is not None}


def sample_rows(
    runtime: Runtime,
    logits: Float[Array, "rows vocab"],
    sampler: Sampler,
    histories: Int32[Array, "rows vocab"],
    positions: Int32[Array, " rows"],
    steered: Float[Array, "rows vocab"] | None = None,
) -> tuple[Int32[Array, " rows"], Float[Array, " rows"]]:
    """Each row's token, and its log-probability before penalties, temperature and filters.

    The token is drawn from `steered`, if that is given: the logits with masks and biases.
    """
    penalized = jax.vmap(_penalize)(logits if steered is None else steered, sampler, histories)
    scaled = jax.vmap(_scale, (0, 0, None))(penalized, sampler, runtime.text_vocab_size)
    odds = jnp.exp(scaled)  # probabilities relative to the largest
    odds = jnp.where(odds >= sampler.min_p[:, None], odds, 0)  # which NaN is not
    scores = jnp.where(odds > 0, scaled + _noise(sampler, positions, logits.shape[1]), -jnp.inf)
    tokens = filtered_argmax(runtime.backend, scores, odds, sampler.top_k, sampler.top_p)
    return tokens, logits[jnp.arange(len(tokens)), tokens] - jax.nn.logsumexp(logits, axis=1)


def draft_scores(
    runtime: Runtime,
    logits: Float[Array, "rows columns"],
    first_id: Int32[Array, ""] | int,
    sampler: Sampler,
    positions: Int32[Array, " rows"],
    vocab_size: int,
) -> Float[Array, "rows columns"]:
    """For the ids from `first_id` on. With the sample's own noise, a draft agrees with it as far as their logits do."""
    columns = logits.shape[1]
    noise = jax.lax.dynamic_slice_in_dim(_noise(sampler, positions, vocab_size), first_id, columns, axis=1)
    with_text = first_id + jnp.arange(columns) < runtime.text_vocab_size
    return jnp.where(with_text, logits + sampler.temperature[:, None] * noise, -jnp.inf)


def _penalize(
    logits: Float[Array, " vocab"], sampler: Sampler, history: Int32[Array, " vocab"]
) -> Float[Array, " vocab"]:
    repeated = jnp.where(logits > 0, logits / sampler.repetition_penalty, logits * sampler.repetition_penalty)
    counts = history // GENERATED
    penalties = counts * sampler.frequency_penalty + (counts > 0) * sampler.presence_penalty
    return jnp.where(history > 0, repeated, logits) - penalties


def _scale(logits: Float[Array, " vocab"], sampler: Sampler, text_vocab_size: int) -> Float[Array, " vocab"]:
    logits = jnp.where(jnp.arange(logits.size) < text_vocab_size, logits, -jnp.inf)
    return (logits - logits.max()) / jnp.maximum(sampler.temperature, _GREEDY_BELOW)


def _noise(sampler: Sampler, positions: Int32[Array, " rows"], vocab_size: int) -> Float[Array, "rows vocab"]:
    keys = jax.vmap(jax.random.fold_in)(jax.random.wrap_key_data(sampler.key, impl="threefry2x32"), positions)
    noise = jax.vmap(lambda key: jax.random.gumbel(key, (vocab_size,)))(keys)
    return jnp.where(sampler.temperature[:, None] < _GREEDY_BELOW, 0, noise)
