"""What every kernel agrees on about the keys of a softmax."""

import triton
import triton.language as tl

NO_KEY = tl.constexpr(-1e30)  # finite, so a row or split without keys gives zeros and not NaN


@triton.jit
def key_count(length: tl.tensor, K: tl.constexpr, POOL: tl.constexpr) -> tl.tensor:
    """How many keys a token with `K` selected entries attends to. With pools, the last entry is the open one."""
    return tl.minimum(length, K) if POOL == 1 else tl.minimum(length // POOL, K - 1) * POOL + length % POOL
