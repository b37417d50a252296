"""Multi-token prediction: what the draft layer has beyond an ordinary layer."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int32

from glmjax.model.config import LayerType, ModelConfig
from glmjax.model.parts.step import Step
from glmjax.model.parts.weights import Scope
from glmjax.model.residual import Residual
from pallas_kernels.backend import Backend
from pallas_kernels.formats.activations import Forms
from pallas_kernels.formats.stacks import Layer
from pallas_kernels.linear.projection import linear
from pallas_kernels.residual.norm import rms_norm

MTP_LAYER = LayerType(mixer="mla", indexer="own", mlp="moe")


class Reused(NamedTuple):
    """Index sharing between draft steps: attend to what the first step's row did, from `ahead` positions later."""

    selected: Int32[Array, "tokens selected"]
    ahead: Int32[Array, ""]


class MultiTokenPrediction(nnx.Module):
    def __init__(self, config: ModelConfig, scope: Scope) -> None:
        self.eps = config.rms_norm_eps
        self.enorm = scope.gain("enorm.weight", config.hidden_size)
        self.hnorm = scope.gain("hnorm.weight", config.hidden_size)
        self.eh_proj = scope.linear("eh_proj", config.hidden_size, 2 * config.hidden_size)
        self.head_norm = scope.gain("shared_head.norm.weight", config.hidden_size)

    def join(
        self, backend: Backend, embedded: Float[Array, "tokens hidden"], hidden: Float[Array, "tokens hidden"]
    ) -> Float[Array, "tokens hidden"]:
        """The layer's input, from the next token's embedding and this position's normed hidden state."""
        only = Layer.at(0)
        halves = [
            rms_norm(backend, half, None, gain.at(only), self.eps, Forms())[0]
            for half, gain in ((embedded, self.enorm), (hidden, self.hnorm))
        ]
        both = jax.tree.map(lambda *forms: jnp.concatenate(forms, axis=1), *halves)
        return linear(backend, both, [self.eh_proj.at(only)])[0]

    def output(self, step: Step, residual: Residual) -> Float[Array, "tokens hidden"]:
        return residual.output(step, self.head_norm.at(Layer.at(0)), self.eps)
