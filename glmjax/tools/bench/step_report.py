"""The results of `glmjax bench step` as text."""

from collections.abc import Iterator, Sequence

from glmjax.tools.bench.step import StepTiming
from glmjax.tools.bench.timing import Profile

_LISTED_KERNELS = 20


def step_report(timings: Sequence[StepTiming], layers: int) -> Iterator[str]:
    yield f"{'ms':>34}{'xla, ms':>10}{'speed-up':>10}{'floor, ms':>11}{'of floor':>10}{'scratch, MB':>13}{'experts':>9}"
    for row in timings:
        xla = f"{row.xla_seconds * 1e3:10.2f}{row.xla_seconds / row.seconds:9.1f}x" if row.xla_seconds else " " * 20
        floor = f"{row.floor_seconds * 1e3:11.2f}{row.floor_seconds / row.seconds:10.0%}"
        experts = f"{row.experts_touched:9.1f}" if row.experts_touched else ""
        yield f"{row.name:24}{row.seconds * 1e3:10.2f}{xla}{floor}{row.scratch_bytes / 1e6:13.1f}{experts}"
    if exchanges := [(row.name, row.traffic) for row in timings if row.traffic and row.traffic.calls]:
        yield f"\n{'on all devices':24}{'collectives':>12}{'MB sent by each':>18}"
        yield from (f"{name:24}{calls:12}{sent / 1e6:18.1f}" for name, (calls, sent) in exchanges)
    for row in timings:
        if row.profile:
            seconds, launches = row.profile
            yield (
                f"\n{row.name}: {seconds.total() * 1e3:.2f} ms in {launches.total()} launches, "
                f"{launches.total() / layers:.1f} a layer"
            )
            if row.unbuffered_seconds:
                yield f"  with command buffers off, the step takes {row.unbuffered_seconds * 1e3:.2f} ms"
            yield from kernel_lines(row.profile)


def kernel_lines(profile: Profile) -> Iterator[str]:
    seconds, launches = profile
    for kernel, spent in seconds.most_common(_LISTED_KERNELS):
        yield f"  {kernel[:48]:48}{spent * 1e3:10.3f} ms{spent / seconds.total():7.1%}{launches[kernel]:7} x"
