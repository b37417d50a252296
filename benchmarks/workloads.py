"""The kernels' work at one GPU's share of GLM-5.3 under TP8, on random data and shuffled pages."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Shaped

from glmjax.checkpoint.formats import SCALE_BLOCK
from glmjax.loading.synthetic import uniform_noise
from pallas_kernels.arrays.paging import PAGE_SIZE, PagedCache, Rows
from pallas_kernels.attention.sparse import sparse_mla
from pallas_kernels.backend import BFLOAT16, FLOAT32, Backend
from pallas_kernels.formats.activations import Activations, Forms
from pallas_kernels.formats.stacks import MXFP4, Layer, Matrix, WeightFormat, to_storage
from pallas_kernels.indexer.logits import mqa_logits
from pallas_kernels.indexer.prepare import IndexQueries
from pallas_kernels.indexer.top_k import top_k_slots
from pallas_kernels.linear.projection import linear
from pallas_kernels.moe.expert_down import expert_down
from pallas_kernels.moe.grouping import group_by_expert
from pallas_kernels.moe.router import Routing
from pallas_kernels.moe.swiglu import expert_swiglu

HIDDEN, EXPERTS, PER_TOKEN, EXPERT_WIDTH = 6144, 256, 8, 256
INDEX_HEADS, INDEX_WIDTH, TOP_K = 32, 128, 2048
HEADS, LATENT, ROPE, SOFTMAX_SCALE = 8, 512, 64, 1 / 16

Run = Callable[[], Any]


@dataclass(frozen=True)
class Workload:
    operation: Callable[..., Any]  # of a backend and the inputs
    inputs: tuple[Any, ...]
    state: Any = None  # one more input, which the operation updates in place and returns after its result
    written: Bool[Array, "..."] | None = None  # the part of the result that means something, if not all
    flops: float = 0
    least_bytes: float = 0

    def program(self, backend: Backend, compiler_options: dict[str, Any] | None = None) -> Run:
        """Each call passes its state on to the next, so that nothing is copied."""
        operation = functools.partial(self.operation, backend)
        if self.state is None:
            return functools.partial(jax.jit(operation, compiler_options=compiler_options), *self.inputs)
        update = jax.jit(operation, compiler_options=compiler_options, donate_argnums=len(self.inputs))
        state = jax.tree.map(jnp.copy, self.state)

        def run() -> Any:
            nonlocal state
            result, state = update(*self.inputs, state)
            return result, state

        return run


@functools.partial(jax.jit, static_argnums=(0, 1))
def noise(shape: tuple[int, ...], dtype: np.dtype = BFLOAT16, seed: int = 0) -> Float[Array, "..."]:
    """Bell-shaped, with variance 1."""
    return sum(uniform_noise(shape, 3 * seed + term) for term in range(3)).astype(dtype)


def stored_noise(shape: tuple[int, ...], dtype: np.dtype, seed: int = 1) -> Shaped[Array, "..."]:
    return to_storage(noise(shape, dtype, seed), dtype)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Weights:
    """The arrays of a `Matrix` of one layer."""

    values: Shaped[Array, "1 *experts outputs stored"]
    scales: Shaped[Array, "1 *experts output_blocks input_blocks"] | None
    format: WeightFormat = field(metadata={"static": True})

    @classmethod
    @functools.partial(jax.jit, static_argnums=(0, 1, 2, 3), static_argnames="experts")
    def random(
        cls, weight_format: WeightFormat, outputs: int, inputs: int, experts: tuple[int, ...] = (), seed: int = 0
    ) -> "Weights":
        """They about keep their input's scale."""
        shape, dtype = (1, *experts, outputs, inputs), weight_format.dtype
        if weight_format.block is None:
            return cls(to_storage(noise(shape, FLOAT32, seed + 1) * inputs**-0.5, dtype), None, weight_format)
        rows, columns = weight_format.block
        scales = (1.5 + uniform_noise((*shape[:-2], -(-outputs // rows), -(-inputs // columns)), seed)) * inputs**-0.5
        if not weight_format.packed:
            return cls(stored_noise(shape, dtype, seed + 1), scales, weight_format)
        codes = 128 * (1 + uniform_noise((*shape[:-1], inputs // 2), seed + 1))
        return cls(codes.astype(jnp.uint8), (126 + jnp.log2(scales)).astype(jnp.uint8), weight_format)

    def matrix(self) -> Matrix:
        return Matrix(self.values, self.scales, self.format, Layer.at(0))


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def activations_for(backend: Backend, weight_format: WeightFormat, tokens: int, width: int) -> Activations:
    """As the norm before them leaves them."""
    return Forms.meeting(backend, weight_format).make(backend, noise((tokens, width)))


def last_rows(sequences: int, queries: int, context: int) -> Rows:
    """The last `queries` tokens of each sequence."""
    pages = np.random.default_rng(0).permutation(sequences * context // PAGE_SIZE).astype(np.int32)
    lengths = np.tile(np.arange(context - queries, context, dtype=np.int32) + 1, sequences)
    owners = np.repeat(np.arange(sequences, dtype=np.int32), queries)
    return jax.device_put(Rows(owners, lengths, pages.reshape(sequences, -1), queries if queries <= 8 else None))


def logits(backend: Backend, sequences: int, queries: int, context: int) -> Workload:
    rows, tokens, keys = last_rows(sequences, queries, context), sequences * queries, sequences * context
    vectors = noise((tokens, INDEX_HEADS, INDEX_WIDTH), backend.fp8)
    index_queries = IndexQueries(vectors, noise((tokens, INDEX_HEADS), jnp.float32))
    scales = 2 + noise((1, keys), jnp.float32) / 2
    cache = PagedCache(stored_noise((1, keys, INDEX_WIDTH), backend.fp8), scales, backend.fp8)
    pairs = int(np.asarray(rows.lengths).sum(dtype=np.int64))
    return Workload(
        lambda backend, queries, rows, cache: mqa_logits(backend, queries, rows, cache.at(Layer.at(0))),
        (index_queries, rows, cache),
        written=jnp.arange(rows.capacity) < rows.lengths[:, None],
        flops=2 * INDEX_HEADS * INDEX_WIDTH * pairs,
        least_bytes=keys * (INDEX_WIDTH + 4) + 4 * pairs,
    )


def top_k(backend: Backend, sequences: int, queries: int, context: int) -> Workload:
    rows = last_rows(sequences, queries, context)
    return Workload(
        lambda backend, *inputs: top_k_slots(backend, *inputs, TOP_K),
        (noise((sequences * queries, context), jnp.float32), rows),
        least_bytes=4 * int(np.asarray(rows.lengths).sum(dtype=np.int64)),
    )


def attention(
    backend: Backend, sequences: int, queries: int, context: int, heads: int = HEADS, fp8: bool = False
) -> Workload:
    """A BF16 cache too holds only values that FP8 has, so that a peer with an FP8 cache has the same result."""
    rows, tokens = last_rows(sequences, queries, context), sequences * queries
    random, table = np.random.default_rng(0), np.asarray(rows.page_table)
    selected = np.full((tokens, TOP_K), -1, np.int32)
    for row, (sequence, length) in enumerate(zip(np.asarray(rows.sequences), np.asarray(rows.lengths), strict=True)):
        positions = np.sort(random.choice(length, min(length, TOP_K), replace=False))
        selected[row, : len(positions)] = table[sequence, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
    dtype = backend.fp8 if fp8 else BFLOAT16
    cache = PagedCache(to_storage(noise((1, sequences * context, LATENT + ROPE), backend.fp8), dtype), None, dtype)
    return Workload(
        lambda backend, *inputs: sparse_mla(backend, *inputs[:3], inputs[3].at(Layer.at(0)), LATENT, SOFTMAX_SCALE),
        (noise((tokens, heads, LATENT + ROPE)), jnp.asarray(selected), rows.lengths, cache),
        flops=2 * heads * (2 * LATENT + ROPE) * int((selected >= 0).sum()),
        least_bytes=int(np.count_nonzero(np.bincount(selected[selected >= 0]))) * (LATENT + ROPE) * dtype.itemsize,
    )


def gemm(backend: Backend, tokens: int, outputs: int, inputs: int) -> Workload:
    weight_format = WeightFormat(backend.fp8, SCALE_BLOCK)
    return Workload(
        lambda backend, x, weights: linear(backend, x, [weights.matrix()])[0],
        (activations_for(backend, weight_format, tokens, inputs), Weights.random(weight_format, outputs, inputs)),
        flops=2 * tokens * outputs * inputs,
        least_bytes=outputs * inputs + tokens * (inputs + 2 * outputs),
    )


def experts(backend: Backend, tokens: int, mxfp4: bool = False) -> Workload:
    """Grouping, both products and the weighted sum, under even routing."""

    def operation(backend: Backend, x: Activations, routing: Routing, weights: list[Weights]) -> Array:
        gate, up, down = (each.matrix() for each in weights)
        groups = group_by_expert(backend, routing.experts, gate)
        hidden = expert_swiglu(backend, x, groups, gate, up, Forms.read_by(backend, [down]))
        return expert_down(backend, hidden, groups, down, routing)

    chosen = np.random.default_rng(0).random((tokens, EXPERTS)).argsort(axis=1)[:, :PER_TOKEN].astype(np.int32)
    routing = Routing(jnp.asarray(chosen), jnp.full(chosen.shape, 1 / PER_TOKEN, jnp.float32))
    weight_format = MXFP4 if mxfp4 else WeightFormat(backend.fp8, SCALE_BLOCK)
    shapes = [(EXPERT_WIDTH, HIDDEN), (EXPERT_WIDTH, HIDDEN), (HIDDEN, EXPERT_WIDTH)]
    weights = [Weights.random(weight_format, *shape, experts=(EXPERTS,), seed=n) for n, shape in enumerate(shapes)]
    return Workload(
        operation,
        (activations_for(backend, weight_format, tokens, HIDDEN), routing, weights),
        flops=6 * chosen.size * HIDDEN * EXPERT_WIDTH,
        least_bytes=sum(array.nbytes for array in jax.tree.leaves(weights)) * len(np.unique(chosen)) / EXPERTS,
    )
