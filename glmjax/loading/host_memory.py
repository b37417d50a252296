"""How much of the host's memory can be had, and XLA's limit on pinning it."""

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

from glmjax.errors import InputError

LIMIT_VARIABLE = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"  # for each GPU, in GiB
_SPARE_GIB, _LEAST_GIB = 4, 16  # for what XLA's pool wastes; for staging weights, which has the same limit
_MEMINFO, _OWN_GROUPS, _GROUPS = Path("/proc/meminfo"), Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}  # by controller, in cgroup v2 and v1


def host_bytes() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def allow_pinning(gib_for_each_gpu: float) -> None:
    """Call before JAX starts. XLA's pool doubles as it grows, so a limit far above the need would be taken too."""
    os.environ.setdefault(LIMIT_VARIABLE, str(_limit(gib_for_each_gpu)))


def check_can_pin(gib_for_each: float, devices: int) -> None:
    """The kernel would not refuse: it would end a process."""
    (kib,) = re.findall(r"MemAvailable: *(\d+)", _MEMINFO.read_text())
    available = min([int(kib) * 1024, *_group_limits()]) / 2**30
    if (needed := devices * min(2 * gib_for_each, _limit(gib_for_each))) > available:
        raise InputError(
            f"kv_offloading_size needs up to {needed:.1f} GiB of this host's memory, with what XLA's pool wastes, "
            f"and {available:.1f} GiB are available"
        )


def _group_limits() -> Iterator[int]:
    """A container's or a job's limit can be set on this process's control group, or on any above it."""
    groups = _OWN_GROUPS.read_text() if _OWN_GROUPS.exists() else ""
    for controller, group in re.findall(r"^\d+:(memory|):/(.*)", groups, re.MULTILINE):
        for folder in (Path(group), *Path(group).parents):
            file = _GROUPS / controller / folder / _LIMIT_FILES[controller]
            if file.exists() and (limit := file.read_text().strip()) != "max":
                yield int(limit)


def _limit(gib: float) -> int:
    return max(math.ceil(gib) + _SPARE_GIB, _LEAST_GIB)
