"""The quick all-reduce's wire format: signed integers of 4 or 8 bits, with a BF16 scale for each group of 32.

A block of values becomes one row of bytes, its codes and then its scales, so that one collective moves both.
"""

import jax
import jax.numpy as jnp
import numpy as np
import triton
import triton.language as tl
from jaxtyping import Array, Float, Shaped, UInt8

from pallas_kernels.backend import Backend
from pallas_kernels.launcher import Output, launch
from pallas_kernels.operation import operation

BLOCK, GROUP = 1024, 32
_BLOCK, _GROUP, _GROUPS = tl.constexpr(BLOCK), tl.constexpr(GROUP), tl.constexpr(BLOCK // GROUP)
_TINY = tl.constexpr(1e-30)


def block_bytes(bits: int) -> int:
    return BLOCK * bits // 8 + 2 * BLOCK // GROUP


def encode(backend: Backend, values: Float[Array, "blocks 1024"], bits: int) -> UInt8[Array, "blocks bytes"]:
    return recode(backend, values[None], bits, encoded=True)


def add(backend: Backend, terms: UInt8[Array, "terms blocks bytes"], bits: int) -> UInt8[Array, "blocks bytes"]:
    """The sum is taken in FP32."""
    return recode(backend, terms, bits, encoded=True)


def decode(backend: Backend, rows: UInt8[Array, "blocks bytes"], bits: int) -> Float[Array, "blocks 1024"]:
    return recode(backend, rows[None], bits, encoded=False)


@operation
def recode(backend: Backend, terms: Shaped[Array, "terms blocks _"], bits: int, *, encoded: bool) -> Array:
    """The sum of terms that are plain or encoded, in either form."""
    total = (_decoded(terms, bits) if terms.dtype == jnp.uint8 else terms.astype(jnp.float32)).sum(axis=0)
    return _encoded(total, bits) if encoded else total.astype(backend.dtype)


@recode.register("triton")
def _triton(backend: Backend, terms: Shaped[Array, "terms blocks _"], bits: int, *, encoded: bool) -> Array:
    (count, blocks, _), tiles = terms.shape, backend.tiles("codec")
    return launch(backend, codec_kernel, (triton.cdiv(blocks, tiles["block_m"]),), tiles)(
        terms=terms,
        out=Output((blocks, block_bytes(bits)), jnp.uint8) if encoded else Output((blocks, BLOCK), backend.dtype),
        blocks=np.int32(blocks),
        TERMS=count,
        BITS=bits,
    )["out"]


def _encoded(values: Float[Array, "blocks 1024"], bits: int) -> UInt8[Array, "blocks bytes"]:
    """The value of largest size gets the most negative code, which has no positive twin. So a scale has a sign."""
    groups, half = values.reshape(len(values), -1, GROUP), 2 ** (bits - 1)
    highest, lowest = groups.max(axis=2), groups.min(axis=2)
    scales = jnp.where(highest > -lowest, -highest - _TINY.value, _TINY.value - lowest) / half
    scales = jax.lax.reduce_precision(scales, exponent_bits=8, mantissa_bits=7)
    codes = jnp.clip(jnp.floor(groups / scales[:, :, None] + (half + 0.5)), 0, 2 * half - 1).astype(jnp.uint8)
    if bits == 4:
        codes = codes[:, :, 0::2] | codes[:, :, 1::2] << 4
    parts = codes, jax.lax.bitcast_convert_type(scales.astype(jnp.bfloat16), jnp.uint8)
    return jnp.concatenate([part.reshape(len(values), -1) for part in parts], axis=1)


def _decoded(rows: UInt8[Array, "*blocks bytes"], bits: int) -> Float[Array, "*blocks 1024"]:
    shape, (codes, scales) = rows.shape[:-1], jnp.split(rows, [BLOCK * bits // 8], axis=-1)
    if bits == 4:
        codes = jnp.stack([codes & 15, codes >> 4], axis=-1)
    scales = jax.lax.bitcast_convert_type(scales.reshape(*shape, -1, 1, 2), jnp.bfloat16).astype(jnp.float32)
    return ((codes.reshape(*shape, -1, GROUP).astype(jnp.float32) - 2 ** (bits - 1)) * scales).reshape(*shape, BLOCK)


@triton.jit
def _wire_places(rows: tl.tensor, groups: tl.tensor, BITS: tl.constexpr) -> "tuple[tl.tensor, tl.tensor]":
    """Pointers to the codes of these groups, and to their scales."""
    SIZE: tl.constexpr = _GROUP * BITS // 8
    block, group = rows + groups // _GROUPS * (_GROUPS * (SIZE + 2)), groups % _GROUPS
    scales = (block + _GROUPS * SIZE).to(tl.pointer_type(tl.bfloat16)) + group
    return block + group * SIZE + tl.arange(0, SIZE)[None, :], scales


@triton.jit
def codec_kernel(
    terms: tl.tensor, out: tl.tensor, blocks: tl.tensor, TERMS: tl.constexpr, BITS: tl.constexpr, BLOCK_M: tl.constexpr
) -> None:
    ROWS: tl.constexpr = BLOCK_M * _GROUPS
    HALF: tl.constexpr = 8 if BITS == 4 else 128
    groups = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    live, plain = groups < blocks * _GROUPS, groups * _GROUP + tl.arange(0, _GROUP)[None, :]
    if terms.dtype.element_ty == tl.uint8:
        total = tl.zeros((ROWS, _GROUP), tl.float32)
        for term in tl.static_range(TERMS):
            term_codes, term_scales = _wire_places(terms, groups + term * blocks * _GROUPS, BITS)
            held = tl.load(term_codes, live, 0)
            if BITS == 4:
                held = tl.join(held & 15, held >> 4).reshape(ROWS, _GROUP)
            total += (held.to(tl.float32) - HALF) * tl.load(term_scales, live, 0.0).to(tl.float32)
    else:
        total = tl.load(terms + plain, live, 0.0).to(tl.float32)

    if out.dtype.element_ty == tl.uint8:
        highest, lowest = tl.max(total, 1, keep_dims=True), tl.min(total, 1, keep_dims=True)
        scales = (tl.where(highest > -lowest, -highest - _TINY, _TINY - lowest) * (1 / HALF)).to(tl.bfloat16)
        codes = tl.clamp(total / scales.to(tl.float32) + (HALF + 0.5), 0.0, 2.0 * HALF - 1).to(tl.uint8)
        if BITS == 4:
            even, odd = tl.split(codes.reshape(ROWS, _GROUP // 2, 2))
            codes = even | odd << 4
        out_codes, out_scales = _wire_places(out, groups, BITS)
        tl.store(out_codes, codes, live)
        tl.store(out_scales, scales, live)
    else:
        tl.store(out + plain, total, live)
