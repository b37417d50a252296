"""What to load, and in which precision and layout. Nothing here needs JAX."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from glmjax.errors import InputError
from glmjax.io.validation import Boolean, Count, Must, check_fields, flag

PTPC_INPUTS, PTPC_OUTPUT = ("qkv_proj", "f_a_proj", "g_a_proj"), "o_proj"
_Fusion = Annotated[str, Must("auto, on or off", lambda choice: choice in ("auto", "on", "off"))]
_Revision = Annotated[str, Must("a branch, tag or commit", lambda name: isinstance(name, str) and name.strip())]
Location = Annotated[str | os.PathLike[str], Must("a path", lambda path: isinstance(path, str | os.PathLike) and path)]


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """The arguments of `glmjax.load`, where they are described, and some more for the engine and for benchmarks."""

    model: str | os.PathLike[str] = "demo"
    revision: _Revision | None = flag(None, "A branch, tag or commit of a model on Hugging Face.")
    download_dir: Location | None = flag(None, "Where such a model is kept, in place of Hugging Face's cache.")
    sharding: str | os.PathLike[str] | None = flag(
        None, "single, tp4, tp8, tp8-heads, tp8-ep8, tp8-dcp8, dp8-ep8, or a file."
    )
    tensor_parallel_size: Count | None = flag(None, "In place of --sharding.", short="-tp")
    data_parallel_size: Count | None = flag(None, "Ranks, each of --tensor-parallel-size devices.", short="-dp")
    decode_context_parallel_size: Count | None = flag(
        None, "How many of a rank's devices share one copy of the latent cache.", short="-dcp"
    )
    enable_expert_parallel: Boolean = flag(False, "Keep experts whole, and share them among all devices.", short="-ep")
    dtype: str = flag("auto", "bfloat16, or float32 for exact mode (the default on a CPU).")
    kernels: str = flag("auto", "triton (the default on a GPU), pallas, or xla for the plain JAX reference.")
    kv_cache_dtype: str = flag("auto", "bfloat16 or fp8. By default it follows --dtype.")
    kda_ptpc: str | Sequence[str] | None = flag(
        None, "Flash's projections to run in FP8: qkv_proj,f_a_proj,g_a_proj and/or o_proj."
    )
    fuse_shared_expert: _Fusion = flag("auto", "Run it as one more routed expert: on, off, or auto (where it gains).")
    tile_table: str | os.PathLike[str] | None = flag(None, "A file of tile rules, which come before the bundled ones.")
    language_model_only: Boolean = flag(False, "Leave out Flash's vision tower, and refuse images.")
    shape: str | None = flag(None, "In place of --model: one GPU's share of glm-5.3, glm-5.3-mxfp4 or glm-5.3-flash.")
    layers: int | None = flag(None, "Only the first layers of --shape, for a smaller GPU.")

    def __post_init__(self) -> None:
        check_fields(self)
        for name in (
            "tensor_parallel_size",
            "data_parallel_size",
            "decode_context_parallel_size",
            "enable_expert_parallel",
        ):
            if self.sharding is not None and getattr(self, name):
                raise InputError(f"give either sharding or {name}, not both")
        if (tp := self.tensor_parallel_size or 1) % (dcp := self.decode_context_parallel_size or 1):
            raise InputError(f"decode_context_parallel_size is {dcp}, and must divide tensor_parallel_size ({tp})")
        if self.enable_expert_parallel and (self.tensor_parallel_size or 1) * (self.data_parallel_size or 1) == 1:
            raise InputError("enable_expert_parallel needs a tensor_parallel_size or a data_parallel_size above 1")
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
