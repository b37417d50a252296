"""Times the engine's steps for a report, with random weights on all of the sharding's devices."""

import statistics
import timeit
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from glmjax.engine.completion import Completion
from glmjax.engine.engine import Engine
from glmjax.engine.options import EngineOptions
from glmjax.engine.sizing import choose_sizes
from glmjax.loading import checkpoints, platform
from glmjax.loading.choices import choose_sharding
from glmjax.machine import probing
from glmjax.model.decoder import Decoder
from glmjax.parallel.sharding import Sharding
from glmjax.sampling.params import SamplingParams
from glmjax.tools.bench.step_report import kernel_lines
from glmjax.tools.bench.timing import kernel_profiles
from pallas_kernels.arrays.paging import PAGE_SIZE

_CONTEXT, _BATCH = 8192, 16
_TIMED_PROMPTS, _TIMED_STEPS = 3, 20
_OUTPUT_TOKENS = 2048  # more than a sequence samples here


def time_steps(options: dict[str, Any], by_kernel: bool) -> None:
    """Says lines of text: each step's time by the host's clock, or its kernels' by the GPU's."""
    chosen = EngineOptions(**options)
    platform.start_jax(chosen.gpu_memory_utilization)
    declared = declare(chosen)
    limit, devices = declared.config.max_position_embeddings, declared.runtime.layout.mesh.size
    context, length = min(_CONTEXT, limit // 8), min(_CONTEXT + _OUTPUT_TOKENS, limit)
    most = min(chosen.max_num_seqs or _BATCH, _BATCH)
    pages = most * (length // PAGE_SIZE + 2)
    sized = replace(chosen, max_model_len=length, max_num_seqs=most, num_gpu_blocks_override=pages)
    engine = random_engine(declared, sized)
    alone = devices < choose_sharding(chosen).device_count
    probing.say(
        "one device's share, without collectives" if alone else f"on {devices} x {jax.devices()[0].device_kind}"
    )

    def measure(name: str, run: Callable[[], object], repeats: int) -> None:
        run()  # compiles
        if by_kernel:
            profile = kernel_profiles({name: lambda: (run(), engine.runner.states)}, 1)[name]
            probing.say("\n".join([f"{name}, summed over the devices", *kernel_lines(profile)]))
        else:
            seconds = statistics.median(timeit.repeat(run, number=1, repeat=repeats))
            probing.say(f"{name:32}{seconds * 1e3:10.2f} ms")

    measure(f"prefill of {context} tokens", lambda: start_decoding(engine, 1, context, max_tokens=1), _TIMED_PROMPTS)
    running: list[Completion] = []
    for batch in sorted({1, most}):
        running += start_decoding(engine, batch - len(running), context)
        measure(f"decode, batch {batch}", engine.step, _TIMED_STEPS)
    if ended := [each.finish_reason for each in running if each.finish_reason]:
        raise RuntimeError(f"a sequence ended early ({ended[0]}), so these times mean nothing")


def declare(options: EngineOptions) -> Decoder:
    """On all of the sharding's devices; or a published shape's share of one, where there are too few."""
    too_few = choose_sharding(options).device_count > jax.device_count()
    place = Sharding.one_rank if options.shape and too_few else Sharding.layout
    return checkpoints.declare(options, place, mtp=options.drafts > 0).declared


def random_engine(declared: Decoder, options: EngineOptions) -> Engine:
    options = replace(options, enable_prefix_caching=False)
    sizes = choose_sizes(declared, options, platform.bytes_left_by_weights(declared))
    return Engine(checkpoints.read_weights(declared, files=None), sizes, tokenizer=None, prefix_caching=False)


def start_decoding(engine: Engine, sequences: int, context: int, max_tokens: int | None = None) -> list[Completion]:
    """Runs random prompts up to their first tokens."""
    random, params = np.random.default_rng(sequences), SamplingParams(max_tokens=max_tokens, ignore_eos=True)
    prompts = random.integers(engine.model.runtime.text_vocab_size, size=(sequences, context)).tolist()
    started = [engine.submit(prompt, params)[0] for prompt in prompts]
    while not all(each.token_ids or each.finish_reason for each in started):
        engine.step()
    return started
