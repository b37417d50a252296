"""Projections by name. Those of one input share a launch, with its norm where they can. A step picks copies here."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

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
    split: bool = False  # whether each device has only a share of them, and so needs every token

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
    return Forms.read_by(step.backend, [*(in_force(step, each) for each in weights), *spared])


def project(step: Step, x: Activations, readers: Readers) -> Projected:
    backend, originals, dtype = step.backend, list(readers.projections.values()), readers.dtype or step.backend.dtype
    if readers.split:
        x = step.shares.gather(x)
    weights = [in_force(step, each) for each in originals]
    products = linear_partials(backend, x, weights, dtype) if weights else []
    is_ptpc = any(new.format != old.format for new, old in zip(weights, originals, strict=True))
    if is_ptpc and step.decoding_rows is not None:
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
    weights, dtype = (
        [in_force(step, each) for each in readers.projections.values()],
        readers.dtype or step.backend.dtype,
    )
    if not weights or (readers.split and step.by_token):
        normed, total = rms_norm(step.backend, x, residual, gain, eps, readers.forms(step))
        return project(step, normed, readers), total
    fused = norm_linear(
        step.backend, x, residual, gain, eps, weights, dtype, readers.forms(step) if readers.others else None
    )
    return Projected(dict(zip(readers.projections, fused.partials, strict=True)), dtype, fused.normed), fused.total


def in_force(step: Step, weight: Matrix) -> Matrix:
    """The weight, or its copy in a step that is to read that."""
    if not isinstance(weight, MatrixWithCopy) or not step.has_prompts:
        return weight
    applies = step.by_token if weight.use == "whole" else step.tokens in getattr(step.runtime.ptpc, weight.use)
    return weight.copy if applies else weight
