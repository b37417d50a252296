from types import SimpleNamespace

import jax
import numpy as np
import pytest
from scipy import special, stats

from glmjax import InputError, SamplingParams
from glmjax.model.config import GenerationDefaults
from glmjax.sampling.sampler import GENERATED, IN_PROMPT, OPTIONS, Sampler, sample_rows, with_defaults
from pallas_kernels.backend import FLOAT32
from pallas_kernels.create import create_backend

VOCAB, WITH_TEXT, DRAWS = 40, 37, 20_000
LOGITS = np.random.default_rng(0).normal(size=VOCAB).astype(np.float32) * 1.5
LOGITS[-1] = 9  # would win, but has no text
BEST = np.argsort(-LOGITS[:WITH_TEXT])
PROMPT, OUTPUT = [BEST[1], BEST[-1]], [BEST[0], BEST[0], BEST[2]]
RUNTIME = SimpleNamespace(backend=create_backend("xla", FLOAT32, "cpu"), text_vocab_size=WITH_TEXT)


@jax.jit
def draw_at_each_position(*row):
    rows = jax.tree.map(lambda each: jax.lax.broadcast(each, [DRAWS]), row)
    return sample_rows(RUNTIME, *rows, np.arange(DRAWS))


def draw(logits=LOGITS, **given):
    options = with_defaults(dict.fromkeys(OPTIONS) | given, GenerationDefaults())
    history = IN_PROMPT * np.isin(np.arange(VOCAB), PROMPT) + GENERATED * np.bincount(OUTPUT, minlength=VOCAB)
    sampler = Sampler(np.array([1, 2], np.uint32), **{name: np.float32(value) for name, value in options.items()})
    return map(np.asarray, draw_at_each_position(logits, sampler, history.astype(np.int32)))


def by_sorting(temperature=1, top_p=1, top_k=0, min_p=0, presence_penalty=0, frequency_penalty=0, repetition_penalty=1):
    logits = LOGITS[:WITH_TEXT].astype(float)
    for token in {*PROMPT, *OUTPUT}:
        logits[token] *= 1 / repetition_penalty if logits[token] > 0 else repetition_penalty
    for token in set(OUTPUT):
        logits[token] -= presence_penalty + frequency_penalty * OUTPUT.count(token)
    probabilities = special.softmax(logits / temperature)
    probabilities[probabilities < min_p * probabilities.max()] = 0
    order = np.argsort(-probabilities)
    probabilities[order[top_k or WITH_TEXT :]] = 0
    probabilities /= probabilities.sum()
    probabilities[order[probabilities[order].cumsum() - probabilities[order] >= top_p]] = 0
    return probabilities / probabilities.sum()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 2.5},
        {"top_k": 5},
        {"top_p": 0.7},
        {"min_p": 0.2},
        {"presence_penalty": 1.5},
        {"frequency_penalty": -0.5},
        {"repetition_penalty": 1.7},
        {"temperature": 1.4, "top_k": 12, "top_p": 0.8, "min_p": 0.05, "frequency_penalty": 0.4},
    ],
    ids=str,
)
def test_draws_follow_the_distribution(options):
    tokens, logprobs = draw(**options)
    counts, expected = np.bincount(tokens, minlength=WITH_TEXT), by_sorting(**options)
    assert len(counts) == WITH_TEXT
    assert not counts[expected == 0].any()
    assert stats.chisquare(counts[expected > 0], DRAWS * expected[expected > 0]).pvalue > 1e-3
    np.testing.assert_allclose(logprobs, special.log_softmax(LOGITS)[tokens], atol=1e-5)


@pytest.mark.parametrize(
    "options", [{"temperature": 0}, {"temperature": 1e-30}, {"top_k": 1}, {"top_p": 1e-40}, {"min_p": 1}], ids=str
)
def test_extremes_are_greedy(options):
    assert set(next(draw(**options))) == {BEST[0]}


def test_greedy_breaks_ties_by_the_lowest_id():
    assert set(next(draw(np.zeros(VOCAB, np.float32), temperature=0))) == {0}


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": 0},
        {"top_k": 1.5},
        {"n": None},
        {"n": 0},
        {"seed": "1"},
        {"max_tokens": True},
        {"logprobs": 21},
        {"presence_penalty": 3},
        {"repetition_penalty": 0},
        {"stop": [""]},
        {"stop_token_ids": 3},
        {"stop_token_ids": [np.array(3)]},
        {"ignore_eos": "yes"},
    ],
    ids=str,
)
def test_bad_options_are_named(options):
    with pytest.raises(InputError, match=f"^{next(iter(options))} must"):
        SamplingParams(**options)
