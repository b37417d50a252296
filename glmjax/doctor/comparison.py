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
from jaxtyping import Array, Bool, Float, Shaped

from glmjax.doctor.distance import alike, distances, limit_of
from glmjax.model.collectives import Peers
from glmjax.model.padding import pad_rows
from pallas_kernels.activations import Forms
from pallas_kernels.backend import Backend

# Each backend lays these results out in its own way. They are judged by what the operation that reads them gives.
_INTERMEDIATE = ("group_by_expert", "expert_swiglu")
_WITHOUT_KERNEL = ("partition", "plan_dense")
_share_rows = Peers.share_rows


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
            patches.enter_context(patch.object(Peers, "share_rows", _do_every_share))
            for module in (*callers, *imported):
                for name, operation in inspect.getmembers(module, _is_operation):
                    if module in callers or operation.__module__ == module.__name__:
                        patches.enter_context(patch.object(module, name, functools.partial(self._both, operation)))
            yield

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

    def _both(self, operation: Callable[..., Any], *positional: Any, **keywords: Any) -> Any:
        """Returns the reference's result where it can, so that a wrong kernel does not spoil the next one's inputs."""
        given = inspect.signature(operation).bind(*positional, **keywords).arguments
        twins = {name: self._twins[id(value)] for name, value in given.items() if id(value) in self._twins}
        for_reference = jax.tree.map(_as_stored, given | {name: twin.of_reference for name, twin in twins.items()})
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


def _do_every_share(
    peers: Peers, work: Callable[..., Array], inputs: tuple[Any, ...], run: int
) -> Shaped[Array, "rows width"]:
    """Copies of one rank's selections would hold later tokens, which a gather reads and a mask leaves out."""
    rows = len(jax.tree.leaves(inputs)[0])
    if peers.names or peers.count == 1 or rows < peers.count * run:
        return _share_rows(peers, work, inputs, run)
    shares = jax.tree.map(lambda x: pad_rows(x, peers.count * run).reshape(peers.count, -1, *x.shape[1:]), inputs)
    done = jax.lax.map(lambda share: work(*share), shares)
    return done.reshape(-1, done.shape[2])[:rows]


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
