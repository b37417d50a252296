"""How programs are compiled on this machine: where they are cached, and with which of XLA's options."""

import contextlib
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
from jax._src.compilation_cache import decompress_executable  # its format depends on what is installed

from glmjax.machine import command_buffers
from glmjax.machine.installation import cache_folder
from glmjax.model.parts.runtime import Runtime

NO_COMMAND_BUFFERS = {command_buffers.FLAG: ""}
# XLA takes seconds to tune each different product, and the references have hundreds.
UNTUNED = {"xla_gpu_autotune_level": 0}
VENDOR_PRODUCTS = UNTUNED | {"xla_gpu_enable_triton_gemm": False}
_one_probe = threading.Lock()  # programs are compiled in threads


def cache_programs_on_disk() -> None:
    if jax.config.values["jax_compilation_cache_dir"] is None:
        folder = cache_folder() / "xla"
        with contextlib.suppress(OSError):  # JAX reports a folder that it cannot use
            _drop_torn_programs(folder)
        jax.config.update("jax_compilation_cache_dir", str(folder))


def _drop_torn_programs(folder: Path) -> None:
    """A kill or a full disk can leave half a program, which JAX would never replace. Each file is checked once."""
    stamp = folder / "checked"
    checked = stamp.stat().st_mtime_ns if stamp.exists() else -1
    new = {path: written for path in folder.glob("*-cache") if (written := path.stat().st_mtime_ns) > checked}
    for path in new:
        try:
            decompress_executable(path.read_bytes())
        except Exception:  # each compression library has its own
            path.unlink(missing_ok=True)
    if new:
        stamp.touch()
        os.utime(stamp, ns=(max(new.values()),) * 2)


def compiler_options(runtime: Runtime) -> dict[str, Any]:
    """Those that XLA_FLAGS names are left to it."""
    if jax.default_backend() != "gpu":
        return {}
    # XLA counts weights and cache against its limit. Once they fill the card it recomputes, and frees nothing by it.
    options: dict[str, Any] = {"xla_disable_hlo_passes": "rematerialization"}
    on_amd = runtime.backend.architecture.vendor == "amd"
    if runtime.backend.listener:  # `doctor` runs the references too
        # On AMD it keeps XLA's own products: untuned, one that hipBLASLt lacks would fail a sound machine.
        options |= UNTUNED if on_amd else VENDOR_PRODUCTS
    with _one_probe:
        if not command_buffers.are_on(runtime):
            options |= NO_COMMAND_BUFFERS
        elif on_amd:
            options["xla_gpu_graph_min_graph_size"] = 2  # or the short runs between two loops stay single launches
            # One on a stream of its own costs four more calls, and ours have nothing to run beside.
            options["xla_gpu_disable_async_collectives"] = "ALLCOLLECTIVES"
        else:  # after a lone copy between two graphs, CUDA can leave 0.4 us between all kernels, in place of 0.1
            options["xla_gpu_graph_min_graph_size"] = 1
    return {name: value for name, value in options.items() if name not in os.environ.get("XLA_FLAGS", "")}


def jit(function: Callable[..., Any], runtime: Runtime, **options: Any) -> Any:
    """`jax.jit` for a whole program that runs the model."""
    return jax.jit(function, compiler_options=compiler_options(runtime), **options)


def jit_copy(function: Callable[..., Any], runtime: Runtime, **options: Any) -> Any:
    """For a few kernels whose arrays are new at each call. A command buffer would have to be rewritten each time."""
    given = compiler_options(runtime) | (NO_COMMAND_BUFFERS if jax.default_backend() == "gpu" else {})
    return jax.jit(function, compiler_options=given, **options)
