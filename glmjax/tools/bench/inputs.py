"""Random batches and caches. Zeros would run faster than real data does, and would hide wrong results."""

import math
from dataclasses import replace

import jax.numpy as jnp
import numpy as np

from glmjax.loading.synthetic import uniform_noise
from glmjax.model.parts.batch import Batch
from glmjax.model.parts.cache import Cache
from pallas_kernels.arrays.paging import PAGE_SIZE, PagedCache
from pallas_kernels.formats.stacks import to_storage


def random_batch(vocab_size: int, sequences: int, tokens: int, context: int, *, decoding: bool) -> Batch:
    """The last `tokens` of each sequence, on shuffled pages."""
    random = np.random.default_rng(0)
    page_table = random.permutation(sequences * math.ceil(context / PAGE_SIZE)).reshape(sequences, -1)
    token_ids = random.integers(vocab_size, size=sequences * tokens)
    arrays = token_ids, np.full(sequences, tokens), np.full(sequences, context - tokens), page_table
    token_array, counts, past, table = (jnp.asarray(array, jnp.int32) for array in arrays)
    return Batch(token_array, counts, past, table, per_sequence=tokens if decoding else None)


def with_random_pages(cache: Cache) -> Cache:
    def random_part(part: PagedCache) -> PagedCache:
        data = to_storage(2 * uniform_noise(part.data.shape, part.data.shape[2]), part.dtype)
        return replace(part, data=data, scales=None if part.scales is None else jnp.ones_like(part.scales))

    return cache._replace(latent=random_part(cache.latent), index_keys=random_part(cache.index_keys))
