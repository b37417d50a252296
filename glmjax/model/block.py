"""What attention, KDA, the MLP and the MoE have in common."""

from typing import NamedTuple

from flax import nnx

from glmjax.model.indexer import IndexerLayer
from glmjax.model.parts.cache import Cache
from glmjax.model.parts.projections import Projected, Readers
from glmjax.model.parts.step import Partial, Step
from glmjax.model.residual import HyperInput, PlainInput, Residual
from pallas_kernels.attention.dense import Selection
from pallas_kernels.formats.stacks import Layer


class Entries(NamedTuple):
    """Where a block finds its own layer's part of each stack."""

    number: Layer  # in the whole model
    weights: Layer
    cache: Layer
    indexer: IndexerLayer | None = None  # of an attention layer that makes a selection of its own


class State(NamedTuple):
    """What blocks hand on besides the residual."""

    cache: Cache
    selection: Selection  # the last indexer's, which the layers above it share


class Block(nnx.Module):
    input: PlainInput | HyperInput  # the norm in front of it

    def readers(self, step: Step, at: Entries) -> Readers:
        """The weights that read its input. It gets the results of `projections`, by name."""
        raise NotImplementedError

    def __call__(self, step: Step, at: Entries, x: Projected, state: State) -> tuple[Partial, State]:
        raise NotImplementedError


def run_block(block: Block, step: Step, at: Entries, residual: Residual, state: State) -> tuple[Residual, State]:
    """Half a layer: residual + block(norm(residual))."""
    x, residual = block.input(step, at.weights, residual, block.readers(step, at))
    output, state = block(step, at, x, state)
    return residual.add(output), state
