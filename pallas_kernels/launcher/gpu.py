"""Hands a built kernel to jaxlib's Triton runtime as an XLA custom call."""

import atexit
import fcntl
import functools
import hashlib
import os
import shutil
import tempfile
import threading
import zlib
from collections.abc import Sequence
from pathlib import Path

import jax
from jaxlib import gpu_triton

from pallas_kernels.launcher.compiler import build, writing_to
from pallas_kernels.launcher.spec import Buffer, Launch, Scalar

_FIRST_PRIVATE_DESCRIPTOR = 917  # far above those in use, and under the usual limit of 1024
_staging_lock = threading.Lock()


def call(*operands: jax.Array, spec: Launch) -> Sequence[jax.Array]:
    custom_call = jax.ffi.ffi_call("triton_kernel_call_ffi", spec.result_types, input_output_aliases=dict(spec.aliases))
    with jax.named_scope(spec.name):
        return custom_call(*operands, opaque=_serialize(spec))


@functools.cache
def _serialize(spec: Launch) -> bytes:
    binary = build(spec.specialization)
    metadata = binary.metadata
    if metadata.target.backend == "hip":
        code, compute_capability = str(stage_code_object(binary.asm["hsaco"], metadata.shared)), 0
    else:
        code, compute_capability = binary.asm["ptx"], metadata.target.arch
    scratch = (metadata.global_scratch_size, metadata.global_scratch_align) if _needs_scratch(metadata) else ()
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
    return zlib.compress(gpu_triton.TritonKernelCall(kernel, *spec.grid, parameters).to_proto(spec.name, b""))


def _needs_scratch(metadata: object) -> bool:
    return bool(getattr(metadata, "global_scratch_size", 0))


def stage_code_object(code: bytes, shared_bytes: int) -> Path:
    """Writes an AMD code object where jaxlib can read it, which it does once for each LDS size and then deletes it."""
    with _staging_lock:  # programs are lowered in threads, and a cache alone would let each make its own folder
        return _stage(code, shared_bytes)


@functools.cache
def _stage(code: bytes, shared_bytes: int) -> Path:
    path = _private_folder() / f"{hashlib.sha256(code).hexdigest()}-{shared_bytes}.hsaco"
    with writing_to(tempfile.gettempdir()):
        path.write_bytes(code)
    return path


@functools.cache
def _private_folder() -> Path:
    """A folder of this process alone that has the same name in every process.

    The path of a code object is part of the program. A random one would defeat the compilation cache, and under a
    shared one processes would delete each other's files. A path through a fixed file descriptor does neither.
    """
    folder = tempfile.mkdtemp(prefix="glmjax-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    opened = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    fixed = fcntl.fcntl(opened, fcntl.F_DUPFD_CLOEXEC, _FIRST_PRIVATE_DESCRIPTOR)
    os.close(opened)
    return Path(f"/proc/self/fd/{fixed}")
