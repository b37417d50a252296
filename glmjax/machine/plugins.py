"""Starts JAX's backends. Left alone, JAX answers a GPU plugin that cannot load with a traceback, and uses the CPU."""

import importlib.metadata
import logging
import re
import subprocess

import jax
from jax._src import hardware_utils  # what the plugins themselves ask

from glmjax.errors import InputError, first_line

_log = logging.getLogger(__name__)


def start_on_cpu() -> None:
    """For work that needs no GPU, and leaves any to what it is serving."""
    jax.config.update("jax_platforms", "cpu")
    start()


def start() -> None:
    failures: list[str] = []

    def note_failure(record: logging.LogRecord) -> bool:
        if record.exc_info and isinstance(error := record.exc_info[1], Exception):
            failures.append(first_line(error))
        return not record.exc_info

    bridge = logging.getLogger("jax._src.xla_bridge")
    bridge.addFilter(note_failure)
    try:
        on_cpu = jax.default_backend() == "cpu"
    except RuntimeError as error:
        cause = _missing_rocm_libraries() or "; ".join([*failures, " ".join(str(error).split())])
        raise InputError(
            f"JAX cannot start (a GPU needs glmjax's rocm or cuda extra, and its driver): {cause}"
        ) from error
    finally:
        bridge.removeFilter(note_failure)
    if not on_cpu or jax.config.values["jax_platforms"]:
        return
    has_gpu = hardware_utils.num_available_amd_gpus(stop_at=1) > 0 or hardware_utils.has_visible_nvidia_gpu()
    if has_gpu and (cause := _missing_rocm_libraries() or "; ".join(failures)):
        raise InputError(f"JAX cannot use this machine's GPUs: {cause}. To run on the CPU, set JAX_PLATFORMS=cpu")
    if failures:
        _log.warning("running on the CPU: %s", "; ".join(failures))


def _missing_rocm_libraries() -> str | None:
    """All of them at once. The loader stops at the first."""
    for package in importlib.metadata.distributions():
        if re.fullmatch(r"jax.rocm\d+.pjrt", package.name or ""):
            plugins = [str(file.locate()) for file in package.files or () if file.suffix == ".so"]
            links = subprocess.run(["ldd", *plugins], capture_output=True, text=True, check=False).stdout
            if missing := dict.fromkeys(re.findall(r"(\S+) => not found", links)):
                remedy = "install what is missing, or add its folder to LD_LIBRARY_PATH"
                if all(name.startswith("librocm_sysdeps") for name in missing):
                    remedy = "not every ROCm has these, and the plugin of `jax[rocm7-local]==0.11.2` does without them"
                return f"its ROCm plugin {package.version} cannot find {', '.join(missing)}: {remedy}"
    return None
