"""Residual add, RMSNorm and FP8 quantisation in one pass."""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array, Float

from pallas_kernels.backend import Backend
from pallas_kernels.formats.activations import Activations, ActivationsRef, Forms, row_columns, store_row
from pallas_kernels.formats.stacks import Vector, load_vector, rounded
from pallas_kernels.launcher import Output, launch
from pallas_kernels.operation import operation


@operation
def rms_norm(
    backend: Backend,
    x: Float[Array, "tokens width"],
    residual: Float[Array, "tokens width"] | None,
    weight: Vector,
    eps: float,
    forms: Forms,
) -> tuple[Activations, Float[Array, "tokens width"]]:
    """Returns the norm of x + residual, and that sum."""
    total = x if residual is None else rounded(x.astype(jnp.float32) + residual, x.dtype)
    return forms.make(backend, normalize(total, weight, eps)), total


@rms_norm.register("triton")
def _triton(
    backend: Backend,
    x: Float[Array, "tokens width"],
    residual: Float[Array, "tokens width"] | None,
    weight: Vector,
    eps: float,
    forms: Forms,
) -> tuple[Activations, Float[Array, "tokens width"]]:
    tokens, width = x.shape
    results = launch(backend, rms_norm_kernel, (tokens,), backend.tiles("rms_norm", tokens=tokens, width=width))(
        x=x,
        residual=residual,
        weight=weight,
        total=None if residual is None else Output(x.shape, x.dtype),
        out=forms.outputs(backend, tokens, width),
        EPS=eps,
    )
    return Activations.written(results["out"]), x if residual is None else results["total"]


def normalize(x: Float[Array, "*n width"], weight: Vector, eps: float) -> Float[Array, "*n width"]:
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + eps) * weight.read()


@triton.jit
def rms_norm_kernel(
    x: tl.tensor,
    residual: tl.tensor,
    weight: Vector,
    total: tl.tensor,
    out: ActivationsRef,
    EPS: tl.constexpr,
) -> None:
    store_norm(x, residual, weight, total, out, tl.program_id(0).to(tl.int64), EPS)


@triton.jit
def store_norm(
    x: tl.tensor,
    residual: tl.tensor,
    weight: Vector,
    total: tl.tensor,
    out: ActivationsRef,
    token: tl.tensor,
    EPS: tl.constexpr,
) -> None:
    columns = row_columns(out)
    offsets, mask = token * out.WIDTH + columns, columns < out.WIDTH
    gain = load_vector(weight, columns, out.WIDTH)
    values = add_residual(x, residual, offsets, mask)
    if residual is not None:
        tl.store(total + offsets, values, mask)
    store_row(out, token, columns, normalize_row(values, gain, out.WIDTH, EPS))


@triton.jit
def add_residual(x: tl.tensor, residual: tl.tensor, offsets: tl.tensor, mask: tl.tensor) -> tl.tensor:
    values = tl.load(x + offsets, mask, 0.0)
    if residual is not None:
        values = (values.to(tl.float32) + tl.load(residual + offsets, mask, 0.0).to(tl.float32)).to(tl.bfloat16)
    return values


@triton.jit
def normalize_row(values: tl.tensor, gain: tl.tensor, WIDTH: tl.constexpr, EPS: tl.constexpr) -> tl.tensor:
    values = values.to(tl.float32)
    return values * tl.rsqrt(tl.sum(tl.sum(values * values, 1)) / WIDTH + EPS) * gain
