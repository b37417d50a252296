"""Runs each operation that the model calls twice on the same inputs, as its kernel and as its reference."""

import contextlib
import functools
import inspect
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest.mock import patch

import jax
import jax.numpy as jnp
import numpy as np

from glmjax.doctor.distance import alike, distances, limit_of
from pallas_kernels.activations import Forms
from pallas_kernels.backend import Backend

# Each backend lays these results out in its own way. They are judged by what the operation that reads them gives.
_INTERMEDIATE = ("group_by_expert", "expert_swiglu")
_WITHOUT_KERNEL = ("partition", "plan_dense")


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
    of_kernel: Any
    of_reference: Any
    operations: tuple[str, ...]  # that led to it
    limit: float  # by the narrowest rounding among them


class Comparison:
    def __init__(self) -> None:
        self._errors: dict[_Compared, list[float]] = {}
        self._twins: dict[int, _Twin] = {}

    @contextlib.contextmanager
    def intercepting(self) -> Iterator[None]:
        """Holds for the programs that are traced inside."""
        callers = [module for name, module in sys.modules.items() if name.startswith("glmjax.model.")]
        imported = {module for caller in callers for _, module in inspect.getmembers(caller, _is_kernel_module)}
        with contextlib.ExitStack() as patches:
            for module in (*callers, *imported):
                for name, operation in inspect.getmembers(module, _is_operation):
                    if module in callers or operation.__module__ == module.__name__:
                        patches.enter_context(patch.object(module, name, functools.partial(self._both, operation)))
            yield

    def worst(self) -> list[Finding]:
        """One for each operation. Errors are pooled: in a single token, one value that rounds apart is a large one."""
        jax.effects_barrier()
        findings = [
            Finding(array.operation, array.rows, math.hypot(*errors) / math.sqrt(len(errors)), array.limit)
            for array, errors in self._errors.items()
        ]
        worst = {each.operation: each for each in sorted(findings, key=lambda each: each.error / each.limit)}
        compared = {name for operation in worst for name in operation.split(" + ")}
        assert all(compared >= set(twin.operations) for twin in self._twins.values()), "a kernel went unchecked"
        return sorted(worst.values())

    def _both(self, operation: Callable[..., Any], *positional: Any, **keywords: Any) -> Any:
        """Returns the reference's result where it can, so that a wrong kernel does not spoil the next one's inputs."""
        given = inspect.signature(operation).bind(*positional, **keywords).arguments
        twins = {name: self._twins[id(value)] for name, value in given.items() if id(value) in self._twins}
        for_reference = given | {name: twin.of_reference for name, twin in twins.items()}
        for_reference["backend"] = given["backend"].reference
        actual, expected = operation(**given), operation(**for_reference)

        earlier = dict.fromkeys(name for twin in twins.values() for name in twin.operations)
        operations = (*sorted(earlier, key=_INTERMEDIATE.index), operation.__name__)
        limit = max([0.0, *(twin.limit for twin in twins.values())])
        if operation.__name__ in _INTERMEDIATE:
            self._twins[id(actual)] = _Twin(
                actual, expected, operations, max(limit, limit_of(given.get("forms", Forms())))
            )
            return actual
        found = list(distances(operation.__name__, for_reference, actual, expected))
        name, rows = " + ".join(operations), _rows(given)
        if operation.__module__.endswith(".codec"):  # whose functions' names say too little on their own
            name = f"codec.{name}"
        arrays = [_Compared(name, rows, max(each.limit, limit), place, each.shape) for place, each in enumerate(found)]
        jax.debug.callback(functools.partial(self._record, arrays), jnp.stack([each.error for each in found]))
        return expected if alike(actual, expected) else actual

    def _record(self, arrays: list[_Compared], errors: np.ndarray) -> None:
        for array, error in zip(arrays, np.asarray(errors).tolist(), strict=True):
            self._errors.setdefault(array, []).append(math.inf if math.isnan(error) else error)


def _is_kernel_module(value: Any) -> bool:
    return inspect.ismodule(value) and value.__name__.startswith("pallas_kernels.")


def _is_operation(value: Any) -> bool:
    if not inspect.isfunction(value) or not value.__module__.startswith("pallas_kernels."):
        return False
    public = not value.__name__.startswith("_")
    return public and value.__name__ not in _WITHOUT_KERNEL and Backend in value.__annotations__.values()


def _rows(arguments: dict[str, Any]) -> int:
    """Of the first array, which mostly has one for each token."""
    return len(next(leaf for leaf in jax.tree.leaves(list(arguments.values())) if isinstance(leaf, jax.Array)))
