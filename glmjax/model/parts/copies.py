"""Second copies of some weights, which large prompt steps read. They are made on the devices, once the weights are in.

PTPC has KDA's projections in FP8. A prompt that is split by token needs all heads of attention's.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from flax import nnx
from jax.experimental.layout import Layout as MemoryOrder
from jax.experimental.layout import with_layout_constraint
from jaxtyping import Array, Float, Shaped

from glmjax.errors import InputError
from glmjax.model.parts.runtime import Runtime
from glmjax.model.parts.weights import Linear, TensorSpec
from glmjax.parallel.layout import Axis, Layout
from pallas_kernels.backend import FLOAT32
from pallas_kernels.formats.stacks import PER_CHANNEL, WeightFormat, from_storage, storage_dtype, to_storage

_PTPC = {"inputs": ("q_proj", "k_proj", "v_proj", "f_a_proj", "g_a_proj"), "output": ("o_proj",)}
_BY_HEAD = ("q_b_proj", "kv_b_proj", "o_proj")


class WholeCopy(Linear):
    use = "whole"

    def __init__(self, original: Linear, layout: Layout) -> None:
        def whole(spec: TensorSpec) -> TensorSpec:
            sizes = zip(spec.shape, spec.axes, strict=True)
            shape = tuple(size // layout.shards(axis) * layout.ways(axis) for size, axis in sizes)
            return replace(spec, names=np.empty(0), shape=shape, axes=(None,) * len(shape))

        super().__init__(
            whole(original.weight.get_value()), None if original.scales is None else whole(original.scales.get_value())
        )

    def made_from(self, original: Linear, layout: Layout) -> list[Array]:
        parts = [part for part in (original.weight, original.scales) if part is not None]
        return [gather_heads(layout, part.axes)(part.get_value()) for part in parts]


class PerChannelCopy(Linear):
    """Plain weights once more, in FP8 with a scale for each output."""

    def __init__(self, original: Linear, use: str, fp8: np.dtype) -> None:
        spec, self.use = original.weight.get_value(), use
        if original.scales is not None:
            raise InputError(f"kda_ptpc starts from plain weights, but {spec.names.flat[0]} is quantised")
        codes = replace(spec, names=np.empty(0), format=WeightFormat(fp8, PER_CHANNEL), dtype=storage_dtype(fp8))
        super().__init__(
            codes, replace(codes, shape=(*spec.shape[:-1], 1), dtype=FLOAT32, axes=(*spec.axes[:-1], None))
        )

    def made_from(self, original: Linear, layout: Layout) -> Sequence[Array]:
        return _per_channel(original.weight.get_value(), original.format.dtype, self.format.dtype)


def declare_copies(kind: str, block: nnx.Module, runtime: Runtime) -> None:
    for use, names in _PTPC.items():
        if kind == "kda" and getattr(runtime.ptpc, use):
            for name in names:
                getattr(block, name).copy = PerChannelCopy(getattr(block, name), use, runtime.backend.fp8)
    if kind == "mla" and runtime.layout.ways("prompt_tokens") > 1:
        for name in _BY_HEAD:
            getattr(block, name).copy = WholeCopy(getattr(block, name), runtime.layout)


def copied_weights(model: nnx.Module) -> list[Linear]:
    return [module for _, module in nnx.iter_modules(model) if isinstance(module, Linear) and module.copy]


def fill_copies(model: nnx.Module, layout: Layout) -> None:
    for original in copied_weights(model):
        copy = original.copy
        for parameter, array in zip((copy.weight, copy.scales), copy.made_from(original, layout), strict=False):
            parameter.set_value(array)


def advice_on_copies(model: nnx.Module) -> str:
    """For the end of an error about memory."""
    copies = [each.copy for each in copied_weights(model) if isinstance(each.copy, WholeCopy)]
    held = sum(math.prod(part.shape) * part.dtype.itemsize for part in jax.tree.leaves(copies))
    return bool(held) * (
        f". Copies for prompts split by token take {held / 1e9:.1f} GB of each device: "
        "--sharding tp8-heads has none, nor has a file without axes.prompt_tokens"
    )


def gather_heads(layout: Layout, axes: tuple[Axis | None, ...]) -> jax.stages.Wrapped:
    """One layer of a stack at a time, since a gather needs scratch as large as its result."""

    def whole(layer: Array) -> Array:
        if "heads" in axes:
            # Where one device stands in for all, turned copies of its heads stand in for the others.
            turns = range(layout.ways("heads") // layout.shards("heads"))
            layer = jnp.concatenate([jnp.roll(layer, turn, -1) for turn in turns], axes[1:].index("heads"))
        # Left to choose, XLA would stack the layers as they arrive, transposed, and then copy them all.
        return with_layout_constraint(
            jax.lax.with_sharding_constraint(layer, layout.sharding()), MemoryOrder(tuple(range(layer.ndim)))
        )

    return jax.jit(lambda stack: jax.lax.map(whole, stack), out_shardings=layout.sharding())


@functools.partial(jax.jit, static_argnums=(1, 2))
def _per_channel(
    stack: Shaped[Array, "layers outputs inputs"], dtype: np.dtype, fp8: np.dtype
) -> tuple[Shaped[Array, "layers outputs inputs"], Float[Array, "layers outputs 1"]]:
    values = from_storage(stack, dtype).astype(jnp.float32)
    scales = jnp.maximum(jnp.abs(values).max(axis=-1, keepdims=True), 1e-30) / float(ml_dtypes.finfo(fp8).max)
    return to_storage(values / scales, fp8), scales
