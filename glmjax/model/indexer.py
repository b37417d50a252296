"""The indexer: a cheap score for every earlier token, of which attention reads only the best `index_topk`.

With `index_kpool` it scores and picks pools of adjacent tokens instead.
"""

import functools
from dataclasses import replace

import jax
from flax import nnx
from jaxtyping import Array, Float, Int32

from glmjax.model.batch import Step
from glmjax.model.cache import Cache
from glmjax.model.config import ModelConfig
from glmjax.model.padding import pad_rows
from glmjax.model.weights import Scope
from pallas_kernels.backend import Backend
from pallas_kernels.indexer import IndexQueries, prepare_index
from pallas_kernels.mqa_logits import mqa_logits
from pallas_kernels.paging import PagedCache, Rows
from pallas_kernels.pooled_index import Pooling, prepare_pooled_index
from pallas_kernels.stacks import Layer, Matrix
from pallas_kernels.top_k import top_k_slots

SCORE_BYTES = 2**30  # the most scratch memory that scores take, whatever the context
# The references score a whole page table, whatever a row's length. So they get only as much of it as the step needs.
_REFERENCE_WIDTHS = (1024, 8192, 65536)
_QUERY_RUN = 16  # devices take turns at runs this long, so that each gets as many late, costly queries


class Indexer(nnx.Module):
    def __init__(self, config: ModelConfig, scope: Scope) -> None:
        scope = scope.within("self_attn.indexer")
        self.config = config
        self.wq_b = scope.linear("wq_b", config.index_n_heads * config.index_head_dim, config.q_lora_rank)
        self.wk = scope.linear("wk", config.index_head_dim, config.hidden_size)
        self.weights_proj = scope.linear("weights_proj", config.index_n_heads, config.hidden_size)
        self.k_norm = scope.gain("k_norm.weight", config.index_head_dim)
        self.k_norm_bias = scope.gain("k_norm.bias", config.index_head_dim)
        if config.index_kpool > 1:
            self.pool_gate = scope.plain_matrix("index_kpool_compress_gate", config.index_head_dim, config.hidden_size)
            self.pool_bias = scope.gain("index_kpool_compress_ape", config.index_kpool, config.index_head_dim)

    # Attention has the same two inputs, so it runs these projections in its own launches.
    def hidden_projections(self, layer: Layer) -> list[Matrix]:
        gate = [self.pool_gate.at(layer)] if self.config.index_kpool > 1 else []
        return [self.wk.at(layer), self.weights_proj.at(layer), *gate]

    def query_projections(self, layer: Layer) -> list[Matrix]:
        return [self.wq_b.at(layer)]

    def __call__(
        self,
        step: Step,
        layer: Layer,
        cache_layer: Layer,
        cache: Cache,
        queries: Float[Array, "tokens heads*width"],
        keys: Float[Array, "tokens width"],
        head_weights: Float[Array, "tokens heads"],
        gates: Float[Array, "tokens width"] | None = None,
    ) -> tuple[Int32[Array, "tokens selected"], Cache]:
        """Returns cache slots and not positions, so the layers that share this selection look nothing up."""
        norm = self.k_norm.at(layer), self.k_norm_bias.at(layer)
        backend, rows = step.backend, step.rows.pooled(self.config.index_kpool)
        projected = queries.reshape(len(queries), self.config.index_n_heads, -1), keys, head_weights
        open_pools = cache.open_pools
        if gates is None or open_pools is None:
            assert step.rotary is not None
            index_queries, index_keys = prepare_index(
                backend, *projected, *norm, step.rotary, step.slots, cache.index_keys, cache_layer
            )
        else:
            pooling, place = Pooling(*norm, self.pool_bias.at(layer)), (rows, step.spans, step.slots)
            index_queries, index_keys, open_pools = prepare_pooled_index(
                backend, *projected, gates, pooling, *place, cache.index_keys, open_pools, cache_layer
            )

        def select(queries: IndexQueries, sequences: Array, lengths: Array) -> Int32[Array, "share selected"]:
            own = replace(rows, sequences=sequences, lengths=lengths)
            widths = [width for width in _REFERENCE_WIDTHS if backend.kernels != "triton" and 8 * width < own.capacity]
            branches = [
                functools.partial(self._select, backend, own.up_to(width), queries, index_keys, cache_layer)
                for width in (*widths, own.capacity)
            ]
            return jax.lax.switch(sum(lengths.max() > width * own.pool for width in widths), branches)

        # A decoding sequence reads its keys for few queries, and an exchange would cost more than it saves.
        peers = step.layout.peers("index_queries" if rows.per_sequence is None else None)
        selected = peers.share_rows(select, (index_queries, rows.sequences, rows.lengths), _QUERY_RUN)
        return selected, cache._replace(index_keys=index_keys, open_pools=open_pools)

    def _select(
        self, backend: Backend, all_rows: Rows, queries: IndexQueries, cache: PagedCache, layer: Layer
    ) -> Int32[Array, "tokens selected"]:
        def select(block: tuple[IndexQueries, Array, Array]) -> Int32[Array, "block selected"]:
            queries, sequences, lengths = block
            rows = replace(all_rows, sequences=sequences, lengths=lengths)
            scores = mqa_logits(backend, queries, rows, cache, layer)
            return top_k_slots(backend, scores, rows, self.config.index_topk // rows.pool)

        everything = (queries, all_rows.sequences, all_rows.lengths)
        tokens, block = len(all_rows.lengths), max(SCORE_BYTES // (4 * all_rows.capacity), 1)
        if tokens <= block:
            return select(everything)

        def in_blocks(array: Array) -> Array:
            return pad_rows(array, block).reshape(-1, block, *array.shape[1:])

        selected = jax.lax.map(select, jax.tree.map(in_blocks, everything))
        return selected.reshape(-1, selected.shape[-1])[:tokens]
