"""The residual, and how a block takes its input from it: a plain sum, or hyper-connections (mHC)."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from glmjax.model.config import ModelConfig
from glmjax.model.weights import Scope
from pallas_kernels.activations import Activations, Forms
from pallas_kernels.backend import Backend
from pallas_kernels.hyper import Mixing, MixingRule, hyper_connect
from pallas_kernels.linear import linear_partials
from pallas_kernels.norm import rms_norm
from pallas_kernels.norm_linear import norm_linear
from pallas_kernels.stacks import Layer, Matrix, Vector


class Residual(NamedTuple):
    """The last block's `update` is not yet in the stream. That is left to the next reader, which loads both anyway."""

    stream: Float[Array, "tokens *streams hidden"]
    update: Float[Array, "tokens hidden"]
    mixing: Mixing | None = None  # None where the update is simply added

    @classmethod
    def start(cls, x: Float[Array, "tokens hidden"], streams: int | None) -> "Residual":
        """Every stream begins as `x`."""
        if streams is None:
            return cls(jnp.zeros_like(x), x)
        tokens, hidden = x.shape
        mixing = Mixing(jnp.ones((streams, tokens), jnp.float32), jnp.zeros((streams, streams, tokens), jnp.float32))
        return cls(jnp.zeros((tokens, streams, hidden), x.dtype), x, mixing)

    def add(self, update: Float[Array, "tokens hidden"]) -> "Residual":
        return self._replace(update=update)

    def output(self, backend: Backend, weight: Vector, eps: float) -> Float[Array, "tokens hidden"]:
        """What the output head reads."""
        if self.mixing is None:
            normed, _ = rms_norm(backend, self.update, self.stream, weight, eps, Forms())
        else:
            mean = self.mixing.apply(self.stream, self.update).mean(axis=1)
            normed, _ = rms_norm(backend, mean, None, weight, eps, Forms())
        assert normed.wide is not None
        return normed.wide


# The terms of each projection of a block's input, that input if its forms were asked for, and the residual.
_Projected = tuple[Sequence[Float[Array, "splits tokens outputs"]], Activations | None, Residual]


class PlainInput(nnx.Module):
    def __init__(self, config: ModelConfig, scope: Scope, norm: str) -> None:
        self.eps = config.rms_norm_eps
        self.norm = scope.gain(f"{norm}.weight", config.hidden_size)

    def __call__(
        self, backend: Backend, layer: Layer, residual: Residual, forms: Forms
    ) -> tuple[Activations, Residual]:
        """The block's input, and the residual to `add` its output to."""
        x, stream = rms_norm(backend, residual.update, residual.stream, self.norm.at(layer), self.eps, forms)
        return x, residual._replace(stream=stream)

    def project(
        self,
        backend: Backend,
        layer: Layer,
        residual: Residual,
        weights: list[Matrix],
        dtype: np.dtype,
        forms: Forms | None = None,
    ) -> _Projected:
        """For a block that starts with projections, which can share the norm's launch."""
        norm = self.norm.at(layer), self.eps
        partials, x, stream = norm_linear(backend, residual.update, residual.stream, *norm, weights, dtype, forms)
        return partials, x, residual._replace(stream=stream)


class HyperInput(nnx.Module):
    def __init__(self, config: ModelConfig, scope: Scope, norm: str, name: str) -> None:
        assert config.hyper is not None
        streams = config.hyper.streams
        self.rule = MixingRule(config.rms_norm_eps, config.hyper.eps, config.hyper.sinkhorn_rounds)
        self.norm = scope.gain(f"{norm}.weight", config.hidden_size)
        self.fn = scope.plain_matrix(f"{name}_fn", streams * (2 + streams), streams * config.hidden_size)
        self.base = scope.gain(f"{name}_base", streams * (2 + streams))
        self.scale = scope.gain(f"{name}_scale", 3)

    def __call__(
        self, backend: Backend, layer: Layer, residual: Residual, forms: Forms
    ) -> tuple[Activations, Residual]:
        assert residual.mixing is not None
        weights = self.fn.at(layer), self.scale.at(layer), self.base.at(layer), self.norm.at(layer)
        x, streams, mixing = hyper_connect(
            backend, residual.stream, residual.update, residual.mixing, *weights, self.rule, forms
        )
        return x, residual._replace(stream=streams, mixing=mixing)

    def project(
        self,
        backend: Backend,
        layer: Layer,
        residual: Residual,
        weights: list[Matrix],
        dtype: np.dtype,
        forms: Forms | None = None,
    ) -> _Projected:
        x, residual = self(backend, layer, residual, forms or Forms.read_by(backend, weights))
        return linear_partials(backend, x, weights, dtype), x, residual


def mixer_input(config: ModelConfig, scope: Scope) -> PlainInput | HyperInput:
    norm = "input_layernorm"
    return HyperInput(config, scope, norm, "hc_attn") if config.hyper else PlainInput(config, scope, norm)


def mlp_input(config: ModelConfig, scope: Scope) -> PlainInput | HyperInput:
    norm = "post_attention_layernorm"
    return HyperInput(config, scope, norm, "hc_ffn") if config.hyper else PlainInput(config, scope, norm)
