"""`glmjax.load`."""

import os
from collections.abc import Sequence

import jax
from jax.sharding import Mesh

from glmjax.errors import InputError
from glmjax.io.validation import Boolean, checked
from glmjax.loading import platform
from glmjax.loading.checkpoints import declare, read_weights
from glmjax.loading.options import ModelOptions
from glmjax.loading.origin import Origin
from glmjax.model.decoder import Decoder


def load(
    model: str | os.PathLike[str] = "demo",
    *,
    revision: str | None = None,
    download_dir: str | os.PathLike[str] | None = None,
    sharding: str | os.PathLike[str] | None = None,
    mesh: Mesh | None = None,
    mtp: bool = False,
    dtype: str = "auto",
    kernels: str = "auto",
    kv_cache_dtype: str = "auto",
    kda_ptpc: str | Sequence[str] | None = None,
    fuse_shared_expert: str = "auto",
    tile_table: str | os.PathLike[str] | None = None,
    language_model_only: bool = False,
) -> Decoder:
    """Loads a GLM-5.x checkpoint as a Flax NNX module, for `glmjax.generate`, `glmjax.score` and `glmjax.LLM`.

    Args:
        model: a folder, a Hugging Face name, or a built-in toy: "demo" or "demo-flash".
        revision: a branch, tag or commit of a model on Hugging Face.
        download_dir: where such a model is kept, in place of Hugging Face's cache.
        sharding: "single" (the default), "tp4", "tp8", "tp8-heads", "tp8-ep8", "tp8-dcp8", "dp8-ep8", or a file.
        mesh: the devices to use, in its order. Without `sharding`, they form one tensor-parallel group.
        mtp: also loads the draft layer, which an `LLM` with a `speculative_config` needs.
        dtype: "bfloat16", or "float32" for exact mode. "auto" is float32 for the xla kernels on a CPU.
        kernels: "triton" or "xla". "auto" is triton on a GPU, unless `dtype` is float32.
        kv_cache_dtype: "bfloat16" or "fp8" for the latent cache. "auto" follows `dtype`.
        kda_ptpc: KDA's projections to run in FP8 in large prompt steps: "qkv_proj,f_a_proj,g_a_proj", "o_proj" or all.
        fuse_shared_expert: "on" runs it as one more routed expert, "off" apart; "auto" fuses where it can and gains.
        tile_table: a file of tile rules, which come before the bundled ones.
        language_model_only: leaves out Flash's vision tower, which only `LLM.chat` uses.

    Raises:
        InputError: the checkpoint or an option cannot be used. This comes before any weight is read.
    """
    given = {name: value for name, value in locals().items() if name not in ("mesh", "mtp")}
    if not isinstance(mesh, Mesh | None):
        raise InputError(f"mesh must be a jax.sharding.Mesh, not {type(mesh).__name__}")
    options = ModelOptions(**given, tensor_parallel_size=mesh.size if mesh and sharding is None else None)
    platform.start_jax(None)
    with jax.set_mesh(None):
        found = declare(options, lambda sharding: sharding.layout(mesh), mtp=checked(Boolean, mtp, "mtp"))
        loaded = read_weights(found.declared, found.files)
    loaded.origin = Origin.of(options, found)
    return loaded
