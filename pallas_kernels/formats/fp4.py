"""MXFP4: two e2m1 codes to a byte, the even one low, and a power of two (e8m0) that scales each group of 32.

Rounding is Quark's `even` mode: a group's exponent is two under that of its largest value, once that is rounded to two
significant bits, and ties go to the even code.
"""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import triton
import triton.language as tl
from jaxtyping import Array, Float, Float32, UInt8

FP4 = np.dtype(ml_dtypes.float4_e2m1fn)
GROUP = 32
MOST_EXPONENT = 48  # of a weight's scale, which the kernels that widen weights rely on
_VALUES = np.arange(16, dtype=np.uint8).view(FP4).astype(np.float32)
_QUARTER = tl.constexpr(1 << 21)  # of a significand: it carries into the exponent from 1.75 on


def unpack(codes: UInt8[Array, "rows half_width"]) -> Float32[Array, "rows width"]:
    return jnp.asarray(_VALUES)[jnp.stack([codes & 15, codes >> 4], axis=-1).reshape(len(codes), -1)]


def powers(scales: UInt8[Array, "*shape"]) -> Float32[Array, "*shape"]:
    return jax.lax.bitcast_convert_type(scales, ml_dtypes.float8_e8m0fnu).astype(jnp.float32)


def quantize(
    values: Float[Array, "rows width"], group: int
) -> tuple[UInt8[Array, "rows half_width"], UInt8[Array, "rows groups"]]:
    groups = values.astype(jnp.float32).reshape(len(values), -1, group)
    largest = jax.lax.bitcast_convert_type(jnp.abs(groups).max(axis=2), jnp.int32)
    scales = jnp.maximum(((largest + _QUARTER.value) >> 23) - 2, 1).astype(jnp.uint8)
    sizes = jnp.abs(groups) / powers(scales)[:, :, None]
    codes = jnp.rint(jnp.minimum(jnp.minimum(2 * sizes, sizes + 2), jnp.minimum(sizes / 2 + 4, 7))) + 8 * (groups < 0)
    codes = codes.astype(jnp.uint8).reshape(len(values), -1, 2)
    return codes[:, :, 0] | codes[:, :, 1] << 4, scales


@triton.jit
def quantize_groups(values: tl.tensor) -> "tuple[tl.tensor, tl.tensor]":
    """From [groups, 32] to codes of [groups, 16] and scales."""
    values = values.to(tl.float32)
    largest = tl.max(tl.abs(values), axis=1).to(tl.int32, bitcast=True)
    scales = tl.maximum(((largest + _QUARTER) >> 23) - 2, 1)
    sizes = tl.abs(values) * tile_powers(254 - scales)[:, None]
    # The codes of 0, 0.5, 1, 1.5, 2, 3, 4 and 6 lie on three lines. Adding 2^23 rounds to a whole one.
    codes = tl.minimum(tl.minimum(2 * sizes, sizes + 2), tl.minimum(sizes * 0.5 + 4, 7.0)) + 8388608.0
    codes = (codes.to(tl.int32, bitcast=True) & 7) | tl.where(values < 0, 8, 0)
    even, odd = tl.split(codes.reshape(values.shape[0], 16, 2))
    return (even | odd << 4).to(tl.uint8), scales.to(tl.uint8)


@triton.jit
def tile_powers(scales: tl.tensor) -> tl.tensor:
    return (scales.to(tl.int32) << 23).to(tl.float32, bitcast=True)


@triton.jit
def unpack_tile(codes: tl.tensor) -> "tuple[tl.tensor, tl.tensor]":
    """The even values and the odd ones. In the right bits of an FP16, a code means 2^-14 times its value."""
    codes = codes.to(tl.int32)
    even, odd = (codes & 7) << 9 | (codes & 8) << 12, (codes & 112) << 5 | (codes & 128) << 8
    even, odd = even.to(tl.uint16).to(tl.float16, bitcast=True), odd.to(tl.uint16).to(tl.float16, bitcast=True)
    return even.to(tl.float32) * 16384, odd.to(tl.float32) * 16384
