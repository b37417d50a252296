"""Random inputs for the kernels, and how their results are compared."""

import importlib
import pkgutil
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import triton

import pallas_kernels
from pallas_kernels.architecture import FP8_OCP
from pallas_kernels.arrays.paging import PAGE_SIZE, PagedCache, Rows
from pallas_kernels.arrays.rope import Rotary
from pallas_kernels.backend import BFLOAT16, Backend
from pallas_kernels.formats.activations import Activations
from pallas_kernels.formats.stacks import Layer, Matrix, Vector, WeightFormat, storage_dtype

# Relative error in norm. A BF16 rounding costs about 2e-3 of it, and the two sides round at a few different points.
BF16_ERROR = 6e-3
# An FP8 step is 6 to 12% of a value. The two sides round the few values that lie at a tie differently.
FP8_ERROR = 2e-2

FP8_BLOCKS = WeightFormat(FP8_OCP, (128, 128))
PLAIN = WeightFormat(BFLOAT16)


@dataclass(frozen=True)
class Size:
    tokens: dict  # by regime; each meets another rule of the tile table
    hidden: int
    q_rank: int
    heads: int
    latent: int
    nope: int
    rope: int
    value: int
    index_heads: int
    index_width: int
    top_k: int
    context: int
    experts: int
    per_token: int
    expert_width: int


SMALL = Size(
    {"one": 1, "two": 2, "few": 7, "decode": 19, "prefill": 261},
    200,
    72,
    3,
    144,
    72,
    24,
    40,
    12,
    48,
    80,
    330,
    6,
    2,
    136,
)
REAL = Size(
    {"one": 1, "two": 2, "few": 7, "decode": 64, "prefill": 4096},
    6144,
    2048,
    8,
    512,
    192,
    64,
    256,
    32,
    128,
    2048,
    9000,
    256,
    8,
    256,
)
REGIMES = ["one", "two", "few", "decode", "prefill"]


class Pair(NamedTuple):
    triton: Backend
    xla: Backend

    def run(self, operation, *arguments):
        """`operation(backend, *arguments)` under each backend."""
        return [run(backend, operation, *arguments) for backend in self]


def run(backend, operation, *arguments):
    return jax.device_get(jax.jit(lambda *values: operation(backend, *values))(*arguments))


def error(actual, expected):
    actual, expected = np.asarray(actual).astype(np.float32), np.asarray(expected).astype(np.float32)
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)  # NaN fails every comparison


def dequantized(activations: Activations, group=128):
    if activations.codes is None:
        return activations.wide
    return activations.codes.astype(np.float32) * activations.scales.repeat(group, axis=1)[:, : activations.shape[1]]


def layer():
    """Entry 1, reached through both the stride and the offset."""
    return Layer(jnp.int32(2), np.int32(3), np.int32(-5))


class Random:
    def __init__(self, seed=0):
        self.numpy = np.random.default_rng(seed)

    def normal(self, *shape, dtype=BFLOAT16, scale=1.0):
        # Large arrays draw from a pool of prime length: making billions of normals would take minutes.
        pool = (self.numpy.standard_normal(min(np.prod(shape), 1_000_003), np.float32) * scale).astype(dtype)
        return np.resize(pool, shape)

    def vector(self, size, mean=1.0):
        return mean + self.normal(2, size, dtype=np.float32, scale=0.3)

    def matrix(self, weight_format, outputs, inputs, experts=()):
        """The arrays of a two-layer stack."""
        shape = (2, *experts, outputs, inputs)
        if weight_format.block is None:
            values, scales = self.normal(*shape, dtype=weight_format.dtype, scale=inputs**-0.5), None
        elif weight_format.packed:
            values = np.resize(self.numpy.integers(0, 256, 1_000_003, np.uint8), (*shape[:-1], inputs // 2))
            exponents = self.numpy.integers(-1, 2, 100_003) + 125 - inputs.bit_length() // 2
            scales = np.resize(exponents.astype(np.uint8), (*shape[:-1], inputs // 32))
        else:
            values = self.normal(*shape, dtype=weight_format.dtype, scale=32)
            blocks = [-(-size // block) for size, block in zip(shape[-2:], weight_format.block, strict=True)]
            scales = (self.numpy.uniform(0.5, 2, (*shape[:-2], *blocks)) * inputs**-0.5 / 32).astype(np.float32)
        return Stack(values.view(storage_dtype(weight_format.dtype)), scales, weight_format)

    def rotary(self, tokens, width):
        return Rotary.at(jnp.asarray(self.numpy.integers(0, 100_000, tokens)), width, 8e6)

    def rows(self, counts, lengths, padding=0, per_sequence=None):
        """Sequences that end at `lengths`, of which the last `counts` tokens are the rows, on shuffled pages."""
        pages = -(-max(lengths) // PAGE_SIZE)
        table = self.numpy.permutation(np.arange(1, len(counts) * pages + 1, dtype=np.int32)).reshape(-1, pages)
        sequences = np.concatenate([np.repeat(np.arange(len(counts)), counts), np.full(padding, len(counts) - 1)])
        seen = [np.arange(end - count, end) + 1 for count, end in zip(counts, lengths, strict=True)]
        row_lengths = np.concatenate([*seen, np.zeros(padding)])
        return Rows(sequences.astype(np.int32), row_lengths.astype(np.int32), table, per_sequence)

    def cache(self, rows, width, dtype, scaled=False):
        """Random in the slots that the rows see in layer 1, and NaN everywhere else."""
        shape = (2, (rows.page_table.size + 1) * PAGE_SIZE)
        data, scales = np.full((*shape, width), np.nan, dtype), np.full(shape, np.nan, np.float32)
        for sequence in range(len(rows.page_table)):
            slots = slots_of(rows, sequence, np.arange(rows.lengths[rows.sequences == sequence].max(initial=0)))
            data[1, slots] = self.normal(len(slots), width, dtype=dtype)
            scales[1, slots] = 2.0 ** self.numpy.integers(-2, 2, len(slots))
        return PagedCache(data.view(storage_dtype(dtype)), scales if scaled else None, dtype)


def slots_of(rows, sequence, positions):
    return rows.page_table[sequence, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True)
class Stack:
    """The arrays of a `Matrix`, to pass through `jax.jit`."""

    values: np.ndarray
    scales: np.ndarray | None
    format: WeightFormat
    skipped: int = 0

    def tree_flatten(self):
        return (self.values, self.scales), (self.format, self.skipped)

    @classmethod
    def tree_unflatten(cls, static, arrays):
        return cls(*arrays, *static)

    def matrix(self):
        at = layer()
        return Matrix(self.values, self.scales, self.format, at._replace(first=np.int32(at.first + self.skipped)))

    def far(self):
        """The same matrix, behind more than 2^31 other elements."""
        skipped = 2**31 // self.values[0].size + 1
        moved = jax.tree.map(lambda array: jnp.pad(array, [(skipped, 0)] + [(0, 0)] * (array.ndim - 1)), self)
        return replace(moved, skipped=skipped)


def far_pages(cache):
    """The same cache with 2^31 bytes of other pages in front in each layer, and how many pages that is."""
    skipped = 2**31 // (cache.data[0, 0].nbytes * PAGE_SIZE) + 1
    padding = [(0, 0), (skipped * PAGE_SIZE, 0), (0, 0)]
    return jax.tree.map(lambda array: jnp.pad(array, padding[: array.ndim]), cache), skipped


def vector(stack):
    return Vector(stack, layer())


def assert_same(far, near):
    jax.tree.map(np.testing.assert_array_equal, far, near)


def moved(slots, pages):
    return np.where(slots < 0, -1, slots + pages * PAGE_SIZE).astype(np.int32)


TRITON_PAIRS = ["sm_90", *(pytest.param(name, marks=pytest.mark.slow) for name in ("gfx950", "emulated"))]


def with_pallas(*marks):
    """For the test of an operation that has a Pallas kernel too: one more `pair`, with these marks."""
    return pytest.mark.parametrize("pair", [*TRITON_PAIRS, pytest.param("pallas", marks=marks)], indirect=True)


def all_kernels():
    """The portable ones, which leaves out those in Gluon."""
    modules = pkgutil.walk_packages(pallas_kernels.__path__, "pallas_kernels.")
    members = [member for module in modules for member in vars(importlib.import_module(module.name)).items()]
    return {name for name, value in members if name.endswith("_kernel") and type(value) is triton.JITFunction}
