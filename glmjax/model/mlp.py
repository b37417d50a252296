"""The gated MLP, which is a dense layer's whole MLP and also each expert."""

from typing import NamedTuple

from flax import nnx
from jaxtyping import Array, Float

from glmjax.errors import InputError
from glmjax.model.axes import Axis
from glmjax.model.batch import Step
from glmjax.model.config import ModelConfig
from glmjax.model.plan import Parts
from glmjax.model.residual import Residual, mlp_input
from glmjax.model.weights import Scope
from pallas_kernels.activations import Activations, Forms
from pallas_kernels.backend import Backend
from pallas_kernels.expert_down import expert_down
from pallas_kernels.grouping import group_by_expert
from pallas_kernels.linear import linear
from pallas_kernels.router import Routing
from pallas_kernels.stacks import Layer, Matrix
from pallas_kernels.swiglu import expert_swiglu, swiglu


class SwiGLULayer(NamedTuple):
    """down(silu(gate(x)) * up(x)). A device that holds a share of the width gives a partial sum."""

    gate: Matrix
    up: Matrix
    down: Matrix
    limit: float | None

    def dense(self, backend: Backend, x: Activations) -> Float[Array, "tokens hidden"]:
        hidden = swiglu(backend, x, self.gate, self.up, Forms.read_by(backend, [self.down]), self.limit)
        return linear(backend, hidden, [self.down])[0]

    def routed(
        self, backend: Backend, x: Activations, routing: Routing, shared: Float[Array, "tokens hidden"] | None
    ) -> Float[Array, "tokens hidden"]:
        """For matrices that hold many experts: the weighted sum of each token's own, plus `shared`."""
        groups = group_by_expert(backend, routing.experts, self.gate)
        hidden = expert_swiglu(backend, x, groups, self.gate, self.up, Forms.read_by(backend, [self.down]), self.limit)
        return expert_down(backend, hidden, groups, self.down, routing, shared)

    def expert(self, number: int) -> "SwiGLULayer":
        return SwiGLULayer(self.gate.expert(number), self.up.expert(number), self.down.expert(number), self.limit)


class SwiGLU(nnx.Module):
    def __init__(self, config: ModelConfig, scope: Scope, width: int, axis: Axis) -> None:
        hidden, self.limit = config.hidden_size, config.swiglu_limit
        self.gate_proj = scope.linear("gate_proj", width, hidden, split_outputs=axis)
        self.up_proj = scope.linear("up_proj", width, hidden, split_outputs=axis)
        self.down_proj = scope.linear("down_proj", hidden, width, split_inputs=axis)
        gate, up = self.gate_proj.format, self.up_proj.format
        if gate.block and up.block and gate != up:
            raise InputError(
                f"{scope.prefixes.flat[0]}gate_proj is {gate} and up_proj is {up}, but they share one quantised input"
            )

    def at(self, layer: Layer) -> SwiGLULayer:
        return SwiGLULayer(self.gate_proj.at(layer), self.up_proj.at(layer), self.down_proj.at(layer), self.limit)


class DenseMLP(nnx.Module):
    def __init__(self, config: ModelConfig, scope: Scope) -> None:
        self.input = mlp_input(config, scope)
        self.mlp = SwiGLU(config, scope.within("mlp"), config.intermediate_size, "mlp")

    def __call__(self, step: Step, at: Parts[Layer], residual: Residual) -> Residual:
        mlp = self.mlp.at(at.mlp)
        x, residual = self.input(step.backend, at.mlp, residual, Forms.read_by(step.backend, [mlp.gate, mlp.up]))
        return residual.add(step.all_reduce(mlp.dense(step.backend, x), "mlp"))
