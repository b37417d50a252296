"""Operations that several instructions share, on arrays."""

import numpy as np

from tests.rigs.gfx950.waves import F32, F64, I64, U32

RELATIONS = {
    "eq": np.equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}


def unchanged(value: np.ndarray) -> np.ndarray:
    return value


def shift_left(value: np.ndarray, count: np.ndarray) -> np.ndarray:
    return value << (count & (8 * value.itemsize - 1)).astype(value.dtype)


def shift_right(value: np.ndarray, count: np.ndarray) -> np.ndarray:
    """Arithmetic if the value is signed."""
    return value >> (count & (8 * value.itemsize - 1)).astype(value.dtype)


def bit_field(value: np.ndarray, offset: np.ndarray | int, width: np.ndarray | int) -> np.ndarray:
    """Sign-extended if the value is signed."""
    spare = 64 - np.asarray(width, I64)
    raised = value.astype(I64) >> np.asarray(offset, I64) << spare  # NumPy shifts by 64 to zero
    return raised >> spare if value.dtype.kind == "i" else raised.view("u8") >> spare.view("u8")


def reverse_bits(value: np.ndarray) -> np.ndarray:
    bits = np.unpackbits(value[..., None].view("u1"), axis=-1, bitorder="little")
    return np.packbits(bits[..., ::-1], axis=-1, bitorder="little").view(U32)[..., 0]


def multiply_high(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a.astype(f"{a.dtype.kind}8") * b >> 32


def multiply_add(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    """Fused: the product is exact in FP64."""
    return (a.astype(F64) * b + c).astype(F32)
