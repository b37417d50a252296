"""The residual, and how a block takes its input from it: a plain sum, or hyper-connections (mHC)."""

from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from glmjax.model.config import HyperConfig, ModelConfig
from glmjax.model.parts.projections import Projected, Readers, project, project_norm
from glmjax.model.parts.step import Partial, Step
from glmjax.model.parts.weights import Scope
from pallas_kernels.formats.activations import Forms
from pallas_kernels.formats.stacks import Layer, Vector
from pallas_kernels.residual.hyper import Mixing, MixingRule, hyper_connect
from pallas_kernels.residual.norm import rms_norm


class Residual(NamedTuple):
    """The last block's `update` is neither summed over the devices nor in the stream. The next norm does both."""

    stream: Float[Array, "tokens *streams hidden"]
    update: Partial
    mixing: Mixing | None = None  # None where the update is simply added

    @classmethod
    def start(cls, x: Float[Array, "tokens hidden"], hyper: HyperConfig | None) -> "Residual":
        """Every stream begins as `x`."""
        if hyper is None:
            return cls(jnp.zeros_like(x), Partial(x))
        (tokens, hidden), streams = x.shape, hyper.streams
        mixing = Mixing(jnp.ones((streams, tokens), jnp.float32), jnp.zeros((streams, streams, tokens), jnp.float32))
        return cls(jnp.zeros((tokens, streams, hidden), x.dtype), Partial(x), mixing)

    def add(self, update: Partial) -> "Residual":
        return self._replace(update=update)

    def output(self, step: Step, weight: Vector, eps: float) -> Float[Array, "tokens hidden"]:
        """What the output head reads: the norm of the stream, or of the streams' mean."""
        x = step.reduce(self.update)
        x, stream = (self.mixing.apply(self.stream, x).mean(axis=1), None) if self.mixing else (x, self.stream)
        normed, _ = rms_norm(step.backend, x, stream, weight, eps, Forms())
        assert normed.wide is not None
        return normed.wide


class PlainInput(nnx.Module):
    def __init__(self, config: ModelConfig, scope: Scope, norm: str) -> None:
        self.eps = config.rms_norm_eps
        self.norm = scope.gain(f"{norm}.weight", config.hidden_size)

    def __call__(self, step: Step, layer: Layer, residual: Residual, readers: Readers) -> tuple[Projected, Residual]:
        """The block's input, and the residual to `add` its output to."""
        update = step.reduce(residual.update)
        x, stream = project_norm(step, update, residual.stream, self.norm.at(layer), self.eps, readers)
        return x, residual._replace(stream=stream)


class HyperInput(nnx.Module):
    def __init__(self, config: ModelConfig, scope: Scope, norm: str, name: str) -> None:
        assert config.hyper is not None
        streams = config.hyper.streams
        self.rule = MixingRule(config.rms_norm_eps, config.hyper.eps, config.hyper.sinkhorn_rounds)
        self.norm = scope.gain(f"{norm}.weight", config.hidden_size)
        self.fn = scope.plain_matrix(f"{name}_fn", streams * (2 + streams), streams * config.hidden_size)
        self.base = scope.gain(f"{name}_base", streams * (2 + streams))
        self.scale = scope.gain(f"{name}_scale", 3)

    def __call__(self, step: Step, layer: Layer, residual: Residual, readers: Readers) -> tuple[Projected, Residual]:
        """Mixes the last block's output into the streams, and norms a weighted sum of them."""
        assert residual.mixing is not None
        weights = self.fn.at(layer), self.scale.at(layer), self.base.at(layer), self.norm.at(layer)
        streams, update, forms = residual.stream, step.reduce(residual.update), readers.forms(step)
        x, streams, mixing = hyper_connect(step.backend, streams, update, residual.mixing, *weights, self.rule, forms)
        return project(step, x, readers), residual._replace(stream=streams, mixing=mixing)


def mixer_input(config: ModelConfig, scope: Scope) -> PlainInput | HyperInput:
    norm = "input_layernorm"
    return HyperInput(config, scope, norm, "hc_attn") if config.hyper else PlainInput(config, scope, norm)


def mlp_input(config: ModelConfig, scope: Scope) -> PlainInput | HyperInput:
    norm = "post_attention_layernorm"
    return HyperInput(config, scope, norm, "hc_ffn") if config.hyper else PlainInput(config, scope, norm)
