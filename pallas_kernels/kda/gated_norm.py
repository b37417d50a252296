"""After KDA: each head's RMSNorm, the sigmoid gate, and quantisation for the output projection, in one pass."""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from pallas_kernels.backend import Backend
from pallas_kernels.formats.activations import Activations, ActivationsRef, Forms, store_row
from pallas_kernels.formats.stacks import WHOLE, Vector, load_vector
from pallas_kernels.kda.inputs import Channels
from pallas_kernels.launcher import launch
from pallas_kernels.operation import operation
from pallas_kernels.residual.norm import normalize


@operation
def gated_norm(backend: Backend, x: Channels, gate: Channels, weight: Vector, eps: float, forms: Forms) -> Activations:
    """All heads share `weight`, whose size is a head's."""
    tokens, width = len(x), weight.stack.shape[1]
    normed = normalize(x.reshape(tokens, -1, width), weight, eps).reshape(x.shape)
    return forms.make(backend, normed * jax.nn.sigmoid(gate.astype(jnp.float32)))


@gated_norm.register("triton")
def _triton(backend: Backend, x: Channels, gate: Channels, weight: Vector, eps: float, forms: Forms) -> Activations:
    tokens, width = len(x), weight.stack.shape[1]
    out = launch(backend, gated_norm_kernel, (tokens,), backend.tiles("gated_norm", tokens=tokens, width=x.shape[1]))(
        x=x,
        gate=gate,
        weight=weight,
        out=(forms if forms.group in (width, WHOLE) else Forms()).outputs(backend, *x.shape),
        EPS=eps,
        HEAD=width,
    )["out"]
    return Activations.written(out)


@triton.jit
def gated_norm_kernel(
    x: tl.tensor, gate: tl.tensor, weight: Vector, out: ActivationsRef, EPS: tl.constexpr, HEAD: tl.constexpr
) -> None:
    token, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(HEAD))[None, :]
    columns = tl.arange(0, triton.next_power_of_2(out.WIDTH // HEAD))[:, None] * HEAD + lanes
    if lanes.shape[1] > HEAD:
        columns = tl.where(lanes < HEAD, columns, out.WIDTH)
    values = tl.load(x + token * out.WIDTH + columns, columns < out.WIDTH, 0.0).to(tl.float32)
    gates = tl.load(gate + token * out.WIDTH + columns, columns < out.WIDTH, 0.0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / HEAD + EPS) * load_vector(weight, lanes, HEAD)
    store_row(out, token, columns, values * tl.sigmoid(gates))
