"""Scores and top-k together, in bounded memory."""

import functools
from dataclasses import replace

import jax
from jaxtyping import Array, Int32

from pallas_kernels.arrays.padding import pad_rows
from pallas_kernels.arrays.paging import PagedCache, Rows
from pallas_kernels.backend import Backend
from pallas_kernels.indexer.logits import mqa_logits
from pallas_kernels.indexer.prepare import IndexQueries
from pallas_kernels.indexer.top_k import top_k_slots

SCORE_BYTES = 2**30  # the most scratch memory that scores take, whatever the context
# The references score a whole page table, whatever a row's length. So they get only as much of it as the step needs.
_REFERENCE_WIDTHS = (1024, 8192, 65536)


def select_keys(
    backend: Backend, queries: IndexQueries, rows: Rows, cache: PagedCache, k: int
) -> Int32[Array, "tokens selected"]:
    """The slots of each row's best k keys, as `top_k_slots` gives them."""
    widths = [width for width in _REFERENCE_WIDTHS if backend.kernels != "triton" and 8 * width < rows.capacity]
    branches = [
        functools.partial(_in_blocks, backend, queries, rows.up_to(width), cache, k)
        for width in (*widths, rows.capacity)
    ]
    return jax.lax.switch(sum(rows.lengths.max() > width * rows.pool for width in widths), branches)


def _in_blocks(
    backend: Backend, queries: IndexQueries, all_rows: Rows, cache: PagedCache, k: int
) -> Int32[Array, "tokens selected"]:
    def select(block: tuple[IndexQueries, Array, Array]) -> Int32[Array, "block selected"]:
        rows = replace(all_rows, sequences=block[1], lengths=block[2])
        return top_k_slots(backend, mqa_logits(backend, block[0], rows, cache), rows, k)

    everything = (queries, all_rows.sequences, all_rows.lengths)
    tokens, block = len(all_rows.lengths), max(SCORE_BYTES // (4 * all_rows.capacity), 1)
    if tokens <= block:
        return select(everything)
    blocks = jax.tree.map(lambda array: pad_rows(array, block).reshape(-1, block, *array.shape[1:]), everything)
    selected = jax.lax.map(select, blocks)
    return selected.reshape(-1, selected.shape[-1])[:tokens]
