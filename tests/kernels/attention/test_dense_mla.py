"""Prompt chunks that attend densely get what the gather would have given them."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from pallas_kernels.architecture import FP8_OCP
from pallas_kernels.attention.attend import AttentionMetadata, absorb_and_cache, attend
from pallas_kernels.attention.dense_prompts import choose_dense_prompts, selection_mask
from pallas_kernels.backend import BFLOAT16
from pallas_kernels.formats.activations import Forms
from pallas_kernels.indexer.top_k import top_k_slots
from tests.support.kernels.attention import random_kv_b
from tests.support.kernels.flash import with_tiles
from tests.support.kernels.gfx950_cases import GFX950, SHARE, as_gfx950_code
from tests.support.kernels.inputs import (
    BF16_ERROR,
    FP8_BLOCKS,
    FP8_ERROR,
    PLAIN,
    SMALL,
    Random,
    dequantized,
    error,
    layer,
    run,
    slots_of,
    vector,
)
from tests.support.kernels.steps import Step


def mixed_step(pair, size):
    """A decoding token, a fresh prompt, a short one, a later chunk that shares its first page, and one too far on."""
    scale = 1 if size.heads == SMALL.heads else 16
    counts, past = scale * np.array([0, 133, 0, 5, 70, 40]), scale * np.array([90, 0, 0, 0, 131, 290])
    step = Step.of([1, *counts[1:]], past)
    table = step.rows.page_table.copy()
    table[4, 0] = table[1, 0]
    pair = with_tiles(pair, "dense_prompts", from_tokens=32 * scale, keys_per_query=6)
    return pair, step._replace(rows=replace(step.rows, page_table=table))


def attention(size, pool, forms):
    def operation(backend, queries, kv_b, gain, rotary, selected, step, cache):
        step = AttentionMetadata.of(backend, *step, rotary, size.heads, pool)
        step, kv_b, cache = step._replace(slots=np.full(len(queries), -1, np.int32)), kv_b.matrix(), cache.at(layer())
        keys = np.zeros((len(queries), cache.data.shape[2]), BFLOAT16)
        queries, _ = absorb_and_cache(backend, step, queries, keys, kv_b, vector(gain), 1, cache)
        selection = step.selection(backend, selected, cache)
        return attend(backend, step, queries, selection, cache, kv_b, size.value, forms), step.dense_rows

    return operation


def attention_inputs(pair, size, step, pool, weight_format, cache_dtype):
    random, rows = Random(), step.rows.pooled(pool)
    tokens = len(rows.lengths)
    scores = random.normal(tokens, rows.capacity, dtype=np.float32)
    return (
        random.normal(tokens, size.heads, size.nope + size.rope),
        random_kv_b(random, size, weight_format),
        random.vector(size.latent),
        random.rotary(tokens, size.rope) if size.rope else None,
        run(pair.xla, lambda backend, *inputs: top_k_slots(backend, *inputs, size.top_k // pool), scores, rows),
        step,
        random.cache(step.rows, size.latent + size.rope, cache_dtype),
    )


@pytest.mark.parametrize(
    ("pool", "weight_format", "cache_dtype"),
    [(1, FP8_BLOCKS, BFLOAT16), (4, PLAIN, FP8_OCP)],
    ids=["glm", "flash"],
)
@pytest.mark.ci
def test_a_step_with_dense_and_gathered_rows(pair, size, pool, weight_format, cache_dtype):
    size = size if pool == 1 else replace(size, nope=size.nope + size.rope, rope=0)
    pair, step = mixed_step(pair, size)
    forms = Forms(group=min(size.value & -size.value, 128))
    inputs = attention_inputs(pair, size, step, pool, weight_format, cache_dtype)
    (actual, dense), (expected, _) = pair.run(attention(size, pool, forms), *inputs)

    np.testing.assert_array_equal(dense, np.isin(step.rows.sequences, [1, 4]) & (step.rows.lengths > 0))
    for rows in map(step.rows_of, (1, 4)):
        assert error(actual.wide[rows], expected.wide[rows]) < BF16_ERROR
    gathered, _ = run(
        with_tiles(pair, "dense_prompts", from_tokens=2**20).triton, attention(size, pool, forms), *inputs
    )
    np.testing.assert_array_equal(actual.wide[dense == 0], gathered.wide[dense == 0])
    requantized = run(pair.xla, forms.make, actual.wide)
    assert error(dequantized(actual, forms.group), dequantized(requantized, forms.group)) < FP8_ERROR


@pytest.mark.filterwarnings("ignore:All-NaN")
def test_a_nan_reaches_only_the_tokens_that_attend_to_it(pair, size):
    """Or it would spread to earlier pages, which other requests may share."""
    pair, step = with_tiles(pair, "dense_prompts", from_tokens=32), Step.of([100], [0])
    *inputs, selected, _, cache = attention_inputs(pair, size, step, 1, PLAIN, BFLOAT16)
    slot = slots_of(step.rows, 0, 70)
    cache.data[1, slot, 0] = BFLOAT16.type(np.nan).view(np.uint16)
    values, dense = run(pair.triton, attention(size, 1, Forms()), *inputs, selected, step, cache)
    assert dense[:100].all()
    np.testing.assert_array_equal(np.isnan(values.wide.astype(np.float32)).any(axis=1), (selected == slot).any(axis=1))


@pytest.mark.parametrize("pool", [1, 4, 16])
def test_the_mask_has_a_bit_for_each_selected_token(pair, size, pool):
    pair, step = mixed_step(pair, size)
    *_, selected, _, cache = attention_inputs(pair, size, step, pool, PLAIN, FP8_OCP)
    dense = run(pair.triton, lambda backend, step: choose_dense_prompts(backend, *step, size.heads, pool), step)
    actual, expected = pair.run(
        lambda *inputs: selection_mask(*inputs, pool), selected, step.rows.lengths, dense, cache
    )
    np.testing.assert_array_equal(actual, expected)
    lengths = step.rows.lengths * dense.rows
    counts = np.unpackbits(actual.view(np.uint8), axis=1).sum(axis=1)
    np.testing.assert_array_equal(counts, np.minimum(lengths - lengths % pool, size.top_k) + lengths % pool)


def test_chunks_that_the_scratch_memory_cannot_hold_gather(pair):
    pair = with_tiles(pair, "dense_prompts", from_tokens=32, most_keys=256, keys_per_query=8)
    step = Step.of([32] * 5, [0, 224, 225, 224, 224])
    dense = run(pair.triton, lambda backend, step: choose_dense_prompts(backend, *step, 8, 1), step)
    assert dense.rows[step.spans.starts].tolist() == [1, 1, 0, 1, 0]
    assert (dense.key_slots >= 0).sum() == 64 + 2 * 256


def test_decoding_and_small_steps_attend_to_nothing_densely(pair):
    for step in (Step.of([4] * 512, [9] * 512, per_sequence=4), Step.of([100], [0])):
        assert jax.eval_shape(lambda step: choose_dense_prompts(pair.triton, *step, 8, 1), step) is None


test_as_gfx950_code = as_gfx950_code(
    {
        "prepare_mla mask expand_keys dense_mla expand_values": (
            test_a_step_with_dense_and_gathered_rows,
            GFX950,
            SMALL,
            1,
            FP8_BLOCKS,
            BFLOAT16,
        )
    },
    at_real_widths={
        "mask": (test_the_mask_has_a_bit_for_each_selected_token, GFX950, replace(SHARE, heads=SMALL.heads), 4)
    },
)
