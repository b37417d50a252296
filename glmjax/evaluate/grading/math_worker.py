"""A process that compares expressions with math-verify: a JSON pair on each line in, a verdict on each line out.

math-verify's own time limit is an alarm signal. That works on the main thread alone, waits for any C call to return
(`1E999999999` takes minutes), and bounds no memory. Here the kernel ends the process instead. It counts CPU time, so a
busy machine gives the same grades as an idle one.
"""

import json
import logging
import resource
import signal
import sys
from typing import Any

import math_verify  # type: ignore[import-untyped]

_MOST_BYTES = 2 << 30
_RELATIVE_TOLERANCE = 1e-4
_LATEX = math_verify.LatexExtractionConfig(
    boxed_match_priority=-1,
    # Its units include `t`, `m` and `ab`, by which 2t would equal 2ab.
    normalization_config=math_verify.LatexNormalizationConfig(malformed_operators=True, nits=True, boxed="none"),
)


def _equal(expected: str, given: str) -> bool | None:
    """None if the expected answer cannot be read."""
    first, second = _parsed(expected), _parsed(given)
    if not first:
        return None
    if not math_verify.verify(first, second, timeout_seconds=None, raise_on_error=True):
        return False
    values = [each[0] for each in (first, second) if getattr(each[0], "is_number", False)]
    if len(values) < 2 or "%" in expected + given:
        return True
    # Its tolerance is absolute, by which all tiny numbers are equal.
    a, b = (value.doit().evalf(30) for value in values)
    return bool(a == b or abs(a - b) <= _RELATIVE_TOLERANCE * abs(a))


def _parsed(latex: str) -> list[Any]:
    return math_verify.parse(f"$${latex}$$", [_LATEX], "no_fallback", "first_match", parsing_timeout=0)


def main(cpu_seconds: float) -> None:
    logging.disable()  # it warns that its own time limit is off
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    inherited, hard = resource.getrlimit(resource.RLIMIT_AS)
    if inherited == resource.RLIM_INFINITY or inherited > _MOST_BYTES:
        resource.setrlimit(resource.RLIMIT_AS, (_MOST_BYTES, hard))
    print(json.dumps(_equal(r"\frac{2}{4}", "0.5")), flush=True)  # shows that it works, and warms the parser up
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        try:
            verdict = _equal(*json.loads(line))
        except Exception:  # SymPy raises errors of any kind on what makes no sense
            verdict = None
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(verdict), flush=True)


if __name__ == "__main__":
    main(float(sys.argv[1]))
