"""All that comes before sparse MLA, in one launch.

Queries: absorb the key projection, apply RoPE, concatenate. Keys: RMSNorm, RoPE, concatenate, write to the cache.
"""

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import triton
import triton.language as tl
from jaxtyping import Array, Float, Int32

from pallas_kernels.arrays.paging import CacheRef, PagedCache, first_slot
from pallas_kernels.arrays.rope import Rotary, rotate_rows
from pallas_kernels.backend import Backend
from pallas_kernels.formats.stacks import (
    Matrix,
    MatrixRef,
    Vector,
    WeightFormat,
    as_operand,
    load_vector,
    matrix_entry,
    matrix_rows,
    scale_rows,
)
from pallas_kernels.launcher import Output, launch
from pallas_kernels.linear.matmul import contract, tile_width
from pallas_kernels.operation import operation
from pallas_kernels.residual.norm import normalize


@operation
def prepare_mla(
    backend: Backend,
    queries: Float[Array, "tokens heads nope+rope"],
    keys: Float[Array, "keys latent+rope"],
    kv_b: Matrix,
    norm_weight: Vector,
    eps: float,
    rotary: Rotary | None,
    slots: Int32[Array, " keys"],
    cache: PagedCache,
    skipped: Int32[Array, " tokens"] | None = None,
    key_rotary: Rotary | None = None,
) -> tuple[Float[Array, "tokens heads latent+rope"], PagedCache]:
    """An FP8 cache has no scales: its values are clipped to the type's range.

    Where `skipped` is 1, a query's latent part may be garbage. Keys of other tokens bring a `key_rotary`.
    """
    latent, nope = kv_b.inputs, queries.shape[2] - (keys.shape[1] - kv_b.inputs)
    key_up = kv_b.dequantize(backend.dtype).reshape(queries.shape[1], -1, latent)[:, :nope]
    absorbed = contract("thn,hnc->thc", queries[..., :nope], key_up)
    normed = normalize(keys[:, :latent], norm_weight, eps)
    queries = jnp.concatenate([absorbed, rotary.rotate(queries[..., nope:])], axis=-1) if rotary else absorbed
    keys = jnp.concatenate([normed, (key_rotary or rotary).rotate(keys[:, latent:])], axis=1) if rotary else normed
    keys = keys if (limit := _limit(cache)) is None else jnp.clip(keys, -limit, limit)
    return queries.astype(backend.dtype), cache.write(slots, keys)


def _limit(cache: PagedCache) -> float | None:
    return float(ml_dtypes.finfo(cache.dtype).max) if cache.dtype.itemsize == 1 else None


def _check_kv_b(name: str, weight: WeightFormat) -> None:
    if weight.packed:
        raise ValueError(f"{name} is MXFP4, which only the xla kernels can absorb")


@prepare_mla.register("triton", check=_check_kv_b)
def _triton(
    backend: Backend,
    queries: Float[Array, "tokens heads nope+rope"],
    keys: Float[Array, "keys latent+rope"],
    kv_b: Matrix,
    norm_weight: Vector,
    eps: float,
    rotary: Rotary | None,
    slots: Int32[Array, " keys"],
    cache: PagedCache,
    skipped: Int32[Array, " tokens"] | None = None,
    key_rotary: Rotary | None = None,
) -> tuple[Float[Array, "tokens heads latent+rope"], PagedCache]:
    tokens, heads, _ = queries.shape
    latent, nope = kv_b.inputs, queries.shape[2] - (keys.shape[1] - kv_b.inputs)
    tiles, has_rope = backend.tiles("prepare_mla", tokens=tokens, heads=heads), rotary is not None
    block_n = tile_width(latent, min(tiles["block_n"], kv_b.format.input_group or tiles["block_n"]))
    query_programs = triton.cdiv(tokens, tiles["block_m"]) * heads * (triton.cdiv(latent, block_n) + has_rope)
    key_programs = (1 + has_rope) * triton.cdiv(len(keys), tiles["key_rows"])
    results = launch(backend, prepare_mla_kernel, (query_programs + key_programs,), tiles)(
        queries=queries,
        keys=keys,
        kv_b=kv_b.ref(),
        norm_weight=norm_weight,
        rotary=rotary,
        key_rotary=key_rotary or rotary,
        slots=slots,
        skipped=skipped,
        cache=cache.ref(writable=True),
        out=Output((tokens, heads, keys.shape[1]), backend.dtype),
        tokens=np.int32(tokens),
        key_count=np.int32(len(keys)),
        query_programs=np.int32(query_programs),
        HEADS=heads,
        NOPE=nope,
        EPS=eps,
        LIMIT=_limit(cache),
        BLOCK_N=block_n,
    )
    return results["out"], cache.written(results["cache"])


@triton.jit
def prepare_mla_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    kv_b: MatrixRef,
    norm_weight: Vector,
    rotary: Rotary,
    key_rotary: Rotary,
    slots: tl.tensor,
    skipped: tl.tensor,
    cache: CacheRef,
    out: tl.tensor,
    tokens: tl.tensor,
    key_count: tl.tensor,
    query_programs: tl.tensor,
    HEADS: tl.constexpr,
    NOPE: tl.constexpr,
    EPS: tl.constexpr,
    LIMIT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    KEY_ROWS: tl.constexpr,
) -> None:
    LATENT: tl.constexpr = kv_b.INPUTS
    ROPE: tl.constexpr = cache.WIDTH - LATENT
    # The rope part has programs of its own: after a store, a program's next loads would wait a whole trip to memory.
    ROPE_TILES: tl.constexpr = 1 if ROPE > 0 else 0
    TILES: tl.constexpr = (LATENT + BLOCK_N - 1) // BLOCK_N + ROPE_TILES
    program = tl.program_id(0)
    # Rows past the end repeat the last token: they write the same values again, and nothing needs a row mask.
    if program < query_programs:
        tile, head = program % TILES, program // TILES % HEADS
        first_row = program // (TILES * HEADS) * BLOCK_M
        rows = tl.minimum(first_row + tl.arange(0, BLOCK_M), tokens - 1).to(tl.int64)[:, None]
        source = queries + (rows * HEADS + head) * (NOPE + ROPE)
        target = out + (rows * HEADS + head) * cache.WIDTH
        if tile < TILES - ROPE_TILES:
            if skipped is None or tl.min(tl.load(skipped + rows)) == 0:
                _absorb(source, target, kv_b, head * (kv_b.OUTPUTS // HEADS), tile * BLOCK_N, NOPE, BLOCK_N)
        elif ROPE > 0:
            _rotate_into(source + NOPE, target + LATENT, True, rotary, rows, ROPE, None)
    else:
        first_key = (program - query_programs) // (1 + ROPE_TILES) * KEY_ROWS
        key_rows = tl.minimum(first_key + tl.arange(0, KEY_ROWS), key_count - 1)[:, None]
        key_slots = tl.load(slots + key_rows)
        key_source = keys + key_rows.to(tl.int64) * cache.WIDTH
        key_target = cache.data + (first_slot(cache) + key_slots) * cache.WIDTH
        if (program - query_programs) % (1 + ROPE_TILES) == 0:
            columns = tl.arange(0, triton.next_power_of_2(LATENT))[None, :]
            gain = load_vector(norm_weight, columns, LATENT)
            latent = tl.load(key_source + columns, columns < LATENT, 0.0).to(tl.float32)
            latent *= tl.rsqrt(tl.sum(latent * latent, 1, keep_dims=True) / LATENT + EPS)
            tl.store(key_target + columns, _clip(latent * gain, LIMIT), (key_slots >= 0) & (columns < LATENT))
        elif ROPE > 0:
            _rotate_into(key_source + LATENT, key_target + LATENT, key_slots >= 0, key_rotary, key_rows, ROPE, LIMIT)


@triton.jit
def _absorb(
    source: tl.tensor,
    target: tl.tensor,
    kv_b: MatrixRef,
    first_output: tl.tensor,
    first_column: tl.tensor,
    NOPE: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """The queries times one head's key rows of kv_b. The sum runs over those rows, so their scales go on the query."""
    columns = first_column + tl.arange(0, BLOCK_N)[None, :]
    entry = matrix_entry(kv_b)
    absorbed = tl.zeros((source.shape[0], BLOCK_N), tl.float32)
    # Few tokens are bound by latency, and each further step would wait for memory again.
    STEP: tl.constexpr = max(triton.next_power_of_2(NOPE), 16) if source.shape[0] <= 8 else 64
    for first in tl.static_range(0, NOPE, STEP):
        dims = first + tl.arange(0, STEP)
        outputs = first_output + tl.minimum(dims, NOPE - 1)
        query = tl.load(source + dims[None, :], dims[None, :] < NOPE, 0.0)
        weights = tl.load(matrix_rows(kv_b, entry, outputs)[:, None] + columns, columns < kv_b.INPUTS, 0.0)
        if kv_b.scales is not None:
            scales = tl.load(scale_rows(kv_b, entry, outputs) + first_column // kv_b.SCALE_INPUTS)
            query = (query.to(tl.float32) * scales[None, :]).to(tl.bfloat16)
        if source.shape[0] == 1:
            absorbed = tl.sum(tl.trans(query).to(tl.float32) * weights.to(tl.float32), 0, keep_dims=True)
        else:
            absorbed = tl.dot(query, as_operand(weights, tl.bfloat16), absorbed)
    tl.store(target + columns, absorbed, columns < kv_b.INPUTS)


@triton.jit
def _rotate_into(
    source: tl.tensor,
    target: tl.tensor,
    live: tl.tensor,
    rotary: Rotary,
    rows: tl.tensor,
    ROPE: tl.constexpr,
    LIMIT: tl.constexpr,
) -> None:
    columns = tl.arange(0, triton.next_power_of_2(ROPE))[None, :]
    turned = rotate_rows(tl.load(source + columns, columns < ROPE, 0.0), rotary, rows, ROPE)
    tl.store(target + columns, _clip(turned, LIMIT), (columns < ROPE) & live)


@triton.jit
def _clip(values: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    return values if LIMIT is None else tl.minimum(tl.maximum(values, -LIMIT), LIMIT)
