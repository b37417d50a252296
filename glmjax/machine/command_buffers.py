"""Whether programs may use command buffers (HIP graphs) on ROCm.

Replaying a loop's body as a graph has crashed on gfx950, and the layers are a loop. So they are probed once for each
set of versions, and the verdict is kept.
"""

import functools
import hashlib
import json
import logging
import os
from pathlib import Path
from typing import Any, NamedTuple

import jax
from packaging.version import Version

from glmjax.errors import InputError
from glmjax.io.textfiles import read_json_object, replace_text
from glmjax.machine import installation, probing
from glmjax.model.parts.runtime import Runtime

_log = logging.getLogger(__name__)
FLAG = "xla_gpu_enable_command_buffer"
SECONDS = 600  # for one run of the probe
_RECORD_FORMAT_VERSION = 2

forced: bool | None = None  # set in a probe's own process


class Setting(NamedTuple):
    """What a verdict holds for, besides the versions."""

    architecture: str
    kernels: str
    devices: int

    @classmethod
    def of(cls, runtime: Runtime, devices: int) -> "Setting":
        splittable = max(count for count in (1, 2, 4, 8) if count <= devices)  # for the demo's heads
        return cls(runtime.backend.architecture.name, runtime.backend.kernels, splittable)


class Verdict(NamedTuple):
    passed: bool
    account: str


def are_on(runtime: Runtime) -> bool:
    """Whether they are left to XLA. The first call for new versions runs the probe."""
    if forced is not None:
        return forced
    if runtime.backend.architecture.vendor != "amd" or jax.default_backend() != "gpu":
        return True
    return _settle(Setting.of(runtime, len(runtime.layout.mesh.local_devices)))


def probe(setting: Setting) -> Verdict:
    """Asks the demo model questions with known answers, and keeps the verdict unless something else is at fault."""
    if (failure := _decoding_fails(setting, on=True)) is None:
        verdict = Verdict(True, "the demo model gives the right answers with them")
    elif (even_without := _decoding_fails(setting, on=False)) is None:
        verdict = Verdict(False, f"with them, the demo model {failure}")
    else:
        remember(setting, None)
        return Verdict(False, f"even without them, the demo model {even_without}")
    remember(setting, verdict)
    return verdict


def remember(setting: Setting, verdict: Verdict | None) -> None:
    path, subject = _record_of(setting)
    try:
        if verdict:
            replace_text(path, json.dumps(subject | verdict._asdict()))
        else:
            path.unlink(missing_ok=True)
    except (InputError, OSError) as error:
        _log.warning("every start will probe command buffers until XDG_CACHE_HOME can be written: %s", error)


@functools.cache
def _settle(setting: Setting) -> bool:
    if FLAG in os.environ.get("XLA_FLAGS", ""):
        _log.info("command buffers follow XLA_FLAGS")
        return True
    if (verdict := _recall(setting)) is None:
        _log.info("probing command buffers with the demo model, once for these versions")
        verdict = probe(setting)
    if not verdict.passed:
        _log.warning("command buffers are off, which slows decoding; run `glmjax doctor`: %s", verdict.account)
        return False
    _log.info("command buffers are on: %s", verdict.account)
    if setting.devices > 1 and Version(jax.__version__) < Version("0.12"):
        _log.warning(
            "JAX %s leaves every all-reduce outside the command buffers, so a TP8 decode step of GLM-5.3 takes about "
            "1,300 HIP calls for each GPU, against 80 with JAX 0.12.0: upgrade, if this ROCm can load its plugin",
            jax.__version__,
        )
    return True


def _decoding_fails(setting: Setting, *, on: bool) -> str | None:
    wrong: list[str] = []
    arguments = {"kernels": setting.kernels, "devices": setting.devices, "command_buffers": on}
    failure = probing.run("decode", arguments, wrong.append, SECONDS, **probing.SMALL)
    return failure or next(iter(wrong), None)


def _recall(setting: Setting) -> Verdict | None:
    try:
        record = read_json_object(_record_of(setting)[0])
        return Verdict(record["passed"], record["account"])
    except (InputError, KeyError):
        return None


def _record_of(setting: Setting) -> tuple[Path, dict[str, Any]]:
    """Named after its subject, so that machines and environments can share a home folder."""
    subject = {"format_version": _RECORD_FORMAT_VERSION, **setting._asdict(), **installation.versions()}
    name = hashlib.sha256(json.dumps(subject).encode()).hexdigest()[:16]
    return installation.cache_folder() / "command-buffers" / f"{name}.json", subject
