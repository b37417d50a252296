"""Turns the list of layers into a few loops, so that a program's size does not grow with the model's depth."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from jaxtyping import Array, Int32

from pallas_kernels.formats.stacks import Layer

_LONGEST_PERIOD = 8

T = TypeVar("T")


class LayerStacks(NamedTuple, Generic[T]):
    """Something about each of the stacks that one layer uses."""

    number: T  # of the layer in the whole model
    mixer: T
    mixer_cache: T
    mlp: T
    indexer: T | None  # None where the layer makes no selection of its own
    index_cache: T | None


@dataclass(frozen=True)
class LoopedLayer:
    """A layer of a loop's body: its stacks, and its entry in each as (stride, first)."""

    stacks: LayerStacks[str]
    entries: LayerStacks[tuple[int, int]]

    def at(self, step: Int32[Array, ""]) -> LayerStacks[Layer]:
        return LayerStacks._make(
            entry and Layer(step, np.int32(entry[0]), np.int32(entry[1])) for entry in self.entries
        )


@dataclass(frozen=True)
class Loop:
    repeats: int
    body: tuple[LoopedLayer, ...]


def find_loops(layers: Sequence[LayerStacks[str]], start: int = 0) -> tuple[Loop, ...]:
    """Takes, from layer `start` on, whichever repeating period covers the most layers."""
    loops = []
    while start < len(layers):
        period, repeats = _best_period(layers[start:])
        body = layers[start : start + period]
        strides = Counter(stack for layer in body for stack in layer)
        looped = []
        for index, layer in enumerate(body, start):
            used = Counter(stack for earlier in layers[:index] for stack in earlier)
            looped.append(
                LoopedLayer(layer, LayerStacks._make(stack and (strides[stack], used[stack]) for stack in layer))
            )
        loops.append(Loop(repeats, tuple(looped)))
        start += period * repeats
    return tuple(loops)


def _best_period(layers: Sequence[LayerStacks[str]]) -> tuple[int, int]:
    best = (1, 1)
    for period in range(1, _LONGEST_PERIOD + 1):
        repeats = 1
        while layers[repeats * period : (repeats + 1) * period] == layers[:period] and repeats * period < len(layers):
            repeats += 1
        if repeats > 1 and period * repeats > best[0] * best[1]:
            best = (period, repeats)
    return best
