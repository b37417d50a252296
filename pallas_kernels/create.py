"""Makes a backend, once it is sure that every operation has an implementation for it."""

import importlib
import pkgutil
from pathlib import Path

import jax
import numpy as np

from pallas_kernels.architecture import Architecture
from pallas_kernels.backend import BFLOAT16, Backend, Kernels
from pallas_kernels.operation import OPERATIONS
from pallas_kernels.tiles import Rule, TileTable, bundled_tables

# The choices that are not a kernel's, so that the references need them too.
_CROSSOVERS = {"fuse_shared_expert": 1, "split_prompts": 256}
_WITHOUT_TILES = TileTable(
    tuple(Rule(name, (), (("from_tokens", n),)) for name, n in _CROSSOVERS.items()), "the defaults"
)


def create_backend(kernels: Kernels, dtype: np.dtype, architecture: str) -> Backend:
    """Raises ValueError, with the reason, if these kernels cannot run so."""
    if kernels != "xla" and dtype != BFLOAT16:
        raise ValueError(f"the {kernels} kernels compute in bfloat16; {dtype} needs the xla kernels")
    backend = Backend(
        kernels, dtype, Architecture.named(architecture), bundled_tables().get(architecture, _WITHOUT_TILES)
    )
    if kernels == "pallas":
        _check_pallas(backend.architecture)
    if kernels == "triton":
        _check_triton(backend.architecture)
    # Importing a module registers what is in it. JAX has deprecated what the Pallas ones import, so they wait.
    for module in pkgutil.walk_packages([str(Path(__file__).parent)], "pallas_kernels."):
        if kernels == "pallas" or "pallas" not in module.name.split("."):
            importlib.import_module(module.name)
    for operation in OPERATIONS:
        operation.implementation(backend)
    return backend


def _check_triton(architecture: Architecture) -> None:
    if architecture.vendor == "amd" and jax.default_backend() == "gpu" and jax.__version_info__ < (0, 11, 2):
        raise ValueError(f"on ROCm the triton kernels need JAX 0.11.2 or later, and this is {jax.__version__}")
    if architecture.name not in (bundled := bundled_tables()):
        raise ValueError(
            f"the triton kernels have tiles for {', '.join(bundled)}, not for {architecture}; use the xla kernels"
        )


def _check_pallas(architecture: Architecture) -> None:
    recent_nvidia = architecture.vendor == "nvidia" and int(architecture.name.removeprefix("sm_")) >= 89
    if architecture.name not in ("cpu", "gfx950") and not recent_nvidia:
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
