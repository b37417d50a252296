"""The registry. A reference in plain JAX declares an operation, and implementations register under it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Concatenate, Generic, NamedTuple, ParamSpec, TypeVar

from pallas_kernels.backend import Backend, Kernels

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., object])

OPERATIONS: list["Operation"] = []


class Implementation(NamedTuple):
    run: Callable
    check: Callable[..., None] = lambda *_: None  # for load time: raises ValueError for weights that it cannot take


class Operation(Generic[P, R]):
    def __init__(self, reference: Callable[Concatenate[Backend, P], R]) -> None:
        self.name, self.reference = reference.__name__, reference
        # Pallas has kernels for a few operations, and is defined as the references for the others.
        self._registered: dict[tuple[Kernels, str | None], Implementation] = {
            ("xla", None): Implementation(reference),
            ("pallas", None): Implementation(reference),
        }

    def register(self, kernels: Kernels, *architectures: str, **options: Callable[..., None]) -> Callable[[F], F]:
        """With `architectures`, it is a variant, which takes the place of the portable one on those."""

        def add(run: F) -> F:
            self._registered |= {(kernels, name): Implementation(run, **options) for name in architectures or [None]}
            return run

        return add

    def implementation(self, backend: Backend) -> Implementation:
        for architecture in (backend.architecture.name, None):
            if found := self._registered.get((backend.kernels, architecture)):
                return found
        raise ValueError(f"the {backend.kernels} kernels have no {self.name} for {backend.architecture}")

    def __call__(self, backend: Backend, *arguments: P.args, **keywords: P.kwargs) -> R:
        if backend.listener:
            return backend.listener(self, replace(backend, listener=None), *arguments, **keywords)
        return self.implementation(backend).run(backend, *arguments, **keywords)


def operation(reference: Callable[Concatenate[Backend, P], R]) -> Operation[P, R]:
    OPERATIONS.append(declared := Operation(reference))
    return declared
