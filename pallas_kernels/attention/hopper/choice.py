"""Picks the kernel for a cache, once it is sure that the kernel is written for the launch."""

import triton

from pallas_kernels.architecture import Architecture
from pallas_kernels.attention.hopper.bf16 import sparse_mla_bf16_kernel
from pallas_kernels.attention.hopper.common import KEYS, LATENT
from pallas_kernels.attention.hopper.fp8 import sparse_mla_fp8_kernel
from pallas_kernels.tiles import Tiles


def specialized_kernel(
    architecture: Architecture, tiles: Tiles, fp8: bool, latent: int, rope: int
) -> triton.JITFunction:
    """Raises ValueError for what it cannot take, some of which would hang the GPU."""
    given = {"architecture": architecture.name, "latent": latent, "rope": rope, **tiles}
    choices = {
        "architecture": ["sm_90"],
        "latent": [LATENT.value],
        "rope": [0, 64],
        "block_h": [8, 16, 64] if fp8 else [64],
        "block_n": [KEYS.value],
        "num_warps": [8],
        "num_stages": [2, 3, 4, 5] if fp8 else [3],
    }
    for name, allowed in choices.items():
        if (value := given.get(name)) not in allowed:
            needed = " or ".join(map(str, allowed))
            raise ValueError(f"with `specialized` in its tile rule, sparse_mla needs {name} {needed}, not {value}")
    return sparse_mla_fp8_kernel if fp8 else sparse_mla_bf16_kernel
