"""Inputs for attention's kernels, and calls of them."""

import numpy as np

from pallas_kernels.attention.prepare import prepare_mla
from pallas_kernels.attention.sparse import sparse_mla
from tests.support.kernels.inputs import layer, slots_of, vector


def random_kv_b(random, size, weight_format):
    return random.matrix(weight_format, size.heads * (size.nope + size.value), size.latent)


def latent_inputs(random, size, tokens, weight_format, cache_dtype):
    """The arguments of `write_latents`. The last token of several is padding."""
    rows = random.rows([tokens], [size.context])
    return (
        random.normal(tokens, size.heads, size.nope + size.rope),
        random.normal(tokens, size.latent + size.rope),
        random_kv_b(random, size, weight_format),
        random.vector(size.latent),
        random.rotary(tokens, size.rope),
        np.append(slots_of(rows, 0, rows.lengths[: max(tokens - 1, 1)] - 1), -1)[:tokens].astype(np.int32),
        random.cache(rows, size.latent + size.rope, cache_dtype),
    )


def write_latents(backend, queries, keys, kv_b, gain, rotary, slots, cache):
    return prepare_mla(backend, queries, keys, kv_b.matrix(), vector(gain), 1e-5, rotary, slots, cache.at(layer()))


def attention_inputs(random, size, tokens, cache_dtype):
    """Several tokens make one long sequence, one of 3 tokens, and a row of padding."""
    counts = [1, 0] if tokens == 1 else [tokens - 4, 3]
    rows = random.rows(counts, [size.context, 3], padding=tokens - sum(counts))
    selected = np.full((tokens, size.top_k), -1, np.int32)
    for row, (sequence, length) in enumerate(zip(rows.sequences, rows.lengths, strict=True)):
        slots = slots_of(rows, sequence, random.numpy.permutation(length)[: size.top_k])
        selected[row, : len(slots)] = slots
    width = size.latent + size.rope
    return random.normal(tokens, size.heads, width), selected, rows.lengths, random.cache(rows, width, cache_dtype)


def attend(size):
    return lambda backend, *inputs: sparse_mla(backend, *inputs[:3], inputs[3].at(layer()), size.latent, 0.1)
