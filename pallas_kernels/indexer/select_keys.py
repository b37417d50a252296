"""Scores and top-k together, in bounded memory."""

import functools
import math
from dataclasses import replace

import jax
from jaxtyping import Array, Int32

from pallas_kernels.arrays.padding import pad_rows
from pallas_kernels.arrays.paging import PagedCache, Rows
from pallas_kernels.backend import Backend
from pallas_kernels.indexer.logits import mqa_logits
from pallas_kernels.indexer.prepare import IndexQueries
from pallas_kernels.indexer.top_k import top_k_slots

SCORE_BYTES = 2**30 + 2**20  # the most scratch memory that scores take: 256 rows of a million keys, and their drafts
# A row of scores is as wide as the page table. A step with shorter contexts gets only one of these widths of it.
_REFERENCE_WIDTHS = (1024, 8192, 65536)  # the references score all of it
_KERNEL_WIDTH = 2**17  # the kernels do not, but narrow rows make for fewer blocks


def select_keys(
    backend: Backend, queries: IndexQueries, rows: Rows, cache: PagedCache, k: int
) -> Int32[Array, "tokens selected"]:
    """The slots of each row's best k keys, as `top_k_slots` gives them."""
    widths = _widths(backend, rows)
    branches = [
        functools.partial(_in_blocks, backend, queries, rows.up_to(width), cache, k)
        for width in (*widths, rows.capacity)
    ]
    return jax.lax.switch(sum(rows.lengths.max() > width * rows.pool for width in widths), branches)


def _widths(backend: Backend, rows: Rows) -> list[int]:
    if backend.kernels != "triton":
        return [width for width in _REFERENCE_WIDTHS if 8 * width < rows.capacity]
    # The choice waits for the host on ROCm, which a decoding step cannot afford.
    in_blocks = 4 * len(rows.lengths) * rows.capacity > SCORE_BYTES and rows.per_sequence is None
    return [_KERNEL_WIDTH] if in_blocks and rows.capacity > _KERNEL_WIDTH else []


def _in_blocks(
    backend: Backend, queries: IndexQueries, all_rows: Rows, cache: PagedCache, k: int
) -> Int32[Array, "tokens selected"]:
    def select(block: tuple[IndexQueries, Array, Array]) -> Int32[Array, "block selected"]:
        rows = replace(all_rows, sequences=block[1], lengths=block[2])
        return top_k_slots(backend, mqa_logits(backend, block[0], rows, cache), rows, k)

    everything = (queries, all_rows.sequences, all_rows.lengths)
    tokens, most = len(all_rows.lengths), max(SCORE_BYTES // (4 * all_rows.capacity), 1)
    block = math.ceil(tokens / math.ceil(tokens / most))
    if block == tokens:
        return select(everything)
    blocks = jax.tree.map(lambda array: pad_rows(array, block).reshape(-1, block, *array.shape[1:]), everything)
    selected = jax.lax.map(select, blocks)
    return selected.reshape(-1, selected.shape[-1])[:tokens]
