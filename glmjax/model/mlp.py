"""The gated MLP, which is a dense layer's whole MLP and also the shared expert."""

from jaxtyping import Array, Float

from glmjax.model.block import Block, Entries, State
from glmjax.model.config import ModelConfig
from glmjax.model.parts.projections import Projected, Readers, forms_for, project_one
from glmjax.model.parts.step import Partial, Step
from glmjax.model.parts.swiglu import SwiGLU, SwiGLULayer
from glmjax.model.parts.weights import Scope
from glmjax.model.residual import mlp_input
from pallas_kernels.formats.activations import Activations
from pallas_kernels.moe.swiglu import swiglu


def gated_mlp(step: Step, x: Activations, mlp: SwiGLULayer) -> Float[Array, "tokens hidden"]:
    """down(silu(gate(x)) * up(x))"""
    hidden = swiglu(step.backend, x, mlp.gate, mlp.up, forms_for(step, mlp.down), mlp.limit)
    return project_one(step, hidden, mlp.down)


class DenseMLP(Block):
    def __init__(self, config: ModelConfig, scope: Scope) -> None:
        self.input = mlp_input(config, scope)
        self.mlp = SwiGLU(config, scope.within("mlp"), config.intermediate_size, "mlp")

    def readers(self, step: Step, at: Entries) -> Readers:
        mlp = self.mlp.at(at.weights)
        return Readers({}, others=[mlp.gate, mlp.up], split=True)

    def __call__(self, step: Step, at: Entries, x: Projected, state: State) -> tuple[Partial, State]:
        return Partial(gated_mlp(step, x.normed, self.mlp.at(at.weights)), "mlp"), state
