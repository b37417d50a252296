"""The draft head and the state that drafts leave, on random weights, where nothing is right by luck."""

import jax
import numpy as np
import pytest

from glmjax import SamplingParams
from glmjax.engine.device import speculation
from glmjax.engine.options import EngineOptions
from glmjax.engine.setup import Setup
from glmjax.model.parts.batch import Batch
from tests.support.draft_reference import DraftReference
from tests.support.engines import complete
from tests.support.models import EXACT, cases, edited_copy

pytestmark = pytest.mark.ci

DRAFTS = 3
GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(("tiny-fp8", True), id="index-shared"),
        pytest.param(("tiny-fp8", False), id="index-not-shared", marks=pytest.mark.slow),
        pytest.param(("tiny-flash-fp8", True), id="flash"),
    ],
)
def drafting(request, tmp_path_factory):
    """An engine for one sequence at a time, the reference, the logits of every draft that it makes, and the cases."""
    name, shares_index = request.param
    folder = edited_copy(name, tmp_path_factory.mktemp("mtp"), index_share_for_mtp_iteration=shares_index)
    guess, seen = speculation.guess, {}

    def recording(model, hidden, sampler, positions):
        position, logits = positions[0], model.logits(hidden)[0]
        jax.debug.callback(lambda position, logits: seen.update({int(position): np.asarray(logits)}), position, logits)
        return guess(model, hidden, sampler, positions)

    options = EngineOptions(
        model=folder,
        dtype="float32",
        max_num_seqs=1,
        max_num_batched_tokens=24,
        enable_prefix_caching=False,
        speculative_config={"method": "mtp", "num_speculative_tokens": DRAFTS},
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(speculation, "guess", recording)
        yield Setup(options).start(), DraftReference(folder), seen, cases(name)


@jax.jit
def prefill(model, token_ids, length):
    """The main model's hidden states and all caches for the first `length` tokens, in one piece."""
    batch = Batch(token_ids[:-1], *map(jax.numpy.array, ([length], [0], [[0, 1]])))
    hidden, cache = model(batch, model.new_cache(2, drafts=DRAFTS))
    return hidden, model.draft(batch.with_tokens(token_ids[1:]), hidden, cache)[1]


def state_of(cache, pages, state_index, length, pool):
    """All that later tokens can read of a sequence."""

    def paged(part, size):
        slots = (size * np.array(pages)[:, None] + np.arange(size)).ravel()[: length * size // 64]
        return [np.asarray(array)[:, slots] for array in jax.tree.leaves(part)]

    def last(ring, count):
        return np.asarray(ring.data)[:, state_index][:, :, np.arange(length - count, length) % ring.size]

    parts = paged(cache.latent, 64) + paged(cache.index_keys, 64 // pool)
    if cache.recurrent:
        parts += [cache.recurrent.matrices[:, state_index], last(cache.recurrent.history, 3)]
        parts.append(last(cache.open_pools, length % pool))
    return parts


@pytest.mark.parametrize("accepted", range(DRAFTS + 1))
def test_each_acceptance_length_leaves_plain_decodings_state_and_the_references_drafts(drafting, accepted):
    engine, reference, seen, all_cases = drafting
    case = max(all_cases, key=lambda case: len(case["prompt_token_ids"]) % 100)
    prompt, text = case["prompt_token_ids"], case["prompt_token_ids"] + case["greedy_token_ids"]
    (completion,) = engine.submit(prompt, GREEDY)
    sequence, runner = engine.scheduler.waiting[0], engine.runner
    while not sequence.decoding:
        engine.step()

    # The prompt is queued and has yielded one token. Replace its drafts, and run one step on them.
    drafts = [token_id + (n == accepted) for n, token_id in enumerate(text[len(prompt) + 1 :][:DRAFTS])]
    runner.states = runner.states._replace(
        pending=runner.states.pending.at[sequence.state_index, 1:].set(np.array(drafts))
    )
    engine.step()
    length = int(runner.states.lengths[sequence.state_index])
    assert length == len(prompt) + 1 + accepted

    (hidden, plain), pool = prefill(engine.model, np.array(text), length), engine.model.config.index_kpool
    actual = state_of(runner.cache, sequence.pages, sequence.state_index, length, pool)
    for part, expected in zip(actual, state_of(plain, [0, 1], 0, length, pool), strict=True):
        np.testing.assert_allclose(part, expected, atol=EXACT, rtol=0)

    jax.effects_barrier()
    logits = reference.drafts(np.asarray(hidden[:length], float), text[1 : length + 1], DRAFTS)
    np.testing.assert_allclose([seen[length + 1 + n] for n in range(DRAFTS)], logits, atol=EXACT, rtol=0)
    assert runner.states.pending[sequence.state_index].tolist() == [text[length], *logits.argmax(axis=1)]

    while engine.busy:
        engine.step()
    assert completion.token_ids == case["greedy_token_ids"]
    np.testing.assert_allclose(completion.logprobs, case["greedy_logprobs"], atol=EXACT, rtol=0)


def test_wrong_drafts_leave_greedy_output_unchanged(drafting):
    requests = [(case["prompt_token_ids"], GREEDY) for case in drafting[3]]
    replies = complete(drafting[0], requests)
    assert [reply.token_ids for reply in replies] == [case["greedy_token_ids"] for case in drafting[3]]
