"""Launches a Pallas kernel on whole arrays, and moves tiles in and out of them without leaving their bounds."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pallas_triton
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Shaped, UInt32

from pallas_kernels.pallas.limits import check_addressable

Ref = Any  # an array as a kernel sees it, or a tuple of them
NOWHERE = -1  # as an index


def call(
    kernel: Callable[..., None],
    grid: tuple[int, ...],
    inputs: Sequence[Any],
    outputs: Sequence[jax.ShapeDtypeStruct],
    in_place: Sequence[Array] = (),
) -> Sequence[Array]:
    """Runs `kernel(*inputs, *outputs, *in_place)`, and returns the last two."""
    results = [*outputs, *(jax.ShapeDtypeStruct(array.shape, array.dtype) for array in in_place)]
    for array in jax.tree.leaves((inputs, results)):
        check_addressable(array.shape, array.dtype)
    return pl.pallas_call(
        lambda _aliased, *refs: kernel(*refs),
        results,
        grid=grid,
        input_output_aliases={number: len(outputs) + number for number in range(len(in_place))},
        compiler_params=pallas_triton.CompilerParams(num_warps=4, num_stages=2),
        interpret=jax.default_backend() == "cpu",
        name=kernel.__name__,
    )(tuple(in_place), *inputs)


def load(ref: Ref, *indices: ArrayLike, other: float = 0) -> Shaped[Array, "*tile"]:
    """`ref[indices]`, with `other` for what lies outside the array."""
    at, inside = _locate(ref, indices)
    return pallas_triton.load(ref.at[at], mask=inside, other=jnp.asarray(other, ref.dtype))


def store(ref: Ref, *indices: ArrayLike, values: Shaped[Array, "*tile"]) -> None:
    """`ref[indices] = values`, but for what lies outside the array."""
    at, inside = _locate(ref, indices)
    pallas_triton.store(ref.at[at], values.astype(ref.dtype), mask=inside)


def _locate(ref: Ref, indices: Sequence[ArrayLike]) -> tuple[tuple[UInt32[Array, "*tile"], ...], Bool[Array, "*tile"]]:
    at = tuple(jnp.broadcast_arrays(*(jnp.asarray(index).astype(jnp.uint32) for index in indices)))
    return at, functools.reduce(jnp.logical_and, (index < size for index, size in zip(at, ref.shape, strict=True)))


def product(a: Float[Array, "m k"], b: Float[Array, "n k"]) -> Float[Array, "m n"]:
    return jax.lax.dot_general(a, b, (((1,), (1,)), ((), ())), preferred_element_type=jnp.float32)
