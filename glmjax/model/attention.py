"""Sparse multi-head latent attention. It takes the absorbed form, except in prompt chunks that attend densely."""

from flax import nnx
from jaxtyping import Array, Float

from glmjax.model.batch import Step
from glmjax.model.cache import Cache
from glmjax.model.config import ModelConfig
from glmjax.model.indexer import Indexer
from glmjax.model.plan import Parts
from glmjax.model.residual import Residual, mixer_input
from glmjax.model.weights import Scope
from pallas_kernels.activations import Activations, Forms
from pallas_kernels.dense_mla import Selection, dense_mla
from pallas_kernels.dense_plan import selection_mask
from pallas_kernels.linear import linear, sum_partials
from pallas_kernels.mla_prepare import prepare_mla
from pallas_kernels.mla_values import expand_values
from pallas_kernels.norm_linear import norm_linear
from pallas_kernels.paging import PagedCache
from pallas_kernels.sparse_mla import sparse_mla
from pallas_kernels.stacks import Layer


class SparseAttention(nnx.Module):
    def __init__(self, config: ModelConfig, scope: Scope) -> None:
        self.config = config
        self.input = mixer_input(config, scope)
        scope = scope.within("self_attn")
        hidden, heads, latent = config.hidden_size, config.num_attention_heads, config.kv_lora_rank
        nope, rope, value = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
        self.q_a_proj = scope.linear("q_a_proj", config.q_lora_rank, hidden)
        self.q_a_layernorm = scope.gain("q_a_layernorm.weight", config.q_lora_rank)
        self.q_b_proj = scope.linear("q_b_proj", heads * (nope + rope), config.q_lora_rank, split_outputs="heads")
        self.kv_a_proj = scope.linear("kv_a_proj_with_mqa", latent + rope, hidden)
        self.kv_a_layernorm = scope.gain("kv_a_layernorm.weight", latent)
        self.kv_b_proj = scope.linear("kv_b_proj", heads * (nope + value), latent, split_outputs="heads")
        self.o_proj = scope.linear("o_proj", hidden, heads * value, split_inputs="heads")
        scope.require(prepare_mla, f"{scope.prefixes[0]}kv_b_proj", self.kv_b_proj.format)

    def __call__(
        self,
        step: Step,
        at: Parts[Layer],
        residual: Residual,
        cache: Cache,
        selection: Selection,
        indexer: Indexer | None,
    ) -> tuple[Residual, Cache, Selection]:
        """Attends to the slots that `indexer` picks or, without one, to an earlier layer's `selection`."""
        config, backend, layer, eps = self.config, step.backend, at.mixer, self.config.rms_norm_eps
        from_hidden, from_query = [self.q_a_proj.at(layer), self.kv_a_proj.at(layer)], [self.q_b_proj.at(layer)]
        if indexer and at.indexer:
            from_hidden += indexer.hidden_projections(at.indexer)
            from_query += indexer.query_projections(at.indexer)

        partials, _, residual = self.input.project(backend, layer, residual, from_hidden, backend.dtype)
        compressed, keys, *index_keys = sum_partials(partials, backend.dtype)
        projected = norm_linear(backend, compressed, None, self.q_a_layernorm.at(layer), eps, from_query, backend.dtype)
        queries, *index_queries = sum_partials(projected.partials, backend.dtype)

        if indexer and at.indexer and at.index_cache:
            selected, cache = indexer(step, at.indexer, at.index_cache, cache, *index_queries, *index_keys)
            step.observe("selected", at.number, selected)
            lengths, plan, pool = step.rows.lengths, step.dense, config.index_kpool
            mask = selection_mask(backend, selected, lengths, plan, cache.latent, pool) if plan else None
            selection = Selection(selected, mask)

        o_proj = self.o_proj.at(layer)
        queries = queries.reshape(len(queries), -1, config.qk_nope_head_dim + config.qk_rope_head_dim)
        values, latents = self._attend(
            step, at, queries, keys, selection, cache.latent, Forms.read_by(backend, [o_proj])
        )
        (output,) = linear(backend, values, [o_proj])
        return residual.add(step.all_reduce(output, "heads")), cache._replace(latent=latents), selection

    def _attend(
        self,
        step: Step,
        at: Parts[Layer],
        queries: Float[Array, "tokens heads nope+rope"],
        keys: Float[Array, "tokens latent+rope"],
        selection: Selection,
        cache: PagedCache,
        forms: Forms,
    ) -> tuple[Activations, PagedCache]:
        """Caches the keys, and gives each head's mix of values."""
        config, backend, rotary, layer = self.config, step.backend, step.rotary, at.mixer_cache
        kv_b, norm = self.kv_b_proj.at(at.mixer), (self.kv_a_layernorm.at(at.mixer), config.rms_norm_eps)
        lengths, scale, pool = step.rows.lengths, queries.shape[2] ** -0.5, config.index_kpool
        skipped = step.dense.rows if step.dense else None

        absorbed, cache = prepare_mla(backend, queries, keys, kv_b, *norm, rotary, step.slots, cache, layer, skipped)
        mixed = sparse_mla(backend, absorbed, selection.slots, lengths, cache, layer, kv_b.inputs, scale, pool, skipped)
        values = expand_values(backend, mixed, kv_b, config.v_head_dim, forms, skipped)
        if step.dense:
            values = dense_mla(
                backend,
                queries,
                absorbed,
                selection,
                lengths,
                step.dense,
                cache,
                layer,
                kv_b,
                scale,
                pool,
                values,
                forms,
            )
        return values, cache
