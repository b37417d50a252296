"""What to load, and in which precision and layout. Nothing here needs JAX."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from glmjax.errors import InputError
from glmjax.io.validation import Count, Must, check_fields, flag

PTPC_INPUTS, PTPC_OUTPUT = ("qkv_proj", "f_a_proj", "g_a_proj"), "o_proj"
_Fusion = Annotated[str, Must("auto, on or off", lambda choice: choice in ("auto", "on", "off"))]


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """The arguments of `glmjax.load`, where they are described, and three more for the engine and for benchmarks."""

    model: str | os.PathLike[str] = "demo"
    sharding: str | os.PathLike[str] | None = flag(None, "single, tp4, tp8, tp8-ep8, dp8-ep8, or a sharding file.")
    tensor_parallel_size: Count | None = flag(None, "In place of --sharding.", short="-tp")
    dtype: str = flag("auto", "bfloat16, or float32 for exact mode (the default on a CPU).")
    kernels: str = flag("auto", "triton (the default on a GPU), pallas, or xla for the plain JAX reference.")
    kv_cache_dtype: str = flag("auto", "bfloat16 or fp8. By default it follows --dtype.")
    kda_ptpc: str | Sequence[str] | None = flag(
        None, "Flash's projections to run in FP8: qkv_proj,f_a_proj,g_a_proj and/or o_proj."
    )
    fuse_shared_expert: _Fusion = flag("auto", "Run it as one more routed expert: on, off, or auto (where it gains).")
    tile_table: str | os.PathLike[str] | None = flag(None, "A file of tile rules, which come before the bundled ones.")
    shape: str | None = flag(None, "In place of --model: one GPU's share of glm-5.3, glm-5.3-mxfp4 or glm-5.3-flash.")
    layers: int | None = flag(None, "Only the first layers of --shape, for a smaller GPU.")

    def __post_init__(self) -> None:
        check_fields(self)
        if self.sharding is not None and self.tensor_parallel_size is not None:
            raise InputError("give either sharding or tensor_parallel_size, not both")
        if self.shape is not None and self.model != "demo":
            raise InputError("give either --model or --shape, not both")
        if self.shape is None and self.layers is not None:
            raise InputError("--layers needs --shape: a checkpoint runs at its own depth")
        if self.ptpc_modules and self.dtype == "float32":
            raise InputError("kda_ptpc rounds to FP8, which exact mode (dtype float32) never does")

    @property
    def subject(self) -> str:
        """What a benchmark says that it has timed."""
        return f"one rank of {self.shape}, random weights, no collectives" if self.shape else str(self.model)

    @property
    def ptpc_modules(self) -> frozenset[str]:
        given = () if self.kda_ptpc is None else self.kda_ptpc
        names = [name.strip() for name in given.split(",")] if isinstance(given, str) else given
        choices = (*PTPC_INPUTS, PTPC_OUTPUT)
        if not isinstance(names, Sequence):
            raise InputError(f"kda_ptpc must list some of {', '.join(choices)}, not {given!r}")
        if unknown := [name for name in names if name not in choices]:
            raise InputError(f"kda_ptpc has the unknown module {unknown[0]!r}; the choices are {', '.join(choices)}")
        missing = [name for name in PTPC_INPUTS if name not in names]
        if 0 < len(missing) < len(PTPC_INPUTS):
            raise InputError(
                f"kda_ptpc lacks {' and '.join(missing)}: {', '.join(PTPC_INPUTS)} are packed into one product, "
                "so they are chosen together or not at all"
            )
        return frozenset(names)
