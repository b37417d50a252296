"""The engine on the demo model, in exact mode, with and without drafts."""

import itertools
import json
import random
import re
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from scipy import special, stats

from glmjax import InputError, SamplingParams
from glmjax.engine.options import EngineOptions
from glmjax.engine.setup import Setup
from tests.support.checkpoints import DATA
from tests.support.compiles import no_compilation
from tests.support.engines import complete, demo_engine
from tests.support.models import EXACT, demo_questions, score_replies

GREEDY = SamplingParams(temperature=0, max_tokens=100)
with_and_without_drafts = pytest.mark.parametrize("drafts", [0, pytest.param(4, marks=pytest.mark.ci)])
each_demo = pytest.mark.parametrize("model", ["demo", pytest.param("demo-flash", marks=pytest.mark.ci)])
flash_is_slow = pytest.mark.parametrize("model", ["demo", pytest.param("demo-flash", marks=pytest.mark.slow)])


def prompts_of(conversations):
    prompter = demo_engine(0)[1]
    return [prompter.encode(prompter.render(messages)) for messages in conversations]


def question(text="What is 348 + 275?"):
    return prompts_of([[{"role": "user", "content": text}]])[0]


def mixed_requests():
    rng, prompts = random.Random(0), prompts_of(demo_questions(20)[0])
    options = [
        {"temperature": 0},
        {"temperature": 3.0, "top_k": 30, "logprobs": 3},
        {"temperature": 2.5, "top_p": 0.9, "frequency_penalty": 1.5, "repetition_penalty": 1.3},
        {"temperature": 2.5, "min_p": 0.01, "presence_penalty": 2, "prompt_logprobs": 1},
    ]
    chosen = [rng.choice(prompts[:20] if seed % 4 else prompts[20:24]) for seed in range(64)]
    return [
        (prompt, SamplingParams(seed=seed, max_tokens=rng.randint(1, 56), ignore_eos=True, **rng.choice(options)))
        for seed, prompt in enumerate(chosen)
    ]


@pytest.fixture(scope="module")
def each_alone():
    engine = demo_engine(0)[0]
    return [complete(engine, [request])[0] for request in mixed_requests()]


@with_and_without_drafts
def test_64_requests_under_page_pressure_give_what_each_gives_alone(drafts, each_alone):
    engine = demo_engine(drafts)[0]
    requests, preemptions = mixed_requests(), engine.scheduler.preemptions
    engine.runner.warm_up(steered=False)
    with no_compilation():
        together = [engine.submit(*request)[0] for request in requests]
        while engine.busy:
            engine.step()
    assert engine.scheduler.preemptions > preemptions
    assert engine.scheduler.pages_in_use == 0
    assert [each.token_ids for each in together] == [each.token_ids for each in each_alone]
    for actual, expected in zip(together, each_alone, strict=True):
        np.testing.assert_allclose(actual.logprobs, expected.logprobs, atol=10 * EXACT, rtol=0)
        if expected.top_logprobs:
            assert [top[0][0] for top in actual.top_logprobs] == [top[0][0] for top in expected.top_logprobs]
        if expected.prompt_logprobs:
            np.testing.assert_allclose(actual.prompt_logprobs[1:], expected.prompt_logprobs[1:], atol=10 * EXACT)


def test_the_repetition_penalty_sees_its_own_prompt_and_no_earlier_one():
    engine, prompt = demo_engine(0)[0], question()[:6]

    def next_token(prompt, **options):
        return complete(engine, [(prompt, SamplingParams(temperature=0, max_tokens=1, **options))])[0].token_ids[0]

    plain = next_token(prompt)
    assert plain not in prompt
    next_token([*prompt, plain], repetition_penalty=2.0)
    assert next_token(prompt, repetition_penalty=0.001) in prompt


@flash_is_slow
@with_and_without_drafts
@pytest.mark.ci
def test_the_demo_adds_and_looks_up(model, drafts):
    engine, (conversations, answers) = demo_engine(drafts, model)[0], demo_questions(40)
    before = replace(engine.totals)
    replies = complete(engine, [(prompt, GREEDY) for prompt in prompts_of(conversations)])
    assert min(score_replies([reply.text for reply in replies], answers)) >= 0.95
    accepted = engine.totals.accepted_drafts - before.accepted_drafts
    assert not drafts or 1 + accepted / (engine.totals.decode_steps - before.decode_steps) > 2.5


@each_demo
@with_and_without_drafts
def test_the_demo_gives_transformers_greedy_tokens(model, drafts):
    cases = json.loads((DATA / f"{model}-answers.json").read_text())["cases"]
    replies = complete(demo_engine(drafts, model)[0], [(case["prompt_token_ids"], GREEDY) for case in cases])
    assert [reply.token_ids for reply in replies] == [case["greedy_token_ids"] for case in cases]
    for reply, case in zip(replies, cases, strict=True):
        np.testing.assert_allclose(reply.logprobs, case["greedy_logprobs"], atol=EXACT, rtol=0)


@flash_is_slow
@pytest.mark.ci
def test_drafts_across_eight_tensor_parallel_devices_give_transformers_tokens(model):
    """The README's launch line, in exact mode."""
    cases = json.loads((DATA / f"{model}-answers.json").read_text())["cases"][6:10]  # two sums, two lookups
    speculation, sizes = (
        {"method": "mtp", "num_speculative_tokens": 3},
        {"max_num_seqs": 4, "max_num_batched_tokens": 64},
    )
    engine = Setup(EngineOptions(model=model, sharding="tp8", speculative_config=speculation, **sizes)).start()
    replies = complete(engine, [(case["prompt_token_ids"], GREEDY) for case in cases])
    assert [reply.token_ids for reply in replies] == [case["greedy_token_ids"] for case in cases]
    for reply, case in zip(replies, cases, strict=True):
        np.testing.assert_allclose(reply.logprobs, case["greedy_logprobs"], atol=EXACT, rtol=0)
    assert engine.totals.accepted_drafts > 1.5 * engine.totals.decode_steps


@pytest.mark.slow
def test_data_parallel_ranks_sample_what_one_device_does_and_send_no_histories():
    alone = demo_engine(3)[0]
    speculation, sizes = {"method": "mtp", "num_speculative_tokens": 3}, {"max_num_seqs": 2, "max_model_len": 64}
    engine = Setup(EngineOptions(model="demo", sharding="dp8-ep8", speculative_config=speculation, **sizes)).start()
    options = {"temperature": 1.5, "top_p": 0.9, "frequency_penalty": 1.0, "max_tokens": 12, "ignore_eos": True}
    requests = [(list(range(20, 24 + seed)), SamplingParams(seed=seed, **options)) for seed in range(12)]
    actual, expected = ([reply.token_ids for reply in complete(each, requests)] for each in (engine, alone))
    assert actual == expected

    program = engine.runner.program("finish", engine.sizes.step_shapes()[1]).as_text()
    sent = " ".join(re.findall(r"= (.*?) (?:all-[a-z-]+|collective-\w+|reduce-scatter)\(", program))
    assert "s32[" in sent and f",{engine.model.config.vocab_size}]" not in sent


@pytest.mark.ci
def test_sampling_with_drafts_follows_the_models_distribution():
    """Three tokens from the two likeliest each: eight outcomes, whose probabilities come from plain prefills."""
    plain, speculating, prompt, temperature = demo_engine(0)[0], demo_engine(4)[0], question("7+8"), 9.0
    outcomes = {(): 1.0}
    for _ in range(3):
        requests = [(prompt + list(path), SamplingParams(max_tokens=1, logprobs=2)) for path in outcomes]
        longer = {}
        for (path, probability), reply in zip(outcomes.items(), complete(plain, requests), strict=True):
            token_ids, logprobs = zip(*reply.top_logprobs[0], strict=True)
            shares = special.softmax(np.array(logprobs) / temperature)
            longer |= {(*path, token): probability * share for token, share in zip(token_ids, shares, strict=True)}
        outcomes = longer

    before = replace(speculating.totals)
    params = SamplingParams(temperature=temperature, top_k=2, top_p=1, max_tokens=3, ignore_eos=True)
    draws = complete(speculating, [(prompt, replace(params, seed=seed)) for seed in range(400)])
    counts = Counter(tuple(draw.token_ids) for draw in draws)
    assert counts.keys() == outcomes.keys()
    assert stats.chisquare([counts[path] for path in outcomes], 400 * np.array(list(outcomes.values()))).pvalue > 1e-3
    assert speculating.totals.accepted_drafts > before.accepted_drafts


@with_and_without_drafts
def test_a_warm_prefix_equals_a_cold_one_at_every_page_edge(drafts):
    engine, rng = demo_engine(drafts)[0], random.Random(drafts)
    params = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
    for split in (page * 64 + offset for page, offset in itertools.product((1, 2), (-1, 0, 1))):
        prompt = rng.choices(range(300), k=135)
        complete(engine, [([*prompt[:split], 301, 302], params)])
        (warm,) = complete(engine, [(prompt, params)])
        (cold,) = complete(engine, [(prompt, replace(params, prompt_logprobs=0))])  # scoring reuses nothing
        assert (warm.cached_tokens, cold.cached_tokens) == ((split - bool(drafts)) // 64 * 64, 0)
        assert warm.token_ids == cold.token_ids
        np.testing.assert_allclose(warm.logprobs, cold.logprobs, atol=EXACT, rtol=0)


@with_and_without_drafts
def test_stop_conditions(drafts):
    engine, prompt = demo_engine(drafts)[0], question()
    (whole,) = complete(engine, [(prompt, GREEDY)])
    changes = [{"stop": ["Tens", "5 = 13"]}, {"stop": "is 623.!"}, {"max_tokens": 7}, {"max_tokens": 0}]
    changes += [{"stop_token_ids": [whole.token_ids[1]]}, {"ignore_eos": True, "max_tokens": len(whole.token_ids) + 2}]
    string, unmet, short, none, token, endless = complete(engine, [(prompt, replace(GREEDY, **c)) for c in changes])
    assert (whole.finish_reason, whole.text[-23:]) == ("stop", "</think>The sum is 623.")
    assert (string.finish_reason, string.text) == ("stop", "Line up 348 and 275. Ones: 8 + ")
    assert unmet.text == whole.text
    assert (short.finish_reason, short.token_ids) == ("length", whole.token_ids[:7])
    assert (none.finish_reason, none.token_ids) == ("length", [])
    assert (token.finish_reason, token.token_ids) == ("stop", whole.token_ids[:2])
    assert (endless.finish_reason, endless.token_ids[:-2]) == ("length", whole.token_ids)


@with_and_without_drafts
def test_a_request_can_fill_the_whole_context(drafts):
    engine = demo_engine(drafts)[0]
    (reply,) = complete(engine, [([5] * 370, SamplingParams(ignore_eos=True))])
    assert (len(reply.token_ids), reply.finish_reason) == (10, "length")


def test_choices_differ_and_a_seed_repeats_them():
    engine, params = demo_engine(0)[0], SamplingParams(n=3, temperature=5, max_tokens=8, seed=-1, ignore_eos=True)
    runs = [engine.submit(question(), each) for each in (params, params, replace(params, seed=None))]
    while engine.busy:
        engine.step()
    first, second, unseeded = ([tuple(choice.token_ids) for choice in run] for run in runs)
    assert first == second
    assert len({*first, *unseeded}) == 6


def test_cancelling_frees_pages_and_spares_the_others():
    engine = demo_engine(0)[0]
    kept, running, waiting = (engine.submit(question(), GREEDY)[0] for _ in range(3))
    engine.cancel(waiting)
    while len(running.token_ids) < 3:
        engine.step()
    engine.cancel(running)
    while engine.busy:
        engine.step()
    assert [each.finish_reason for each in (kept, running, waiting)] == ["stop", "abort", "abort"]
    assert running.token_ids == kept.token_ids[:3]
    assert engine.scheduler.pages_in_use == 0


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([], {}, "the prompt is empty"),
        ([1] * 380, {}, "maximum context length is 380 tokens, but the prompt has 380"),
        ([1] * 300, {"max_tokens": 81}, "needs 81 more"),
        ([1, 768], {}, "holds 768, but token ids are integers from 0 to 767"),
        ([1.0], {}, "holds 1.0"),
        ([5, True, 768], {}, "holds True"),
        ([5, 2**32 + 5], {}, "holds 4294967301"),
        ([5, np.True_], {}, "holds np.True_"),
        ([1], {"stop_token_ids": [-1]}, "stop_token_ids holds -1"),
    ],
)
def test_bad_requests_are_named(prompt, options, message):
    with pytest.raises(InputError, match=message):
        demo_engine(0)[0].submit(prompt, SamplingParams(**options))
