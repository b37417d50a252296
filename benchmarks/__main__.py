"""Times each kernel and the whole step beside its peer, its XLA reference and what the GPU can do at best.

Every result is checked before it is timed. Tables go to stdout as Markdown. The exit status is 1 if something of ours
could not be measured, and 0 otherwise, whether or not the floors are met.
"""

import argparse
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks import chart, jobs, report, table, workers
from benchmarks.workers import Failure
from glmjax.io.textfiles import json_line, replace_text


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(table.PARTS)}; by default, all")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here, as they come")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="also draw the results, as .png or .svg")
    options = parser.parse_args(arguments)
    if unknown := [part for part in options.parts if part not in table.PARTS]:
        parser.error(f"there is no part {unknown[0]}; the choices are {', '.join(table.PARTS)}")
    for flag, path in (("--json", options.json), ("--chart", options.chart)):
        if path and (path.is_dir() or not path.parent.is_dir()):
            parser.error(f"{flag} must name a file in a folder that exists, not {path}")
    if options.chart and options.chart.suffix not in (".png", ".svg"):
        parser.error(f"--chart must end in .png or .svg, not {options.chart}")

    parts, started = options.parts or table.PARTS, time.monotonic()
    ((_, machine),) = workers.take_turns([jobs.machine])
    if isinstance(machine, Failure):
        parser.exit(2, f"{machine.reason}\n")
    results: report.Results = {}
    for job, outcome in workers.take_turns([job for job in table.jobs_of(parts) if job.can_run()]):
        results[job] = dict.fromkeys(job.names, outcome) if isinstance(outcome, Failure) else outcome
        for name, timing in results[job].items():
            found = timing.reason if isinstance(timing, Failure) else f"{timing.seconds * 1e6:,.1f} us"
            print(f"[{time.monotonic() - started:3.0f} s] {job.who}, {name}: {found}", file=sys.stderr)
        if options.json:
            replace_text(options.json, json_line(report.summarize(machine, parts, results), indent=1))

    summary = report.summarize(machine, parts, results)
    print(report.markdown(summary))
    if options.chart:
        chart.draw(summary, options.chart)
    ours = [timing for job, timings in results.items() if job.who == jobs.OURS for timing in timings.values()]
    return int(any(isinstance(timing, Failure) for timing in ours))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
