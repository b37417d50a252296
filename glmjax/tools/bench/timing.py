"""Two clocks: the host's, for whole steps, and the GPU's own, for kernels."""

import functools
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp

_COPY_BYTES = 2**30
_FEWEST_CALLS = 4  # in a batch: the GPU idles while its first call is launched
_LABEL = "timed:"


class Profile(NamedTuple):
    """One call's work on the GPU, by kernel."""

    seconds: Counter[str]
    launches: Counter[str]


def wall_seconds(run: Callable[[], object], budget: float = 0.5) -> float:
    """The median time of a call, from three batches of calls that are queued back to back, as an engine would.

    A call that outlasts the budget is timed once.
    """

    def batch(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            result = run()
        jax.block_until_ready(result)
        return (time.perf_counter() - start) / calls

    batch(1)  # loads the program
    once = batch(1)
    calls = max(int(budget / 3 / once), _FEWEST_CALLS)
    return once if once > budget else statistics.median(batch(calls) for _ in range(3))


def copy_bandwidth() -> float:
    """Bytes read and written in a second, by a kernel that does nothing else."""
    increment = jax.jit(lambda values: values + 1, donate_argnums=0)
    held = [jnp.zeros(_COPY_BYTES // 4, jnp.int32)]

    def run() -> jax.Array:
        held[0] = increment(held[0])
        return held[0]

    return 2 * _COPY_BYTES / wall_seconds(run, budget=0.2)


def kernel_seconds(runs: Mapping[str, Callable[[], object]], repeats: int = 5) -> dict[str, Counter[str]]:
    return {name: profile.seconds for name, profile in kernel_profiles(runs, repeats).items()}


def kernel_profiles(runs: Mapping[str, Callable[[], object]], repeats: int) -> dict[str, Profile]:
    """For each run, its median call, with the kernels of whichever library. Each call starts with a cold L2 cache.

    A run must have been called before, and either returns JAX arrays or waits for the GPU itself.
    """
    # By reading: lines that were written would be flushed at the next kernel's expense.
    evict = functools.partial(jax.jit(jnp.sum), jnp.ones(2**26, jnp.int32))
    evict()
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        jax.profiler.start_trace(folder, profiler_options=options)
        for _ in range(repeats):
            for name, run in runs.items():
                evict().block_until_ready()
                time.sleep(0.001)  # the two clocks agree only roughly
                with jax.profiler.TraceAnnotation(_LABEL + name):
                    time.sleep(0.001)
                    jax.block_until_ready(run())
                    time.sleep(0.001)
                time.sleep(0.001)
        jax.profiler.stop_trace()
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))

    spans, kernels = [], []
    for plane in profile.planes:
        for line in plane.lines:
            if plane.name.startswith("/device:GPU") and line.name.startswith("Stream"):
                kernels += [(event.start_ns, event.name, event.duration_ns) for event in line.events]
            elif plane.name.startswith("/host"):
                spans += [(e.name, e.start_ns, e.end_ns) for e in line.events if e.name.startswith(_LABEL)]
    samples: dict[str, list[Profile]] = {name: [] for name in runs}
    for label, start, end in spans:
        sample = Profile(Counter(), Counter())
        for at, kernel, duration in kernels:
            if start <= at < end:
                sample.seconds[kernel] += duration * 1e-9
                sample.launches[kernel] += 1
        samples[label.removeprefix(_LABEL)].append(sample)
    return {name: sorted(each, key=lambda one: one.seconds.total())[len(each) // 2] for name, each in samples.items()}
