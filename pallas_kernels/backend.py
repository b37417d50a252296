"""Everything that depends on the platform, resolved once and handed to every operation."""

import importlib
from dataclasses import dataclass, replace
from typing import Literal

import jax
import ml_dtypes
import numpy as np

from pallas_kernels.tiles import Rule, Tiles, TileTable, bundled_tables

Kernels = Literal["triton", "pallas", "xla"]

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOAT32 = np.dtype(np.float32)
FP8_OCP = np.dtype(ml_dtypes.float8_e4m3fn)
FP8_FNUZ = np.dtype(ml_dtypes.float8_e4m3fnuz)

# The one choice that is not a kernel's, so that the references need it too.
_WITHOUT_TILES = TileTable((Rule("fuse_shared_expert", up_to=(), tiles=(("from_tokens", 1),)),), "the defaults")


@dataclass(frozen=True)
class Backend:
    kernels: Literal["triton", "xla"]  # of every operation that `pallas` does not take
    dtype: np.dtype  # of activations
    architecture: str  # "cpu", "sm_90", "gfx950", ...
    fp8: np.dtype
    tile_table: TileTable
    fp4_activations: bool = False  # whether MXFP4 weights meet MXFP4 activations, or wide ones
    pallas: bool = False  # whether the operations that have a Pallas kernel use it

    @classmethod
    def create(cls, kernels: Kernels, dtype: np.dtype, architecture: str) -> "Backend":
        """Raises ValueError, with the reason, if these kernels cannot run so."""
        if kernels != "xla" and dtype != BFLOAT16:
            raise ValueError(f"the {kernels} kernels compute in bfloat16; {dtype} needs the xla kernels")
        if kernels == "pallas":
            _check_pallas(architecture)
        if kernels == "triton" and architecture.startswith("gfx") and jax.default_backend() == "gpu":
            _check_rocm()
        bundled = bundled_tables()
        if kernels == "triton" and architecture not in bundled:
            raise ValueError(
                f"the triton kernels have tiles for {', '.join(bundled)}, not for {architecture}; use the xla kernels"
            )
        table = bundled.get(architecture, _WITHOUT_TILES)
        # FNUZ belongs to gfx942 alone: gfx950 has the same type as NVIDIA.
        fp8 = FP8_FNUZ if architecture == "gfx942" else FP8_OCP
        return cls(
            "xla" if kernels == "pallas" else kernels, dtype, architecture, fp8, table, pallas=kernels == "pallas"
        )

    @property
    def name(self) -> Kernels:
        """As the user chose it."""
        return "pallas" if self.pallas else self.kernels

    @property
    def reference(self) -> "Backend":
        """The same precision, with every operation in plain JAX."""
        return replace(self, kernels="xla", pallas=False)

    @property
    def exact(self) -> bool:
        """Whether no activation is rounded or quantised."""
        return self.dtype == FLOAT32

    @property
    def fp8_max(self) -> float:
        return float(ml_dtypes.finfo(self.fp8).max)

    def tiles(self, operation: str, **shape: int) -> Tiles:
        return self.tile_table.choose(operation, shape)


def _check_rocm() -> None:
    if jax.__version_info__ < (0, 11, 2):
        raise ValueError(f"on ROCm the triton kernels need JAX 0.11.2 or later, and this is {jax.__version__}")


def _check_pallas(architecture: str) -> None:
    recent_nvidia = architecture.startswith("sm_") and int(architecture.removeprefix("sm_")) >= 89
    if architecture not in ("cpu", "gfx950") and not recent_nvidia:
        raise ValueError(
            f"Pallas converts to FP8 only in the format of gfx950 and of sm_89 or later, which {architecture} lacks; "
            "use other kernels"
        )
    try:
        importlib.import_module("jax.experimental.pallas.triton")
    except ImportError as error:
        raise ValueError(
            f"the pallas kernels need Pallas's Triton backend, which JAX {jax.__version__} cannot import ({error})"
        ) from error


def architecture_of(device: jax.Device) -> str:
    if device.platform != "gpu":
        return device.platform
    # "9.0" on CUDA; "gfx950", perhaps with ":feature" suffixes, on ROCm.
    name = str(device.compute_capability).split(":")[0]
    return name if name.startswith("gfx") else "sm_" + name.replace(".", "")
