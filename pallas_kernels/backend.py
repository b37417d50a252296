"""Everything that depends on the platform, resolved once and handed to every operation."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import ml_dtypes
import numpy as np

from pallas_kernels.architecture import Architecture
from pallas_kernels.tiles import Tiles, TileTable

Kernels = Literal["triton", "pallas", "xla"]

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOAT32 = np.dtype(np.float32)


@dataclass(frozen=True)
class Backend:
    kernels: Kernels
    dtype: np.dtype  # of activations
    architecture: Architecture
    tile_table: TileTable
    fp4_activations: bool = False  # whether MXFP4 weights meet MXFP4 activations, or wide ones
    # Called in place of each operation, with the operation and its arguments. It does not hear those nested in it.
    listener: Callable[..., Any] | None = None

    @property
    def reference(self) -> "Backend":
        """The same precision, with every operation in plain JAX."""
        return replace(self, kernels="xla")

    @property
    def exact(self) -> bool:
        """Whether no activation is rounded or quantised."""
        return self.dtype == FLOAT32

    @property
    def fp8(self) -> np.dtype:
        return self.architecture.fp8

    @property
    def fp8_max(self) -> float:
        return float(ml_dtypes.finfo(self.fp8).max)

    def tiles(self, operation: str, **shape: int) -> Tiles:
        return self.tile_table.choose(operation, shape)
