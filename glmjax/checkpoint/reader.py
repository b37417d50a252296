"""From files to devices. Each device gets only its own slice, and the host holds about one layer of one stack."""

import functools
import math
from collections.abc import Callable
from concurrent.futures import Executor

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Shaped, UInt8

from glmjax.checkpoint.formats import to_platform_fp8
from glmjax.checkpoint.tensors import Tensors
from glmjax.errors import InputError
from glmjax.model.parts.weights import TensorSpec
from glmjax.parallel.layout import Layout
from pallas_kernels.formats import fp4

PIECE_BYTES = 2**27
_COPY_BYTES = 2**23  # the work that a thread takes at once


def read_stack(
    files: Tensors, spec: TensorSpec, layout: Layout, copiers: Executor, advance: Callable[[int], None]
) -> Shaped[Array, "layers ..."]:
    sharding, layers = layout.sharding(*spec.axes), len(spec.names)
    per_piece = max(PIECE_BYTES * layers // spec.nbytes, 1)

    def piece(first: int) -> Shaped[Array, "some_layers ..."]:
        names = spec.names[first : first + per_piece]
        read_shard = functools.partial(_read_shard, files, spec, names, copiers)
        array = jax.make_array_from_callback((len(names), *spec.shape[1:]), sharding, read_shard)
        files.release()
        advance(array.nbytes)
        return array

    if per_piece >= layers:
        return piece(0)
    stack = jax.jit(lambda: jnp.zeros(spec.shape, spec.dtype), out_shardings=sharding)()
    for first in range(0, layers, per_piece):
        next_piece = piece(first)
        stack = _insert(stack.block_until_ready(), next_piece, first)  # waits, or pieces would pile up
        del next_piece
    return stack


@functools.partial(jax.jit, donate_argnums=0)
def _insert(
    stack: Shaped[Array, "layers ..."], piece: Shaped[Array, "some_layers ..."], first: int
) -> Shaped[Array, "layers ..."]:
    return jax.lax.dynamic_update_slice_in_dim(stack, piece, first, axis=0)


def _read_shard(
    files: Tensors, spec: TensorSpec, names: np.ndarray, copiers: Executor, index: tuple[slice, ...] | None
) -> np.ndarray:
    assert index is not None
    names, index = names[(slice(None), *index[1 : names.ndim])], index[names.ndim :]
    ranges = [range(*part.indices(size)) for part, size in zip(index, spec.shape[names.ndim :], strict=True)]
    copies = spec.scale_copies or (1,) * len(ranges)
    stored = tuple(slice(r.start // n, r[-1] // n + 1) for r, n in zip(ranges, copies, strict=True))
    shape = [part.stop - part.start for part in stored]
    rank = len(spec.tensor_shape)  # a scale per channel has one axis
    rows = np.empty((names.size, *shape[:rank]), spec.dtype)
    per_copy = max(_COPY_BYTES // (math.prod(shape) * spec.dtype.itemsize), 1)

    def copy(first: int) -> None:
        files.copy(list(names.flat[first : first + per_copy]), stored[:rank], rows[first : first + per_copy])
        to_platform_fp8(rows[first : first + per_copy], spec)

    list(copiers.map(copy, range(0, names.size, per_copy)))
    if spec.scale_copies and spec.format and spec.format.packed:
        _check_exponents(rows, names)
    shard = rows.reshape(*names.shape, *shape)
    for axis, (wanted, n) in enumerate(zip(ranges, copies, strict=True), names.ndim):
        if n > 1:
            shard = shard.take(np.array(wanted) // n - wanted.start // n, axis)
    return shard


def _check_exponents(scales: UInt8[np.ndarray, "tensors rows groups"], names: np.ndarray) -> None:
    largest = scales.max(axis=(1, 2))
    if largest.max() > 127 + fp4.MOST_EXPONENT:
        raise InputError(
            f"{names.flat[largest.argmax()]} holds an MXFP4 scale that is NaN or over 2^{fp4.MOST_EXPONENT} "
            f"(the byte {largest.max()}), so its file is probably damaged"
        )
