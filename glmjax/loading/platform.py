"""Fits the user's choices to the machine at hand, and says what came of them."""

import logging
import os
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast, get_args

import jax
import numpy as np
import triton
from jax._src import xla_bridge  # nothing public says whether JAX has started
from packaging.version import Version

from glmjax.errors import InputError, first_line
from glmjax.loading.host_memory import host_bytes
from glmjax.machine import command_buffers, compiling, plugins
from glmjax.model.decoder import Decoder
from glmjax.model.parts.copies import advice_on_copies
from pallas_kernels.architecture import Architecture, architecture_of
from pallas_kernels.backend import BFLOAT16, FLOAT32, Backend, Kernels
from pallas_kernels.create import create_backend

_log = logging.getLogger(__name__)
DEFAULT_GPU_SHARE = 0.9
_MEMORY_VARIABLES = ("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION")
_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"
_GAP_COUNT, _GAP_BYTES = 8, 2**20  # each smaller than a real model's scratch buffer
LARGEST_GAP_BYTES = 2**26
T = TypeVar("T")


def start_jax(share: float | None) -> None:
    """Starts JAX on this share of each GPU. JAX's own default would leave a quarter unused."""
    variable = next((name for name in _MEMORY_VARIABLES if name in os.environ), _MEMORY_VARIABLES[0])
    if not xla_bridge.backends_are_initialized() and (share is not None or variable not in os.environ):
        os.environ[variable] = str(share or DEFAULT_GPU_SHARE)
    plugins.start()
    if share is not None and jax.default_backend() != "gpu":
        _log.warning("gpu_memory_utilization has no effect without a GPU")
    elif share is not None and float(os.environ.get(variable, "nan")) != share:
        raise InputError(f"gpu_memory_utilization comes too late, since JAX has started: set {variable} before it does")


def choose_backend(kernels: str, dtype: str, architecture: str | None = None) -> Backend:
    """For this machine's devices, unless an `architecture` is given."""
    _check_choice("kernels", kernels, ["auto", *get_args(Kernels)])
    _check_choice("dtype", dtype, ["auto", "bfloat16", "float32"])
    architecture = architecture or architecture_of(jax.devices()[0])
    on_gpu = Architecture.named(architecture).vendor is not None
    if kernels == "auto":
        kernels = "triton" if on_gpu and dtype != "float32" else "xla"
    if kernels == "triton" and not on_gpu and Version(triton.__version__) < Version("3.8"):
        raise InputError(f"without a GPU the triton kernels need Triton 3.8 or later, and this is {triton.__version__}")
    exact = dtype == "float32" or (dtype == "auto" and not on_gpu and kernels == "xla")
    try:
        return create_backend(cast(Kernels, kernels), FLOAT32 if exact else BFLOAT16, architecture)
    except ValueError as error:
        raise InputError(str(error)) from error


def choose_cache_dtype(name: str, backend: Backend) -> np.dtype:
    choices = {"auto": backend.dtype, "bfloat16": BFLOAT16, "fp8": backend.fp8, "fp8_e4m3": backend.fp8}
    _check_choice("kv_cache_dtype", name, choices)
    return choices[name]


def _check_choice(option: str, value: object, choices: Iterable[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{option} cannot be {value!r}; the choices are {', '.join(choices)}")


def bytes_left_by_weights(declared: Decoder, *, loaded: bool = False) -> int | None:
    """What JAX could still allocate on each device once the weights are made. None on a CPU, which does not say."""
    layout = declared.runtime.layout
    reports = [device.memory_stats() for device in layout.mesh.local_devices]
    needed = 0 if loaded else declared.bytes_on_device
    if not all(report and report.get("bytes_limit") for report in reports):  # some allocators say 0
        total, installed = needed * len(reports), host_bytes()
        if total > installed and jax.default_backend() == "cpu":
            raise InputError(
                f"JAX sees no GPU, and the weights take {total / 1e9:.1f} GB of this machine's {installed / 1e9:.1f} GB"
            )
        return None
    free = min(report["bytes_limit"] - report["bytes_in_use"] for report in reports)
    if needed > free:
        raise InputError(
            f"the weights take {needed / 1e9:.1f} GB on each device, and {free / 1e9:.1f} GB are free: "
            "use a sharding with more devices, or let JAX take more memory (--gpu-memory-utilization)"
            + advice_on_copies(declared)
        )
    return free - needed


def allocate(what: str, make: Callable[[], T]) -> T:
    """Waits for the arrays, since a failure would otherwise surface in the first step that reads them."""
    try:
        return cast(T, jax.block_until_ready(make()))
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        remedy = "stop other programs on this GPU, or lower --gpu-memory-utilization"
        if os.environ.get(_PREALLOCATE, "").lower() in ("false", "0"):
            remedy = f"unset {_PREALLOCATE}, which leaves JAX's memory in pieces"
        raise InputError(f"the device has no room for {what} ({first_line(error)}): {remedy}") from error


def leave_gaps(devices: Iterable[Any], moving_bytes: int = 0) -> list[jax.Array]:
    """Makes small gaps in each GPU's memory, which last as long as the arrays that this returns.

    The allocator takes the smallest place that fits, so a step's inputs and results go there, and its scratch buffer
    keeps one address. When that moves, XLA rewrites the command buffers, which can take longer than the step.
    If arrays of `moving_bytes` or more come and go too, a short step's scratch buffer gets a gap too small for them.
    """
    gpus = [device for device in devices if device.platform == "gpu"]
    for_scratch = min(moving_bytes, LARGEST_GAP_BYTES) - _GAP_BYTES
    sizes = [for_scratch] * (for_scratch > _GAP_BYTES) + [_GAP_BYTES] * _GAP_COUNT
    blocks = [jax.device_put(np.zeros(size, np.uint8), gpu) for gpu in gpus for size in sizes for _ in range(2)]
    return cast(list[jax.Array], jax.block_until_ready(blocks))[1::2]


def start(declared: Decoder) -> None:
    """Call before a model's weights are made: checks that they fit, and states the choices in force."""
    backend, layout = declared.runtime.backend, declared.runtime.layout
    bytes_left_by_weights(declared)
    compiling.cache_programs_on_disk()
    _log.info(
        "%d x %s, %s kernels, %s, %s latent cache",
        layout.mesh.size,
        backend.architecture,
        backend.kernels,
        backend.dtype,
        declared.runtime.cache_dtype,
    )
    for part, window in declared.runtime.ptpc._asdict().items():
        if window:
            _log.info("PTPC for KDA's %s in prompt steps of %d to %d tokens", part, window[0], window[-1])
    if backend.kernels != "xla" and jax.default_backend() == "cpu":
        _log.warning("there is no GPU, so the %s kernels run in their interpreter, which is slow", backend.kernels)
    command_buffers.are_on(declared.runtime)  # a probe needs memory, so it comes before the weights
