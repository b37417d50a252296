"""What the Pallas kernels can take. This imports no Pallas, whose Triton backend JAX has deprecated."""

import math
from collections.abc import Iterable

import numpy as np

from pallas_kernels.backend import Backend
from pallas_kernels.formats.stacks import WHOLE, WeightFormat


def multiplies(*formats: WeightFormat) -> bool:
    """Whether all are block FP8. Experts in any other format are left to the references."""
    return all(each.block is not None and not each.packed and each.input_group != WHOLE for each in formats)


def addressable(shape: tuple[int, ...], dtype: np.dtype) -> bool:
    """Pallas counts elements in 32 signed bits unless an array exceeds 4 GiB, which is too late for one of bytes."""
    return math.prod(shape) <= 2**31 or math.prod(shape) * dtype.itemsize > 2**32


def addressable_layers(backend: Backend, layers: int, layer_bytes: int) -> int:
    """How many to give an FP8 cache that needs `layers`. Spare ones take it past the sizes that Pallas gets wrong."""
    if backend.kernels != "pallas" or layers * layer_bytes <= 2**31:
        return layers
    return max(layers, 2**32 // layer_bytes + 1)


def check_addressable(shape: tuple[int, ...], dtype: np.dtype) -> None:
    if not addressable(shape, dtype):
        raise ValueError(
            f"the pallas kernels cannot address an FP8 array of 2 to 4 GiB, and one of shape {shape} takes "
            f"{math.prod(shape) / 2**30:.2f} GiB on each device: change its size, or use the triton or xla kernels"
        )


def check_experts(stacks: Iterable[tuple[WeightFormat, tuple[int, ...]]]) -> str | None:
    """For load time, given the format of each stack of experts and its shape on one device.

    Raises ValueError for one that cannot be addressed. Returns a notice if any is left to the references.
    """
    others = set()
    for weight_format, shape in stacks:
        if multiplies(weight_format):
            check_addressable(shape, weight_format.dtype)
        else:
            others.add(str(weight_format))
    if not others:
        return None
    return f"the pallas kernels multiply block FP8 only, so experts in {' and '.join(sorted(others))} run on xla"
