"""Projections by name. Those of one input share a launch, with its norm where they can, and PTPC happens here."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

from glmjax.model.parts.runtime import PTPCWindows
from glmjax.model.parts.step import Step
from glmjax.model.parts.weights import MatrixWithCopy
from pallas_kernels.formats.activations import Activations, Forms
from pallas_kernels.formats.stacks import Matrix, Vector
from pallas_kernels.linear.projection import linear, linear_partials, sum_partials
from pallas_kernels.residual.norm import rms_norm
from pallas_kernels.residual.norm_linear import norm_linear


class Readers(NamedTuple):
    """The weights that read one input. Its producer is told, and writes only the forms that they take."""

    projections: Mapping[str, Matrix]
    others: Sequence[Matrix] = ()  # which read it later, in operations of their own
    dtype: np.dtype | None = None  # of the projections' results, if not that of the activations

    def forms(self, step: Step) -> Forms:
        return forms_for(step, *self.projections.values(), *self.others)


@dataclass(frozen=True)
class Projected:
    """An input's projections, and the input itself if it has other readers."""

    products: Mapping[str, Float[Array, "splits tokens outputs"]]  # split-K terms, which some operations sum themselves
    dtype: np.dtype
    source: Activations | None

    def __getitem__(self, name: str) -> Float[Array, "tokens outputs"]:
        return sum_partials([self.products[name]], self.dtype)[0]

    @property
    def normed(self) -> Activations:
        assert self.source is not None
        return self.source


def forms_for(step: Step, *weights: Matrix) -> Forms:
    spared = () if step.decoding_rows is None else weights
    return Forms.read_by(step.backend, [*_in_force(step, weights), *spared])


def project(step: Step, x: Activations, readers: Readers) -> Projected:
    backend, originals, dtype = step.backend, list(readers.projections.values()), readers.dtype or step.backend.dtype
    weights = _in_force(step, originals)
    products = linear_partials(backend, x, weights, dtype) if weights else []
    if step.decoding_rows is not None and any(map(operator.is_not, weights, originals)):
        outputs = step.sparing_decoding(
            sum_partials(products, dtype),
            lambda rows: linear(backend, jax.tree.map(lambda wide: wide[rows], Activations(x.wide)), originals, dtype),
        )
        products = [output.reshape(1, *output.shape) for output in outputs]
    return Projected(dict(zip(readers.projections, products, strict=True)), dtype, x)


def project_one(step: Step, x: Activations, weight: Matrix) -> Float[Array, "tokens outputs"]:
    return project(step, x, Readers({"only": weight}))["only"]


def project_norm(
    step: Step,
    x: Float[Array, "tokens width"],
    residual: Float[Array, "tokens width"] | None,
    gain: Vector,
    eps: float,
    readers: Readers,
) -> tuple[Projected, Float[Array, "tokens width"]]:
    """The projections of RMSNorm(x + residual), and that sum."""
    weights, dtype = list(readers.projections.values()), readers.dtype or step.backend.dtype
    if not weights:
        normed, total = rms_norm(step.backend, x, residual, gain, eps, readers.forms(step))
        return Projected({}, dtype, normed), total
    fused = norm_linear(
        step.backend, x, residual, gain, eps, weights, dtype, readers.forms(step) if readers.others else None
    )
    return Projected(dict(zip(readers.projections, fused.partials, strict=True)), dtype, fused.normed), fused.total


def _in_force(step: Step, weights: Iterable[Matrix]) -> list[Matrix]:
    windows = step.runtime.ptpc if step.has_prompts else PTPCWindows()
    return [
        each.copy if isinstance(each, MatrixWithCopy) and step.tokens in getattr(windows, each.stage) else each
        for each in weights
    ]
