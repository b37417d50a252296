"""How programs are compiled on this machine: where they are cached, and whether they use command buffers."""

import contextlib
import functools
import hashlib
import importlib.metadata
import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
from jax._src.compilation_cache import decompress_executable  # its format depends on what is installed

from glmjax.errors import InputError
from pallas_kernels.backend import Backend

COMMAND_BUFFER_FLAG = "xla_gpu_enable_command_buffer"
NO_COMMAND_BUFFERS = {COMMAND_BUFFER_FLAG: ""}
_RECORD_FORMAT_VERSION = 1


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "glmjax"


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


@functools.cache
def versions() -> dict[str, str]:
    """Of all that lies between glmjax and the devices."""
    packages = {each.name: each.version for each in importlib.metadata.distributions()}
    ours = [name for name in packages if re.fullmatch(r"glmjax|jax|jaxlib|triton|jax.(rocm|cuda).*", name or "")]
    found = {name: packages[name] for name in sorted(ours)}
    found["runtime"] = " ".join(jax.devices()[0].client.platform_version.split())
    drivers = [Path("/sys/module", name, "version") for name in ("amdgpu", "nvidia")]
    found |= {path.parent.name: path.read_text().strip() for path in drivers if path.is_file()}
    return found | {"linux": os.uname().release}


def record_command_buffers(architecture: str, *, passed: bool) -> None:
    """Keeps what `glmjax doctor` found, for as long as the versions stay the same."""
    path, record = _command_buffer_record(architecture)
    try:
        path.unlink(missing_ok=True)
        if passed:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(record)
    except OSError as error:
        raise InputError(f"{path} cannot be written ({error.strerror}): point XDG_CACHE_HOME elsewhere") from error


def _command_buffer_record(architecture: str) -> tuple[Path, str]:
    """Named after its content, so that machines and environments can share a home folder."""
    record = json.dumps({"format_version": _RECORD_FORMAT_VERSION, "architecture": architecture, **versions()})
    return cache_folder() / "command-buffers" / f"{hashlib.sha256(record.encode()).hexdigest()[:16]}.json", record


def command_buffers(architecture: str) -> tuple[bool, str]:
    """Whether they are left to XLA on ROCm, and why."""
    if COMMAND_BUFFER_FLAG in os.environ.get("XLA_FLAGS", ""):
        return True, "follow XLA_FLAGS"
    if os.access(_command_buffer_record(architecture)[0], os.F_OK):
        return True, "are on: `glmjax doctor` has passed them with these versions"
    return False, "are off, which slows decoding, until `glmjax doctor` passes them with these versions"


def compiler_options(backend: Backend) -> dict[str, str] | None:
    """Replaying a loop's body as a HIP graph has crashed on gfx950, and the layers are a loop."""
    if backend.architecture.startswith("gfx") and not command_buffers(backend.architecture)[0]:
        return NO_COMMAND_BUFFERS
    return None


def jit(function: Callable[..., Any], backend: Backend, **options: Any) -> Any:
    """`jax.jit` for a whole program that runs the model."""
    return jax.jit(function, compiler_options=compiler_options(backend), **options)
