"""The layers. Blocks of one kind keep their weights in one stack, and a few loops run through the stacks."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Int32

from glmjax.model.attention import SparseAttention
from glmjax.model.block import Entries, State, run_block
from glmjax.model.config import LayerType, ModelConfig
from glmjax.model.indexer import Indexer, IndexerLayer
from glmjax.model.kda import DeltaAttention
from glmjax.model.mlp import DenseMLP
from glmjax.model.moe import MixtureOfExperts
from glmjax.model.parts.copies import declare_copies
from glmjax.model.parts.loops import LayerStacks, Loop
from glmjax.model.parts.step import Partial, Step
from glmjax.model.parts.weights import Scope
from glmjax.model.residual import Residual

_BLOCKS = {
    "mla": SparseAttention,
    "kda": DeltaAttention,
    "indexer": Indexer,
    "dense": DenseMLP,
    "moe": MixtureOfExperts,
}


def declare_layers(
    config: ModelConfig, types: Sequence[LayerType], scope: Scope
) -> tuple[nnx.Dict, list[LayerStacks[str]]]:
    """The stacks by name, and those of each layer. Blocks share a stack if their weights have the same formats."""
    structures: list[Any] = []
    members: dict[tuple[str, str, ModelConfig], list[str]] = {}

    def join_stack(kind: str, number: int) -> str:
        prefix = f"{config.prefix}layers.{number}."
        own_config = config if number < len(config.layers) else replace(config, hyper=None)  # a draft layer has no mHC
        structure = jax.tree.structure(_BLOCKS[kind](own_config, scope.at(prefix)))
        if structure not in structures:
            structures.append(structure)
        name = f"{kind}_{structures.index(structure)}"
        members.setdefault((kind, name, own_config), []).append(prefix)
        return name

    layers = []
    for number, each in enumerate(types):
        index = (join_stack("indexer", number), "index") if each.indexer == "own" else (None, None)
        layers.append(
            LayerStacks("all", join_stack(each.mixer, number), each.mixer, join_stack(each.mlp, number), *index)
        )
    stacks = nnx.Dict({name: _BLOCKS[kind](own, scope.at(*each)) for (kind, name, own), each in members.items()})
    for kind, name, _ in members:
        declare_copies(kind, stacks[name], scope.runtime)
    return stacks, layers


def run_layers(
    stacks: nnx.Dict, loops: Sequence[Loop], step: Step, residual: Residual, state: State, *, indexers: bool = True
) -> tuple[Residual, State]:
    """Without `indexers`, every layer attends to the selection that `state` brings."""

    def run_body(loop: Loop, repeat: Int32[Array, ""] | int, carry: tuple[Residual, State]) -> tuple[Residual, State]:
        residual, state = carry
        for layer in loop.body:
            names, at, indexer = layer.stacks, layer.at(jnp.asarray(repeat, jnp.int32)), None
            if indexers and at.indexer and at.index_cache:
                indexer = IndexerLayer(stacks[names.indexer], at.indexer, at.index_cache)
            mixer, mlp = Entries(at.number, at.mixer, at.mixer_cache, indexer), Entries(at.number, at.mlp, at.mlp)
            residual, state = run_block(stacks[names.mixer], step, mixer, residual, state)
            residual, state = run_block(stacks[names.mlp], step, mlp, residual, state)
            step.observe("stream", at.number, residual.stream)
        # What a loop carries has one type, and so cannot be partial over one axis at first and another later.
        return residual.add(Partial(step.reduce(residual.update))), state

    carry = residual, state
    for loop in loops:
        body = functools.partial(run_body, loop)
        carry = jax.lax.fori_loop(0, loop.repeats, body, carry) if loop.repeats > 1 else body(0, carry)
    return carry
