"""`glmjax bench step`: the bare step (model, head, argmax) beside the XLA reference and the bandwidth floor."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Int32

from glmjax.engine.setup import Setup
from glmjax.engine.sizing import bytes_per_page, bytes_per_state, page_parts, scratch_bytes
from glmjax.errors import InputError
from glmjax.io.progress import item_progress
from glmjax.loading import platform
from glmjax.loading.checkpoints import survey
from glmjax.machine import compiling
from glmjax.model.decoder import Decoder
from glmjax.model.moe import MixtureOfExperts
from glmjax.model.parts.batch import Batch
from glmjax.model.parts.cache import Cache
from glmjax.model.parts.copies import copied_weights
from glmjax.model.parts.step import Observer, branches_taken
from glmjax.parallel.sharding import Sharding
from glmjax.parallel.traffic import Traffic
from glmjax.tools.bench.inputs import random_batch, with_random_pages
from glmjax.tools.bench.timing import Profile, copy_bandwidth, kernel_profiles, wall_seconds
from pallas_kernels.arrays.paging import PAGE_SIZE


@dataclass(frozen=True)
class StepTiming:
    name: str
    seconds: float
    xla_seconds: float | None
    unbuffered_seconds: float | None  # with command buffers off
    floor_seconds: float  # the bytes that the step must read, at the measured bandwidth
    scratch_bytes: int
    experts_touched: float | None  # in an MoE layer, on average: if routing collapsed, the time would flatter
    profile: Profile | None
    traffic: Traffic | None = None  # of the same step on all the sharding's devices


Measured = tuple[float, list[StepTiming]]  # the copy bandwidth, and each step's timing


def prepare_steps(
    setup: Setup,
    context: int,
    batch_sizes: Sequence[int],
    *,
    compare: bool = False,
    profile: bool = False,
    unbuffered: bool = False,
) -> Callable[[], Measured]:
    """Compiles a prompt's last chunk, and decoding at each batch size. The result loads the model and times them."""
    pages, chunk = math.ceil(context / PAGE_SIZE) * max(batch_sizes), min(context, setup.sizes.token_budget)
    compare = compare and setup.declared.runtime.backend.kernels != "xla"
    _check_room(setup, context, chunk, batch_sizes, pages, compare)
    if setup.declared.ranks > 1:
        raise InputError("bench step times one rank's sequences: use --shape, or `bench serve` for all the ranks")
    if profile and jax.default_backend() != "gpu":
        raise InputError("--profile reads the GPU's own clock, and JAX sees no GPU")
    compiling.cache_programs_on_disk()
    model = setup.declared.with_shapes()
    bench, vocab = _Bench(model, pages, max(batch_sizes)), model.config.vocab_size
    prefill = f"prefill {chunk}" + f" of {context}" * (chunk < context)
    batches = {prefill: random_batch(vocab, 1, chunk, context, decoding=False)}
    batches |= {f"decode, batch {size}": random_batch(vocab, size, 1, context, decoding=True) for size in batch_sizes}

    experts: dict[str, list[int]] = {name: [] for name in batches}
    wanted = {}
    for name, batch in batches.items():
        wanted[name, "timed"] = functools.partial(bench.compile, model, batch)
        wanted[name, "counting"] = functools.partial(bench.compile, model, batch, _expert_counter(experts[name]))
        if compare:
            wanted[name, "xla"] = functools.partial(bench.compile, _on_xla(model), batch)
        if unbuffered:
            wanted[name, "unbuffered"] = functools.partial(bench.compile, model, batch, command_buffers=False)
    programs = {}
    with ThreadPoolExecutor() as compilers, item_progress("Compiling", len(wanted)) as advance:
        for key, program in zip(wanted, compilers.map(operator.call, wanted.values()), strict=True):
            programs[key] = program
            advance(1)

    whole = setup.declared
    if setup.options.shape:
        whole = survey(setup.options, None, Sharding.without_devices, mtp=False).declared
    traffic = {name: traffic_of(whole, batch) for name, batch in batches.items()}

    def measure() -> Measured:
        bandwidth, loaded = copy_bandwidth(), setup.load_model()
        bench.fill(loaded)
        if not all(programs[name, "counting"].run()[1] for name in batches):
            raise RuntimeError("the step's logits are not finite, so its time would mean nothing")
        jax.effects_barrier()
        touched = {name: float(np.mean(counts)) for name, counts in experts.items() if counts}
        runs = {key: program.run for key, program in programs.items() if key[1] != "counting"}
        # CUDA's gap between kernels can change with a program's first run. So all run once, and as in an engine's
        # warm-up, the prompt's comes last.
        jax.block_until_ready([run() for run in reversed(runs.values())])
        seconds = {key: wall_seconds(run) for key, run in runs.items()}
        profiles = kernel_profiles({name: programs[name, "timed"].run for name in batches}, 1) if profile else {}
        return bandwidth, [
            StepTiming(
                name,
                seconds=seconds[name, "timed"],
                xla_seconds=seconds.get((name, "xla")),
                unbuffered_seconds=seconds.get((name, "unbuffered")),
                floor_seconds=_bytes_read(loaded, batch, touched.get(name, 0)) / bandwidth,
                scratch_bytes=programs[name, "timed"].scratch_bytes,
                experts_touched=touched.get(name),
                profile=profiles.get(name),
                traffic=traffic[name],
            )
            for name, batch in batches.items()
        ]

    return measure


def bare_step(
    model: Decoder, batch: Batch, cache: Cache, observer: Observer | None = None
) -> tuple[tuple[Int32[Array, " sequences"], Array], Cache]:
    hidden, cache = model(batch, cache, observer)
    logits = model.logits(hidden[batch.last_rows])
    return (logits.argmax(axis=1), jnp.isfinite(logits).all()), cache


def traffic_of(declared: Decoder, batch: Batch) -> Traffic:
    """Of the bare step, where each data-parallel rank has this batch."""
    branches = branches_taken(declared.config, declared.runtime, batch)
    model, batch = declared.with_shapes(), jax.tree.map(lambda part: jnp.concatenate([part] * declared.ranks), batch)
    cache = jax.eval_shape(lambda: model.new_cache(1))
    program = jax.make_jaxpr(bare_step)(model, replace(batch, ranks=declared.ranks), cache)
    return Traffic.of(program.jaxpr, dict(model.runtime.layout.sizes), branches)


class _Program(NamedTuple):
    run: Callable[[], Any]
    scratch_bytes: int


class _Bench:
    """Programs that pass one cache, full of random data, from each to the next."""

    def __init__(self, model: Decoder, pages: int, sequences: int) -> None:
        self._replicated = model.runtime.layout.sharding()
        self._shardings = [shape.sharding for shape in jax.tree.leaves(model)]
        self._new_cache = jax.jit(
            lambda: with_random_pages(model.new_cache(pages, sequences)), out_shardings=model.cache_shardings
        )
        self._cache = self._new_cache.eval_shape()

    def fill(self, model: Decoder) -> None:
        """Until now there were only shapes."""
        self._weights, self._cache = jax.device_put(jax.tree.leaves(model), self._shardings), self._new_cache()
        self._gaps = platform.leave_gaps(model.runtime.layout.mesh.local_devices)  # as an engine does

    def compile(
        self, model: Decoder, batch: Batch, observer: Observer | None = None, *, command_buffers: bool = True
    ) -> _Program:
        weights, structure = jax.tree.flatten(model)
        batch = jax.device_put(batch, self._replicated)

        def step(weights: list[Array], batch: Batch, cache: Cache) -> Any:
            return bare_step(jax.tree.unflatten(structure, weights), batch, cache, observer)

        outputs = self._replicated, model.cache_shardings
        options = compiling.compiler_options(model.runtime) | ({} if command_buffers else compiling.NO_COMMAND_BUFFERS)
        jitted = jax.jit(step, donate_argnums=2, out_shardings=outputs, compiler_options=options)
        program = jitted.lower(weights, batch, self._cache).compile()
        memory: Any = program.memory_analysis()
        return _Program(functools.partial(self._run, program, batch), memory.temp_size_in_bytes)

    def _run(self, program: Callable[..., Any], batch: Batch) -> Any:
        result, self._cache = program(self._weights, batch, self._cache)
        return result


def _check_room(setup: Setup, context: int, chunk: int, batch_sizes: Sequence[int], pages: int, compare: bool) -> None:
    model = _on_xla(setup.declared) if compare else setup.declared
    if not 1 <= context <= model.config.max_position_embeddings or min(batch_sizes) < 1:
        raise InputError(
            f"batch sizes must be positive, and --context from 1 to {model.config.max_position_embeddings}"
        )
    most = max(batch_sizes)
    needed = pages * bytes_per_page(model) + most * bytes_per_state(model) + scratch_bytes(model, chunk, most)
    if setup.free_bytes is not None and needed > setup.free_bytes:
        raise InputError(
            f"{most} sequences of {context} tokens need {needed / 1e9:.1f} GB, and the weights leave "
            f"{setup.free_bytes / 1e9:.1f} GB: lower --batch, --context or --layers, or use --kv-cache-dtype fp8"
        )


def _on_xla(model: Decoder) -> Decoder:
    """The same weights under the reference kernels."""
    twin = nnx.clone(model)
    twin.runtime = replace(model.runtime, backend=model.runtime.backend.reference)
    return twin


def _expert_counter(counts: list[int]) -> Observer:
    def observe(name: str, _layer: Int32[Array, ""], value: Array) -> None:
        if name == "experts":
            jax.debug.callback(lambda experts: counts.append(len(np.unique(experts[experts >= 0]))), value)

    return observe


def _bytes_read(model: Decoder, batch: Batch, experts_touched: float) -> float:
    """By one device: each weight that is used, once; and in decoding, index keys, selected rows and states."""

    def on_device(module: Any) -> int:
        return sum(array.addressable_shards[0].data.nbytes for array in jax.tree.leaves(module))

    config = model.config
    weights = float(on_device(model) - on_device((model.embed_tokens, [each.copy for each in copied_weights(model)])))
    for stack in model.stacks.values():
        if isinstance(stack, MixtureOfExperts):
            routed = config.n_routed_experts // model.runtime.layout.ways("experts")
            held = routed + (stack.experts.shared is None)
            weights -= on_device(stack.experts.routed) * (routed - experts_touched) / held
    latent, index = (size / PAGE_SIZE for size in page_parts(model))
    past = np.asarray(batch.past)
    states = 2 * len(past) * bytes_per_state(model)  # read and written
    return weights + states + np.minimum(past, config.index_topk).sum() * latent + past.sum() * index
