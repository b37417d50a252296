"""Sampling on the device, a row at a time (callers vmap). Every option is an array, so none causes a compilation.

A token is the argmax of its logit plus Gumbel noise, and the noise depends only on the request's key and the token's
position. So a request's tokens do not depend on its batch, nor on whether they were drafted first.
"""

import collections
from typing import Any, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int32

from glmjax.model.config import GenerationDefaults
from glmjax.sampling.params import NEUTRAL

# A sequence's history has one integer for each token of the vocabulary: the sum of these marks.
IN_PROMPT, GENERATED = 1, 2

_GREEDY_BELOW = 1e-6
_PROBABILITY_BITS, _BITS_A_PASS = 30, 3  # a float32 from 0 to 1 has 30 bits, and they sort as it does

OPTIONS = tuple(NEUTRAL)
_Fields: Any = cast(Any, collections.namedtuple("_Fields", ["key", *OPTIONS]))


class Sampler(_Fields):
    """One request's key (uint32[2]) and a float32 for each option; or with a leading axis on each, a batch's."""


def with_defaults(options: dict[str, Any], defaults: GenerationDefaults) -> dict[str, Any]:
    """Each option as it was given, or else the checkpoint's, or else neutral."""
    return NEUTRAL | dict(defaults.sampling) | {name: options[name] for name in OPTIONS if options[name] is not None}


def sample(
    logits: Float[Array, " vocab"],
    sampler: Sampler,
    history: Int32[Array, " vocab"],
    position: Int32[Array, ""],
    text_vocab_size: int,
) -> tuple[Int32[Array, ""], Float[Array, ""]]:
    """The token at `position`, and its log-probability before penalties, temperature and filters."""
    scaled = _scale(_penalize(logits, sampler, history), sampler, text_vocab_size)
    odds = jnp.exp(scaled)  # probabilities relative to the largest
    odds = jnp.where(odds >= sampler.min_p, odds, 0)
    odds = jnp.where((odds >= _bar(odds, 1.0, sampler.top_k)) | (sampler.top_k <= 0), odds, 0)
    odds = jnp.where((odds >= _bar(odds, odds, sampler.top_p * odds.sum())) | (sampler.top_p >= 1), odds, 0)
    token = _draw(jnp.where(odds > 0, scaled, -jnp.inf), sampler, position)
    return token, logits[token] - jax.nn.logsumexp(logits)


def guess(
    logits: Float[Array, " vocab"], sampler: Sampler, position: Int32[Array, ""], text_vocab_size: int
) -> Int32[Array, ""]:
    """A draft of what `sample` will give. It uses the same noise, so the two agree as far as their logits do."""
    return _draw(_scale(logits, sampler, text_vocab_size), sampler, position)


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


def _bar(odds: Float[Array, " vocab"], weights: Float[Array, " vocab"] | float, needed: Float[Array, ""]) -> Array:
    """The highest value at which the tokens with at least those odds still weigh `needed`. It takes no sort."""
    bits = odds.view(jnp.int32)

    def refine(done: Int32[Array, ""], bar: Int32[Array, ""]) -> Int32[Array, ""]:
        shift = _PROBABILITY_BITS - (done + 1) * _BITS_A_PASS
        candidates = bar + (jnp.arange(1, 2**_BITS_A_PASS) << shift)
        kept = jnp.where(bits >= candidates[:, None], weights, 0.0).sum(axis=1)
        return bar + (((kept >= needed) & (kept > 0)).sum() << shift)

    return jax.lax.fori_loop(0, _PROBABILITY_BITS // _BITS_A_PASS, refine, jnp.int32(0)).view(jnp.float32)


def _draw(scaled: Float[Array, " vocab"], sampler: Sampler, position: Int32[Array, ""]) -> Int32[Array, ""]:
    key = jax.random.fold_in(jax.random.wrap_key_data(sampler.key, impl="threefry2x32"), position)
    noise = jnp.where(sampler.temperature < _GREEDY_BELOW, 0, jax.random.gumbel(key, scaled.shape))
    return jnp.argmax(scaled + noise).astype(jnp.int32)
