"""Paged caches, and where the tokens of a ragged batch stand in them."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import triton
import triton.language as tl
from jaxtyping import Array, Float, Int32, Shaped

from pallas_kernels.formats.stacks import Layer, from_storage, layer_entry, storage_dtype, to_storage
from pallas_kernels.launcher import InPlace, Typed

PAGE_SIZE = 64
_PAGE_SIZE = tl.constexpr(PAGE_SIZE)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Rows:
    """One row for each token of a step. A sequence's rows are adjacent, and sequences come in order.

    They face a cache with one key for each `pool` tokens. Positions, slots and capacity count such keys.
    """

    sequences: Int32[Array, " tokens"]
    lengths: Int32[Array, " tokens"]  # how many tokens the token sees, itself included; 0 for padding
    page_table: Int32[Array, "sequences pages"]
    per_sequence: int | None = field(metadata={"static": True})  # set when every sequence has this many rows
    pool: int = field(default=1, metadata={"static": True})

    @property
    def page_size(self) -> int:
        return PAGE_SIZE // self.pool

    @property
    def capacity(self) -> int:
        """The longest context that the page table can hold."""
        return self.page_table.shape[1] * self.page_size

    def up_to(self, capacity: int) -> "Rows":
        return replace(self, page_table=self.page_table[:, : capacity // self.page_size])

    def pooled(self, pool: int) -> "Rows":
        """The capacity stays a multiple of PAGE_SIZE, as the kernels expect."""
        table = jnp.pad(self.page_table, ((0, 0), (0, -self.page_table.shape[1] % pool)))
        return replace(self, page_table=table, pool=pool)

    def slots(self, positions: Int32[Array, "tokens n"]) -> Int32[Array, "tokens n"]:
        """Where these positions of each row's sequence are cached; -1 for one that the row sees nothing of."""
        pages = self.page_table[self.sequences[:, None], positions // self.page_size]
        seen = (positions >= 0) & (positions * self.pool < self.lengths[:, None])
        return jnp.where(seen, pages * self.page_size + positions % self.page_size, -1)

    def ref(self) -> "RowsRef":
        return RowsRef(self.sequences, self.lengths, self.page_table, np.int32(self.page_table.shape[1]), self.pool)


def selection_width(k: int, pool: int) -> int:
    """Of the best k keys of a row. With pooled keys, its unfinished pool follows them."""
    return k + (pool > 1)


class RowsRef(NamedTuple):
    """`Rows` as kernels see them."""

    sequences: Any
    lengths: Any
    page_table: Any
    pages: np.int32
    POOL: int


@triton.jit
def load_slots(rows: RowsRef, sequence: tl.tensor, positions: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Masked positions land in page 0, which is safe to read."""
    SIZE: tl.constexpr = _PAGE_SIZE // rows.POOL
    pages = tl.load(rows.page_table + sequence * rows.pages + positions // SIZE, mask, 0)
    return pages * SIZE + positions % SIZE


@triton.jit
def scores_row(scores: tl.tensor, rows: RowsRef, row: tl.tensor) -> tl.tensor:
    """Pointers to these rows of a [tokens, capacity] array."""
    return scores + row.to(tl.int64) * (rows.pages // rows.POOL) * _PAGE_SIZE


class CacheRef(NamedTuple):
    """One layer of a `PagedCache` as kernels see it."""

    data: Any
    scales: Any
    layer: Layer
    slots: np.int32
    WIDTH: int


@triton.jit
def first_slot(cache: CacheRef) -> tl.tensor:
    return layer_entry(cache.layer) * cache.slots


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PagedCache:
    """A row for each layer and slot, where slot = page * page size + offset. An unwritten slot may hold anything."""

    data: Shaped[Array, "layers slots width"]
    scales: Float[Array, "layers slots"] | None
    dtype: np.dtype = field(metadata={"static": True})
    layer: Any = None  # a `Layer`, once `at` has chosen one

    @classmethod
    def empty(cls, layers: int, slots: int, width: int, dtype: np.dtype, *, scaled: bool) -> "PagedCache":
        scales = jnp.zeros((layers, slots), jnp.float32) if scaled else None
        return cls(jnp.zeros((layers, slots, width), storage_dtype(dtype)), scales, dtype)

    def at(self, layer: Layer) -> "PagedCache":
        """For an operation on one layer, which returns the whole again."""
        return replace(self, layer=layer)

    def read(self, slots: Int32[Array, "*n"], dtype: np.dtype) -> Float[Array, "*n width"]:
        """Rows without their scales; zeros for slot -1."""
        values = from_storage(self.data[self.layer.entry, slots], self.dtype).astype(dtype)
        return jnp.where(slots[..., None] >= 0, values, 0)

    def write(
        self,
        slots: Int32[Array, " tokens"],
        values: Float[Array, "tokens width"],
        scales: Float[Array, " tokens"] | None = None,
    ) -> "PagedCache":
        """Slot -1 is not written."""
        at = (self.layer.entry, jnp.where(slots < 0, self.data.shape[1], slots))
        data = self.data.at[at].set(to_storage(values, self.dtype), mode="drop")
        if self.scales is None or scales is None:
            return PagedCache(data, self.scales, self.dtype)
        return PagedCache(data, self.scales.at[at].set(scales, mode="drop"), self.dtype)

    def ref(self, *, writable: bool = False) -> CacheRef:
        wrap = InPlace if writable else Typed
        scales = None if self.scales is None else wrap(self.scales, jnp.float32)
        return CacheRef(
            wrap(self.data, self.dtype), scales, self.layer, np.int32(self.data.shape[1]), self.data.shape[2]
        )

    def written(self, ref: CacheRef) -> "PagedCache":
        return PagedCache(ref.data, ref.scales, self.dtype)
