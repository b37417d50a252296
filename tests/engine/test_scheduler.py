"""The scheduler and the page pool against a pretend device that checks every read."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from glmjax.engine.scheduling.host_tier import UNUSED, HostTier
from glmjax.engine.scheduling.pages import PagePool, Snapshots
from glmjax.engine.scheduling.ranks import Ranks
from glmjax.engine.scheduling.scheduler import Resume, Scheduler, Sequence, overshoot

PAGE = 8


def next_token(tokens):
    return hash(tuple(tokens)) % 3


class Device:
    """Caches, for each position, the tokens that its row depends on. Like the real one, it runs a step behind."""

    def __init__(self, drafts, rng, recurrent):
        self.drafts, self.rng = drafts, rng
        self.states = {} if recurrent else None  # for each state index or snapshot, the tokens that it has taken in
        self.rows, self.tables, self.texts = {}, {}, {}
        self.blocks, self.loading = {}, []

    def copy(self, copies):
        """Resumes come first, then saves. A load then reads its block, and lands a step later."""
        for copy, entries in self.loading:
            for place, entry in zip(copy.places, entries, strict=True):
                if place != UNUSED and copy.kind == "state":
                    self.states[place] = entry
                elif place != UNUSED:
                    self.rows |= {(place, at): row for at, row in enumerate(entry)}
        self.loading = []
        for copy in sorted(copies, key=lambda copy: not isinstance(copy, Resume) and 1 + (copy.direction == "load")):
            if isinstance(copy, Resume):
                self.states[copy.state_index] = self.states[copy.snapshot]
            elif copy.direction == "load":
                self.loading.append((copy, self.blocks[copy.kind, copy.block]))
            elif copy.kind == "state":
                self.blocks[copy.kind, copy.block] = [self.states[place] for place in copy.places]
            else:
                pages = [[self.rows.get((page, at)) for at in range(PAGE)] for page in copy.places]
                self.blocks[copy.kind, copy.block] = pages

    def run(self, step):
        for work in step:
            sequence = work.sequence
            if work.first:
                self.tables[sequence.state_index] = dict(enumerate(sequence.pages))
                self.texts[sequence.state_index] = list(sequence.tokens)
            self.tables[sequence.state_index][len(sequence.pages) - 1] = sequence.pages[-1]
        results = [self._write(work) for work in step]
        for work in step:
            if work.save is not None:
                self.states[work.save] = self.states[work.sequence.state_index]
        for work, (_, end) in zip(step, results, strict=True):
            state_index = work.sequence.state_index
            assert [self.rows[self._place(state_index, at)] for at in range(end)] == [
                self._row(state_index, at) for at in range(end)
            ]
        return [(work, tokens) for work, (tokens, _) in zip(step, results, strict=True)]

    def _write(self, work):
        state_index, text = work.sequence.state_index, self.texts[work.sequence.state_index]
        start = len(text) - 1 if work.start is None else work.start
        valid = self.rng.randint(1, work.count) if work.start is None else work.count
        known = len(text)
        for _ in range(valid if work.start is None else work.samples):
            text.append(next_token(text))
        for at in range(start, start + work.count + self.drafts * work.samples):
            self.rows[self._place(state_index, at)] = (
                self._row(state_index, at) if at < start + valid else "a rejected draft"
            )
        if self.states is not None:
            assert not start or self.states[state_index] == text[:start]
            self.states[state_index] = text[: start + valid]
        return text[known:], start + valid

    def _place(self, state_index, position):
        return self.tables[state_index][position // PAGE], position % PAGE

    def _row(self, state_index, position):
        return self.texts[state_index][: position + 1 + bool(self.drafts)]


def alone(prompt, max_length):
    tokens = list(prompt)
    while len(tokens) < max_length:
        tokens.append(next_token(tokens))
    return tokens


def make_scheduler(pages, max_sequences=4, budget=64, drafts=0, prefix_caching=True, snapshots=0, host=None):
    sizes = {"page_size": PAGE, "max_sequences": max_sequences, "token_budget": budget, "drafts": drafts}
    spare = Snapshots(range(max_sequences, max_sequences + snapshots)) if snapshots and prefix_caching else None
    pool = PagePool(pages)
    tier = HostTier(pool, *host) if host and prefix_caching else None
    return Scheduler(pool, **sizes, prefix_caching=prefix_caching, snapshots=spare, host=tier)


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(
    seed=st.integers(0, 2**32),
    max_sequences=st.integers(1, 12),
    drafts=st.integers(0, 2),
    spare_pages=st.integers(0, 20),
    spare_budget=st.integers(0, 30),
    prefix_caching=st.sampled_from([True, True, True, False]),
    snapshots=st.sampled_from([0, 0, 1, 2, 9]),
    requests=st.sampled_from([1, 2, 4, 100]),
    host=st.sampled_from([None, (1, 1, 1), (2, 3, 1), (6, 2, 2), (40, 1, 20), (40, 4, 20)]),
)
def test_any_traffic_gives_each_request_its_own_tokens_and_leaks_no_page(
    seed, max_sequences, drafts, spare_pages, spare_budget, prefix_caching, snapshots, requests, host
):
    rng, longest = random.Random(seed), 48
    pages = -(-(longest + overshoot(drafts)) // PAGE) + spare_pages
    budget = max_sequences * (1 + drafts) + spare_budget
    scheduler = make_scheduler(pages, max_sequences, budget, drafts, prefix_caching, snapshots, host)
    device = Device(drafts, rng, recurrent=snapshots > 0)
    stems = [rng.choices(range(3), k=32) for _ in range(rng.choice([2, 5]))]
    prompts = [rng.choice(stems)[: rng.randint(0, 32)] + rng.choices(range(3), k=rng.randint(1, 4)) for _ in range(20)]
    hashed = [(prompt, Ranks([scheduler]).digests(prompt)) for prompt in prompts]
    arrivals = [
        Sequence(prompt, rng.randint(len(prompt) + 1, longest), request=rng.randrange(requests), digests=digests)
        for prompt, digests in rng.choices(hashed, k=20)  # some share both lists, as choices do
    ]
    expected = {sequence: alone(sequence.tokens, sequence.max_length) for sequence in arrivals}

    live, in_flight = [], []
    for _ in range(3000):
        while arrivals and rng.random() < 0.6:
            live.append(arrivals.pop())
            scheduler.add(live[-1])
        if live and rng.random() < (0.2 if scheduler._restoring else 0.02):
            live.remove(cancelled := rng.choice([scheduler._restoring or rng.choice(live), rng.choice(live)]))
            scheduler.remove(cancelled, spoiled=rng.random() < 0.2)
            expected[cancelled] = expected[cancelled][: len(cancelled.tokens)]
        if rng.random() < 0.02:
            scheduler.reset_prefix_cache()
        step = scheduler.schedule()
        device.copy(scheduler.take_copies())
        assert sum(work.count for work in step) <= budget
        assert len({work.sequence.state_index for work in step}) == len(step)
        finished, in_flight = in_flight, device.run(step)
        for work, tokens in finished:
            if work.current and work.samples:
                sequence = work.sequence
                scheduler.record(sequence, tokens[: sequence.max_length - len(sequence.tokens)])
                if len(sequence.tokens) == sequence.max_length:
                    scheduler.remove(sequence)
                    live.remove(sequence)
        assert scheduler.pool.free + len({page for each in scheduler.running for page in each.pages}) == pages
        if not live and not arrivals:
            break
    assert [sequence.tokens for sequence in expected] == list(expected.values())
    assert scheduler.pool.free == pages
    for blocks in (scheduler._host.pages, scheduler._host.states) if scheduler._host else ():
        assert not blocks.pinned and len(blocks._digests) == host[0 if blocks.kind == "pages" else 2]
        assert all(blocks._digests[block][entry] == digest for digest, (block, entry) in blocks._entry_of.items())


def run_alone(scheduler, prompt):
    """Returns the sequence, and the copies of each step up to its first token."""
    scheduler.add(sequence := Sequence(prompt, len(prompt) + 1))
    copies = []
    while not sequence.decoding:
        scheduler.schedule()
        copies.append([copy.direction for copy in scheduler.take_copies() if not isinstance(copy, Resume)])
    scheduler.remove(sequence)
    return sequence, copies


@pytest.mark.parametrize("snapshots", [0, 1])
def test_an_evicted_prefix_comes_back_a_few_blocks_a_step_and_is_saved_only_once(snapshots):
    scheduler = make_scheduler(pages=11, budget=99, snapshots=snapshots, host=(20, 2, 2))
    first, second = ([token] * (10 * PAGE + 1) for token in (1, 2))
    for prompt in (first, second):
        assert run_alone(scheduler, prompt)[0].reused_tokens == 0
    again, copies = run_alone(scheduler, first)
    assert again.reused_tokens == again.restored_tokens == 10 * PAGE
    assert [step.count("load") for step in copies] == [2, 2, 1 + snapshots, 0]
    again, copies = run_alone(scheduler, second)
    assert again.restored_tokens == 10 * PAGE and not any("save" in step for step in copies)
    scheduler.reset_prefix_cache()
    assert run_alone(scheduler, first)[0].reused_tokens == 0


def test_others_decode_while_a_prefix_is_restored_and_its_choices_share_it():
    scheduler, prompt = make_scheduler(pages=14, budget=99, host=(20, 1)), [1] * (6 * PAGE + 1)
    for each in (prompt, [2] * (13 * PAGE + 1)):
        run_alone(scheduler, each)
    other, *choices = Sequence([3], 30), Sequence(prompt, 60), Sequence(prompt, 60)
    for sequence in (other, *choices):
        scheduler.add(sequence)
    assert [len(scheduler.schedule()) for _ in range(4)] == [1, 1, 1, 3]
    assert [(each.reused_tokens, each.restored_tokens) for each in choices] == [(6 * PAGE,) * 2, (6 * PAGE, 0)]


def test_a_reset_empties_every_ranks_prefix_cache_and_spares_running_sequences():
    schedulers = [make_scheduler(pages=20, snapshots=2) for _ in range(2)]
    ranks, prompt = Ranks(schedulers), [1] * (3 * PAGE + 1)

    def reused_tokens():
        for scheduler in schedulers:
            scheduler.add(Sequence(prompt, 40))
        ranks.schedule()
        return [scheduler.running[-1].reused_tokens for scheduler in schedulers]

    assert (reused_tokens(), reused_tokens()) == ([0, 0], [3 * PAGE] * 2)
    held = [list(sequence.pages) for sequence in ranks.running]
    ranks.reset_prefix_cache()
    assert [sequence.pages for sequence in ranks.running] == held
    assert not any(ranks.digests(prompt)[-1] in scheduler._snapshots for scheduler in schedulers)
    assert (reused_tokens(), reused_tokens()) == ([0, 0], [3 * PAGE] * 2)


def test_prompt_chunks_run_beside_decoding():
    scheduler = make_scheduler(pages=20, budget=10)
    scheduler.add(Sequence([1] * 4, 20))
    scheduler.add(Sequence([2] * 18, 20))
    steps = [[(work.start, work.count) for work in scheduler.schedule()] for _ in range(3)]
    assert steps == [[(0, 4), (0, 6)], [(None, 1), (6, 9)], [(None, 1), (15, 3)]]


def queue(scheduler, requests):
    sequences = [Sequence([1], 30, request=request) for request in requests]
    for sequence in sequences:
        scheduler.add(sequence)
    return sequences


def running_after_a_step(scheduler):
    scheduler.schedule()
    return [sequence.request for sequence in scheduler.running]


def test_requests_take_turns_and_each_keeps_its_own_order():
    scheduler, started = make_scheduler(pages=20, max_sequences=1), []
    sequences = queue(scheduler, [1, 1, 1, 2, 2, 3])
    while scheduler.waiting:
        [work] = scheduler.schedule()
        started.append(sequences.index(work.sequence))
        scheduler.remove(work.sequence)
    assert (started, scheduler.preemptions) == ([0, 3, 5, 1, 4, 2], 0)


def test_room_in_the_batch_goes_to_the_request_that_has_the_fewest():
    scheduler = make_scheduler(pages=20)
    queue(scheduler, [1] * 9 + [2] * 9)
    for _ in range(3):
        assert sorted(running_after_a_step(scheduler)) == [1, 1, 2, 2]
        scheduler.remove(scheduler.running[-1])


def test_a_request_gives_way_to_newcomers_until_it_has_half():
    scheduler = make_scheduler(pages=20)
    queue(scheduler, [1] * 9)
    assert running_after_a_step(scheduler) == running_after_a_step(scheduler) == [1, 1, 1, 1]
    queue(scheduler, [2, 2, 3, 4])
    assert [running_after_a_step(scheduler) for _ in range(3)] == [[1, 1, 1, 2], [1, 1, 2, 3], [1, 1, 2, 3]]
    assert scheduler.preemptions == 2


def test_choices_do_not_share_the_digests_of_their_output():
    scheduler, prompt = make_scheduler(pages=20), [1] * (2 * PAGE - 1)
    digests = Ranks([scheduler]).digests(prompt)
    choices = [Sequence(prompt, 30, digests=digests) for _ in range(2)]
    for choice in choices:
        scheduler.add(choice)
    scheduler.schedule()
    for token, choice in enumerate(choices):
        scheduler.record(choice, [token])
    assert [choice.digests for choice in choices] == [Ranks([scheduler]).digests([*prompt, n]) for n in range(2)]


def test_a_sequence_goes_to_the_emptiest_rank_unless_another_has_its_prefix():
    ranks, sequences = Ranks([make_scheduler(pages=20) for _ in range(3)]), [Sequence([n] * 17, 30) for n in range(3)]
    for sequence in sequences:
        ranks.add(sequence)
    assert [work.sequence.rank for work in ranks.schedule()] == [0, 1, 2]
    ranks.add(follower := Sequence([2] * 20, 30))
    assert follower.rank == 2


def test_choices_share_their_prompt_until_they_start_and_leave_no_load_behind():
    scheduler, prompt = make_scheduler(pages=20, max_sequences=1), [1, 2, 3]
    first, second = Sequence(prompt, 9), Sequence(prompt, 9)
    for sequence in (first, second):
        scheduler.add(sequence)
    scheduler.schedule()
    scheduler.record(first, [4])
    assert (first.tokens, second.tokens, second.tokens is prompt) == ([1, 2, 3, 4], [1, 2, 3], True)
    assert scheduler.cost_of(Sequence([0], 9)) == (2, 7)
    for sequence in (first, second):
        scheduler.remove(sequence)
    assert scheduler.cost_of(Sequence([0], 9)) == (0, 0)


def test_the_least_recently_used_prefix_is_evicted_from_its_end():
    pool = PagePool(4)
    for name in (b"a", b"b"):
        pages = pool.take(2)
        pool.publish(pages, [name, name * 2])
        pool.release(pages)
    pool.take(1)
    assert [len(pool.find([name, name * 2])) for name in (b"a", b"b")] == [1, 2]
    assert pool.take(4) is None
