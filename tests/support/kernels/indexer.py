"""Inputs for the indexer's kernels, and calls of them."""

import jax
import numpy as np

from pallas_kernels.architecture import FP8_OCP
from pallas_kernels.arrays.paging import PAGE_SIZE, PagedCache
from pallas_kernels.backend import BFLOAT16, FLOAT32
from pallas_kernels.indexer.logits import mqa_logits
from pallas_kernels.indexer.pooled import Pooling, prepare_pooled_index
from pallas_kernels.indexer.prepare import IndexQueries, prepare_index
from tests.support.kernels.inputs import (
    layer,
    slots_of,
    vector,
)


def index_inputs(random, size):
    """The arguments of `write_index`. The last token is padding."""
    tokens = size.tokens["decode"]
    rows = random.rows([tokens], [size.context])
    slots = np.append(slots_of(rows, 0, rows.lengths[:-1] - 1), -1).astype(np.int32)
    return (
        random.normal(tokens, size.index_heads, size.index_width),
        random.normal(tokens, size.index_width) + 1,
        random.normal(tokens, size.index_heads),
        random.vector(size.index_width),
        random.vector(size.index_width, mean=0.0),
        random.rotary(tokens, size.rope),
        slots,
        random.cache(rows, size.index_width, FP8_OCP, scaled=True),
    )


def write_index(backend, queries, keys, weights, gain, bias, rotary, slots, cache):
    return prepare_index(backend, queries, keys, weights, vector(gain), vector(bias), rotary, slots, cache.at(layer()))


def random_queries(random, size, tokens):
    vectors = random.normal(tokens, size.index_heads, size.index_width, dtype=FP8_OCP)
    return IndexQueries(vectors, random.normal(tokens, size.index_heads, dtype=np.float32))


def score(backend, queries, rows, cache):
    return mqa_logits(backend, queries, rows, cache.at(layer()))


def score_patterns(random, capacity, k):
    noise = random.numpy.standard_normal(capacity).astype(np.float32)
    special = np.array([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-30, -1e-30], np.float32)
    return [
        noise,
        -np.abs(noise),
        np.zeros_like(noise),
        np.round(noise),
        np.sort(noise),
        np.sort(noise)[::-1],
        np.where(np.arange(capacity) % 4 == 0, np.sort(noise) + 100, noise),  # the best crowd into few buckets
        random.numpy.choice(special, capacity),
        np.where(np.arange(capacity) % k == 3, noise, np.float32(np.nan)),
    ]


POOL = 4


def pool_slots(rows, sequence, pools):
    return slots_of(rows, sequence, pools * POOL) // POOL


def pooled_cache(random, rows, width, lengths):
    """Random in layer 1 for the whole pools within each sequence's length, and NaN everywhere else."""
    shape = (2, (rows.page_table.size + 1) * PAGE_SIZE // POOL)
    data, scales = np.full((*shape, width), np.nan, FP8_OCP), np.full(shape, np.nan, FLOAT32)
    for sequence, length in enumerate(lengths):
        slots = pool_slots(rows, sequence, np.arange(length // POOL))
        data[1, slots] = random.normal(len(slots), width, dtype=FP8_OCP)
        scales[1, slots] = 2.0 ** random.numpy.integers(-2, 2, len(slots))
    return PagedCache(data.view(np.uint8), scales, FP8_OCP)


def projections(random, size, *tokens):
    """Queries, keys, head weights and gates."""
    heads, width = size.index_heads, size.index_width
    queries, weights = random.normal(*tokens, heads, width), random.normal(*tokens, heads)
    return queries, random.normal(*tokens, width) + BFLOAT16.type(1), weights, random.normal(*tokens, width)


def pooling_inputs(random, size, step, drafts=0):
    """The arguments of `write_pools`."""
    width = size.index_width
    return (
        tuple(map(step.padded, projections(random, size, len(step.rows.lengths)))),
        (random.vector(width), random.vector(width, mean=0.0), random.normal(2, POOL, width, dtype=FLOAT32)),
        step,
        pooled_cache(random, step.rows, width, step.spans.past),
        step.ring(random, 2, POOL + drafts, width, POOL - 1),
    )


def write_pools(backend, projected, weights, step, cache, ring, at=None):
    rows, pooling = jax.tree.map(jax.numpy.asarray, step.rows), Pooling(*map(vector, weights))
    place = rows.pooled(POOL), step.spans, rows.slots(rows.lengths[:, None] - 1)[:, 0]
    return prepare_pooled_index(backend, *projected, pooling, *place, cache.at(at or layer()), ring.at(at or layer()))
