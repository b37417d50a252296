"""Studies of the whole step, on one TP8 rank with random weights. Tables go to stdout as Markdown.

gains: what each optimisation buys. growth: time and scratch memory as the context grows. start: a warm start.
"""

import argparse
import contextlib
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from unittest import mock

import jax

from benchmarks import workers
from benchmarks.jobs import CONTEXT, one_rank, require_gpu
from benchmarks.report import figure, markdown_table
from benchmarks.workers import Failure
from glmjax.engine.batching import run_requests
from glmjax.engine.options import EngineOptions
from glmjax.engine.setup import Setup
from glmjax.loading import synthetic
from glmjax.model import indexer
from glmjax.sampling.params import SamplingParams
from glmjax.tools.bench.step import StepTiming, prepare_steps
from pallas_kernels.attention import attend
from pallas_kernels.backend import Backend

BATCHES = (1, 16)
CONTEXTS = (8192, 131072, 1048576)
_MOE_OPERATIONS, _MIDDLING_TOKENS = ("group_by_expert", "expert_swiglu", "expert_down"), 256

Patch = Callable[[], contextlib.AbstractContextManager[Any]]


@dataclass(frozen=True)
class Variant:
    """A model as the options and the patch make it. Patches stand in for flags that no user should need."""

    options: Mapping[str, Any] = field(hash=False)
    patch: Patch = contextlib.nullcontext
    context: int = CONTEXT
    batches: tuple[int, ...] = BATCHES

    def __call__(self) -> Callable[[], list[StepTiming]]:
        with self.patch():
            setup = one_rank(**self.options)
            require_gpu()
            measure = prepare_steps(setup, self.context, self.batches)
        return lambda: measure()[1]


def an_indexer_in_every_layer() -> contextlib.AbstractContextManager[Any]:
    shapes = {
        name: replace(config, layers=tuple(replace(each, indexer=each.indexer and "own") for each in config.layers))
        for name, config in synthetic.SHAPES.items()
    }
    return mock.patch.dict(synthetic.SHAPES, shapes)


def indexer_by_xla() -> contextlib.AbstractContextManager[Any]:
    return mock.patch.object(indexer, "prepare_index", _by_xla(indexer.prepare_index))


def cache_write_by_xla() -> contextlib.AbstractContextManager[Any]:
    return mock.patch.object(attend, "prepare_mla", _by_xla(attend.prepare_mla))


def gathering_in_prompts() -> contextlib.AbstractContextManager[Any]:
    return mock.patch.object(attend, "choose_dense_prompts", lambda *_: None)


def one_set_of_moe_tiles() -> contextlib.AbstractContextManager[Any]:
    choose = Backend.tiles

    def middling(backend: Backend, operation: str, **shape: int) -> Any:
        return choose(
            backend, operation, **shape | ({"tokens": _MIDDLING_TOKENS} if operation in _MOE_OPERATIONS else {})
        )

    return mock.patch.object(Backend, "tiles", middling)


def _by_xla(operation: Callable[..., Any]) -> Callable[..., Any]:
    return lambda backend, *arguments: operation(backend.reference, *arguments)


_GLM, _FLASH = {"shape": "glm-5.3"}, {"shape": "glm-5.3-flash"}
_BY_HEAD = _GLM | {"sharding": "tp8-heads"}
# With the optimisation, and without.
GAINS = {
    "Index Share": (Variant(_GLM), Variant(_GLM, an_indexer_in_every_layer)),
    "Fused indexer": (Variant(_GLM), Variant(_GLM, indexer_by_xla)),
    "Fused MLA query and cache write": (Variant(_GLM), Variant(_GLM, cache_write_by_xla)),
    "Prompts split by token": (Variant(_GLM), Variant(_BY_HEAD)),
    "Dense attention in short prompts, by head": (Variant(_BY_HEAD), Variant(_BY_HEAD, gathering_in_prompts)),
    "Fused shared expert": (Variant(_GLM), Variant(_GLM | {"fuse_shared_expert": "off"})),
    "MoE tiles for each token count": (Variant(_GLM), Variant(_GLM, one_set_of_moe_tiles)),
    "PTPC, in Flash": (Variant(_FLASH | {"kda_ptpc": "qkv_proj,f_a_proj,g_a_proj,o_proj"}), Variant(_FLASH)),
}
# No single card holds all of GLM-5.3's layers beside a million tokens.
GROWTH = {
    (name, context): Variant(options, context=context, batches=(1,))
    for name, options in (("GLM-5.3, 18 layers", _GLM | {"layers": 18}), ("Flash", _FLASH))
    for context in CONTEXTS
}


# Each study yields a line for each failure, and then its table.
def gains() -> Iterator[str]:
    found = _measure_all([variant for pair in GAINS.values() for variant in pair])
    rows = []
    for name, pair in GAINS.items():
        on, off = (found[variant] for variant in pair)
        if isinstance(on, Failure) or isinstance(off, Failure):
            yield from (f"- {name}: {each.reason}" for each in (on, off) if isinstance(each, Failure))
            continue
        for a, b in zip(on, off, strict=True):
            rows.append(
                [name, a.name, figure(a.seconds * 1e3), figure(b.seconds * 1e3), f"{a.seconds / b.seconds - 1:+.1%}"]
            )
    yield markdown_table(("Optimisation", "Step", "On, ms", "Off, ms", "Change in time"), rows)


def growth() -> Iterator[str]:
    found, rows = _measure_all(list(GROWTH.values())), []
    for (name, context), variant in GROWTH.items():
        if isinstance(steps := found[variant], Failure):
            yield f"- {name} at {context:,}: {steps.reason}"
            continue
        figures = [figure(value) for step in steps for value in (step.seconds * 1e3, step.scratch_bytes / 1e6)]
        rows.append([name, f"{context:,}", *figures])
    yield markdown_table(("Model", "Context", "Last chunk, ms", "Scratch, MB", "Decode, ms", "Scratch, MB"), rows)


def start() -> Iterator[str]:
    """Each model starts twice, and the first start fills the compilation caches."""
    rows = []
    for shape in ("glm-5.3", "glm-5.3-flash"):
        for _ in range(2):
            script = f"from benchmarks.studies import first_token; print(first_token({shape!r}, {time.time()}))"
            child = subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True)
        if child.returncode:
            yield f"- {shape} did not start"
        else:
            rows.append([shape, figure(float(child.stdout.split()[-1]))])
    yield markdown_table(("Model", "From launch to the first token, without the weights, s"), rows)


def first_token(shape: str, launched: float) -> float:
    setup, weights_seconds = Setup(EngineOptions(shape=shape)), []
    require_gpu()
    load_model = setup.load_model

    def timed_load() -> Any:
        before = time.time()
        model = jax.block_until_ready(load_model())
        weights_seconds.append(time.time() - before)
        return model

    with mock.patch.object(setup, "load_model", timed_load):
        next(run_requests(setup.start(), [(range(100), SamplingParams(max_tokens=1))]))
    return time.time() - launched - sum(weights_seconds)


def _measure_all(variants: Sequence[Variant]) -> dict[Variant, list[StepTiming] | Failure]:
    return dict(workers.take_turns(list(dict.fromkeys(variants))))


def main(arguments: Sequence[str]) -> int:
    studies = {study.__name__: study for study in (gains, growth, start)}
    parser = argparse.ArgumentParser("python -m benchmarks.studies", description=__doc__)
    parser.add_argument("study", choices=studies)
    *failures, table = studies[parser.parse_args(arguments).study]()
    print(table, *failures, sep="\n")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
