"""Serving results for people: a table, a plot, and two results side by side."""

from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

from glmjax.errors import InputError
from glmjax.io.textfiles import writing
from glmjax.tools.bench.results import Results

_COLUMNS = {
    "output_throughput": "output tok/s",
    "median_ttft_ms": "TTFT ms",
    "p99_ttft_ms": "p99 TTFT",
    "median_itl_ms": "ITL ms",
    "p99_itl_ms": "p99 ITL",
    "median_tpot_ms": "TPOT ms",
    "median_e2el_ms": "E2E ms",
    "acceptance_length": "accepted",
}


def table_header(results: Results) -> str:
    return f"{results.title}\nconcurrency" + "".join(f"{name:>13}" for name in (*_COLUMNS.values(), "spread"))


def table_row(results: Results, concurrency: int) -> str:
    """Each figure's mean over the repeats, and the spread of the throughput."""
    cells = [f"{fmean(values):.2f}" if (values := results.values(concurrency, name)) else "-" for name in _COLUMNS]
    cells.append(_spread(results.values(concurrency, "output_throughput")))
    return f"{concurrency:>11}" + "".join(f"{cell:>13}" for cell in cells)


def plot(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure  # slow to import, and comparing does without it

    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes, levels = figure.subplots(), sorted(results.concurrency)
    latencies = [fmean(results.values(level, "median_e2el_ms")) / 1e3 for level in levels]
    throughputs = [fmean(results.values(level, "output_throughput")) for level in levels]
    axes.plot(latencies, throughputs, marker="o")
    for level, point in zip(levels, zip(latencies, throughputs, strict=True), strict=True):
        axes.annotate(str(level), point, xytext=(6, -12), textcoords="offset points")
    axes.set(xlim=(0, 1.1 * max(latencies)), ylim=(0, 1.1 * max(throughputs)))
    axes.set(xlabel="Median end-to-end latency, s (labels give the concurrency)", ylabel="Output tokens a second")
    axes.set_title(results.title, fontsize=9, wrap=True, parse_math=False)
    axes.grid(alpha=0.3)
    with writing(path):
        figure.savefig(path, dpi=150)


def comparison(a: Results, b: Results) -> Iterator[str]:
    for name in ("input_len", "output_len"):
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
    for level in levels:
        yield f"\n{f'concurrency {level}':16}{'A':>12}{'B':>12}{'change':>10}{'spread A':>10}{'spread B':>10}"
        for name, label in _COLUMNS.items():
            if any(values := (a.values(level, name), b.values(level, name))):
                yield f"{label:16}{_compared(*values)}".rstrip()


def _compared(a: list[float], b: list[float]) -> str:
    means = "".join(f"{fmean(values):12.2f}" if values else f"{'-':>12}" for values in (a, b))
    if not (a and b):
        return means
    change = f"{fmean(b) / fmean(a) - 1:+.1%}" if fmean(a) else "-"
    noise = max(max(a) - min(a), max(b) - min(b))
    verdict = "within the spread" if max(len(a), len(b)) > 1 and abs(fmean(b) - fmean(a)) <= noise else ""
    return f"{means}{change:>10}{_spread(a):>10}{_spread(b):>10}  {verdict}"


def _spread(values: list[float]) -> str:
    """From the lowest repeat to the highest, as a share of their mean."""
    return f"{(max(values) - min(values)) / fmean(values):.1%}" if len(values) > 1 and fmean(values) else "-"
