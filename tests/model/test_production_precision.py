"""The Triton kernels as a whole model. On a CPU they run interpreted, so the model is tiny."""

import numpy as np
import pytest

import glmjax
from glmjax.engine.options import EngineOptions
from glmjax.engine.setup import Setup
from tests.support.checkpoints import DATA
from tests.support.models import cases, observed

PRECISIONS = {
    "exact": {"dtype": "float32"},
    "xla": {"kernels": "xla", "dtype": "bfloat16"},
    "triton": {"kernels": "triton"},
}


def tiny(precision):
    return glmjax.load(DATA / "tiny-fp8", **precision), cases("tiny-fp8")[2]["prompt_token_ids"]


def real_width(precision):
    options = EngineOptions(shape="glm-5.3", layers=6, max_model_len=2560, max_num_batched_tokens=2560, **precision)
    model = Setup(options).load_model()
    return model, np.random.default_rng(0).integers(model.config.vocab_size, size=2560)


@pytest.mark.parametrize("make", [tiny, pytest.param(real_width, marks=pytest.mark.gpu)])
@pytest.mark.ci
def test_the_kernels_drift_from_exact_mode_no_faster_than_their_references(make):
    exact, *rounded = (observed(*make(precision), "stream") for precision in PRECISIONS.values())
    assert len(exact) >= 6
    for layer, truth in exact.items():
        # The median token's, since a token whose choice of experts flips is far off under either.
        reference, kernels = (
            np.median(np.linalg.norm(streams[layer] - truth, axis=1) / np.linalg.norm(truth, axis=1))
            for streams in rounded
        )
        print(f"layer {layer}: xla {reference:.4f}, triton {kernels:.4f}")
        assert 0 < kernels < 1.5 * reference


@pytest.mark.slow
def test_the_interpreted_kernels_decode_on_two_devices_with_an_fp8_cache():
    llm = glmjax.LLM(
        kernels="triton", kv_cache_dtype="fp8", tensor_parallel_size=2, max_num_seqs=1, max_num_batched_tokens=24
    )
    (output,) = llm.chat(
        [{"role": "user", "content": "What is 348 + 275?"}], glmjax.SamplingParams(temperature=0, max_tokens=4)
    )
    assert output.outputs[0].text == "Line up "
