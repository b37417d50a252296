"""Kimi Delta Attention: in place of a cache that grows, each head has one matrix, which decays and is corrected."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from glmjax.model.batch import Step
from glmjax.model.config import ModelConfig
from glmjax.model.plan import Parts
from glmjax.model.residual import Residual, mixer_input
from glmjax.model.runtime import PTPCWindows
from glmjax.model.weights import PerChannelCopy, Scope
from pallas_kernels.activations import Activations, Forms
from pallas_kernels.gated_norm import gated_norm
from pallas_kernels.kda.inputs import KDAInputs, KDAWeights
from pallas_kernels.kda.reference import kda
from pallas_kernels.kda.state import KDAState
from pallas_kernels.linear import linear
from pallas_kernels.stacks import Layer, Matrix

_INPUT_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "f_a_proj", "g_a_proj")


class DeltaAttention(nnx.Module):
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
        self.declare_copies(scope.runtime.ptpc, scope.runtime.backend.fp8)

    def declare_copies(self, ptpc: PTPCWindows, fp8: np.dtype) -> None:
        """PTPC: FP8 copies for large prompt steps. Decoding is bound by latency, and goes on reading the originals."""
        copied = _INPUT_PROJECTIONS * bool(ptpc.inputs) + ("o_proj",) * bool(ptpc.output)
        self.copies = nnx.Dict({name: PerChannelCopy(getattr(self, name), fp8) for name in copied})

    def fill_copies(self) -> None:
        for name, copy in self.copies.items():
            copy.fill(getattr(self, name))

    def __call__(self, step: Step, at: Parts[Layer], residual: Residual, state: KDAState) -> tuple[Residual, KDAState]:
        backend, layer, ptpc = step.backend, at.mixer, step.runtime.ptpc

        from_hidden = self._projections(step, layer, [*_INPUT_PROJECTIONS, "b_proj"], ptpc.inputs)
        x, residual = self.input(backend, layer, residual, from_hidden.forms)
        queries, keys, values, forget, gate, beta = from_hidden(x)
        widening = [self.f_b_proj.at(layer), self.g_b_proj.at(layer)]
        forget, gate = linear(backend, [Activations(forget), Activations(gate)], widening)

        taps = self.q_conv1d.at(layer), self.k_conv1d.at(layer), self.v_conv1d.at(layer)
        weights = KDAWeights(*taps, self.a_log.at(layer), self.dt_bias.at(layer), self.kda.taps, self.kda.decay_floor)
        inputs = KDAInputs(queries, keys, values, forget, beta)
        outputs, state = kda(backend, inputs, weights, step.rows, step.spans, step.partition, state, at.mixer_cache)

        o_proj = self._projections(step, layer, ["o_proj"], ptpc.output)
        (output,) = o_proj(gated_norm(backend, outputs, gate, self.o_norm.at(layer), self.eps, o_proj.forms))
        return residual.add(step.all_reduce(output, "heads")), state

    def _projections(self, step: Step, layer: Layer, names: list[str], window: range) -> "_Projections":
        originals = [getattr(self, name).at(layer) for name in names]
        if not step.has_prompts or len(step.rows.lengths) not in window:
            return _Projections(step, originals)
        copies = [
            self.copies[name].at(layer) if name in self.copies else getattr(self, name).at(layer) for name in names
        ]
        return _Projections(step, copies, None if step.decoding_rows is None else originals)


class _Projections(NamedTuple):
    """Those of one input."""

    step: Step
    weights: list[Matrix]
    for_decoding: list[Matrix] | None = None  # where the others are PTPC's copies

    @property
    def forms(self) -> Forms:
        forms = Forms.read_by(self.step.backend, self.weights)
        return replace(forms, wide=True) if self.for_decoding else forms

    def __call__(self, x: Activations) -> list[Float[Array, "tokens outputs"]]:
        backend, wide, originals = self.step.backend, x.wide, self.for_decoding
        outputs = linear(backend, x, self.weights)
        if originals is None:
            return outputs
        assert wide is not None
        return self.step.sparing_decoding(outputs, lambda rows: linear(backend, Activations(wide[rows]), originals))
