"""Serving results for people: a table, a plot, and two results side by side."""

from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

from glmjax.errors import InputError
from glmjax.io.textfiles import writing
from glmjax.tools.bench.results import LOAD, Results

_COLUMNS = {
    "output_throughput": "output tok/s",
    "median_ttft_ms": "TTFT ms",
    "p99_ttft_ms": "p99 TTFT",
    "median_itl_ms": "ITL ms",
    "p99_itl_ms": "p99 ITL",
    "median_step_ms": "step ms",
    "median_tpot_ms": "TPOT ms",
    "median_e2el_ms": "E2E ms",
    "acceptance_length": "accepted",
}
_TURN_COLUMNS = {
    "output_throughput": "output tok/s",
    "total_token_throughput": "total tok/s",
    "user_throughput": "user tok/s",
    "cache_hit_rate": "hit rate",
    "later_cache_hit_rate": "later hits",
    "median_first_ttft_ms": "first TTFT ms",
    "median_later_ttft_ms": "later TTFT ms",
    "p99_later_ttft_ms": "p99 later",
    "median_itl_ms": "ITL ms",
    "median_step_ms": "step ms",
    "acceptance_length": "accepted",
}
_ASSUMED_COLUMNS = {"assumed_tpot_ms": "assumed TPOT*", "assumed_user_throughput": "assumed tok/s*"}
_NARROWEST = 8
# What a plot sets the throughput against: each figure, and its axis.
_PANELS = {"median_e2el_ms": "Median end-to-end latency, ms"}
_TURN_PANELS = {
    "user_throughput": "Tokens a second for each user",
    "median_later_ttft_ms": "Median TTFT of later turns, ms",
}


def table_header(results: Results) -> str:
    return f"{results.title}\n{_aligned(results, 'concurrency', [*_columns(results).values(), 'spread'])}"


def table_row(results: Results, concurrency: int) -> str:
    """Each figure's mean over the repeats, and the spread of the throughput."""
    cells = [_mean(name, results.values(concurrency, name)) for name in _columns(results)]
    return _aligned(results, str(concurrency), [*cells, _spread(results.values(concurrency, "output_throughput"))])


def notes(results: Results) -> Iterator[str]:
    """What a reader must know about the figures that depend on acceptance."""
    if any(run.get("acceptance_length") for run in results.runs):
        source = "random weights means nothing" if results.options.get("shape") else "random prompts says little"
        yield f"Acceptance with {source}, and tok/s, TPOT and E2E depend on it. Go by the time of a step."
    if assumed := results.workload.get("assumed_acceptance_length"):
        yield f"* Not measured: one user's speed if each step yielded {assumed} tokens."


def plot(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure  # slow to import, and comparing does without it

    panels = _TURN_PANELS if results.has_turns else _PANELS
    figure = Figure(figsize=(3 + 4 * len(panels), 4.5), layout="constrained")
    for axes, (name, label) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        levels = [level for level in sorted(results.concurrency) if results.values(level, name)]
        xs, ys = ([fmean(results.values(level, each)) for level in levels] for each in (name, "output_throughput"))
        axes.plot(xs, ys, marker="o")
        for level, point in zip(levels, zip(xs, ys, strict=True), strict=True):
            axes.annotate(str(level), point, xytext=(6, -12), textcoords="offset points")
        axes.set(xlim=(0, 1.1 * max(xs, default=1)), ylim=(0, 1.1 * max(ys, default=1)))
        axes.set(xlabel=f"{label} (labels give the concurrency)", ylabel="Output tokens a second")
        axes.grid(alpha=0.3)
    caveats = [note for note in notes(results) if not note.startswith("*")]  # no assumed figure is drawn
    figure.suptitle("\n".join([results.title, *caveats]), fontsize=9, wrap=True, parse_math=False)
    with writing(path):
        figure.savefig(path, dpi=150)


def comparison(a: Results, b: Results) -> Iterator[str]:
    for name in LOAD:
        if a.workload[name] != b.workload[name]:
            raise InputError(f"the runs are not comparable: {name} is {a.workload[name]} and {b.workload[name]}")
    if not (levels := [level for level in a.concurrency if level in b.concurrency]):
        raise InputError(f"the runs have no concurrency in common: {a.concurrency} and {b.concurrency}")

    yield from (f"A: {a.title}", f"B: {b.title}")
    settings_a, settings_b = (each.versions | each.options | each.workload for each in (a, b))
    for name, value in settings_a.items():
        if settings_b.get(name, value) != value:
            yield f"{name}: {value} in A, {settings_b[name]} in B"
    for label, each in (("A", a), ("B", b)):
        if failed := sum(run.get("failed") or 0 for run in each.runs):
            yield f"failed requests in {label}: {failed}"
        yield from (f"{label}: {note}" for note in notes(each))
    for level in levels:
        yield f"\n{f'concurrency {level}':16}{'A':>12}{'B':>12}{'change':>10}{'spread A':>10}{'spread B':>10}"
        for name, label in (_columns(a) | _columns(b)).items():
            if any(values := (a.values(level, name), b.values(level, name))):
                yield f"{label:16}{_compared(name, *values)}".rstrip()


def _columns(results: Results) -> dict[str, str]:
    assumed = _ASSUMED_COLUMNS if results.workload.get("assumed_acceptance_length") else {}
    return (_TURN_COLUMNS if results.has_turns else _COLUMNS) | assumed


def _aligned(results: Results, first: str, cells: list[str]) -> str:
    widths = [max(len(label), _NARROWEST) for label in (*_columns(results).values(), "spread")]
    return "  ".join([f"{first:>11}", *(cell.rjust(width) for cell, width in zip(cells, widths, strict=True))])


def _mean(name: str, values: list[float]) -> str:
    return format(fmean(values), ".1%" if name.endswith("hit_rate") else ".2f") if values else "-"


def _compared(name: str, a: list[float], b: list[float]) -> str:
    means = "".join(f"{_mean(name, values):>12}" for values in (a, b))
    if not (a and b):
        return means
    change = f"{fmean(b) / fmean(a) - 1:+.1%}" if fmean(a) else "-"
    noise = max(max(a) - min(a), max(b) - min(b))
    verdict = "within the spread" if max(len(a), len(b)) > 1 and abs(fmean(b) - fmean(a)) <= noise else ""
    return f"{means}{change:>10}{_spread(a):>10}{_spread(b):>10}  {verdict}"


def _spread(values: list[float]) -> str:
    """From the lowest repeat to the highest, as a share of their mean."""
    return f"{(max(values) - min(values)) / fmean(values):.1%}" if len(values) > 1 and fmean(values) else "-"
