"""The weights of a gated MLP, or of many experts."""

from typing import NamedTuple

from flax import nnx

from glmjax.errors import InputError
from glmjax.model.config import ModelConfig
from glmjax.model.parts.weights import Scope
from glmjax.parallel.layout import Axis
from pallas_kernels.formats.stacks import Layer, Matrix


class SwiGLULayer(NamedTuple):
    gate: Matrix
    up: Matrix
    down: Matrix
    limit: float | None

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
