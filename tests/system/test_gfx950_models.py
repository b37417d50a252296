"""`glmjax generate` with every Triton kernel executed as gfx950 code, in the emulator."""

import json
import re
from unittest.mock import patch

import jax
import numpy as np
import pytest

from glmjax.loading import platform
from pallas_kernels.launcher import interpreter
from tests.rigs import gfx950
from tests.support.checkpoints import DATA
from tests.support.command import glmjax
from tests.support.models import cases

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="the emulator needs JAX to run on the CPU")

# A CPU does not say how much memory is free.
ON_THE_KERNELS = ["--kernels", "triton", "--num-gpu-blocks-override", 16]
PROMPTS = [case["prompt_token_ids"] for case in cases("tiny-mxfp4")]  # of 15, 16, 17, 64 and 150 tokens
# Rounding activations to 4 bits moves these random weights' log-probabilities far from exact mode's. On average:
# 0.27 under the xla kernels, 0.29 to 0.30 in the emulator, and 0.80 if the products get the wrong scales.
NEAR = 0.4


def generate(*arguments):
    outcome = glmjax("generate", "--temperature", 0, *arguments)
    assert outcome.code == 0, outcome.err
    return outcome


def emulated(*arguments, **options):
    """The command's outcome, and the kernels that it ran."""
    with patch.object(interpreter, "_interpreting") as interpreting, gfx950.emulating(**options) as launched:
        outcome = generate(*ON_THE_KERNELS, *arguments)
    interpreting.assert_not_called()
    return outcome, {name.removesuffix("_kernel") for name in launched}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "own_kernels"),
    [("demo", {"prepare_index"}), ("demo-flash", {"kda_scan", "kda_decode", "hyper_pre"})],
    ids=["demo", "demo-flash"],
)
def test_the_demo_adds(model, own_kernels):
    outcome, kernels = emulated("What is 48 + 75?", "--model", model, "--max-tokens", 100)
    assert outcome.out.endswith("</think>The sum is 123.\n")
    assert own_kernels | {"linear", "swiglu", "route", "mqa_logits", "top_k", "sparse_mla"} <= kernels


def scoring(folder, prompts, new_tokens):
    """The arguments that have the MXFP4 checkpoint continue these prompts, and score every token."""
    path = folder / "prompts.jsonl"
    path.write_text("".join(json.dumps({"prompt_token_ids": prompt}) + "\n" for prompt in prompts))
    options = ["--prompt-logprobs", "--logprobs", "--ignore-eos", "--max-tokens", new_tokens]
    return "--model", DATA / "tiny-mxfp4", "--input", path, *options


def results(outcome):
    return [json.loads(line) for line in outcome.out.splitlines()]


def logprobs(outcome):
    return np.concatenate([result["prompt_logprobs"][1:] + result["logprobs"] for result in results(outcome)])


def distance_from_exact_mode(folder, prompts, outcome):
    """The mean difference in log-probability, over the prompts and the tokens that the run went on with."""
    texts = [prompt + result["token_ids"] for prompt, result in zip(prompts, results(outcome), strict=True)]
    exact = results(generate("--dtype", "float32", *scoring(folder, texts, 1)))
    return np.abs(logprobs(outcome) - np.concatenate([result["prompt_logprobs"][1:] for result in exact])).mean()


@pytest.mark.parametrize(
    ("prompts", "new_tokens"),
    [
        pytest.param(PROMPTS[3:4], 4, marks=pytest.mark.ci, id="one-prompt"),
        pytest.param(PROMPTS, 8, marks=pytest.mark.slow, id="batch"),
    ],
)
def test_mxfp4_with_4_bit_activations_stays_near_exact_mode(tmp_path, prompts, new_tokens):
    outcome, kernels = emulated(*scoring(tmp_path, prompts, new_tokens))
    assert "MXFP4 weights meet MXFP4 activations" in outcome.err
    assert {"linear", "swiglu", "expert_down", "mqa_logits", "top_k", "sparse_mla"} <= kernels
    assert distance_from_exact_mode(tmp_path, prompts, outcome) < NEAR


@pytest.mark.slow
def test_mxfp4_does_not_stay_near_if_each_side_of_a_product_gets_the_others_scales(tmp_path):
    def swap_scales(assembly):
        return re.sub(r"(v_mfma_scale.*), (v\d+), (v\d+) ", r"\1, \3, \2 ", assembly)

    outcome, _ = emulated(*scoring(tmp_path, PROMPTS[3:4], 4), edit=swap_scales)
    assert distance_from_exact_mode(tmp_path, PROMPTS[3:4], outcome) > NEAR


@pytest.mark.slow
def test_mxfp4_gives_what_the_same_kernels_give_in_the_interpreter(tmp_path):
    """The two round at the same points, so they agree closely until a sum's order tips a 4-bit rounding.

    That happened in one prompt of five. In the others, no token differed by more than 0.003. Hence the median.
    """
    arguments = scoring(tmp_path, PROMPTS[:3], 2)
    outcome, _ = emulated(*arguments)
    with patch.object(platform, "architecture_of", lambda _: "gfx950"):
        interpreted = generate(*ON_THE_KERNELS, *arguments)
    assert np.median(np.abs(logprobs(outcome) - logprobs(interpreted))) < 0.003
