"""A ragged batch: what one step runs, be it prompt chunks, decode tokens or both."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TypeVar, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int32

from glmjax.model.axes import Axis, Layout
from glmjax.model.config import ModelConfig
from glmjax.model.runtime import Runtime
from pallas_kernels.backend import Backend
from pallas_kernels.dense_plan import DensePlan, plan_dense
from pallas_kernels.history import Spans
from pallas_kernels.kda.chunked import Partition, partition
from pallas_kernels.kda.state import KDAState
from pallas_kernels.paging import Rows
from pallas_kernels.rope import Rotary
from pallas_kernels.stacks import Layer

T = TypeVar("T")
# Called while tracing, with what an array is, the layer's number and the array. For tests and benchmarks.
Observer = Callable[[str, Int32[Array, ""], Array], None]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Batch:
    """Each sequence adds `counts` tokens, perhaps none, to the `past` ones that are already in its pages.

    The tokens are packed end to end, or with `per_sequence` set, in runs of that many rows. Other rows are padding.
    With several `ranks`, each has an equal share of the rows and of the sequences, and numbers its own pages and slots.
    """

    token_ids: Int32[Array, " tokens"]
    counts: Int32[Array, " sequences"]
    past: Int32[Array, " sequences"]
    page_table: Int32[Array, "sequences pages"]
    per_sequence: int | None = field(default=None, metadata={"static": True})
    state_slots: Int32[Array, " sequences"] | None = None  # by default, each sequence's place on its rank
    ranks: int = field(default=1, metadata={"static": True})
    decoding_rows: Int32[Array, " rows"] | None = None  # beside prompts, by rank; those past the rank's end are unused

    @property
    def rows_per_rank(self) -> int:
        return self.token_ids.size // self.ranks

    @property
    def starts(self) -> Int32[Array, " sequences"]:
        if self.per_sequence is None:
            counts, first_rows = self.counts.reshape(self.ranks, -1), jnp.arange(self.ranks) * self.rows_per_rank
            return (first_rows[:, None] + counts.cumsum(axis=1) - counts).reshape(-1)
        return jnp.arange(self.counts.size) * self.per_sequence

    @property
    def last_rows(self) -> Int32[Array, " sequences"]:
        return jnp.maximum(self.starts + self.counts - 1, 0)

    def with_tokens(self, token_ids: Int32[Array, " tokens"]) -> "Batch":
        return replace(self, token_ids=token_ids)

    def with_decoding(self, decoding: Bool[Array, " sequences"], run: int) -> "Batch":
        """Says which sequences decode, with `run` rows each, in a step that may hold prompts too."""
        rows = self.starts[:, None] % self.rows_per_rank + jnp.arange(run)
        return replace(self, decoding_rows=jnp.where(decoding[:, None], rows, self.rows_per_rank).reshape(-1))

    def rows(self) -> Rows:
        row, starts = jnp.arange(self.token_ids.size), self.starts
        sequences = (row[:, None] >= starts).sum(axis=1, dtype=jnp.int32) - 1
        offsets = row - starts[sequences]
        lengths = jnp.where(offsets < self.counts[sequences], self.past[sequences] + offsets + 1, 0)
        return Rows(sequences, lengths, self.page_table, self.per_sequence)

    def spans(self) -> Spans:
        slots = jnp.arange(self.counts.size) if self.state_slots is None else self.state_slots
        return Spans(self.starts, self.counts, self.past, slots)


@dataclass(frozen=True)
class Step:
    """What all the layers of a step share, worked out once."""

    runtime: Runtime
    rows: Rows
    spans: Spans
    slots: Int32[Array, " tokens"]  # where each token is cached; -1 for padding
    rotary: Rotary | None
    partition: Partition | None
    dense: DensePlan | None
    decoding_rows: Int32[Array, " rows"] | None
    observer: Observer | None = None

    @classmethod
    def begin(
        cls,
        config: ModelConfig,
        runtime: Runtime,
        batch: Batch,
        recurrent: KDAState | None,
        ahead: Int32[Array, ""] | int = 0,
    ) -> "Step":
        """With `ahead`, RoPE takes the tokens to stand that much later."""
        rows, spans, theta = batch.rows(), batch.spans(), config.rope_theta
        positions = rows.lengths - 1
        rotary = None if theta is None else Rotary.at(positions + ahead, config.qk_rope_head_dim, theta)
        parts = partition(runtime.backend, rows, spans, recurrent) if recurrent else None
        heads = config.num_attention_heads // runtime.layout.ways("heads")
        dense = plan_dense(runtime.backend, rows, spans, heads, config.index_kpool)
        return cls(
            runtime, rows, spans, rows.slots(positions[:, None])[:, 0], rotary, parts, dense, batch.decoding_rows
        )

    @property
    def backend(self) -> Backend:
        return self.runtime.backend

    @property
    def layout(self) -> Layout:
        return self.runtime.layout

    @property
    def has_prompts(self) -> bool:
        return self.rows.per_sequence is None

    def all_reduce(self, partial: Float[Array, "tokens hidden"], axis: Axis) -> Float[Array, "tokens hidden"]:
        """Sums a block's output over the devices that split `axis` and hold the same tokens."""
        peers, quick = self.layout.peers(axis, without="sequences"), self.layout.quick
        if quick and peers.count > 1 and self.has_prompts and partial.size * partial.dtype.itemsize >= quick.min_bytes:
            total = peers.quick_sum(self.backend, partial, quick.bits)
            return self.sparing_decoding(total, lambda rows: peers.sum(partial[rows]))
        return peers.sum(partial)

    def sparing_decoding(self, lossy: T, redo: Callable[[Int32[Array, " rows"]], T]) -> T:
        """Lossy short cuts are for prompts. `redo` works out again, with no loss, the rows that decode."""
        if (rows := self.decoding_rows) is None:
            return lossy
        return cast(T, jax.tree.map(lambda every, own: every.at[rows].set(own, mode="drop"), lossy, redo(rows)))

    def observe(self, name: str, layer: Layer, value: Array) -> None:
        if self.observer is not None:
            self.observer(name, layer.entry, value)
