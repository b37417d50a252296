"""Rotary embedding. GLM pairs neighbours (2i, 2i + 1), in the attention and in the indexer alike."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import triton
import triton.language as tl
from jaxtyping import Array, Float, Int32


class Rotary(NamedTuple):
    cos: Float[Array, "tokens pairs"]
    sin: Float[Array, "tokens pairs"]

    @classmethod
    def at(cls, positions: Int32[Array, " tokens"], width: int, theta: float) -> "Rotary":
        frequencies = (1 / theta ** (np.arange(0, width, 2) / width)).astype(np.float32)
        angles = positions[:, None].astype(jnp.float32) * frequencies
        return cls(jnp.cos(angles), jnp.sin(angles))

    @property
    def width(self) -> int:
        return 2 * self.cos.shape[1]

    def rotate(self, x: Float[Array, "tokens *heads width"]) -> Float[Array, "tokens *heads width"]:
        """Turns the first `self.width` values of each vector and keeps the rest."""
        x = x.astype(jnp.float32)
        cos, sin = (jnp.expand_dims(table, range(1, x.ndim - 1)) for table in self)
        even, odd = x[..., 0 : self.width : 2], x[..., 1 : self.width : 2]
        turned = jnp.stack([even * cos - odd * sin, odd * cos + even * sin], axis=-1)
        return jnp.concatenate([turned.reshape(*x.shape[:-1], self.width), x[..., self.width :]], axis=-1)


@triton.jit
def rotate_rows(x: tl.tensor, rotary: Rotary, tokens: tl.tensor, ROPE: tl.constexpr) -> tl.tensor:
    """Turns the first ROPE values of each row of a tile. `tokens` is a column with each row's token, or one token."""
    pairs = tl.arange(0, x.shape[1] // 2)[None, :]
    cos = tl.load(rotary.cos + tokens * (ROPE // 2) + pairs, pairs < ROPE // 2, 1.0)
    sin = tl.load(rotary.sin + tokens * (ROPE // 2) + pairs, pairs < ROPE // 2, 0.0)
    even, odd = tl.split(x.to(tl.float32).reshape(x.shape[0], x.shape[1] // 2, 2))
    return tl.join(even * cos - odd * sin, odd * cos + even * sin).reshape(x.shape[0], x.shape[1])
