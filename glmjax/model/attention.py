"""Multi-head latent attention (MLA), over only the tokens that an indexer selects (DeepSeek Sparse Attention)."""

from glmjax.model.block import Block, Entries, State
from glmjax.model.config import ModelConfig
from glmjax.model.parts.projections import Projected, Readers, forms_for, in_force, project_norm, project_one
from glmjax.model.parts.step import Partial, Step
from glmjax.model.parts.weights import Scope
from glmjax.model.residual import mixer_input
from pallas_kernels.attention.attend import absorb_and_cache, attend
from pallas_kernels.attention.prepare import prepare_mla


class SparseAttention(Block):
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

    def readers(self, step: Step, at: Entries) -> Readers:
        own = {"q_a": self.q_a_proj.at(at.weights), "kv_a": self.kv_a_proj.at(at.weights)}
        return Readers(own | (at.indexer.from_input if at.indexer else {}))

    def __call__(self, step: Step, at: Entries, x: Projected, state: State) -> tuple[Partial, State]:
        config, backend, layer, (cache, selection) = self.config, step.backend, at.weights, state
        kv_b, o_proj, eps = in_force(step, self.kv_b_proj.at(layer)), self.o_proj.at(layer), config.rms_norm_eps

        # The query's latent is normed, and projected up to each head.
        up = {"q_b": self.q_b_proj.at(layer)} | (at.indexer.from_query if at.indexer else {})
        query, _ = project_norm(step, x["q_a"], None, self.q_a_layernorm.at(layer), eps, Readers(up))
        heads = query["q_b"].reshape(len(selection.slots), -1, config.qk_nope_head_dim + config.qk_rope_head_dim)

        # A layer without an indexer keeps the last one's selection.
        if at.indexer:
            selected, cache = at.indexer(step, x, query, cache)
            step.observe("selected", at.number, selected)
            selection = step.attention.selection(backend, selected, cache.latent)

        # Only the normed latent and the rotated key are cached. The queries absorb kv_b's key half, to meet them.
        keys, norm, latents = step.shares.gather(x["kv_a"]), self.kv_a_layernorm.at(layer), cache.latent.at(at.cache)
        queries, latents = absorb_and_cache(backend, step.attention, heads, keys, kv_b, norm, eps, latents)

        # A softmax over the selected tokens mixes their latents, and kv_b's value half expands the mix.
        width, forms = config.v_head_dim, forms_for(step, o_proj)
        values = attend(backend, step.attention, queries, selection, latents.at(at.cache), kv_b, width, forms)
        output = Partial(project_one(step, values, o_proj), step.attention_axis)
        return output, State(cache._replace(latent=latents), selection)
