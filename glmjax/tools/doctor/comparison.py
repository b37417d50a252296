"""Runs each operation that the model calls twice on the same inputs, as its kernel and as its reference."""

import functools
import inspect
import math
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from glmjax.model.parts.runtime import Runtime
from glmjax.parallel.stand_in import ThoroughStandIn
from glmjax.tools.doctor.distance import alike, distances, limit_of
from pallas_kernels.formats.activations import Forms
from pallas_kernels.moe.grouping import group_by_expert
from pallas_kernels.moe.swiglu import expert_swiglu

# Each backend lays these results out in its own way. They are judged by what the operation that reads them gives.
_INTERMEDIATE = (group_by_expert.name, expert_swiglu.name)


class Finding(NamedTuple):
    operation: str
    rows: int
    error: float  # relative, in norm; infinite if a result is not finite
    limit: float

    @property
    def passed(self) -> bool:
        return self.error <= self.limit


class _Compared(NamedTuple):
    """One of an operation's results, in all the layers and steps where it has this shape."""

    operation: str
    rows: int
    limit: float
    place: int
    shape: tuple[int, ...]


class _Twin(NamedTuple):
    of_kernel: Any  # held, so that no other object gets its id
    of_reference: Any
    operations: tuple[str, ...]  # that led to it
    limit: float  # by the narrowest rounding among them


class Comparison:
    def __init__(self) -> None:
        self._errors: dict[_Compared, list[float]] = {}
        self._twins: dict[int, _Twin] = {}

    def listening(self, runtime: Runtime) -> Runtime:
        """A runtime whose programs make the comparison."""
        layout = replace(runtime.layout, stand_in=ThoroughStandIn)
        return replace(runtime, backend=replace(runtime.backend, listener=self._both), layout=layout)

    def worst(self) -> list[Finding]:
        """One for each operation. Errors are pooled: in a single token, one value that rounds apart is a large one."""
        jax.effects_barrier()
        findings = [
            Finding(array.operation, array.rows, math.hypot(*errors) / math.sqrt(len(errors) or 1), array.limit)
            for array, errors in self._errors.items()
        ]
        worst = {each.operation: each for each in sorted(findings, key=lambda each: each.error / each.limit)}
        compared = {name for operation in worst for name in operation.split(" + ")}
        assert all(compared >= set(twin.operations) for twin in self._twins.values()), "a kernel went unchecked"
        return sorted(worst.values())

    def _both(self, operation: Any, *positional: Any, **keywords: Any) -> Any:
        """Returns the reference's result where it can, so that a wrong kernel does not spoil the next one's inputs."""
        given = inspect.signature(operation.reference).bind(*positional, **keywords).arguments
        twins = {name: self._twins[id(value)] for name, value in given.items() if id(value) in self._twins}
        for_reference = jax.tree.map(_as_stored, given | {name: twin.of_reference for name, twin in twins.items()})
        for_reference["backend"] = given["backend"].reference
        actual, expected = operation(*positional, **keywords), operation.reference(**for_reference)

        earlier = dict.fromkeys(name for twin in twins.values() for name in twin.operations)
        operations = (*sorted(earlier, key=_INTERMEDIATE.index), operation.name)
        limit = max([0.0, *(twin.limit for twin in twins.values())])
        if operation.name in _INTERMEDIATE:
            self._twins[id(actual)] = _Twin(
                actual, expected, operations, max(limit, limit_of(given.get("forms", Forms())))
            )
            return actual
        found = list(distances(operation.name, for_reference, actual, expected))
        name, rows = " + ".join(operations), _rows(given)
        arrays = [_Compared(name, rows, max(each.limit, limit), place, each.shape) for place, each in enumerate(found)]
        errors, idle = jnp.stack([each.error for each in found]), jnp.stack([each.idle for each in found])
        jax.debug.callback(functools.partial(self._record, arrays), errors, idle)
        return expected if alike(actual, expected) else actual

    def _record(self, arrays: list[_Compared], errors: Float[Array, " arrays"], idle: Bool[Array, " arrays"]) -> None:
        for array, error, is_idle in zip(arrays, np.asarray(errors).tolist(), np.asarray(idle), strict=True):
            pool = self._errors.setdefault(array, [])
            if not is_idle:
                pool.append(math.inf if math.isnan(error) else error)


def _as_stored(value: Any) -> Any:
    """A kernel reads its inputs from memory. XLA would give the reference theirs from before the rounding to BF16."""
    is_rounded = isinstance(value, jax.Array) and value.dtype == jnp.bfloat16
    return jax.lax.optimization_barrier(value) if is_rounded else value


def _rows(arguments: dict[str, Any]) -> int:
    """Of the first array, which mostly has one for each token."""
    return len(next(leaf for leaf in jax.tree.leaves(list(arguments.values())) if isinstance(leaf, jax.Array)))
