"""The best-scoring token among those that top-k and top-p keep, with no sort.

The count and the mass of the tokens that are likelier than a candidate say whether it is kept. If it is not, neither is
any less likely one, so the best of the likelier ones is tried next. Where scores hold Gumbel noise, each candidate is a
draw from what is left: the first mostly stands, and each failure halves the mass on average.

Top-p is a share of what top-k keeps. Only a row with both has to find that total, by bisection.
"""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array, Bool, Float, Int32

from pallas_kernels.backend import Backend
from pallas_kernels.launcher import Output, launch
from pallas_kernels.operation import operation

_BITS_OF_ONE = tl.constexpr(0x3F800000)  # the bits of a float32 from 0 to 1 sort as it does

_Scalar = Float[Array, ""]
_Bracket = tuple[Int32[Array, ""], Int32[Array, ""], Int32[Array, ""], _Scalar]


@operation
def filtered_argmax(
    backend: Backend,
    scores: Float[Array, "rows vocab"],
    odds: Float[Array, "rows vocab"],
    top_k: Float[Array, " rows"],
    top_p: Float[Array, " rows"],
) -> Int32[Array, " rows"]:
    """`odds` are probabilities relative to a row's largest. Where they are 0 the score is -inf, and nothing is NaN.

    Tokens with equal odds are kept or dropped together, and of equal scores the first wins.
    """
    return jax.vmap(_one_row)(scores, odds, _limit(top_k, odds.shape[1]), top_p)


@filtered_argmax.register("triton")
def _triton(
    backend: Backend,
    scores: Float[Array, "rows vocab"],
    odds: Float[Array, "rows vocab"],
    top_k: Float[Array, " rows"],
    top_p: Float[Array, " rows"],
) -> Int32[Array, " rows"]:
    (rows, vocab), tiles = scores.shape, backend.tiles("filtered_argmax")
    return launch(backend, filtered_argmax_kernel, (rows,), tiles)(
        scores=scores,
        odds=odds,
        top_k=_limit(top_k, vocab),
        top_p=top_p,
        # What every row needs is spread over the whole GPU, since here a row has only one program.
        unfiltered=jax.lax.argmax(scores, 1, jnp.int32),
        totals=odds.sum(axis=1),
        out=Output((rows,), jnp.int32),
        VOCAB=vocab,
        BLOCK_N=min(tiles["block_n"], triton.next_power_of_2(vocab)),
    )["out"]


def _limit(top_k: Float[Array, " rows"], vocab: int) -> Int32[Array, " rows"]:
    return jnp.where((top_k > 0) & (top_k < vocab), jnp.ceil(top_k), vocab).astype(jnp.int32)


def _one_row(
    scores: Float[Array, " vocab"], odds: Float[Array, " vocab"], top_k: Int32[Array, ""], top_p: _Scalar
) -> Int32[Array, ""]:
    def above(bar: _Scalar) -> tuple[Int32[Array, ""], _Scalar]:
        return (odds > bar).sum(dtype=jnp.int32), odds.sum(where=odds > bar)

    def is_wide(bracket: _Bracket) -> Bool[Array, ""]:
        low, high, count, _ = bracket
        return (top_p < 1) & (count > top_k) & (low + 1 < high)

    def halve(bracket: _Bracket) -> _Bracket:
        low, high, *above_low = bracket
        middle = (low + high) // 2
        count, mass = above(middle.view(jnp.float32))
        risen, fallen = (middle, high, count, mass), (low, middle, *above_low)
        return jax.tree.map(lambda *either: jnp.where(count >= top_k, *either), risen, fallen)

    def is_dropped(token: Int32[Array, ""]) -> Bool[Array, ""]:
        count, mass = above(odds[token])
        return (count >= top_k) | ((count > 0) & (top_p < 1) & (mass >= top_p * total))

    def best_above(token: Int32[Array, ""]) -> Int32[Array, ""]:
        return jax.lax.argmax(jnp.where(odds > odds[token], scores, -jnp.inf), 0, jnp.int32)

    everything = jnp.int32(0), jnp.int32(_BITS_OF_ONE.value), jnp.int32(odds.size), odds.sum()
    *_, total = jax.lax.while_loop(is_wide, halve, everything)
    return jax.lax.while_loop(is_dropped, best_above, jax.lax.argmax(scores, 0, jnp.int32))


@triton.jit
def filtered_argmax_kernel(
    scores: tl.tensor,
    odds: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    unfiltered: tl.tensor,
    totals: tl.tensor,
    out: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    scores, odds = scores + row * VOCAB, odds + row * VOCAB
    token, k, p = tl.load(unfiltered + row), tl.load(top_k + row), tl.load(top_p + row)
    bar, total = tl.load(odds + token), tl.load(totals + row)
    in_doubt = ((k < VOCAB) | (p < 1)) & (bar < 1)  # the likeliest token is always kept
    if in_doubt & (p < 1):
        total = _top_k_mass(odds, k, total, VOCAB, BLOCK_N)
    while in_doubt:
        count, mass = _above(odds, bar, VOCAB, BLOCK_N)
        in_doubt = (count >= k) | ((count > 0) & (p < 1) & (mass >= p * total))
        if in_doubt:
            token = _best_above(scores, odds, bar, VOCAB, BLOCK_N)
            bar = tl.load(odds + token)
            in_doubt = bar < 1
    tl.store(out + row, token)


@triton.jit
def _top_k_mass(
    odds: tl.tensor, k: tl.tensor, total: tl.tensor, VOCAB: tl.constexpr, BLOCK_N: tl.constexpr
) -> tl.tensor:
    low, high, reached = tl.cast(0, tl.int32), tl.cast(_BITS_OF_ONE, tl.int32), tl.cast(VOCAB, tl.int32)
    while (reached > k) & (low + 1 < high):
        middle = (low + high) >> 1
        count, mass = _above(odds, middle.to(tl.float32, bitcast=True), VOCAB, BLOCK_N)
        if count >= k:
            low, reached, total = middle, count, mass
        else:
            high = middle
    return total


@triton.jit
def _above(odds: tl.tensor, bar: tl.tensor, VOCAB: tl.constexpr, BLOCK_N: tl.constexpr) -> "tuple[tl.tensor, ...]":
    """The count and the sum of the odds over `bar`."""
    counts, masses = tl.zeros((BLOCK_N,), tl.int32), tl.zeros((BLOCK_N,), tl.float32)
    for first in tl.range(0, VOCAB, BLOCK_N, loop_unroll_factor=4):
        ids = first + tl.arange(0, BLOCK_N)
        values = tl.load(odds + ids, ids < VOCAB, 0.0)
        counts += (values > bar).to(tl.int32)
        masses += tl.where(values > bar, values, 0.0)
    return tl.sum(counts), tl.sum(masses)


@triton.jit
def _best_above(
    scores: tl.tensor, odds: tl.tensor, bar: tl.tensor, VOCAB: tl.constexpr, BLOCK_N: tl.constexpr
) -> tl.tensor:
    best, best_ids = tl.full((BLOCK_N,), float("-inf"), tl.float32), tl.zeros((BLOCK_N,), tl.int32)
    for first in tl.range(0, VOCAB, BLOCK_N, loop_unroll_factor=2):
        ids = first + tl.arange(0, BLOCK_N)
        values = tl.load(scores + ids, ids < VOCAB, 0.0)
        better = (tl.load(odds + ids, ids < VOCAB, 0.0) > bar) & (values > best)
        best, best_ids = tl.where(better, values, best), tl.where(better, ids, best_ids)
    return tl.min(tl.where(best == tl.max(best), best_ids, VOCAB))
