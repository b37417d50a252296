"""Scores as integers in the same order, for the kernels that choose the best."""

import triton
import triton.language as tl

ABSENT = tl.constexpr(-(2**31) + 1)  # ranks under every score


@triton.jit
def as_rank(scores: tl.tensor) -> tl.tensor:
    """Integers in the order of the scores. A GPU reduces them faster, and NaN cannot upset a comparison."""
    bits = tl.where(scores == scores, scores, float("-inf")).to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def as_score(rank: tl.tensor) -> tl.tensor:
    return tl.where(rank < 0, -rank | -(2**31), rank).to(tl.float32, bitcast=True)
