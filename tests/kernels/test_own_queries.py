"""A prompt that is split by token gives a kernel all the keys and some of the queries. Each gets what it would have."""

import jax
import numpy as np

from pallas_kernels.attention.prepare import prepare_mla
from pallas_kernels.backend import BFLOAT16
from pallas_kernels.indexer.prepare import prepare_index
from tests.support.kernels.attention import latent_inputs, write_latents
from tests.support.kernels.flash import SMALL_FLASH
from tests.support.kernels.indexer import index_inputs, pooling_inputs, write_index, write_pools
from tests.support.kernels.inputs import BF16_ERROR, FP8_BLOCKS, Random, error, layer, run, vector, with_pallas
from tests.support.kernels.steps import Step


def own(rows):
    return jax.tree.map(lambda array: array[3:8], rows)


def assert_equal_bits(actual, expected):
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a.view(np.uint8), b.view(np.uint8)), actual, expected)


def test_attention(pair, size):
    def some(backend, queries, keys, kv_b, gain, rotary, slots, cache):
        weights = kv_b.matrix(), vector(gain), 1e-5
        return prepare_mla(backend, own(queries), keys, *weights, own(rotary), slots, cache.at(layer()), None, rotary)

    inputs = latent_inputs(Random(), size, size.tokens["decode"], FP8_BLOCKS, BFLOAT16)
    (actual, cache), (expected, whole_cache) = (run(pair.triton, each, *inputs) for each in (some, write_latents))
    assert error(actual, own(expected)) < BF16_ERROR  # fewer queries get other tiles
    cached, whole = (each.data[1, inputs[5][:-1]].view(BFLOAT16) for each in (cache, whole_cache))
    assert error(cached, whole) < BF16_ERROR


@with_pallas()
def test_the_indexer(pair, size):
    def some(backend, queries, keys, weights, gain, bias, rotary, slots, cache):
        place = own(rotary), slots, cache.at(layer()), rotary
        return prepare_index(backend, own(queries), keys, own(weights), vector(gain), vector(bias), *place)

    inputs = index_inputs(Random(), size)
    actual, (queries, cache) = (run(pair.triton, each, *inputs) for each in (some, write_index))
    assert_equal_bits(actual, (own(queries), cache))


def test_pooled_keys(pair):
    (queries, keys, weights, gates), *rest = inputs = pooling_inputs(Random(), SMALL_FLASH, Step.of([9, 5], [62, 7]))
    actual = run(pair.triton, write_pools, (own(queries), keys, own(weights), gates), *rest)
    index_queries, *caches = run(pair.triton, write_pools, *inputs)
    assert_equal_bits(actual, (own(index_queries), *caches))
