"""The sampler of the first release, which finds each filter's bar. A seed must keep giving the tokens that it gave."""

import jax
import jax.numpy as jnp

from glmjax.sampling.sampler import GENERATED

GREEDY_BELOW = 1e-6
PROBABILITY_BITS, BITS_A_PASS = 30, 3  # a float32 from 0 to 1 has 30 bits, and they sort as it does


def sample(logits, sampler, history, position, text_vocab_size):
    scaled = scale(penalize(logits, sampler, history), sampler, text_vocab_size)
    odds = jnp.exp(scaled)
    odds = jnp.where(odds >= sampler.min_p, odds, 0)
    odds = jnp.where((odds >= bar(odds, 1.0, sampler.top_k)) | (sampler.top_k <= 0), odds, 0)
    odds = jnp.where((odds >= bar(odds, odds, sampler.top_p * odds.sum())) | (sampler.top_p >= 1), odds, 0)
    token = draw(jnp.where(odds > 0, scaled, -jnp.inf), sampler, position)
    return token, logits[token] - jax.nn.logsumexp(logits)


def guess(logits, sampler, position, text_vocab_size):
    return draw(scale(logits, sampler, text_vocab_size), sampler, position)


def penalize(logits, sampler, history):
    repeated = jnp.where(logits > 0, logits / sampler.repetition_penalty, logits * sampler.repetition_penalty)
    counts = history // GENERATED
    penalties = counts * sampler.frequency_penalty + (counts > 0) * sampler.presence_penalty
    return jnp.where(history > 0, repeated, logits) - penalties


def scale(logits, sampler, text_vocab_size):
    logits = jnp.where(jnp.arange(logits.size) < text_vocab_size, logits, -jnp.inf)
    return (logits - logits.max()) / jnp.maximum(sampler.temperature, GREEDY_BELOW)


def bar(odds, weights, needed):
    """The highest value at which the tokens with at least those odds still weigh `needed`."""
    bits = odds.view(jnp.int32)

    def refine(done, found):
        shift = PROBABILITY_BITS - (done + 1) * BITS_A_PASS
        candidates = found + (jnp.arange(1, 2**BITS_A_PASS) << shift)
        kept = jnp.where(bits >= candidates[:, None], weights, 0.0).sum(axis=1)
        return found + (((kept >= needed) & (kept > 0)).sum() << shift)

    return jax.lax.fori_loop(0, PROBABILITY_BITS // BITS_A_PASS, refine, jnp.int32(0)).view(jnp.float32)


def draw(scaled, sampler, position):
    key = jax.random.fold_in(jax.random.wrap_key_data(sampler.key, impl="threefry2x32"), position)
    noise = jnp.where(sampler.temperature < GREEDY_BELOW, 0, jax.random.gumbel(key, scaled.shape))
    return jnp.argmax(scaled + noise).astype(jnp.int32)
