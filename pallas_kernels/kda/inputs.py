"""KDA's inputs, and what the kernels do to them as they load them: the convolution, the norms and the gates."""

from typing import NamedTuple

import triton
import triton.language as tl
from jaxtyping import Array, Float

from pallas_kernels.arrays.history import RingRef, load_looking_back, ring_part
from pallas_kernels.formats.stacks import Vector, load_vector

NORM_EPS = tl.constexpr(1e-6)  # added to the sum of squares
Channels = Float[Array, "tokens heads*width"]


class KDAInputs(NamedTuple):
    """As the projections leave them."""

    query: Channels
    key: Channels
    value: Channels  # in a kernel, `values` would be the tuple's own attribute
    forget: Channels
    beta: Float[Array, "tokens heads"]


class KDAWeights(NamedTuple):
    query_taps: Vector  # [heads * width, 1, TAPS]; the last tap is the current token's
    key_taps: Vector
    value_taps: Vector
    log_rate: Vector  # [heads]
    forget_bias: Vector  # [heads * width]
    TAPS: int
    FLOOR: float  # of a token's log-decay


@triton.jit
def convolved(
    x: tl.tensor,
    taps: Vector,
    ring: RingRef,
    start: tl.tensor,
    past: tl.tensor,
    index: tl.tensor,
    offsets: tl.tensor,
    columns: tl.tensor,
    mask: tl.tensor,
    PART: tl.constexpr,
    TAPS: tl.constexpr,
) -> tl.tensor:
    """SiLU of the causal convolution at `offsets` into a span, and zero where masked."""
    x, held = x + start * ring.WIDTH, ring_part(ring, index, PART)
    total = 0.0
    for tap in tl.static_range(TAPS):
        values = load_looking_back(x, held, ring, past, offsets - (TAPS - 1 - tap), columns, mask)
        total += values * load_vector(taps, columns * TAPS + tap, ring.WIDTH * TAPS)
    return total * tl.sigmoid(total)


@triton.jit
def unit_rows(x: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) + NORM_EPS)


@triton.jit
def log_decays(
    inputs: KDAInputs,
    weights: KDAWeights,
    rows: tl.tensor,
    head: tl.tensor,
    columns: tl.tensor,
    mask: tl.tensor,
    HEADS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    """Zero where masked."""
    forget = tl.load(inputs.forget + rows * CHANNELS + columns, mask, 0.0).to(tl.float32)
    forget += load_vector(weights.forget_bias, columns, CHANNELS)
    return tl.where(mask, weights.FLOOR * tl.sigmoid(tl.exp(load_vector(weights.log_rate, head, HEADS)) * forget), 0.0)
