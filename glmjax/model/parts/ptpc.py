"""PTPC: FP8 copies of KDA's projections for large prompt steps. Decoding is bound by latency, and gains nothing."""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Shaped

from glmjax.errors import InputError
from glmjax.model.parts.runtime import PTPCWindows
from glmjax.model.parts.weights import Linear
from pallas_kernels.backend import FLOAT32
from pallas_kernels.formats.stacks import PER_CHANNEL, WeightFormat, from_storage, storage_dtype, to_storage

_COPIED = {"inputs": ("q_proj", "k_proj", "v_proj", "f_a_proj", "g_a_proj"), "output": ("o_proj",)}


class PerChannelCopy(Linear):
    """Plain weights once more, in FP8 with a scale for each output."""

    def __init__(self, original: Linear, stage: str, fp8: np.dtype) -> None:
        spec, self.stage = original.weight.get_value(), stage
        if original.scales is not None:
            raise InputError(f"kda_ptpc starts from plain weights, but {spec.names.flat[0]} is quantised")
        codes = replace(spec, names=np.empty(0), format=WeightFormat(fp8, PER_CHANNEL), dtype=storage_dtype(fp8))
        super().__init__(
            codes, replace(codes, shape=(*spec.shape[:-1], 1), dtype=FLOAT32, axes=(*spec.axes[:-1], None))
        )


def declare_copies(kda: nnx.Module, windows: PTPCWindows, fp8: np.dtype) -> None:
    for stage, names in _COPIED.items():
        for name in names if getattr(windows, stage) else ():
            getattr(kda, name).copy = PerChannelCopy(getattr(kda, name), stage, fp8)


def copied_weights(model: nnx.Module) -> list[Linear]:
    return [module for _, module in nnx.iter_modules(model) if isinstance(module, Linear) and module.copy]


def fill_copies(model: nnx.Module) -> None:
    """Once the originals are loaded."""
    for original in copied_weights(model):
        codes, scales = _per_channel(original.weight.get_value(), original.format.dtype, original.copy.format.dtype)
        original.copy.weight.set_value(codes)
        original.copy.scales.set_value(scales)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _per_channel(
    stack: Shaped[Array, "layers outputs inputs"], dtype: np.dtype, fp8: np.dtype
) -> tuple[Shaped[Array, "layers outputs inputs"], Float[Array, "layers outputs 1"]]:
    values = from_storage(stack, dtype).astype(jnp.float32)
    scales = jnp.maximum(jnp.abs(values).max(axis=-1, keepdims=True), 1e-30) / float(ml_dtypes.finfo(fp8).max)
    return to_storage(values / scales, fp8), scales
