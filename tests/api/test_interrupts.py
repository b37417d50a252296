"""Ctrl-C can come between any two lines of a call. The next call must not show it."""

import contextlib
import random
import sys

import numpy as np
import pytest

from glmjax import LLM, SamplingParams
from tests.support.images import picture

PARAMS = SamplingParams(max_tokens=3, seed=1, ignore_eos=True)
SIZES = {"max_model_len": 300, "max_num_seqs": 2, "max_num_batched_tokens": 64, "num_gpu_blocks_override": 6}


@contextlib.contextmanager
def interrupted_at(target):
    """Yields the list of the engine's places that are passed."""
    passed = []

    def trace(frame, event, _):
        if "/glmjax/engine/" not in frame.f_code.co_filename or frame.f_code.co_name == "<genexpr>":
            return None  # Python drops what a generator raises while it is being freed
        passed.append((frame.f_code.co_filename, frame.f_lineno, event))
        if passed[-1] == target:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            yield passed
    finally:
        sys.settrace(None)


@pytest.mark.parametrize(
    ("model", "tries"),
    [pytest.param("demo", 25, marks=pytest.mark.ci), pytest.param("demo-flash", 150, marks=pytest.mark.slow)],
)
def test_a_call_after_ctrl_c_gives_the_same_replies_and_has_every_page(model, tries):
    llm = LLM(model, **SIZES, kv_offloading_size=0.1)
    prompt, evicting = np.random.default_rng(0).integers(20, 700, (2, 4 * 64 + 9)).tolist()

    def replies():
        """A prompt is computed, evicted, and restored beside another sequence."""
        results = llm.generate([prompt, evicting], PARAMS) + llm.generate([[30, 40, 50], prompt], PARAMS)
        if model == "demo-flash":
            results += llm.chat([{"role": "user", "content": [{"type": "image", "image": picture(60, 30)}]}], PARAMS)
        return [result.outputs[0] for result in results]

    cold = replies()
    assert llm._engine.totals.restored_prompt_tokens
    llm.reset_prefix_cache()
    with interrupted_at(None) as passed:
        replies()
    for place in random.Random(0).sample(sorted(set(passed)), tries):
        llm.reset_prefix_cache()
        with interrupted_at(place):
            replies()
        for again, first in zip(replies(), cold, strict=True):
            assert (again.token_ids, again.logprobs) == (first.token_ids, pytest.approx(first.logprobs, abs=1e-4)), (
                place
            )
        assert not llm._engine.busy and llm._engine.scheduler.pages_in_use == 0, place
