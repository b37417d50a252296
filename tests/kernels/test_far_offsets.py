"""Data past byte 2^31, and past element 2^31, gives the very result that it gives near the start."""

import functools
from dataclasses import replace

import jax
import numpy as np
import pytest
from jax.experimental.buffer_callback import buffer_callback

from pallas_kernels.architecture import FP8_OCP
from pallas_kernels.arrays.paging import PAGE_SIZE
from pallas_kernels.attention.values import expand_values
from pallas_kernels.backend import BFLOAT16
from pallas_kernels.formats.activations import Activations, Forms
from pallas_kernels.formats.stacks import Layer
from pallas_kernels.indexer.top_k import top_k_slots
from pallas_kernels.kda.reference import keep_tokens
from pallas_kernels.linear.projection import linear
from tests.support.kernels.attention import attend, attention_inputs, latent_inputs, random_kv_b, write_latents
from tests.support.kernels.indexer import index_inputs, pooling_inputs, random_queries, score, write_index, write_pools
from tests.support.kernels.inputs import FP8_BLOCKS, Random, assert_same, far_pages, moved, run
from tests.support.kernels.kda import mix, step_inputs
from tests.support.kernels.moe import expert_stacks, random_routing, routed_mlp
from tests.support.kernels.steps import Step

pytestmark = pytest.mark.ci

FAR_LAYER = 4


def test_dense_weights(pair, size):
    random = Random()
    mixed, stack = random.normal(3, size.heads, size.latent), random_kv_b(random, size, FP8_BLOCKS)
    queries, keys, _, *rest = latent_inputs(random, size, 3, FP8_BLOCKS, BFLOAT16)

    def operation(backend, stack):
        return (
            linear(backend, Activations(jax.numpy.asarray(mixed[:, 0])), [stack.matrix()]),
            expand_values(backend, mixed, stack.matrix(), size.value, Forms()),
            write_latents(backend, queries, keys, stack, *rest)[0],
        )

    assert_same(run(pair.triton, operation, stack.far()), run(pair.triton, operation, stack))


def test_expert_weights(pair, size):
    random = Random()
    inputs = Activations(random.normal(3, size.hidden)), random_routing(random, size, 3)
    gate, _, down = expert_stacks(random, size, FP8_BLOCKS)
    far_gate = gate.far()
    far = run(pair.triton, routed_mlp, *inputs, far_gate, far_gate, down.far())
    assert_same(far, run(pair.triton, routed_mlp, *inputs, gate, gate, down))


@pytest.mark.parametrize("which", ["index", "latent"])
def test_cache_writes(pair, size, which):
    if which == "index":
        write, (*inputs, slots, cache) = write_index, index_inputs(Random(), size)
    else:
        write, (*inputs, slots, cache) = write_latents, latent_inputs(Random(), size, 3, FP8_BLOCKS, BFLOAT16)
    far_cache, pages = far_pages(cache)
    _, written = jax.jit(lambda cache: write(pair.triton, *inputs, moved(slots, pages), cache), donate_argnums=0)(
        far_cache
    )
    assert_same(
        jax.tree.map(lambda array: np.asarray(array[:, pages * PAGE_SIZE :]), written),
        run(pair.triton, write, *inputs, slots, cache)[1],
    )


def test_attention_reads(pair, size):
    queries, selected, lengths, cache = attention_inputs(Random(), size, 6, BFLOAT16)
    far_cache, pages = far_pages(cache)
    far = run(pair.triton, attend(size), queries, moved(selected, pages), lengths, far_cache)
    assert_same(far, run(pair.triton, attend(size), queries, selected, lengths, cache))


def test_index_keys_and_scores(pair, size):
    random = Random()
    rows = random.rows([1] * 5, [size.context] * 5, per_sequence=1)
    queries, cache = random_queries(random, size, 5), random.cache(rows, size.index_width, FP8_OCP, scaled=True)

    def select(backend, rows, cache):
        return top_k_slots(backend, score(backend, queries, rows, cache), rows, size.top_k)

    far_cache, pages = far_pages(cache)
    wide_table = np.pad(rows.page_table + pages, ((0, 0), (0, 2**27 // PAGE_SIZE)))  # 2^29 bytes of scores a row
    far = run(pair.triton, select, replace(rows, page_table=wide_table), far_cache)
    assert_same(far, moved(run(pair.triton, select, rows, cache), pages))


def assert_same_in_a_far_layer(backend, operation, state, far):
    """`operation(backend, state, layer)` gives results and a state, whose arrays numbered `far` get so many slots that
    2^31 elements lie before the layer. Nothing writes the other slots, so on a CPU they take no memory.
    """
    arrays, structure = jax.tree.flatten(state)
    many = 2**31 // (FAR_LAYER * arrays[far[0]][0, 0].size) + 1

    def place(_context, room, array):
        np.asarray(room)[FAR_LAYER, : array.shape[1]] = np.asarray(array)[1]

    def spread(array, wide):
        shape = jax.ShapeDtypeStruct((FAR_LAYER + 1, many if wide else array.shape[1], *array.shape[2:]), array.dtype)
        if jax.default_backend() == "cpu":
            return buffer_callback(place, shape)(array)
        return jax.numpy.zeros(shape.shape, shape.dtype).at[FAR_LAYER, : array.shape[1]].set(array[1])

    def in_far_layer(backend, arrays, far):
        state = structure.unflatten([spread(array, number in far) for number, array in enumerate(arrays)])
        results, state = operation(backend, state, Layer.at(FAR_LAYER))
        used = zip(jax.tree.leaves(state), arrays, strict=True)
        return results, [after[FAR_LAYER, : before.shape[1]] for after, before in used]

    assert_same(*(run(backend, functools.partial(in_far_layer, far=each), arrays) for each in (far, ())))


@pytest.mark.slow
@pytest.mark.parametrize("far", [[0], [1], [2]], ids=["matrices", "history", "log"])
def test_kda_state(pair, flash, far):
    step = Step.of([2, 5], [9, 9], tokens=7)  # drafts beside a prompt chunk
    inputs, weights, _, state = step_inputs(flash, step, drafts=1)

    def operation(backend, state, layer):
        outputs, state = mix(backend, inputs, weights, jax.device_put(step), state, layer)
        return outputs, keep_tokens(backend, step.spans, step.spans.counts, state)

    assert_same_in_a_far_layer(pair.triton, operation, state, far)


@pytest.mark.slow
@pytest.mark.parametrize("far", [[0, 1], [2]], ids=["keys", "open-pools"])
def test_pooled_keys(pair, flash, far):
    *inputs, cache, ring = pooling_inputs(Random(), flash, Step.of([3], [6], tokens=3))

    def operation(backend, state, layer):
        queries, *state = write_pools(backend, *inputs, *state, layer)
        return queries, state

    assert_same_in_a_far_layer(pair.triton, operation, [cache, ring], far)
