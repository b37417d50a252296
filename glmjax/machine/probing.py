"""Runs one of doctor's probes in a process of its own, since what it tries may crash or hang."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

COMMAND = [sys.executable, "-P", "-m", "glmjax.tools.doctor.probes"]
SMALL = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}  # for a probe that needs little of the GPUs' memory
_MARK = "glmjax-probe "  # libraries print too
_LAST_LINES = 12


def say(finding: Any) -> None:
    """In a probe: hands JSON data to whoever started it."""
    print(f"\n{_MARK}{json.dumps(finding)}", flush=True)


def end_with_parent() -> None:
    """In a probe: one that hangs must not keep the GPUs once whoever started it is killed, which closes its input."""

    def wait() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(1)

    threading.Thread(target=wait, daemon=True).start()


def run(
    probe: str, arguments: Mapping[str, Any], hear: Callable[[Any], None], seconds: float, **variables: str
) -> str | None:
    """Calls `hear` with each finding as it comes. Returns how the probe failed, or None if it ran to its end."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | variables
    command = [*COMMAND, probe, json.dumps(arguments, default=os.fspath)]
    with (
        tempfile.TemporaryFile("w+", errors="replace") as errors,
        subprocess.Popen(
            command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors, errors="replace"
        ) as child,
    ):
        deadline, limit = time.monotonic() + seconds, threading.Timer(seconds, child.kill)
        limit.start()
        try:
            for line in child.stdout or ():
                if line.startswith(_MARK):
                    hear(json.loads(line.removeprefix(_MARK)))
            code, timed_out = child.wait(), time.monotonic() >= deadline
        finally:
            limit.cancel()
            child.kill()
        if code == 0:
            return None
        end = "failed" if code > 0 else f"crashed ({signal.strsignal(-code)})"
        errors.seek(0)
        last_words = errors.read().strip().splitlines()[-_LAST_LINES:]
        return "\n  | ".join([f"did not end in {seconds:g} s" if timed_out else end, *last_words])
