"""Flash in the engine, where its state must follow every chunk, reused index, preemption, prefix hit and draft."""

import functools
import random
from dataclasses import replace

import numpy as np
import pytest

from glmjax import InputError, SamplingParams
from glmjax.engine.options import EngineOptions
from glmjax.engine.setup import Setup
from glmjax.engine.sizing import bytes_per_state
from tests.support.checkpoints import DATA
from tests.support.compiles import no_compilation
from tests.support.engines import complete
from tests.support.models import EXACT, cases

FLASH = "tiny-flash-fp8"
GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
each_engine = pytest.mark.parametrize(
    ("drafts", "sharding"),
    [(0, "single"), *(pytest.param(2, each, marks=pytest.mark.slow) for each in ("single", "dp8-ep8"))],
)


@functools.cache
def flash_engine(drafts, sharding):
    speculation = {"method": "mtp", "num_speculative_tokens": drafts} if drafts else None
    sizes = {"max_model_len": 240, "max_num_batched_tokens": 50, "max_num_seqs": 4 if sharding == "single" else 1}
    options = EngineOptions(
        model=DATA / FLASH, sharding=sharding, num_gpu_blocks_override=5, speculative_config=speculation, **sizes
    )
    engine = Setup(options).start()
    engine.runner.warm_up(steered=False)
    return engine


def assert_alike(actual, expected):
    assert actual.token_ids == expected.token_ids
    np.testing.assert_allclose(actual.logprobs, expected.logprobs, atol=EXACT, rtol=0)


@each_engine
def test_a_crowd_gets_transformers_answers(drafts, sharding):
    engine, params = flash_engine(drafts, sharding), replace(GREEDY, prompt_logprobs=0)
    with no_compilation():
        scored = complete(engine, [(case["prompt_token_ids"], params) for case in cases(FLASH)])
        warm = complete(engine, [(case["prompt_token_ids"], GREEDY) for case in cases(FLASH)])
    for reply, again, case in zip(scored, warm, cases(FLASH), strict=True):
        assert reply.token_ids == case["greedy_token_ids"]
        np.testing.assert_allclose(reply.logprobs, case["greedy_logprobs"], atol=EXACT, rtol=0)
        np.testing.assert_allclose(reply.prompt_logprobs[1:], case["prompt_logprobs"][1:], atol=EXACT, rtol=0)
        assert_alike(again, reply)
    assert engine.scheduler.pages_in_use == 0


@pytest.mark.parametrize("drafts", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_preempted_sequences_go_on_as_if_alone(drafts):
    engine, rng = flash_engine(drafts, "single"), random.Random(0)
    requests = [(rng.choices(range(250), k=55), replace(GREEDY, max_tokens=24)) for _ in range(4)]
    preemptions = engine.scheduler.preemptions
    together = complete(engine, requests)
    assert engine.scheduler.preemptions > preemptions
    for reply, request in zip(together, requests, strict=True):
        assert_alike(reply, complete(engine, [request])[0])


@pytest.mark.parametrize(
    ("drafts", "sharding", "splits"),
    [
        (0, "single", [63, 64, 66, 129]),
        pytest.param(0, "single", range(1, 135), marks=pytest.mark.slow),
        pytest.param(2, "single", [*range(62, 69), *range(126, 133)], marks=pytest.mark.slow),
        pytest.param(2, "dp8-ep8", [66, 129], marks=pytest.mark.slow),
    ],
)
def test_warm_equals_cold_at_every_split(drafts, sharding, splits):
    engine, rng, params = flash_engine(drafts, sharding), random.Random(str(splits)), replace(GREEDY, max_tokens=3)
    for split in splits:
        prompt = rng.choices(range(250), k=135)
        complete(engine, [([*prompt[:split], 251], params)])
        (warm,) = complete(engine, [(prompt, params)])
        (cold,) = complete(engine, [(prompt, replace(params, prompt_logprobs=0))])  # scoring reuses nothing
        # With drafts, a page and its snapshot also depend on the token after it.
        assert (warm.cached_tokens, cold.cached_tokens) == (0 if drafts and split % 64 == 0 else split // 64 * 64, 0)
        assert_alike(warm, cold)


def test_the_second_prompt_to_leave_a_prefix_saves_it_for_the_third():
    engine, stem = flash_engine(0, "single"), random.Random(1).choices(range(250), k=70)
    replies = [complete(engine, [(stem + [tail] * 70, GREEDY)])[0] for tail in range(3)]
    assert [reply.cached_tokens for reply in replies] == [0, 0, 64]


def test_snapshots_stay_within_their_budget():
    each = bytes_per_state(Setup(EngineOptions(model=DATA / FLASH)).declared)
    assert Setup(EngineOptions(model=DATA / FLASH, state_cache_memory_bytes=4 * each - 1)).sizes.snapshots == 3
    assert Setup(EngineOptions(model=DATA / FLASH, enable_prefix_caching=False)).sizes.snapshots == 0
    with pytest.raises(InputError, match=f"one snapshot takes {each}"):
        Setup(EngineOptions(model=DATA / FLASH, state_cache_memory_bytes=each - 1))
    with pytest.raises(InputError, match="has no recurrent state"):
        Setup(EngineOptions(state_cache_memory_bytes=each))
