"""Which prompt chunks of a step attend densely, and the mask that keeps them to the keys that they selected.

Gathering a query's keys costs about ten times as much for each key as sharing them in a tile of queries does. So while
a context is short, it is faster to score all of it and to mask what the indexer left out.
"""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
import triton
import triton.language as tl
from jaxtyping import Array, Int32

from pallas_kernels.arrays.history import Spans
from pallas_kernels.arrays.paging import PAGE_SIZE, PagedCache, Rows
from pallas_kernels.attention.sparse import selected_slots
from pallas_kernels.backend import Backend
from pallas_kernels.launcher import Output, launch
from pallas_kernels.operation import operation

_PAGE_SIZE = tl.constexpr(PAGE_SIZE)
_LARGEST_POOL = 16  # whose bits `mask_kernel` can set at once


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DensePrompts:
    """The keys of the chosen sequences lie end to end in one list. Each one's last key is repeated to fill a tile."""

    rows: Int32[Array, " tokens"]  # 1 for a token that attends densely
    key_slots: Int32[Array, " keys"]  # -1 after the last sequence
    key_positions: Int32[Array, " keys"]
    tiles: Int32[Array, "tiles 4"]  # of queries: first row, rows, the sequence's first key, and how many keys they see
    reach: int = field(metadata={"static": True})  # the most keys of one sequence


def key_room(backend: Backend, tokens: int, heads: int) -> tuple[int, int]:
    """The most keys that one sequence of a step may bring, and all, before padding. Zeros if no chunk is dense."""
    if backend.kernels != "triton":
        return 0, 0
    rule = backend.tiles("dense_prompts", tokens=tokens, heads=heads)
    reach = min(rule["most_keys"], rule["keys_per_query"] * tokens)
    return (reach, max(reach, 2 * tokens)) if min(tokens, reach) >= rule["from_tokens"] else (0, 0)


def choose_dense_prompts(backend: Backend, rows: Rows, spans: Spans, heads: int, pool: int) -> DensePrompts | None:
    tokens = len(rows.lengths)
    if rows.per_sequence or pool > _LARGEST_POOL:
        return None
    reach, room = key_room(backend, tokens, heads)
    if not room:
        return None
    rule, tiles = (backend.tiles(name, tokens=tokens, heads=heads) for name in ("dense_prompts", "dense_mla"))
    block_m, unit = tiles["block_m"], max(tiles["block_n"], PAGE_SIZE)
    most_sequences, reach = min(len(spans.counts), tokens // rule["from_tokens"]), min(reach, rows.capacity)
    room = (min(room, most_sequences * reach) // unit + most_sequences) * unit

    lengths = spans.past + spans.counts
    worth = (spans.counts >= rule["from_tokens"]) & (
        lengths <= jnp.minimum(rule["keys_per_query"] * spans.counts, reach)
    )
    padded = jnp.where(worth, -(-lengths // unit) * unit, 0)
    chosen = worth & (padded.cumsum() <= room)

    owners, places = _spread(padded * chosen, room)
    positions = jnp.minimum(places, lengths[owners] - 1)
    slots = rows.page_table[owners, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
    key_slots = jnp.where(places < (padded * chosen)[owners], slots, -1)

    owners, numbers = _spread(-(-spans.counts // block_m) * chosen, tokens // block_m + most_sequences)
    done = numbers * block_m
    counts = jnp.clip((spans.counts * chosen)[owners] - done, 0, block_m)
    first_keys, seen = (padded.cumsum() - padded)[owners], spans.past[owners] + done + counts
    query_tiles = jnp.stack([spans.starts[owners] + done, counts, first_keys, seen], axis=1)
    dense_rows = (chosen[rows.sequences] & (rows.lengths > 0)).astype(jnp.int32)
    return DensePrompts(dense_rows, key_slots, positions, query_tiles, triton.cdiv(reach, unit) * unit)


def _spread(counts: Int32[Array, " owners"], size: int) -> tuple[Int32[Array, " size"], Int32[Array, " size"]]:
    """Lays runs end to end. For each place, whose run it is in and where. The last owner's runs on to the end."""
    starts, places = counts.cumsum() - counts, jnp.arange(size)
    owners = (places[:, None] >= starts).sum(axis=1, dtype=jnp.int32) - 1
    return owners, places - starts[owners]


@operation
def selection_mask(
    backend: Backend,
    selected: Int32[Array, "tokens k"],
    lengths: Int32[Array, " tokens"],
    dense: DensePrompts,
    cache: PagedCache,
    pool: int,
) -> Int32[Array, "tokens reach/32"]:
    """A bit for each position that a dense row attends to, the lowest first. `selected` is as `sparse_mla` takes it."""
    page_positions, lengths, tokens = _page_positions(dense, cache), lengths * dense.rows, len(selected)
    slots = selected_slots(selected, lengths, pool)
    positions = page_positions[slots // PAGE_SIZE] + slots % PAGE_SIZE
    positions = jnp.where((slots >= 0) & (positions < lengths[:, None]), positions, dense.reach)
    bits = jnp.zeros((tokens, dense.reach), bool).at[np.arange(tokens)[:, None], positions].set(True, mode="drop")
    return jnp.packbits(bits, axis=1, bitorder="little").view(jnp.int32)


@selection_mask.register("triton")
def _triton(
    backend: Backend,
    selected: Int32[Array, "tokens k"],
    lengths: Int32[Array, " tokens"],
    dense: DensePrompts,
    cache: PagedCache,
    pool: int,
) -> Int32[Array, "tokens reach/32"]:
    page_positions, lengths, tokens = _page_positions(dense, cache), lengths * dense.rows, len(selected)
    return launch(backend, mask_kernel, (tokens,), {})(
        selected=selected,
        lengths=lengths,
        page_positions=page_positions,
        out=Output((tokens, dense.reach // 32), jnp.int32),
        K=selected.shape[1],
        POOL=pool,
        WORDS=dense.reach // 32,
    )["out"]


def _page_positions(dense: DensePrompts, cache: PagedCache) -> Int32[Array, " pages"]:
    """Where each page starts in its sequence. Sequences that share a page have it at the same position."""
    page_count, first_slots = cache.data.shape[1] // PAGE_SIZE, dense.key_slots[::PAGE_SIZE]
    pages = jnp.where(first_slots >= 0, first_slots // PAGE_SIZE, page_count)
    first_positions = dense.key_positions[::PAGE_SIZE] // PAGE_SIZE * PAGE_SIZE
    return jnp.zeros(page_count, jnp.int32).at[pages].set(first_positions, mode="drop")


@triton.jit
def mask_kernel(
    selected: tl.tensor,
    lengths: tl.tensor,
    page_positions: tl.tensor,
    out: tl.tensor,
    K: tl.constexpr,
    POOL: tl.constexpr,
    WORDS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    words, entries = tl.arange(0, triton.next_power_of_2(WORDS)), tl.arange(0, triton.next_power_of_2(K))
    tl.store(out + token * WORDS + words, 0, words < WORDS)
    length = tl.load(lengths + token)
    count = tl.minimum(length, K) if POOL == 1 else tl.minimum(length // POOL, K - 1) + tl.minimum(length % POOL, 1)
    slots = tl.load(selected + token * K + entries, entries < count, 0) * POOL
    positions = tl.load(page_positions + slots // _PAGE_SIZE) + slots % _PAGE_SIZE
    seen = tl.where(entries < count, tl.minimum(length - positions, POOL), 0)  # of the pool's tokens
    tl.debug_barrier()  # other threads wrote the zeros
    bits = ((1 << tl.maximum(seen, 0)) - 1) << (positions % 32)
    tl.atomic_or(out + token * WORDS + positions // 32, bits, seen > 0, sem="relaxed")
