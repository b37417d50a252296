"""Runs a method of the model inside `shard_map`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Int32

from glmjax.model.parts.batch import Batch
from glmjax.model.parts.cache import Cache

T = TypeVar("T")


def on_each_device(
    model: Any, method: Callable[..., tuple[T, Any]], cache: Cache | None, *arguments: Any
) -> tuple[T, Cache]:
    """Runs `method` on each device's shard of the weights and the cache, and on its rank's rows of all else."""
    layout, rows = model.runtime.layout, model.runtime.layout.sharding("sequences").spec
    assert all(each.ranks == model.ranks for each in arguments if isinstance(each, Batch))
    arguments = tuple(replace(each, ranks=1) if isinstance(each, Batch) else each for each in arguments)
    argument_specs = jax.tree.map(lambda array: rows if jnp.ndim(array) else layout.sharding().spec, arguments)
    weights, structure = jax.tree.flatten(model)
    parameters = jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, nnx.Param))
    weight_specs = [layout.sharding(*parameter.axes).spec for parameter in parameters]
    cache_specs = cache and jax.tree.map(lambda sharding: sharding.spec, model.cache_shardings)
    return jax.shard_map(
        lambda weights, cache, arguments: method(jax.tree.unflatten(structure, weights), cache, *arguments),
        mesh=layout.mesh,
        in_specs=(weight_specs, cache_specs, argument_specs),
        out_specs=(rows, cache_specs),
        check_vma=False,
    )(weights, cache, arguments)


def take_own_rows(model: Any, arrays: T, rows: Int32[Array, "sequences ..."]) -> T:
    """`array[rows]` of each, where a sequence's rows lie on its own rank. XLA cannot know that, and would send them."""

    def take(_model: Any, _cache: None, arrays: T, rows: Int32[Array, "sequences ..."]) -> tuple[T, None]:
        return jax.tree.map(lambda array: array[rows % len(array)], arrays), None

    return on_each_device(model, take, None, arrays, rows)[0]
