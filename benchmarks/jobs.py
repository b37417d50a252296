"""What one process measures: some kernels, a peer's version of them, a model's or an engine's steps, or the machine."""

import functools
import os
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from importlib import metadata
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from benchmarks.engine_steps import DecodingEngine, sizes_for
from benchmarks.peers import Peer
from benchmarks.workers import Failure, attempt
from benchmarks.workloads import Run, Workload, noise
from glmjax.engine.options import EngineOptions
from glmjax.engine.setup import Setup
from glmjax.errors import InputError
from glmjax.loading.checkpoints import declare_one_rank
from glmjax.loading.options import ModelOptions
from glmjax.machine import compiling
from glmjax.model.decoder import Decoder
from glmjax.tools.bench.step import Measured, prepare_steps
from glmjax.tools.bench.timing import copy_bandwidth, kernel_seconds
from pallas_kernels.backend import Backend

OURS = "ours"
CONTEXT = 8192
TURN_CONTEXT, TURN_TOKENS = 94208, 2048
PRODUCT_SIZE = 8192
# Relative errors in norm. A peer rounds at other points, and is checked only to show that it does the same work.
TOLERANCE, PEER_TOLERANCE = 2e-2, 5e-2


@dataclass(frozen=True)
class Timing:
    seconds: float
    kernels: Mapping[str, float]  # the seconds in each
    xla_seconds: float | None = None
    flops: float = 0
    least_bytes: float = 0
    experts_touched: float | None = None


Timings = dict[str, Timing | Failure]


@dataclass(frozen=True)
class Case:
    name: str
    build: Callable[..., Workload]
    sizes: Mapping[str, Any] = field(hash=False)


@dataclass(frozen=True)
class Kernels:
    """Ours and their references; or with a `peer`, that alone."""

    cases: tuple[Case, ...]
    peer: Peer | None = None
    tune_xla: bool = True  # XLA takes seconds to tune each product

    @property
    def who(self) -> str:
        return self.peer.name if self.peer else OURS

    @property
    def names(self) -> list[str]:
        return [case.name for case in self.cases]

    def can_run(self) -> bool:
        return self.peer is None or self.peer.is_installed()

    def __call__(self) -> Callable[[], Timings]:
        os.environ["XLA_PYTHON_CLIENT_ALLOCATOR"] = "platform"  # holds only what is in use, since the GPU is shared
        require_gpu()
        prepare = functools.partial(attempt, self._prepare, _backend())
        with ThreadPoolExecutor(1 if self.peer else None) as compilers:  # the peers' compilers are not thread-safe
            return functools.partial(_time, dict(zip(self.names, compilers.map(prepare, self.cases), strict=True)))

    def _prepare(self, backend: Backend, case: Case) -> tuple[Workload, Run, Run | None]:
        workload = case.build(backend, **case.sizes)
        reference = workload.program(backend.reference, None if self.tune_xla else compiling.VENDOR_PRODUCTS)
        if self.peer:
            run, result = self.peer.start(workload)
            _check(result, jax.tree.leaves(reference())[0], workload.written, PEER_TOLERANCE)
            return workload, run, None
        run = workload.program(backend)
        _check(run(), reference(), workload.written, TOLERANCE)
        return workload, run, reference


@dataclass(frozen=True)
class Steps:
    """One TP8 rank of a model, at full depth: a prompt's last chunk, and decoding at one batch size."""

    shape: str
    batch: int
    cache: str = "bfloat16"
    turn: bool = False  # an agent's short turn on a long prefix, in place of a whole prompt
    who: ClassVar[str] = OURS

    @property
    def names(self) -> list[str]:
        model = f"{self.shape}, {self.cache} cache" + f", {TURN_CONTEXT:,} tokens" * self.turn
        return [
            f"{model}, {step}" for step in (f"last {TURN_TOKENS:,}" if self.turn else "prefill", f"batch {self.batch}")
        ]

    def can_run(self) -> bool:
        return True

    def __call__(self) -> Callable[[], Timings]:
        context, chunk = (TURN_CONTEXT, TURN_TOKENS) if self.turn else (CONTEXT, None)
        setup = one_rank(shape=self.shape, kv_cache_dtype=self.cache, max_num_batched_tokens=chunk)
        return functools.partial(self._timings, prepare_steps(setup, context, [self.batch], profile=True))

    def _timings(self, measure: Callable[[], Measured]) -> Timings:
        bandwidth, steps = measure()
        return {
            name: Timing(
                step.seconds,
                dict(step.profile.seconds.most_common() if step.profile else ()),
                least_bytes=float(step.floor_seconds * bandwidth),
                experts_touched=step.experts_touched,
            )
            for name, step in zip(self.names, steps, strict=True)
        }


class Drafting(NamedTuple):
    drafts: int
    sequences: int
    constrained: bool = False


@dataclass(frozen=True)
class EngineSteps:
    """One TP8 rank of GLM-5.3, at full depth. Each case has an engine of its own, and all share one load of weights."""

    cases: tuple[Drafting, ...]
    who: ClassVar[str] = OURS

    @property
    def batch(self) -> int:
        return max(case.sequences for case in self.cases)

    @property
    def names(self) -> list[str]:
        return [
            f"glm-5.3, engine step, {drafts} drafts, batch {sequences}" + ", constrained" * constrained
            for drafts, sequences, constrained in self.cases
        ]

    def can_run(self) -> bool:
        return True

    def __call__(self) -> Callable[[], Timings]:
        engines = [
            DecodingEngine(one_rank(shape="glm-5.3", **sizes_for(CONTEXT, drafts, sequences)), constrained=constrained)
            for drafts, sequences, constrained in self.cases
        ]
        compiling.cache_programs_on_disk()
        with ThreadPoolExecutor() as compilers:
            for program in [compilers.submit(engine.compile, *each) for engine in engines for each in engine.programs]:
                program.result()
        return functools.partial(_time_engines, dict(zip(self.names, engines, strict=True)))


Job = Kernels | Steps | EngineSteps


def machine() -> Callable[[], dict[str, Any]]:
    """The job that names the card and the versions, and measures the ceilings."""
    require_gpu()
    backend = _backend()

    def product(dtype: Any) -> Run:
        multiply = jax.jit(
            lambda a, b: jnp.einsum("ti,oi->to", a, b, preferred_element_type=jnp.bfloat16),
            compiler_options=compiling.VENDOR_PRODUCTS,
        )
        run = functools.partial(multiply, *(noise((PRODUCT_SIZE, PRODUCT_SIZE), dtype, seed) for seed in range(2)))
        jax.block_until_ready(run())
        return run

    def measure() -> dict[str, Any]:
        ceilings: dict[str, float | None] = {"copy_bytes_per_second": copy_bandwidth()}
        products = {"bf16_flops": attempt(product, backend.dtype), "fp8_flops": attempt(product, backend.fp8)}
        times = kernel_seconds({name: run for name, run in products.items() if not isinstance(run, Failure)})
        ceilings |= {name: 2 * PRODUCT_SIZE**3 / times[name].total() if times.get(name) else None for name in products}
        installed = {package.name: package.version for package in metadata.distributions()}
        versions = {
            name: installed[name] for name in ("glmjax", "jax", "jaxlib", "triton", "torch") if name in installed
        }
        return {"card": jax.devices()[0].device_kind, "versions": versions, "ceilings": ceilings}

    return measure


def one_rank(**options: Any) -> Setup:
    """It may take nearly all the memory, but not before its turn."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    return Setup(EngineOptions(**options, gpu_memory_utilization=0.97))


def require_gpu() -> None:
    if jax.default_backend() != "gpu":
        raise InputError("the benchmarks need a GPU, and JAX sees none")


def _backend() -> Backend:
    """As a model gets it: what an MXFP4 weight meets depends on the GPU."""
    return declare_one_rank(ModelOptions(shape="glm-5.3-mxfp4", layers=1, kernels="triton")).runtime.backend


def _check(actual: Any, expected: Any, written: jax.Array | None, tolerance: float) -> None:
    for number, error in enumerate(jax.device_get(jax.tree.leaves(_errors(actual, expected, written)))):
        if not error < tolerance:
            raise ArithmeticError(f"result {number} differs from the reference by {error:.3g}")


@jax.jit
def _errors(actual: Any, expected: Any, written: jax.Array | None) -> Any:
    """Relative in norm; but any difference between integers counts as 1."""

    def error(actual: jax.Array, expected: jax.Array) -> jax.Array:
        assert actual.shape == expected.shape, (actual.shape, expected.shape)
        if jnp.issubdtype(expected.dtype, jnp.integer):
            return (actual != expected).any().astype(jnp.float32)
        actual, expected = (jnp.where(True if written is None else written, x, 0) for x in (actual, expected))
        actual, expected = actual.astype(jnp.float32), expected.astype(jnp.float32)
        return jnp.sqrt(jnp.square(actual - expected).sum() / jnp.square(expected).sum())

    return jax.tree.map(error, actual, expected)


def _time_engines(engines: Mapping[str, DecodingEngine]) -> Timings:
    def step_seconds(engine: DecodingEngine, model: Decoder) -> float:
        engine.start(model)
        seconds = engine.step_seconds()
        if engine.constrained:  # it goes without a profile, since two large caches do not fit beside the weights
            engine.free_cache()
        return seconds

    model = next(iter(engines.values())).setup.load_model()
    seconds = {name: attempt(step_seconds, engine, model) for name, engine in engines.items()}
    # Last, so that the profiler cannot slow a timed step.
    timed = [name for name, each in seconds.items() if not isinstance(each, Failure)]
    runs = {name: engines[name].step for name in timed if not engines[name].constrained}
    kernels = kernel_seconds(runs, repeats=1) if runs else {}
    return seconds | {name: Timing(seconds[name], dict(kernels.get(name, Counter()).most_common())) for name in timed}


def _time(prepared: Mapping[str, tuple[Workload, Run, Run | None] | Failure]) -> Timings:
    ready = {name: each for name, each in prepared.items() if not isinstance(each, Failure)}
    runs = {name: run for name, (_, run, _) in ready.items()}
    runs |= {f"{name} in XLA": reference for name, (*_, reference) in ready.items() if reference}
    times = kernel_seconds(runs) if runs else {}

    def timing(name: str, each: tuple[Workload, Run, Run | None] | Failure) -> Timing | Failure:
        if isinstance(each, Failure):
            return each
        if not times[name]:
            return Failure("the profiler saw no kernel")
        xla_seconds = times[f"{name} in XLA"].total() if each[2] else None
        return Timing(times[name].total(), dict(times[name]), xla_seconds, each[0].flops, each[0].least_bytes)

    return {name: timing(name, each) for name, each in prepared.items()}
