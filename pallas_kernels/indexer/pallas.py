"""`prepare_index` with one program for each token, and `mqa_logits` with a few for each."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int32

from pallas_kernels.arrays.paging import PAGE_SIZE, PagedCache, Rows
from pallas_kernels.arrays.rope import Rotary
from pallas_kernels.backend import Backend
from pallas_kernels.formats.stacks import Vector, from_storage, to_storage
from pallas_kernels.indexer.logits import mqa_logits
from pallas_kernels.indexer.prepare import NORM_EPS, IndexQueries, power_of_two_scales, prepare_index
from pallas_kernels.linear.matmul import tile_width
from pallas_kernels.pallas.call import NOWHERE, Ref, call, load, product, store

_PROGRAMS = 1024  # few rows split their keys until there are about this many


@prepare_index.register("pallas")
def _prepare_index(
    backend: Backend,
    queries: Float[Array, "tokens heads width"],
    keys: Float[Array, "keys width"],
    head_weights: Float[Array, "tokens heads"],
    norm_weight: Vector,
    norm_bias: Vector,
    rotary: Rotary,
    slots: Int32[Array, " keys"],
    cache: PagedCache,
    key_rotary: Rotary | None = None,
) -> tuple[IndexQueries, PagedCache]:
    _, head_count, width = queries.shape

    def prepare_index_kernel(projected: Ref, norm: Ref, rotaries: Ref, place: Ref, *results: Ref) -> None:
        (queries, keys, head_weights), (gain, bias), (entry, slots) = projected, norm, place
        out_vectors, out_weights, cache_data, cache_scales = results
        token = pl.program_id(0)
        heads, columns = jnp.arange(tile_width(head_count)), jnp.arange(tile_width(width))[None, :]

        def rotate_and_quantize(rotary: Ref, read: Callable[[Array], Array]) -> tuple[Array, Array]:
            cos, sin = load(rotary.cos, token, columns >> 1, other=1), load(rotary.sin, token, columns >> 1)
            turned = read(columns) * cos + read(columns ^ 1) * jnp.where(columns & 1, sin, -sin)
            scales = power_of_two_scales(backend, turned)
            return (turned / scales[:, None]).astype(backend.fp8), scales

        vectors, scales = rotate_and_quantize(
            rotaries[0], lambda at: load(queries, token, heads[:, None], at).astype(jnp.float32)
        )
        store(out_vectors, token, heads[:, None], columns, values=vectors)
        weights = load(head_weights, token, heads).astype(jnp.float32)
        store(out_weights, token, heads, values=weights * scales * (head_count * width) ** -0.5)

        raw = load(keys, token, columns).astype(jnp.float32)
        mean = raw.sum() / width
        variance = jnp.where(columns < width, (raw - mean) ** 2, 0).sum() / width
        inverse_deviation = jax.lax.rsqrt(variance + NORM_EPS.value)

        def normed(at: Array) -> Array:
            centered = load(keys, token, at).astype(jnp.float32) - mean
            return centered * inverse_deviation * load(gain, at) + load(bias, at)

        key, key_scale = rotate_and_quantize(rotaries[1], normed)
        store(cache_data, entry[0], slots[token], columns, values=to_storage(key, cache.dtype))
        store(cache_scales, entry[0], slots[token][None], values=key_scale)

    assert cache.scales is not None
    rotaries, place = (rotary, key_rotary or rotary), (cache.layer.entry[None], slots)
    vectors, weights, data, scales = call(
        prepare_index_kernel,
        (len(keys),),
        [(queries, keys, head_weights), (norm_weight.read(), norm_bias.read()), rotaries, place],
        [jax.ShapeDtypeStruct(queries.shape, backend.fp8), jax.ShapeDtypeStruct(head_weights.shape, jnp.float32)],
        in_place=[cache.data, cache.scales],
    )
    return IndexQueries(vectors, weights), PagedCache(data, scales, cache.dtype)


@mqa_logits.register("pallas")
def _mqa_logits(
    backend: Backend, queries: IndexQueries, rows: Rows, cache: PagedCache
) -> Float[Array, "tokens capacity"]:
    tokens, head_count, width = queries.vectors.shape
    splits = min(pl.cdiv(_PROGRAMS, tokens), pl.cdiv(rows.capacity, PAGE_SIZE))

    def mqa_logits_kernel(queries: Ref, refs: Ref, data: Ref, scales: Ref, entry: Ref, out: Ref) -> None:
        token, split = pl.program_id(0), pl.program_id(1)
        heads, columns = jnp.arange(tile_width(head_count)), jnp.arange(tile_width(max(width, 32)))[None, :]
        vectors, weights = load(queries.vectors, token, heads[:, None], columns), load(queries.weights, token, heads)
        sequence, length, at = refs.sequences[token], refs.lengths[token] // rows.pool, entry[0]

        @pl.loop(0, (pl.cdiv(length, PAGE_SIZE) - split + splits - 1) // splits)
        def _(turn: Array) -> None:
            positions = (turn * splits + split) * PAGE_SIZE + jnp.arange(PAGE_SIZE)
            pages = load(refs.page_table, sequence, positions // rows.page_size)
            slots = jnp.where(positions < length, pages * rows.page_size + positions % rows.page_size, NOWHERE)
            keys = from_storage(load(data, at, slots[:, None], columns), cache.dtype)
            terms = jnp.maximum(product(keys, vectors), 0) * weights[None, :]
            store(out, token, positions, values=terms.sum(axis=1) * load(scales, at, slots))

    inputs = queries, rows, cache.data, cache.scales, cache.layer.entry[None]
    scores = jax.ShapeDtypeStruct((tokens, rows.capacity), jnp.float32)
    return call(mqa_logits_kernel, (tokens, splits), inputs, [scores])[0]
