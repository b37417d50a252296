"""The indexer: a cheap score for every earlier token, of which attention reads only the best `index_topk`.

With `index_kpool` it scores and picks pools of adjacent tokens instead.
"""

import functools
from typing import NamedTuple

from flax import nnx
from jaxtyping import Array, Int32

from glmjax.model.config import ModelConfig
from glmjax.model.parts.cache import Cache
from glmjax.model.parts.projections import Projected
from glmjax.model.parts.step import Step
from glmjax.model.parts.weights import Scope
from pallas_kernels.formats.stacks import Layer, Matrix
from pallas_kernels.indexer.pooled import Pooling, prepare_pooled_index
from pallas_kernels.indexer.prepare import prepare_index
from pallas_kernels.indexer.select_keys import select_keys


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


class IndexerLayer(NamedTuple):
    """It projects attention's input and attention's query latent, so attention runs these projections with its own."""

    stack: Indexer
    layer: Layer
    cache_layer: Layer

    @property
    def from_input(self) -> dict[str, Matrix]:
        stack, layer = self.stack, self.layer
        gate = {"pool_gate": stack.pool_gate.at(layer)} if stack.config.index_kpool > 1 else {}
        return {"index_key": stack.wk.at(layer), "head_weights": stack.weights_proj.at(layer), **gate}

    @property
    def from_query(self) -> dict[str, Matrix]:
        return {"index_query": self.stack.wq_b.at(self.layer)}

    def __call__(
        self, step: Step, x: Projected, query: Projected, cache: Cache
    ) -> tuple[Int32[Array, "tokens selected"], Cache]:
        """Returns cache slots and not positions, so the layers that share this selection look nothing up."""
        stack, config, backend, attention = self.stack, self.stack.config, step.backend, step.attention
        gain, bias = stack.k_norm.at(self.layer), stack.k_norm_bias.at(self.layer)
        heads = query["index_query"].reshape(-1, config.index_n_heads, config.index_head_dim)
        inputs = heads, step.shares.gather(x["index_key"]), x["head_weights"]
        keys, open_pools = cache.index_keys.at(self.cache_layer), cache.open_pools

        if open_pools is None:  # LayerNorm of the key, RoPE on both, and the key is cached
            assert attention.rotary is not None
            queries, keys = prepare_index(
                backend, *inputs, gain, bias, attention.rotary, attention.slots, keys, attention.key_rotary
            )
        else:  # a pool's key is the gated mean of its tokens' normed keys
            pooling, gates = Pooling(gain, bias, stack.pool_bias.at(self.layer)), step.shares.gather(x["pool_gate"])
            rows, open_pools = step.rows.pooled(config.index_kpool), open_pools.at(self.cache_layer)
            queries, keys, open_pools = prepare_pooled_index(
                backend, *inputs, gates, pooling, rows, step.spans, attention.slots, keys, open_pools
            )

        # A key's score is the sum over heads of weight * relu(query . key).
        rows, k = attention.rows.pooled(config.index_kpool), config.index_topk // config.index_kpool
        best = functools.partial(select_keys, backend, cache=keys.at(self.cache_layer), k=k)
        return step.share_queries(best, queries, rows), cache._replace(index_keys=keys, open_pools=open_pools)
