"""Runs the vision tower, and keeps the embeddings of the latest images in a ring on the devices.

So an image is encoded once, although it spans steps, its sequence is preempted, or it comes again. One that has left
the ring is simply encoded again.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int32, UInt8

from glmjax.chat.images.prompt import PromptImage
from glmjax.engine.image_sizes import image_buckets, ring_rows
from glmjax.loading import platform
from glmjax.machine import compiling
from glmjax.model.decoder import Decoder

Hidden = Float[Array, "tokens hidden"]
_Ring = Float[Array, "rows hidden"]


class ImageEncoder:
    def __init__(self, model: Decoder, growth: int) -> None:
        """Allocates nothing. `load` must come before an image."""
        assert model.config.vision
        runtime = model.runtime
        self._layout, self._side = runtime.layout, model.config.vision.cell_size
        self._weights, structure = jax.tree.flatten(model.visual)
        self.buckets, self._rows = image_buckets(model, growth), ring_rows(model)
        self.encoded = 0  # images, since it started
        self._starts: dict[bytes, int] = {}  # by digest, the oldest first, in rows that were ever written
        self._written = 0

        def encode_image(
            weights: list[Array],
            ring: _Ring,
            cells: UInt8[Array, "cells side side 3"],
            grid: Int32[Array, "2"],
            rows: Int32[Array, " cells"],
        ) -> _Ring:
            return ring.at[rows].set(jax.tree.unflatten(structure, weights)(runtime, cells, grid), mode="drop")

        def show_image(hidden: Hidden, ring: _Ring, rows: Int32[Array, " tokens"]) -> Hidden:
            return jnp.where(rows[:, None] >= 0, ring[rows], hidden)

        jit = functools.partial(compiling.jit, runtime=runtime, out_shardings=self._layout.sharding())
        self._encode = jit(encode_image, donate_argnums=1)
        self._show = jit(show_image, donate_argnums=0, out_shardings=self._layout.sharding("sequences"))
        shape, dtype = (self._rows, model.config.hidden_size), runtime.backend.dtype
        self._empty_ring = jit(lambda: jnp.zeros(shape, dtype))
        self.ring, self._programs = self._empty_ring.eval_shape(), dict[int, Any]()

    def load(self, model: Decoder) -> None:
        self.follow(model)
        self._make_ring()

    def recover(self) -> None:
        self.forget()
        if self.ring.is_deleted():
            self._make_ring()

    def _make_ring(self) -> None:
        self.ring = platform.allocate("the images' embeddings", self._empty_ring)

    def follow(self, model: Decoder) -> bool:
        """Takes the tower's arrays again, and says whether any is new."""
        before, self._weights = self._weights, jax.tree.leaves(model.visual)
        return any(old is not new for old, new in zip(before, self._weights, strict=True))

    def forget(self) -> None:
        self._starts.clear()

    def show(self, hidden: Hidden, first_row: int, image: PromptImage, tokens: range) -> Hidden:
        """Overwrites rows of `hidden` with the embeddings of some of the image's tokens."""
        if image.digest not in self._starts:
            self._add(image)
        rows = np.full(len(hidden), -1, np.int32)
        rows[first_row : first_row + len(tokens)] = (self._starts[image.digest] + np.array(tokens)) % self._rows
        return self._show(hidden, self.ring, rows)

    def show_nothing(self, hidden: Hidden) -> Hidden:
        """Compiles for this size of step."""
        return self._show(hidden, self.ring, np.full(len(hidden), -1, np.int32))

    def bucket_for(self, tokens: int) -> int:
        return next(bucket for bucket in self.buckets if bucket >= tokens)

    def program(self, bucket: int) -> Any:
        if bucket not in self._programs:
            cells = jax.ShapeDtypeStruct(self._cells_shape(bucket), np.uint8, sharding=self._layout.sharding("mesh"))
            arguments = self._weights, self.ring, cells, np.ones(2, np.int32), np.zeros(bucket, np.int32)
            self._programs[bucket] = self._encode.lower(*arguments).compile()
        return self._programs[bucket]

    def encode(self, cells: UInt8[np.ndarray, "rows columns side side 3"]) -> int:
        """Queues the tower. Returns where the embeddings start, in rows that were ever written."""
        start, count = self._written, cells.shape[0] * cells.shape[1]
        bucket = self.bucket_for(count)
        self._written += count
        self._starts = {digest: at for digest, at in self._starts.items() if at >= self._written - self._rows}
        padded = np.zeros((bucket, *cells.shape[2:]), np.uint8)
        padded[:count] = cells.reshape(count, *cells.shape[2:])
        held = padded[: self._cells_shape(bucket)[0]]
        shares = jax.make_array_from_callback(held.shape, self._layout.sharding("mesh"), held.__getitem__)
        rows = np.full(bucket, self._rows, np.int32)
        rows[:count] = (start + np.arange(count)) % self._rows
        self.ring = self.program(bucket)(self._weights, self.ring, shares, np.array(cells.shape[:2], np.int32), rows)
        return start

    def warm_up(self) -> None:
        for bucket in self.buckets:
            self.encode(np.zeros((1, bucket, self._side, self._side, 3), np.uint8))

    def _add(self, image: PromptImage) -> None:
        start = self.encode(image.cells())
        self._starts[image.digest] = start
        self.encoded += 1

    def _cells_shape(self, bucket: int) -> tuple[int, ...]:
        return self._layout.held(bucket, "mesh"), self._side, self._side, 3
