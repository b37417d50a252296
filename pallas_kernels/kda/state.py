"""What KDA keeps for each sequence."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import triton
import triton.language as tl
from jaxtyping import Array, Float

from pallas_kernels.arrays.history import Ring
from pallas_kernels.formats.stacks import Layer, layer_entry
from pallas_kernels.launcher import InPlace, Typed


class StateRef(NamedTuple):
    """One layer of the matrices or of the log, as kernels see it."""

    data: Any
    layer: Layer
    states: np.int32
    HEADS: int
    ROWS: int
    WIDTH: int


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class KDAState:
    """A sequence that starts at position 0 ignores what its entry holds.

    An update of a matrix cannot be undone. So with drafts, a span that is short enough to be some leaves its matrix
    alone and logs each token's decay, key and update, and the accepted ones are applied once they are known.
    """

    matrices: Float[Array, "layers states heads value key"]
    history: Ring  # of the queries, keys and values, before the convolution
    log: Float[Array, "layers states heads 3*short_span width"] | None

    @classmethod
    def empty(
        cls, layers: int, states: int, heads: int, width: int, taps: int, drafts: int, dtype: np.dtype
    ) -> "KDAState":
        return cls(
            jnp.zeros((layers, states, heads, width, width), jnp.float32),
            Ring.empty(layers, states, 3, taps + drafts, heads * width, dtype),
            jnp.zeros((layers, states, heads, 3 * (1 + drafts), width), jnp.float32) if drafts else None,
        )

    def at(self, layer: Layer) -> "KDAState":
        """For an operation on one layer, which returns the whole again."""
        return replace(self, history=self.history.at(layer))

    @property
    def layer(self) -> Layer:
        return self.history.layer

    @property
    def short_span(self) -> int:
        """The most tokens that a decoding sequence has in a step."""
        return 1 if self.log is None else self.log.shape[3] // 3


def state_ref(array: Float[Array, "layers states heads rows width"], layer: Layer, *, writable: bool) -> StateRef:
    wrap = InPlace if writable else Typed
    return StateRef(wrap(array, jnp.float32), layer, np.int32(array.shape[1]), *array.shape[2:])


@triton.jit
def head_state(state: StateRef, state_index: tl.tensor, head: tl.tensor, later_layers: tl.tensor = 0) -> tl.tensor:
    entry = (layer_entry(state.layer) + later_layers) * state.states + state_index
    return state.data + (entry * state.HEADS + head) * (state.ROWS * state.WIDTH)
