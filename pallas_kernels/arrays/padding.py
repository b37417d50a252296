"""Rows that must divide evenly, among devices or into blocks."""

import jax.numpy as jnp
from jaxtyping import Array, Shaped


def pad_rows(array: Shaped[Array, "rows *rest"], multiple: int) -> Shaped[Array, "padded_rows *rest"]:
    """Adds rows of zeros, up to the next multiple."""
    return jnp.pad(array, [(0, -len(array) % multiple)] + [(0, 0)] * (array.ndim - 1))
