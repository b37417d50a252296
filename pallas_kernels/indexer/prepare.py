"""The fused indexer: key LayerNorm, query and key RoPE, FP8 quantisation and the cache write in one launch."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import triton
import triton.language as tl
from jaxtyping import Array, Float, Int32

from pallas_kernels.arrays.paging import CacheRef, PagedCache, first_slot
from pallas_kernels.arrays.rope import Rotary, rotate_rows
from pallas_kernels.backend import Backend
from pallas_kernels.formats.stacks import Vector, load_vector
from pallas_kernels.launcher import Output, launch
from pallas_kernels.operation import operation

NORM_EPS = tl.constexpr(1e-6)
_SMALLEST_RANGE = tl.constexpr(1e-4)


class IndexQueries(NamedTuple):
    vectors: Float[Array, "tokens heads width"]
    weights: Float[Array, "tokens heads"]  # with the vectors' scales and the softmax scale folded in


@operation
def prepare_index(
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
    """The keys may be those of more tokens than the queries, and then bring a `key_rotary`."""
    keys, key_scales = quantize(backend, (key_rotary or rotary).rotate(layer_norm(keys, norm_weight, norm_bias)))
    index_queries = scaled_queries(backend, rotary.rotate(queries), head_weights)
    return index_queries, cache.write(slots, keys, key_scales)


@prepare_index.register("triton")
def _triton(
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
    tokens, heads, width = queries.shape
    results = launch(backend, prepare_index_kernel, (len(keys),), backend.tiles("prepare_index", tokens=len(keys)))(
        queries=queries,
        keys=keys,
        head_weights=head_weights,
        norm_weight=norm_weight,
        norm_bias=norm_bias,
        rotary=rotary,
        key_rotary=key_rotary or rotary,
        slots=slots,
        cache=cache.ref(writable=True),
        out_vectors=Output(queries.shape, backend.fp8),
        out_weights=Output((tokens, heads), jnp.float32),
        query_count=np.int32(tokens),
        HEADS=heads,
        ROPE=rotary.width,
        SCALE=(heads * width) ** -0.5,
        FP8_MAX=backend.fp8_max,
    )
    return IndexQueries(results["out_vectors"], results["out_weights"]), cache.written(results["cache"])


def layer_norm(keys: Float[Array, "*n width"], weight: Vector, bias: Vector) -> Float[Array, "*n width"]:
    keys = keys.astype(jnp.float32)
    inverse_deviation = jax.lax.rsqrt(keys.var(axis=-1, keepdims=True) + NORM_EPS.value)
    return (keys - keys.mean(axis=-1, keepdims=True)) * inverse_deviation * weight.read() + bias.read()


def scaled_queries(
    backend: Backend, queries: Float[Array, "tokens heads width"], head_weights: Float[Array, "tokens heads"]
) -> IndexQueries:
    vectors, scales = quantize(backend, queries.astype(jnp.float32))
    return IndexQueries(vectors, head_weights.astype(jnp.float32) * scales * queries[0].size ** -0.5)


def quantize(backend: Backend, x: Float[Array, "*n width"]) -> tuple[Float[Array, "*n width"], Float[Array, "*n"]]:
    if backend.exact:
        return x, jnp.ones(x.shape[:-1], jnp.float32)
    scales = power_of_two_scales(backend, x)
    # Without the barrier XLA may cancel this rounding against the widening that follows.
    return jax.lax.optimization_barrier((x / scales[..., None]).astype(backend.fp8)), scales


def power_of_two_scales(backend: Backend, x: Float[Array, "*n width"]) -> Float[Array, "*n"]:
    """The least that brings each vector into FP8's range."""
    least = jnp.maximum(jnp.abs(x).max(axis=-1), _SMALLEST_RANGE.value) * (1 / backend.fp8_max)
    return ((least.view(jnp.int32) + 0x7FFFFF) & 0x7F800000).view(jnp.float32)


@triton.jit
def layer_norm_rows(keys: tl.tensor, weight: Vector, bias: Vector, WIDTH: tl.constexpr) -> tl.tensor:
    columns = tl.arange(0, keys.shape[1])[None, :]
    keys = tl.where(columns < WIDTH, keys - tl.sum(keys, 1, keep_dims=True) / WIDTH, 0.0)
    keys *= tl.rsqrt(tl.sum(keys * keys, 1, keep_dims=True) / WIDTH + NORM_EPS)
    return keys * load_vector(weight, columns, WIDTH) + load_vector(bias, columns, WIDTH)


@triton.jit
def quantize_rows(x: tl.tensor, FP8: tl.constexpr, FP8_MAX: tl.constexpr) -> "tuple[tl.tensor, tl.tensor]":
    least = tl.maximum(tl.max(tl.abs(x), axis=1), _SMALLEST_RANGE) * (1 / FP8_MAX)
    exponents = (least.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000
    inverses = (0x7F000000 - exponents).to(tl.float32, bitcast=True)
    return (x * inverses[:, None]).to(FP8), exponents.to(tl.float32, bitcast=True)


@triton.jit
def prepare_index_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    head_weights: tl.tensor,
    norm_weight: Vector,
    norm_bias: Vector,
    rotary: Rotary,
    key_rotary: Rotary,
    slots: tl.tensor,
    cache: CacheRef,
    out_vectors: tl.tensor,
    out_weights: tl.tensor,
    query_count: tl.tensor,
    HEADS: tl.constexpr,
    ROPE: tl.constexpr,
    SCALE: tl.constexpr,
    FP8_MAX: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = cache.WIDTH
    FP8: tl.constexpr = out_vectors.dtype.element_ty
    token = tl.program_id(0).to(tl.int64)
    heads = tl.arange(0, triton.next_power_of_2(HEADS))
    columns = tl.arange(0, triton.next_power_of_2(WIDTH))[None, :]
    offsets = (token * HEADS + heads[:, None]) * WIDTH + columns
    live = (heads < HEADS) & (token < query_count)
    mask = live[:, None] & (columns < WIDTH)
    query = tl.load(queries + offsets, mask, 0.0)
    weights = tl.load(head_weights + token * HEADS + heads, live, 0.0).to(tl.float32)
    key = tl.load(keys + token * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
    slot = tl.load(slots + token)

    query = rotate_rows(query, rotary, tl.minimum(token, query_count - 1), ROPE)
    query, query_scales = quantize_rows(query, FP8, FP8_MAX)
    tl.store(out_vectors + offsets, query, mask)
    tl.store(out_weights + token * HEADS + heads, weights * query_scales * SCALE, live)

    key = layer_norm_rows(key, norm_weight, norm_bias, WIDTH)
    key, key_scale = quantize_rows(rotate_rows(key, key_rotary, token, ROPE), FP8, FP8_MAX)
    row = first_slot(cache) + slot
    tl.store(cache.data + row * WIDTH + columns, key, (slot >= 0) & (columns < WIDTH))
    tl.store(cache.scales + row + tl.arange(0, 1), key_scale, slot >= 0)
