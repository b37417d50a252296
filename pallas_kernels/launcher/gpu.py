"""Hands a built kernel to jaxlib's Triton runtime as an XLA custom call."""

import functools
import hashlib
import zlib
from collections.abc import Sequence

import jax
from jaxlib import gpu_triton
from triton.compiler import CompiledKernel

from pallas_kernels.launcher.compiler import build
from pallas_kernels.launcher.spec import Buffer, Launch, Scalar


def call(*operands: jax.Array, spec: Launch) -> Sequence[jax.Array]:
    custom_call = jax.ffi.ffi_call("triton_kernel_call_ffi", spec.result_types, input_output_aliases=dict(spec.aliases))
    with jax.named_scope(spec.name):
        return custom_call(*operands, opaque=_serialize(spec))


@functools.cache
def _serialize(spec: Launch) -> bytes:
    binary = build(spec.specialization)
    metadata = binary.metadata
    if metadata.shared > (room := spec.specialization.architecture.shared_bytes):
        raise ValueError(f"with these tiles {spec.name} takes {metadata.shared} bytes of LDS, and the GPU has {room}")
    if metadata.target.backend == "hip":  # where PTX would go, jaxlib needs only a key for its cache
        code, compute_capability, image = hashlib.sha256(binary.asm["hsaco"]).hexdigest(), 0, _module_image(binary)
    else:
        code, compute_capability, image = binary.asm["ptx"], metadata.target.arch, b""
    scratch_bytes = getattr(metadata, "global_scratch_size", 0)
    scratch = (scratch_bytes, metadata.global_scratch_align) if scratch_bytes else ()
    kernel = gpu_triton.TritonKernel(
        metadata.name, metadata.num_warps, 1, metadata.shared, code, "", compute_capability, *scratch
    )
    scalars = iter(spec.scalars)
    parameters = [
        gpu_triton.create_array_parameter(0, 16)
        if isinstance(parameter, Buffer)
        else gpu_triton.create_scalar_parameter(next(scalars), "i32")
        for parameter in spec.specialization.parameters
        if isinstance(parameter, Buffer | Scalar)
    ]
    return zlib.compress(gpu_triton.TritonKernelCall(kernel, *spec.grid, parameters).to_proto(spec.name, b"") + image)


def _module_image(binary: CompiledKernel) -> bytes:
    """A message that adds an AMD code object to a serialised call, since protobuf merges messages that are joined.

    jaxlib's Python API takes only a path, and programs that compile side by side race to read and delete that file.
    The numbers are those of jaxlib's triton.proto, from JAX 0.11.2 on.
    """
    image = (
        _field(1, binary.asm["hsaco"]) + _field(2, binary.metadata.name.encode()) + _field(3, binary.metadata.shared)
    )
    return _field(1, _field(1, _field(11, image)))  # kernel_call.kernel.module_image


def _field(number: int, value: bytes | int) -> bytes:
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    return _varint(number << 3 | 2) + _varint(len(value)) + value


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([0x80 | value & 0x7F]) + _varint(value >> 7)
