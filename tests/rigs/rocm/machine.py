"""One stand-in machine: the environment that puts a process on it, and the calls that its processes have made."""

import os
from pathlib import Path
from typing import NamedTuple

_ROOT = Path(__file__).parents[3]


class Call(NamedTuple):
    device: int
    kind: str  # "queue": onto a stream; "graph": builds or updates one; "memory": allocates or frees; or "fault"
    function: str
    details: str


def variables(libraries, folder, gib=2):
    """XLA's usual allocator takes host memory, 1/32 of each card. So full-size cards get the plain one."""
    return {
        "LD_LIBRARY_PATH": str(libraries),
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).with_name("site")), str(_ROOT)]),
        "XDG_CACHE_HOME": str(folder),
        "STAND_IN_LOG": str(folder / "calls.log"),
        "STAND_IN_GIB": str(gib),
        "TF_CPP_MIN_LOG_LEVEL": "2",  # XLA warns of each figure that the stand-in does not give
        "XLA_FLAGS": "--xla_gpu_autotune_level=0",  # which would compare results
        "XLA_PYTHON_CLIENT_ALLOCATOR": "default" if gib <= 32 else "platform",
    }


class Log:
    def __init__(self, path):
        self._path, self._read = Path(path), 0

    def new_calls(self):
        """Since the last time that this was asked."""
        with self._path.open("rb") as file:
            file.seek(self._read)
            lines = [line for line in file if line.endswith(b"\n")]
        self._read += sum(map(len, lines))
        return [Call(int(device), *rest) for device, *rest in (line[:-1].decode().split("\t") for line in lines)]


def faults(calls):
    return sorted({f"{call.function}: {call.details}" for call in calls if call.kind == "fault"})
