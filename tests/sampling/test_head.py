"""A seed gives the first release's tokens, however the work is shared out."""

import functools
import re
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from glmjax.loading import checkpoints, synthetic
from glmjax.loading.options import ModelOptions
from glmjax.sampling.head import Histories, guess, sample
from glmjax.sampling.sampler import GENERATED, Sampler
from tests.support import sampler_reference
from tests.support.checkpoints import DATA
from tests.support.models import exact_model
from tests.support.shardings import written

CHOICES = {
    "temperature": [0, 0.3, 1, 1, 4],
    "top_p": [1, 0.95, 0.5],
    "top_k": [0, -1, 3, 40],
    "min_p": [0, 0, 0.2],
    "presence_penalty": [0, 2],
    "frequency_penalty": [0, -2],
    "repetition_penalty": [1, 1.5],
}
THREE_AXES = "format_version: 1\nmesh: {a: 2, dp: 2, b: 2}\naxes: {sequences: dp, vocab: [b, a]}"


def model_under(sharding, tmp_path):
    if sharding == "stand-in":
        options = ModelOptions(model=DATA / "tiny-bf16", sharding="tp8", dtype="float32")
        return synthetic.with_random_weights(checkpoints.declare_one_rank(options))
    return exact_model("tiny-bf16", written(tmp_path, THREE_AXES) if sharding == "three axes" else sharding)


def random_step(model, sequences, drafts, seed=0):
    """`sample`'s arguments, and each row's history. Rows of a sequence are alike, so that its drafts are likely."""
    random, config, states = np.random.default_rng(seed), model.config, sequences + 1
    total = model.ranks * sequences
    hidden = random.normal(size=(total, 1, config.hidden_size)).astype(np.float32).repeat(1 + drafts, axis=1)
    options = {name: random.choice(values, total).astype(np.float32) for name, values in CHOICES.items()}
    sampler = Sampler(random.integers(2**32, size=(total, 2), dtype=np.uint32), **options)
    table = random.choice(np.int32([0, 0, 0, 1, 2, 5]), (model.ranks * states, config.vocab_size))
    indices = np.concatenate([random.permutation(states)[:sequences] for _ in range(model.ranks)]).astype(np.int32)
    likeliest = np.argsort(-np.asarray(logits_of(model, hidden)[:, 0]))[:, :2]
    drafted = np.take_along_axis(likeliest, random.integers(2, size=(total, drafts)), axis=1).astype(np.int32)
    marks = GENERATED * (np.pad(drafted, [(0, 0), (1, 0)], constant_values=-1)[..., None] == range(config.vocab_size))
    histories = table[np.arange(total) // sequences * states + indices, None] + marks.cumsum(axis=1)
    positions = random.integers(1000, size=total, dtype=np.int32)
    return (hidden, sampler, Histories(table, indices, drafted), positions), histories


@jax.jit
def logits_of(model, hidden):
    return model.logits(hidden.reshape(-1, hidden.shape[2])).reshape(*hidden.shape[:2], -1)


@functools.partial(jax.jit, static_argnums=4)
def expected_of(logits, sampler, histories, positions, with_text):
    each_row = jax.vmap(jax.vmap(sampler_reference.sample, (0, None, 0, 0, None)), (0, 0, 0, 0, None))
    sampled = each_row(logits, sampler, histories, positions[:, None] + jnp.arange(logits.shape[1]), with_text)
    return *sampled, jax.vmap(sampler_reference.guess, (0, 0, 0, None))(logits[:, 0], sampler, positions, with_text)


@jax.jit
def sample_and_guess(model, hidden, sampler, histories, positions):
    return *sample(model, hidden, sampler, histories, positions), guess(model, hidden[:, 0], sampler, positions)


@pytest.mark.parametrize(
    ("sharding", "sequences", "drafts"),
    [
        ("single", 5, 3),
        ("tp8", 1, 0),
        ("tp8", 5, 3),
        ("dp8-ep8", 2, 2),
        ("stand-in", 5, 3),
        pytest.param("three axes", 3, 2, marks=pytest.mark.ci),
    ],
)
def test_tokens_and_drafts_are_the_references(sharding, sequences, drafts, tmp_path):
    model = model_under(sharding, tmp_path)
    for seed in range(20):
        (hidden, sampler, _, positions), histories = arguments, _ = random_step(model, sequences, drafts, seed)
        tokens, logprobs, guesses = jax.device_get(sample_and_guess(model, *arguments))
        logits = np.asarray(logits_of(model, hidden))
        expected = expected_of(logits, sampler, histories, positions, model.runtime.text_vocab_size)
        np.testing.assert_array_equal(tokens, expected[0])
        np.testing.assert_allclose(logprobs, expected[1], atol=1e-5, rtol=0)
        np.testing.assert_array_equal(guesses, expected[2])


def test_nan_stays_in_its_own_rows():
    model = exact_model("tiny-bf16", "tp8")
    arguments, _ = random_step(model, 5, 3)
    clean = jax.device_get(sample_and_guess(model, *arguments))
    arguments[0][1] = np.nan
    tokens, logprobs, guesses = spoilt = jax.device_get(sample_and_guess(model, *arguments))
    assert np.isnan(logprobs[1]).all()
    assert {*tokens[1], guesses[1]} <= set(range(model.runtime.text_vocab_size))
    for actual, expected in zip(spoilt, clean, strict=True):
        np.testing.assert_array_equal(np.delete(actual, 1, axis=0), np.delete(expected, 1, axis=0))


def test_a_device_receives_only_its_own_rows_logits_and_two_numbers_for_each_other_result():
    model = exact_model("tiny-bf16", "tp8")
    program = sample_and_guess.lower(model, *random_step(model, 4, 3)[0]).compile().as_text()
    received = Counter()
    for results, name in re.findall(r"= (.*?) (all-[a-z-]+|collective-\w+|reduce-scatter)\(", program):
        received[name] += sum(np.prod(list(map(int, each.split(",")))) for each in re.findall(r"\[(.*?)]", results))
    assert received == {"all-to-all": 16 // 8 * model.config.vocab_size, "all-gather": 2 * (16 + 8 * 4)}
