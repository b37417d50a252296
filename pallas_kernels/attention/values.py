"""After sparse MLA: each head's mix of latents times its value rows of kv_b, read in their stored format."""

import numpy as np
import triton
import triton.language as tl
from jaxtyping import Array, Float, Int32

from pallas_kernels.backend import Backend
from pallas_kernels.formats.activations import Activations, ActivationsRef, Forms, store_activations
from pallas_kernels.formats.stacks import Matrix, MatrixRef, matrix_entry
from pallas_kernels.launcher import launch
from pallas_kernels.linear.matmul import contract, project, tile_width
from pallas_kernels.operation import operation


@operation
def expand_values(
    backend: Backend,
    mixed: Float[Array, "tokens heads latent"],
    kv_b: Matrix,
    head_width: int,
    forms: Forms,
    skipped: Int32[Array, " tokens"] | None = None,
) -> Activations:
    """Returns [tokens, heads * head_width], which may be garbage in the rows where `skipped` is 1."""
    tokens, heads, latent = mixed.shape
    value_up = kv_b.dequantize(backend.dtype).reshape(heads, -1, latent)[:, -head_width:]
    return forms.make(backend, contract("thc,hvc->thv", mixed, value_up).reshape(tokens, -1))


@expand_values.register("triton")
def _triton(
    backend: Backend,
    mixed: Float[Array, "tokens heads latent"],
    kv_b: Matrix,
    head_width: int,
    forms: Forms,
    skipped: Int32[Array, " tokens"] | None = None,
) -> Activations:
    tokens, heads, latent = mixed.shape
    tiles = backend.tiles("expand_values", tokens=tokens, heads=heads)
    block_n = tile_width(head_width, most=tiles["block_n"])
    grid = heads * triton.cdiv(head_width, block_n), triton.cdiv(tokens, tiles["block_m"])
    results = launch(backend, expand_values_kernel, grid, tiles)(
        mixed=Activations(mixed.reshape(-1, latent)).ref(backend),
        kv_b=kv_b.ref(tiles),
        skipped=skipped,
        out=forms.in_tiles_of(block_n).in_tiles_of(head_width).outputs(backend, tokens, heads * head_width),
        tokens=np.int32(tokens),
        HEADS=heads,
        BLOCK_N=block_n,
    )
    return Activations.written(results["out"])


@triton.jit
def expand_values_kernel(
    mixed: ActivationsRef,
    kv_b: MatrixRef,
    skipped: tl.tensor,
    out: ActivationsRef,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    NUM_STAGES: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = out.WIDTH // HEADS
    TILES: tl.constexpr = (WIDTH + BLOCK_N - 1) // BLOCK_N
    head, first = tl.program_id(0) // TILES, tl.program_id(0) % TILES * BLOCK_N
    rows = tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)
    first_output = (head + 1) * (kv_b.OUTPUTS // HEADS) - WIDTH + first
    live, entry = rows < tokens, matrix_entry(kv_b)
    if skipped is not None:
        live = tl.load(skipped + rows, live, 1) == 0
        if tl.max(live.to(tl.int32)) == 0:
            return
    values = project(
        mixed, rows * HEADS + head, live, kv_b, entry, first_output, BLOCK_N, NUM_STAGES, QUANTIZE=False, ALIGNED=False
    )
    store_activations(out, rows, live, head * WIDTH + first, (head + 1) * WIDTH, values)
