"""What is installed on this machine, and where glmjax keeps what it learns about it."""

import functools
import importlib.metadata
import os
import re
from pathlib import Path

import jax


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "glmjax"


def installed_versions() -> dict[str, str]:
    """Those that are known without starting JAX."""
    packages = {each.name: each.version for each in importlib.metadata.distributions()}
    ours = [name for name in packages if re.fullmatch(r"glmjax|jax|jaxlib|triton|jax.(rocm|cuda).*", name or "")]
    drivers = [Path("/sys/module", name, "version") for name in ("amdgpu", "nvidia")]
    found = {name: packages[name] for name in sorted(ours)}
    found |= {path.parent.name: path.read_text().strip() for path in drivers if path.is_file()}
    return found | {"linux": os.uname().release}


@functools.cache
def versions() -> dict[str, str]:
    """Of all that lies between glmjax and the devices."""
    return installed_versions() | {"runtime": " ".join(jax.devices()[0].client.platform_version.split())}
