"""Whether two expressions are equal. math-verify decides, in a process that starts when it is first needed."""

import atexit
import contextlib
import functools
import json
import logging
import re
import subprocess
import sys
import threading
from pathlib import Path

from glmjax.errors import InputError

_log = logging.getLogger(__name__)
_CPU_SECONDS = 5.0
_turn = threading.Lock()


def are_equal(expected: str, given: str) -> bool:
    """Both are LaTeX. What cannot be decided within the limits is reported, and is not equal."""
    if expected.replace(" ", "") == given.replace(" ", "") and not re.search(r"\d \d", expected + "," + given):
        return True
    with _turn:
        worker = _worker()
        assert worker.stdin and worker.stdout
        line = ""
        try:
            with contextlib.suppress(BrokenPipeError):
                print(json.dumps([_readable(expected), _readable(given)]), file=worker.stdin, flush=True)
                line = worker.stdout.readline()
        finally:
            if not line:
                _stop(worker)
    if not line or (verdict := json.loads(line)) is None:
        why = (
            "math-verify fails on one of them" if line else f"it is past the limit of {_CPU_SECONDS:g} s, or of memory"
        )
        _log.warning("the answer %.60s counts as wrong, and was not compared with %.60s: %s", given, expected, why)
        return False
    return verdict


def _readable(latex: str) -> str:
    """math-verify misreads `3 1/4`, `2(9)`, `1e-7` and a repeating decimal."""

    def repeating(match: re.Match[str]) -> str:
        whole, fixed, period = match.groups()
        return rf"({whole}.{fixed}+\frac{{{period}}}{{{'9' * len(period)}{'0' * len(fixed)}}})".replace(".+", "+")

    latex = re.sub(r"(?<![\d.^_])(\d+) (\d+)/(\d+)", r"\1\\frac{\2}{\3}", latex)
    latex = re.sub(r"(?<![\w.^])(\d+) ?(?=\([\d +*-]+\))", r"\1\\cdot ", latex)
    latex = re.sub(r"(\d+)\.(\d*)\\(?:overline|bar)\{(\d+)\}", repeating, latex)
    return re.sub(r"(\d\.\d+)e(?=[-+]?\d)", r"\1E", latex).replace("\n", " ")


@functools.cache
def _worker() -> "subprocess.Popen[str]":
    # -P keeps this folder's numbers.py from hiding the standard library's. Ctrl-C does not reach a new session.
    command = [sys.executable, "-P", str(Path(__file__).with_name("math_worker.py")), str(_CPU_SECONDS)]
    worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, start_new_session=True)
    atexit.register(_stop, worker)
    if not (worker.stdout and worker.stdout.readline() == "true\n"):
        _stop(worker)
        raise InputError("math-verify, which grades mathematics, does not work: install it again, and resume the run")
    return worker


def _stop(worker: "subprocess.Popen[str]") -> None:
    _worker.cache_clear()
    atexit.unregister(_stop)
    with contextlib.suppress(BrokenPipeError), worker:
        worker.kill()
