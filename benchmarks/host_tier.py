"""Times restoring a long prefix from host memory, beside recomputing it, and what that costs a sequence that decodes.

It runs one TP8 rank of GLM-5.3 with random weights and 3 drafts. The cache holds two prefixes, so each restore also
saves one. Each figure is the median of three rounds.
"""

import argparse
import functools
import itertools
import statistics
import sys
import time
import timeit
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.jobs import TURN_CONTEXT, one_rank, require_gpu
from benchmarks.report import figure, markdown_table
from glmjax.engine.completion import Completion
from glmjax.engine.device.runner import FREE_PARTS, Part
from glmjax.engine.engine import Engine
from glmjax.engine.setup import Setup
from glmjax.sampling.params import SamplingParams
from pallas_kernels.arrays.paging import PAGE_SIZE

_SPARE_PAGES, _TIMED_STEPS, _ROUNDS = 16, 40, 3
_ONE_TOKEN, _ENDLESS = SamplingParams(max_tokens=1), SamplingParams(max_tokens=600, ignore_eos=True)


def prepare(setup: Setup, context: int) -> Callable[[], dict[str, float]]:
    """Compiles. The result loads the model and measures."""
    engine = Engine(setup.declared.with_shapes(), setup.sizes, tokenizer=None)
    shapes = [shape for shape in setup.sizes.step_shapes() if not 64 < shape.tokens < 4096]
    parts: tuple[Part, ...] = ("send", *FREE_PARTS)
    with ThreadPoolExecutor() as compilers:
        list(compilers.map(lambda job: engine.runner.program(*job), itertools.product(parts, shapes)))
    return functools.partial(_measure, setup, engine, context)


def _measure(setup: Setup, engine: Engine, context: int) -> dict[str, float]:
    """In seconds."""
    engine.runner.load(setup.load_model())
    rounds = [_one_round(engine, context) for _ in range(_ROUNDS)]
    return {name: statistics.median(each[name] for each in rounds) for name in rounds[0]}


def _one_round(engine: Engine, context: int) -> dict[str, float]:
    """The prompts end just past a page, so a hit leaves only two tokens to compute."""
    engine.reset_prefix_cache()
    restored_before = engine.totals.restored_prompt_tokens
    random = np.random.default_rng(0)
    vocab, length = engine.model.runtime.text_vocab_size, context - PAGE_SIZE + 2
    first, second, third = random.integers(vocab, size=(3, length)).tolist()

    for prompt in ([1, 2], first):
        _first_token_seconds(engine, prompt)
    seconds = {"Recomputing": _first_token_seconds(engine, second)}
    _first_token_seconds(engine, third)
    seconds["Restoring"] = _first_token_seconds(engine, first)

    (bystander,) = engine.submit([1, 2, 3], _ENDLESS)
    steps = timeit.repeat(engine.step, number=1, repeat=_TIMED_STEPS)
    seconds["Another sequence's step"] = statistics.mean(steps[_TIMED_STEPS // 4 :])
    (restoring,) = choices = engine.prepare(second, _ONE_TOKEN)
    engine.enqueue(choices)
    steps = []
    while not restoring.sequence.started:
        steps.append(timeit.timeit(engine.step, number=1))
    seconds["The same during a restore"] = statistics.mean(steps)
    seconds["Restoring beside it"] = sum(steps) + _seconds_until_ended(engine, restoring.writer.completion)
    if bystander.finish_reason or engine.totals.restored_prompt_tokens - restored_before < 0.95 * 2 * length:
        raise RuntimeError("the prefixes did not come from the host beside a running sequence")
    engine.cancel(bystander)
    return seconds


def _first_token_seconds(engine: Engine, prompt: list[int]) -> float:
    (completion,) = engine.enqueue(engine.prepare(prompt, _ONE_TOKEN))
    return _seconds_until_ended(engine, completion)


def _seconds_until_ended(engine: Engine, completion: Completion) -> float:
    start = time.perf_counter()
    while not completion.finish_reason:
        engine.step()
    return time.perf_counter() - start


def at_full_size() -> Callable[[], dict[str, float]]:
    setup = one_rank(
        shape="glm-5.3",
        speculative_config={"method": "mtp", "num_speculative_tokens": 3},
        max_model_len=2**17,
        max_num_seqs=2,
        num_gpu_blocks_override=2 * TURN_CONTEXT // PAGE_SIZE + _SPARE_PAGES,
        kv_offloading_size=40,
    )
    require_gpu()
    return prepare(setup, TURN_CONTEXT)


def main(arguments: Sequence[str]) -> int:
    argparse.ArgumentParser("python -m benchmarks.host_tier", description=__doc__).parse_args(arguments)
    rows = [(name, figure(seconds * 1e3)) for name, seconds in at_full_size()().items()]
    print(markdown_table((f"A prefix of {TURN_CONTEXT:,} tokens", "ms"), rows))
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
