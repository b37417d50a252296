"""The indexer's scores, straight from the pages: sum over heads of weight * relu(query . key).

One kernel serves prefill and decode. A program takes a few adjacent rows and a share of their keys, so rows of one
sequence (a prompt chunk, or draft tokens) read each key once.
"""

import jax
import jax.numpy as jnp
import numpy as np
import triton
import triton.language as tl
from jaxtyping import Array, Float, Int32

from pallas_kernels.arrays.paging import (
    PAGE_SIZE,
    CacheRef,
    PagedCache,
    Rows,
    RowsRef,
    first_slot,
    load_slots,
    scores_row,
)
from pallas_kernels.backend import Backend
from pallas_kernels.indexer.prepare import IndexQueries
from pallas_kernels.launcher import Output, launch
from pallas_kernels.linear.matmul import contract, tile_width
from pallas_kernels.operation import operation

_REFERENCE_KEYS = 2**22  # gathered at a time


@operation
def mqa_logits(
    backend: Backend, queries: IndexQueries, rows: Rows, cache: PagedCache
) -> Float[Array, "tokens capacity"]:
    """Only the scores of the keys that a row sees whole are written: filling the rest would cost more than they do."""

    def one_row(row: tuple[IndexQueries, Int32[Array, " capacity"]]) -> Float[Array, " capacity"]:
        query, slots = row
        assert cache.scales is not None
        products = contract("hd,nd->hn", query.vectors.astype(backend.dtype), cache.read(slots, backend.dtype))
        return (jax.nn.relu(products) * query.weights[:, None]).sum(axis=0) * cache.scales[cache.layer.entry, slots]

    slots = rows.slots(jnp.arange(rows.capacity)[None, :])
    return jax.lax.map(one_row, (queries, slots), batch_size=max(_REFERENCE_KEYS // rows.capacity, 1))


@mqa_logits.register("triton")
def _triton(backend: Backend, queries: IndexQueries, rows: Rows, cache: PagedCache) -> Float[Array, "tokens capacity"]:
    tokens, heads, width = queries.vectors.shape
    tiles = backend.tiles("mqa_logits", tokens=tokens, per_sequence=rows.per_sequence or tokens)
    tile_rows = min(rows.per_sequence or tokens, tiles["rows"])
    row_tiles = triton.cdiv(tokens, tile_rows)
    splits = min(triton.cdiv(tiles["programs"], row_tiles), rows.capacity // PAGE_SIZE)
    return launch(backend, mqa_logits_kernel, (splits, row_tiles), tiles)(
        queries=queries,
        rows=rows.ref(),
        cache=cache.ref(),
        out=Output((tokens, rows.capacity), jnp.float32),
        tokens=np.int32(tokens),
        HEADS=heads,
        ROWS=tile_rows,
        BLOCK_H=tile_width(heads),
        BLOCK_K=tile_width(max(width, 32)),
        BLOCK_N=PAGE_SIZE,
    )["out"]


@triton.jit
def mqa_logits_kernel(
    queries: IndexQueries,
    rows: RowsRef,
    cache: CacheRef,
    out: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    NUM_STAGES: tl.constexpr,
) -> None:
    BLOCK_M: tl.constexpr = triton.next_power_of_2(ROWS)
    first_row = (tl.num_programs(1) - 1 - tl.program_id(1)) * ROWS  # the longest rows start first
    stop_row = tl.minimum(first_row + ROWS, tokens)
    tile = first_row + tl.arange(0, BLOCK_M)
    lengths = tl.load(rows.lengths + tile, tile < stop_row, 0) // rows.POOL
    sequences = tl.load(rows.sequences + tile, tile < stop_row, 0)

    # Keys take the rows of the product and (head, query) pairs its columns, so a thread holds all of a query's heads.
    pairs = tl.arange(0, BLOCK_M * BLOCK_H)
    pair_rows, pair_heads = first_row + pairs % BLOCK_M, pairs // BLOCK_M
    pair_offsets, pair_mask = pair_rows * HEADS + pair_heads, (pair_rows < stop_row) & (pair_heads < HEADS)
    columns = tl.arange(0, BLOCK_K)[None, :]
    vector_offsets = pair_offsets.to(tl.int64)[:, None] * cache.WIDTH + columns
    vectors = tl.load(queries.vectors + vector_offsets, pair_mask[:, None] & (columns < cache.WIDTH), 0.0)
    weights = tl.load(queries.weights + pair_offsets, pair_mask, 0.0)
    base, lanes = first_slot(cache), tl.arange(0, BLOCK_N)
    key_offsets = lanes[:, None] * cache.WIDTH + columns
    out_rows = scores_row(out, rows, tile)

    for sequence in range(tl.load(rows.sequences + first_row), tl.max(tl.where(lengths > 0, sequences, -1)) + 1):
        seen = tl.where(sequences == sequence, lengths, 0)
        longest = tl.max(seen)
        blocks = tl.cdiv(longest, BLOCK_N)
        share = tl.cdiv(blocks, tl.num_programs(0))
        start = tl.program_id(0) * share
        for block in tl.range(start, tl.minimum(start + share, blocks), num_stages=NUM_STAGES):
            # Whole pages are read unmasked. What lies past the end spoils only scores that are not stored.
            if rows.POOL == 1:  # a block is one page
                slot = base + tl.load(rows.page_table + sequence * rows.pages + block) * BLOCK_N
                keys = tl.load(cache.data + slot * cache.WIDTH + key_offsets, columns < cache.WIDTH, 0.0)
                scales = tl.load(cache.scales + slot + lanes)
            else:
                slots = base + load_slots(rows, sequence, block * BLOCK_N + lanes, block * BLOCK_N + lanes < longest)
                keys = tl.load(cache.data + slots[:, None] * cache.WIDTH + columns, columns < cache.WIDTH, 0.0)
                scales = tl.load(cache.scales + slots)
            positions = block * BLOCK_N + lanes
            terms = tl.maximum(tl.dot(keys, tl.trans(vectors)), 0.0) * weights[None, :]
            scores = tl.sum(terms.reshape(BLOCK_N, BLOCK_H, BLOCK_M), axis=1) * scales[:, None]
            tl.store(out_rows[None, :] + positions[:, None], scores, positions[:, None] < seen[None, :])
