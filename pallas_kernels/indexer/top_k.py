"""Exact top-k of each row's range, as cache slots. Ties go to the lowest position, and NaN counts as -inf.

A short row is chosen from in registers, and a long one is read twice. The first pass keeps the maxima of 2k interleaved
buckets: their k-th largest cannot exceed the row's, and usually only about 1.4k scores reach it. The second pass lists
those, and the exact choice among them is made in registers. Should the list fill up, as under many ties, it is cut to
its best k and the bar rises.

A few long rows cannot fill a GPU. Each is then cut into parts, and a second launch chooses among the parts' winners.
"""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array, Float, Int32

from pallas_kernels.arrays.paging import Rows, RowsRef, load_slots, scores_row, selection_width
from pallas_kernels.arrays.ranks import ABSENT, as_rank
from pallas_kernels.backend import Backend
from pallas_kernels.launcher import InPlace, Output, launch
from pallas_kernels.operation import operation

_PART = tl.constexpr(8)  # a row of up to this many times k is not worth cutting
_MOST_PARTS = 8  # with more, the last could be shorter than k
_MOST_CANDIDATES = tl.constexpr(2**14)  # that `_best` can count
_GUESSES = tl.constexpr(14)


@operation
def top_k_slots(
    backend: Backend, scores: Float[Array, "tokens capacity"], rows: Rows, k: int
) -> Int32[Array, "tokens selected"]:
    """The slots of each row's best k positions, in order of position, and then -1 if it has fewer.

    With pooled keys there is one more column: a row's unfinished pool has no score, and always follows the chosen.
    """
    scores = jnp.pad(scores, ((0, 0), (0, max(k - scores.shape[1], 0))))
    complete = rows.lengths[:, None] // rows.pool
    in_range = jnp.arange(scores.shape[1]) < complete
    scores = jnp.where(in_range & ~jnp.isnan(scores), scores, -jnp.inf)
    _, positions = jax.lax.top_k(jnp.where(scores == 0, 0.0, scores), k)  # -0.0 ties with 0.0
    positions = jnp.sort(positions, axis=1)  # of a short row: 0 to k - 1, which covers an unfinished pool
    if rows.pool > 1:
        positions = jnp.concatenate([positions, jnp.maximum(complete, k)], axis=1)
    return rows.slots(positions)


@top_k_slots.register("triton")
def _triton(
    backend: Backend, scores: Float[Array, "tokens capacity"], rows: Rows, k: int
) -> Int32[Array, "tokens selected"]:
    tokens, capacity = scores.shape
    block = max(triton.next_power_of_2(k), 32)
    tiles = backend.tiles("top_k", tokens=tokens, k=k)
    most = min(_MOST_PARTS, max(_MOST_CANDIDATES.value // block, 1))
    splits = min(tiles.get("splits", 1), triton.cdiv(capacity, _PART.value * block), most)
    common = {"scores": scores, "rows": rows.ref(), "K": k, "BLOCK": block, "SPLITS": splits}
    results = launch(backend, top_k_kernel, (tokens, splits), tiles)(
        candidates=Output((tokens, splits, 2 * block), jnp.int32),
        winners=Output((tokens, splits * k), jnp.int32) if splits > 1 else None,
        out=Output((tokens, selection_width(k, rows.pool)), jnp.int32),
        **common,
    )
    if splits == 1:
        return results["out"]
    out = InPlace(results["out"], jnp.int32)
    return launch(backend, top_k_merge_kernel, (tokens,), tiles)(winners=results["winners"], out=out, **common)["out"]


@triton.jit
def _load_ranks(scores: tl.tensor, positions: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.where(mask, as_rank(tl.load(scores + positions, mask, 0.0)), ABSENT)


@triton.jit
def _load_run(scores: tl.tensor, first: tl.tensor, length: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Ranks from `first` on. Rows are whole pages, so reading on to a multiple of 16 is safe, and makes loads wide."""
    positions = first + tl.arange(0, SIZE)
    return tl.where(positions < length, _load_ranks(scores, positions, positions < tl.cdiv(length, 16) * 16), ABSENT)


@triton.jit
def _as_score(rank: tl.tensor) -> tl.tensor:
    return tl.where(rank < 0, -1.0, 1.0) * tl.abs(rank).to(tl.float32, bitcast=True)


@triton.jit
def _find_bar(ranks: tl.tensor, K: tl.constexpr, SLACK: tl.constexpr) -> tl.tensor:
    """A rank that K to K + SLACK entries reach; or, if ties allow none, the K-th largest.

    False position (the Illinois rule) takes half as many rounds as bisection, which follows it to bound the worst case.
    """
    AIM: tl.constexpr = K + SLACK / 2
    high = tl.max(ranks) + 1
    low = tl.min(tl.where(ranks == ABSENT, high, ranks))
    reached = tl.sum((ranks >= low).to(tl.int32))
    excess, lack, rounds, rose = reached - AIM, AIM + 0.0, 0, -1
    while (reached > K + SLACK) & (low + 1 < high):
        guess = as_rank(_as_score(low) + (_as_score(high) - _as_score(low)) * (excess / (excess + lack)))
        middle = (low & high) + ((low ^ high) >> 1)  # their mean, without overflow
        middle = tl.where((guess > low) & (guess < high) & (rounds < _GUESSES), guess, middle)
        count = tl.sum((ranks >= middle).to(tl.int32))
        rises = count >= K
        low, reached = tl.where(rises, middle, low), tl.where(rises, count, reached)
        high, kept = tl.where(rises, high, middle), tl.where(rises.to(tl.int32) == rose, 0.5, 1.0)
        excess, lack = tl.where(rises, count - AIM, excess * kept), tl.where(rises, lack * kept, AIM - count)
        rounds, rose = rounds + 1, rises.to(tl.int32)
    return low


@triton.jit
def _best(ranks: tl.tensor, K: tl.constexpr) -> "tuple[tl.tensor, ...]":
    """Which are the best K, the place of each among those, and the bar they cleared."""
    tl.static_assert(ranks.shape[0] <= _MOST_CANDIDATES)
    bar = _find_bar(ranks, K, 0)
    above, level = (ranks > bar).to(tl.int32), (ranks == bar).to(tl.int32)
    room = K - tl.sum(above)
    running = tl.cumsum(above + (level << 16), 0)  # two counts in one scan
    levels = running >> 16
    chosen = (ranks > bar) | ((ranks == bar) & (levels <= room))
    return chosen, (running & 0xFFFF) + tl.minimum(levels, room) - 1, bar


@triton.jit
def _choose(
    scores: tl.tensor, candidates: tl.tensor, count: tl.tensor, K: tl.constexpr, SIZE: tl.constexpr
) -> "tuple[tl.tensor, ...]":
    """The candidates' positions, and the `_best` of them."""
    tl.debug_barrier()  # other threads wrote the list
    listed = tl.arange(0, SIZE) < count
    positions = tl.load(candidates + tl.arange(0, SIZE), listed, 0)
    chosen, places, bar = _best(_load_ranks(scores, positions, listed), K)
    tl.debug_barrier()  # the caller may overwrite the list
    return positions, chosen, places, bar


@triton.jit
def _seen_slots(rows: RowsRef, sequence: tl.tensor, positions: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    seen = positions * rows.POOL < tokens
    return tl.where(seen, load_slots(rows, sequence, positions, seen), -1)


@triton.jit
def _select(
    scores: tl.tensor, length: tl.tensor, candidates: tl.tensor, K: tl.constexpr, BLOCK: tl.constexpr
) -> "tuple[tl.tensor, ...]":
    """The best K of more than K scores, as `_choose` gives them."""
    LIST: tl.constexpr = 2 * BLOCK
    lanes = tl.arange(0, BLOCK)
    maxima = tl.full((LIST,), ABSENT, tl.int32)
    for first in tl.range(0, length, LIST, loop_unroll_factor=2):
        maxima = tl.maximum(maxima, _load_run(scores, first, length, LIST))
    bar = _find_bar(maxima, K, BLOCK // 8)

    count = 0
    upcoming = _load_run(scores, 0, length, BLOCK)
    for first in range(0, length, BLOCK):
        ranks, upcoming = upcoming, _load_run(scores, first + BLOCK, length, BLOCK)
        found = tl.sum((ranks >= bar).to(tl.int32))
        if count + found > LIST:
            listed, best, places, bar = _choose(scores, candidates, count, K, LIST)
            tl.store(candidates + places, listed, best)
            bar += 1  # a later position loses a tie
            count, found = K, tl.sum((ranks >= bar).to(tl.int32))
        tl.store(candidates + count + tl.cumsum((ranks >= bar).to(tl.int32), 0) - 1, first + lanes, ranks >= bar)
        count += found
    return _choose(scores, candidates, count, K, LIST)


@triton.jit
def _part_count(length: tl.tensor, BLOCK: tl.constexpr, SPLITS: tl.constexpr) -> tl.tensor:
    return tl.minimum(tl.cdiv(length, _PART * BLOCK), SPLITS)


@triton.jit
def top_k_kernel(
    scores: tl.tensor,
    rows: RowsRef,
    candidates: tl.tensor,
    winners: tl.tensor,
    out: tl.tensor,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    row = (tl.num_programs(0) - 1 - tl.program_id(0)).to(tl.int64)  # the longest rows start first
    part, tokens, sequence = tl.program_id(1), tl.load(rows.lengths + row), tl.load(rows.sequences + row)
    length = tokens // rows.POOL
    parts = _part_count(length, BLOCK, SPLITS)
    if part > 0 and part >= parts:
        return
    out += row * (K + 1 if rows.POOL > 1 else K)
    if rows.POOL > 1:
        tl.store(out + K, _seen_slots(rows, sequence, tl.maximum(length, K), tokens))
    if length <= K:
        lanes = tl.arange(0, BLOCK)
        tl.store(out + lanes, _seen_slots(rows, sequence, lanes, tokens), lanes < K)
        return
    SHORT: tl.constexpr = min(4 * BLOCK, _MOST_CANDIDATES)
    if length <= SHORT:
        best, order, _bar = _best(_load_run(scores_row(scores, rows, row), 0, length, SHORT), K)
        tl.store(out + order, load_slots(rows, sequence, tl.arange(0, SHORT), tl.arange(0, SHORT) < length), best)
        return

    share = tl.cdiv(length, parts * 16) * 16
    start = part * share
    scores = scores_row(scores, rows, row) + start
    candidates += (row * SPLITS + part) * (2 * BLOCK)
    positions, chosen, places, _ = _select(scores, tl.minimum(share, length - start), candidates, K, BLOCK)
    if parts == 1:
        tl.store(out + places, load_slots(rows, sequence, positions, chosen), chosen)
    elif SPLITS > 1:
        tl.store(winners + (row * SPLITS + part) * K + places, start + positions, chosen)


@triton.jit
def top_k_merge_kernel(
    scores: tl.tensor,
    rows: RowsRef,
    winners: tl.tensor,
    out: tl.tensor,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    SIZE: tl.constexpr = triton.next_power_of_2(SPLITS) * BLOCK
    row = tl.program_id(0).to(tl.int64)
    parts = _part_count(tl.load(rows.lengths + row) // rows.POOL, BLOCK, SPLITS)
    if parts > 1:
        scores = scores_row(scores, rows, row)
        positions, chosen, places, _ = _choose(scores, winners + row * SPLITS * K, parts * K, K, SIZE)
        slots = load_slots(rows, tl.load(rows.sequences + row), positions, chosen)
        tl.store(out + row * (K + 1 if rows.POOL > 1 else K) + places, slots, chosen)
