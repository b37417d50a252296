"""Activations in the forms that their consumers read: wide, or codes with a scale for each group of a token."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array, Float, Shaped

from pallas_kernels.backend import Backend
from pallas_kernels.formats import fp4
from pallas_kernels.formats.fp4 import quantize_groups
from pallas_kernels.formats.stacks import WHOLE, Matrix, MatrixRef, WeightFormat, apply_scales, rounded
from pallas_kernels.launcher import InPlace, Output, launch

_TINY = tl.constexpr(1e-10)  # keeps the scale of an all-zero group finite
_WHOLE = tl.constexpr(WHOLE)


class ActivationsRef(NamedTuple):
    """`Activations` as kernels see them."""

    wide: Any
    codes: Any
    scales: Any
    WIDTH: int
    GROUP: int  # of a kernel's output; a consumer takes it from its weights
    FP8_MAX: float
    FP4: bool  # an output's codes are MXFP4; an input meets MXFP4 weights as MXFP4


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Activations:
    wide: Float[Array, "tokens width"] | None
    codes: Shaped[Array, "tokens stored"] | None = None  # FP8, or the bytes of MXFP4
    scales: Shaped[Array, "tokens groups"] | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        if self.wide is not None:
            return self.wide.shape
        assert self.codes is not None
        return len(self.codes), self.codes.shape[1] * (2 if self.codes.dtype == jnp.uint8 else 1)

    def as_read_by(self, backend: Backend, weight: WeightFormat) -> Float[Array, "tokens width"]:
        """The values that meet a weight of this format."""
        forms, x = Forms.meeting(backend, weight), self
        if forms.group is None:
            assert self.wide is not None
            return self.wide
        if x.codes is None:
            assert self.wide is not None
            x = forms.make(backend, self.wide)
        assert x.codes is not None and x.scales is not None
        return apply_scales(x.codes, x.scales, (1, forms.group)).astype(backend.dtype)

    def made_for(self, backend: Backend, weight: WeightFormat) -> "Activations":
        """For a kernel. It can quantise a block as it loads it, but a token's scale takes a pass of its own."""
        if weight.input_group != WHOLE or self.codes is not None:
            return self
        tokens, width = self.shape
        forms = Forms(wide=False, group=WHOLE)
        out = launch(backend, quantize_kernel, (tokens,), backend.tiles("rms_norm", tokens=tokens, width=width))(
            x=self.wide, out=forms.outputs(backend, tokens, width)
        )["out"]
        return Activations(self.wide, out.codes, out.scales)

    def ref(self, backend: Backend) -> ActivationsRef:
        arrays = self.wide, self.codes, self.scales
        return ActivationsRef(*arrays, self.shape[1], 0, backend.fp8_max, backend.fp4_activations)

    @classmethod
    def written(cls, ref: ActivationsRef) -> "Activations":
        return cls(ref.wide, ref.codes, ref.scales)


@dataclass(frozen=True)
class Forms:
    """Which forms a producer should write."""

    wide: bool = True
    group: int | None = None
    packed: bool = False  # MXFP4 in place of FP8

    @classmethod
    def meeting(cls, backend: Backend, weight: WeightFormat) -> "Forms":
        if backend.exact or weight.block is None or (weight.packed and not backend.fp4_activations):
            return cls()
        return cls(False, weight.input_group, weight.packed)

    @classmethod
    def read_by(cls, backend: Backend, weights: Iterable[Matrix]) -> "Forms":
        """Readers that want different codes get the wide form, and each makes its own."""
        wanted = {cls.meeting(backend, weight.format) for weight in weights}
        narrow = wanted - {cls()}
        return replace(narrow.pop(), wide=cls() in wanted) if len(narrow) == 1 else cls()

    def in_tiles_of(self, width: int) -> "Forms":
        """A tile that cuts a group cannot find its scale. The consumer then quantises the wide form."""
        return self if self.group is None or width % self.group == 0 else Forms()

    def make(self, backend: Backend, values: Float[Array, "tokens width"]) -> Activations:
        values = rounded(values, backend.dtype)
        if self.group is None:
            return Activations(values)
        quantized = fp4.quantize(values, self.group) if self.packed else quantize(backend, values, self.group)
        return Activations(values if self.wide else None, *quantized)

    def outputs(self, backend: Backend, tokens: int, width: int) -> ActivationsRef:
        wide, codes, scales = Output((tokens, width), backend.dtype) if self.wide else None, None, None
        if self.group:
            codes = Output((tokens, width // 2), jnp.uint8) if self.packed else Output((tokens, width), backend.fp8)
            scales = Output((tokens, triton.cdiv(width, self.group)), jnp.uint8 if self.packed else jnp.float32)
        return ActivationsRef(wide, codes, scales, width, self.group or 0, backend.fp8_max, self.packed)

    def in_place(self, backend: Backend, x: Activations) -> ActivationsRef:
        """For a kernel that overwrites some rows of `x`, which has these forms."""
        held = jax.tree.map(lambda array: InPlace(array, array.dtype), x)
        return self.outputs(backend, *x.shape)._replace(wide=held.wide, codes=held.codes, scales=held.scales)


def quantize(
    backend: Backend, values: Float[Array, "tokens width"], group: int
) -> tuple[Float[Array, "tokens width"], Float[Array, "tokens groups"]]:
    tokens, width = values.shape
    group = min(group, width)
    groups = jnp.pad(values.astype(jnp.float32), ((0, 0), (0, -width % group))).reshape(tokens, -1, group)
    largest = jnp.maximum(jnp.abs(groups).max(axis=2), _TINY.value)
    fp8 = (groups * (backend.fp8_max / largest)[:, :, None]).astype(backend.fp8)
    fp8 = jax.lax.optimization_barrier(fp8)  # or XLA may cancel this rounding against the widening that follows
    return fp8.reshape(tokens, -1)[:, :width], largest * (1 / backend.fp8_max)


@triton.jit
def quantize_rows(values: tl.tensor, FP8: tl.constexpr, FP8_MAX: tl.constexpr) -> "tuple[tl.tensor, tl.tensor]":
    """Each run along the tile's last axis is one group."""
    values = values.to(tl.float32)
    largest = tl.maximum(tl.max(tl.abs(values), axis=-1), _TINY)
    return (values * tl.expand_dims(tl.div_rn(FP8_MAX, largest), -1)).to(FP8), largest * (1 / FP8_MAX)


@triton.jit
def input_scales(x: ActivationsRef, rows: tl.tensor, weight: MatrixRef) -> tl.tensor:
    """Pointers to these rows' scales, as they were made for `weight`."""
    return x.scales + rows * ((x.WIDTH + weight.SCALE_INPUTS - 1) // weight.SCALE_INPUTS)


@triton.jit
def row_columns(out: ActivationsRef) -> tl.tensor:
    """The columns of a whole token, as a tile with one group in each row."""
    GROUP: tl.constexpr = out.GROUP if out.GROUP > 0 and out.GROUP < _WHOLE else 128
    groups = tl.arange(0, triton.next_power_of_2((out.WIDTH + GROUP - 1) // GROUP))
    return groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]


@triton.jit
def store_row(out: ActivationsRef, token: tl.tensor, columns: tl.tensor, values: tl.tensor) -> None:
    """Writes a whole token. Its values past the width must be zero."""
    offsets, mask = token * out.WIDTH + columns, columns < out.WIDTH
    values = values.to(tl.bfloat16)
    if out.wide is not None:
        tl.store(out.wide + offsets, values, mask)
    if out.GROUP == _WHOLE:
        values = values.to(tl.float32)
        largest = tl.maximum(tl.max(tl.abs(values)), _TINY)
        tl.store(out.codes + offsets, values * tl.div_rn(out.FP8_MAX, largest), mask)
        tl.store(out.scales + token, largest * (1 / out.FP8_MAX))
    elif out.FP4:
        groups = tl.arange(0, values.shape[0])
        _store_fp4(out, token * (out.WIDTH // 32) + groups, groups * 32 < out.WIDTH, values)
    elif out.codes is not None:
        groups = tl.arange(0, values.shape[0])
        fp8, scales = quantize_rows(values, out.codes.dtype.element_ty, out.FP8_MAX)
        tl.store(out.codes + offsets, fp8, mask)
        row = out.scales + token * ((out.WIDTH + out.GROUP - 1) // out.GROUP)
        tl.store(row + groups, scales, groups * out.GROUP < out.WIDTH)


@triton.jit
def _store_fp4(out: ActivationsRef, groups: tl.tensor, live: tl.tensor, values: tl.tensor) -> None:
    """Writes each row of 32 as that one of the whole array's groups."""
    codes, scales = quantize_groups(values)
    tl.store(out.codes + groups[:, None] * 16 + tl.arange(0, 16)[None, :], codes, live[:, None])
    tl.store(out.scales + groups, scales, live)


@triton.jit
def quantize_kernel(x: tl.tensor, out: ActivationsRef) -> None:
    token, columns = tl.program_id(0).to(tl.int64), row_columns(out)
    store_row(out, token, columns, tl.load(x + token * out.WIDTH + columns, columns < out.WIDTH, 0.0))


@triton.jit
def store_activations(
    out: ActivationsRef, rows: tl.tensor, live: tl.tensor, first: tl.tensor, stop: tl.tensor, values: tl.tensor
) -> None:
    """Writes a tile to the `live` ones of `rows`, in the columns from `first` that lie before `stop`."""
    ROWS: tl.constexpr = values.shape[0]
    COLUMNS: tl.constexpr = values.shape[1]
    rows = rows.to(tl.int64)
    columns = first + tl.arange(0, COLUMNS)
    offsets = rows[:, None] * out.WIDTH + columns[None, :]
    mask = live[:, None] & (columns < stop)[None, :]
    # Rounded first, so the codes are the same whether the producer or the consumer makes them.
    values = values.to(tl.bfloat16)
    if out.wide is not None:
        tl.store(out.wide + offsets, values, mask)
    if out.codes is not None:
        GROUPS: tl.constexpr = COLUMNS // out.GROUP
        grouped = tl.where((columns < stop)[None, :], values.to(tl.float32), 0.0).reshape(ROWS * GROUPS, out.GROUP)
        groups = first // out.GROUP + tl.arange(0, GROUPS)
        scale_offsets = rows[:, None] * ((out.WIDTH + out.GROUP - 1) // out.GROUP) + groups[None, :]
        scale_mask = live[:, None] & (groups * out.GROUP < stop)[None, :]
        if out.FP4:
            _store_fp4(out, scale_offsets.reshape(ROWS * GROUPS), scale_mask.reshape(ROWS * GROUPS), grouped)
        else:
            fp8, scales = quantize_rows(grouped, out.codes.dtype.element_ty, out.FP8_MAX)
            tl.store(out.codes + offsets, fp8.reshape(ROWS, COLUMNS), mask)
            tl.store(out.scales + scale_offsets, scales.reshape(ROWS, GROUPS), scale_mask)
