"""Kimi Delta Attention: in place of a cache that grows, each head has one matrix, which decays and is corrected."""

from glmjax.model.block import Block, Entries, State
from glmjax.model.config import ModelConfig
from glmjax.model.parts.projections import Projected, Readers, forms_for, project_one
from glmjax.model.parts.step import Partial, Step
from glmjax.model.parts.weights import Scope
from glmjax.model.residual import mixer_input
from pallas_kernels.formats.activations import Activations
from pallas_kernels.kda.gated_norm import gated_norm
from pallas_kernels.kda.inputs import KDAInputs, KDAWeights
from pallas_kernels.kda.reference import kda
from pallas_kernels.linear.projection import linear


class DeltaAttention(Block):
    def __init__(self, config: ModelConfig, scope: Scope) -> None:
        assert config.kda is not None
        self.kda, self.eps = config.kda, config.rms_norm_eps
        self.input = mixer_input(config, scope)
        scope = scope.within("self_attn")
        hidden, heads, width = config.hidden_size, config.kda.heads, config.kda.head_width
        channels = heads * width
        self.q_proj = scope.linear("q_proj", channels, hidden, split_outputs="heads")
        self.k_proj = scope.linear("k_proj", channels, hidden, split_outputs="heads")
        self.v_proj = scope.linear("v_proj", channels, hidden, split_outputs="heads")
        self.q_conv1d = scope.gain("q_conv1d.weight", channels, 1, config.kda.taps, split="heads")
        self.k_conv1d = scope.gain("k_conv1d.weight", channels, 1, config.kda.taps, split="heads")
        self.v_conv1d = scope.gain("v_conv1d.weight", channels, 1, config.kda.taps, split="heads")
        self.f_a_proj = scope.linear("f_a_proj", width, hidden)
        self.f_b_proj = scope.linear("f_b_proj", channels, width, split_outputs="heads")
        self.a_log = scope.gain("A_log", heads, split="heads")
        self.dt_bias = scope.gain("dt_bias", channels, split="heads")
        self.b_proj = scope.linear("b_proj", heads, hidden, split_outputs="heads")
        self.g_a_proj = scope.linear("g_a_proj", width, hidden)
        self.g_b_proj = scope.linear("g_b_proj", channels, width, split_outputs="heads")
        self.o_norm = scope.gain("o_norm.weight", width)
        self.o_proj = scope.linear("o_proj", hidden, channels, split_inputs="heads")

    def readers(self, step: Step, at: Entries) -> Readers:
        names = "q_proj", "k_proj", "v_proj", "f_a_proj", "g_a_proj", "b_proj"
        return Readers({name: getattr(self, name).at(at.weights) for name in names}, split=True)

    def __call__(self, step: Step, at: Entries, x: Projected, state: State) -> tuple[Partial, State]:
        backend, layer, cache, o_proj = step.backend, at.weights, state.cache, self.o_proj.at(at.weights)
        assert step.kda is not None and cache.recurrent is not None

        # The forget gate and the output gate are of low rank.
        narrow = [Activations(x["f_a_proj"]), Activations(x["g_a_proj"])]
        forget, gate = linear(backend, narrow, [self.f_b_proj.at(layer), self.g_b_proj.at(layer)])

        # After a short convolution of q, k and v:  S <- S diag(decay);  S <- S + beta (v - S k) k^T;  output = S q
        taps = self.q_conv1d.at(layer), self.k_conv1d.at(layer), self.v_conv1d.at(layer)
        weights = KDAWeights(*taps, self.a_log.at(layer), self.dt_bias.at(layer), self.kda.taps, self.kda.decay_floor)
        inputs = KDAInputs(x["q_proj"], x["k_proj"], x["v_proj"], forget, beta=x["b_proj"])
        outputs, recurrent = kda(backend, step.kda, inputs, weights, cache.recurrent.at(at.cache))

        gated = gated_norm(backend, outputs, gate, self.o_norm.at(layer), self.eps, forms_for(step, o_proj))
        state = state._replace(cache=cache._replace(recurrent=recurrent))
        return Partial(project_one(step, gated, o_proj), "heads"), state
