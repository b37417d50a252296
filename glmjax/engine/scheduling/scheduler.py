"""Decides what each step runs: requests share the batch, and prompt chunks run beside the decoding sequences.

A step is scheduled while the one before it still runs. So the scheduler does not know a decoding sequence's last
tokens, nor how many of its drafts were accepted. The device does, and pages are provided for the most there can be.
"""

import hashlib
from array import array
from collections import Counter, abc, deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from glmjax.engine.scheduling.host_tier import Copy, HostTier
from glmjax.engine.scheduling.pages import PagePool, Snapshots
from glmjax.engine.scheduling.waiting import Waiting

LOADS_A_STEP = 2  # blocks from the host; each takes the device's time as it lands


@dataclass(eq=False)
class Sequence:
    tokens: list[int]  # the prompt, which choices share until they start; then the output that the host has seen
    max_length: int
    reuses_prefix: bool = True  # not while its prompt has to be scored
    request: int = 0  # sequences with the same number start in the order they came
    salt: str | None = None  # only sequences with the same share cached pages
    images: abc.Sequence[Any] = ()  # each has the position where it starts, and a digest

    rank: int = 0
    state_index: int = -1  # its row of that rank's state, while it runs
    pages: list[int] = field(default_factory=list)
    prefilled: int = 0
    started: bool = False  # it has been in a step since it was admitted
    decoding: bool = False
    in_flight: int = 0  # steps that will each yield it at least one token
    admissions: int = 0
    reused_tokens: int = 0  # found in the prefix cache when it was first admitted
    restored_tokens: int = 0  # those of them that were in host memory
    digests: list[bytes] = field(default_factory=list)  # shared like `tokens`
    published: int = 0
    stops: list[int] = field(default_factory=list)  # page counts at which its prefill pauses for a snapshot


@dataclass(frozen=True)
class Work:
    """One sequence's part of a step."""

    sequence: Sequence
    admission: int
    start: int | None  # of a prompt chunk; None when decoding
    count: int
    samples: bool
    first: bool = False  # its state is new, and must be set up
    save: int | None = None  # the snapshot to copy its state to afterwards

    @property
    def current(self) -> bool:
        """False once the sequence has ended or been preempted: the step's result for it is then dropped."""
        return self.sequence.state_index >= 0 and self.admission == self.sequence.admissions


class Resume(NamedTuple):
    """A copy on the device, of a snapshot into a sequence's state."""

    snapshot: int
    state_index: int


def overshoot(drafts: int) -> int:
    """How far past its `max_length` a sequence may need pages: for steps in flight, and for drafts."""
    return 3 * drafts + 1


def _root_digest(salt: str | None) -> bytes:
    """Longer than a page's, so that no salt can stand for a prefix."""
    return b"" if salt is None else hashlib.sha512(salt.encode(errors="surrogatepass")).digest()


class Scheduler:
    def __init__(
        self,
        pool: PagePool,
        *,
        page_size: int,
        max_sequences: int,
        token_budget: int,
        drafts: int,
        prefix_caching: bool,
        snapshots: Snapshots | None = None,
        host: HostTier | None = None,
    ) -> None:
        """With `snapshots`, a cached prefix is of use only as far as the last one in it."""
        assert token_budget >= max_sequences * (1 + drafts), "every running sequence must be able to decode"
        assert overshoot(drafts) <= page_size, "a step adds at most one page to a sequence"
        self.pool = pool
        self.waiting = Waiting[Sequence]()
        self.running: list[Sequence] = []  # oldest first
        self.preemptions = 0
        self._page_size, self._token_budget, self._drafts = page_size, token_budget, drafts
        self._prefix_caching, self._snapshots = prefix_caching, snapshots
        self._host, self._copies = host, list[Copy | Resume]()
        self._restoring: Sequence | None = None  # admitted, but waiting for its prefix from the host
        self._loads: deque[Copy] = deque()  # that it still needs
        self._being_saved: set[bytes] = set()  # by the step that is being scheduled
        self._free_states = list(reversed(range(max_sequences)))
        self._held_tokens = 0  # of all sequences, running or waiting

    def add(self, sequence: Sequence) -> None:
        self.waiting.add(sequence, sequence.request)
        self._held_tokens += len(sequence.tokens)

    def cost_of(self, sequence: Sequence) -> tuple[int, int]:
        """Of adding it here: how many could then not run, and the tokens to hold, less those found cached."""
        digests = self.digests(sequence)
        pages = len(self.pool.find(digests))
        cached = (pages + (self._host.pages.leading(digests[pages:]) if self._host else 0)) * self._page_size
        return max(len(self.waiting) + 1 - len(self._free_states), 0), self._held_tokens - cached

    def schedule(self) -> list[Work]:
        self._share_batch()
        preemptions = self.preemptions
        self._being_saved.clear()
        step = [work for sequence in list(self.running) if (work := self._decode(sequence))]
        budget = self._token_budget - sum(work.count for work in step)
        if not self._loads:  # the last ones land before this step
            self._end_restoring()
        prefilling = deque(each for each in self.running if not each.decoding and each is not self._restoring)
        while budget and (prefilling or (self.preemptions == preemptions and self._admit())):
            if (sequence := prefilling.popleft() if prefilling else self.running[-1]) is not self._restoring:
                step.append(self._prefill(sequence, budget))
                budget -= step[-1].count
        for _ in range(min(len(self._loads), LOADS_A_STEP)):
            load = self._loads.popleft()
            self._before_writing(list(load.places) if load.kind == "pages" else [])
            self._copies.append(load)
        return step

    def take_copies(self) -> list[Copy | Resume]:
        """What must come before the step that was just scheduled, saves ahead of loads. A step may be only copies."""
        copies, self._copies = self._copies, []
        return copies

    def record(self, sequence: Sequence, tokens: list[int]) -> None:
        """Takes what a step yielded. The last token is not cached yet."""
        sequence.tokens += tokens
        self._held_tokens += len(tokens)
        sequence.in_flight -= 1
        self._publish(sequence, len(sequence.tokens) - 1)

    def remove(self, sequence: Sequence, *, spoiled: bool = False) -> None:
        """The pages and snapshots of a `spoiled` sequence leave the prefix cache."""
        self._held_tokens -= len(sequence.tokens)
        if sequence.state_index < 0:
            self.waiting.remove(sequence)
        else:
            self._release(sequence, spoiled=spoiled)

    def reset_prefix_cache(self) -> None:
        """Running sequences go on, but offer no more pages or snapshots: nothing could find them without the first."""
        self.pool.forget_all()
        if self._snapshots:
            self._snapshots.forget_all()
        if self._host:
            self._host.forget_all()
        for sequence in self.running:
            sequence.published, sequence.stops = self._pages_for(sequence.max_length), []

    def _release(self, sequence: Sequence, *, spoiled: bool = False) -> None:
        self.running.remove(sequence)
        self.pool.release(sequence.pages, spoiled=spoiled)
        if spoiled and self._snapshots:
            self._snapshots.forget(sequence.digests)
        if spoiled and self._host:
            self._host.forget(sequence.digests)
        if sequence is self._restoring:
            self._end_restoring()
        self._free_states.append(sequence.state_index)
        sequence.state_index, sequence.pages, sequence.decoding, sequence.in_flight = -1, [], False, 0

    def _end_restoring(self) -> None:
        self._restoring = None
        self._loads.clear()
        if self._host:
            self._host.unpin()

    def _before_writing(self, pages: list[int]) -> None:
        if self._host:
            self._copies += self._host.before_writing(pages)

    def _preempt(self, sequence: Sequence) -> None:
        self._release(sequence)
        self.waiting.add(sequence, sequence.request, in_front=True)
        self.preemptions += 1

    def _running_by_request(self) -> Counter[int]:
        return Counter(sequence.request for sequence in self.running)

    def _share_batch(self) -> None:
        """A request with over half of a full batch yields a sequence to one with none. Smaller ones lose no work."""
        if self._free_states or not self.waiting:
            return
        running = self._running_by_request()
        [(largest, held)] = running.most_common(1)
        if held > max(len(self.running) // 2, 1) and not running[self.waiting.next(running).request]:
            self._preempt(next(sequence for sequence in reversed(self.running) if sequence.request == largest))

    def _decode(self, sequence: Sequence) -> Work | None:
        if not sequence.decoding or len(sequence.tokens) + sequence.in_flight >= sequence.max_length:
            return None
        reach = len(sequence.tokens) - 1 + (sequence.in_flight + 1) * (1 + self._drafts) + self._drafts
        while (pages := self.pool.take(max(self._pages_for(reach) - len(sequence.pages), 0))) is None:
            self._preempt(youngest := self.running[-1])
            if youngest is sequence:
                return None
        self._before_writing(pages)
        sequence.pages += pages
        sequence.in_flight += 1
        return Work(sequence, sequence.admissions, None, 1 + self._drafts, samples=True)

    def _admit(self) -> bool:
        """Starts the next waiting sequence, if its whole prompt has room: one begun in vain would be wasted work."""
        if not self.waiting or not self._free_states:
            return False
        sequence = self.waiting.next(self._running_by_request())
        digests = self.digests(sequence)[: (len(sequence.tokens) - 1) // self._page_size]
        wanted, needed = digests if sequence.reuses_prefix else [], self._pages_for(len(sequence.tokens) + self._drafts)
        cached = self.pool.find(wanted)
        if needed - len(cached) > self.pool.free:  # as in most steps of a full cache, so the host is not searched
            return False
        usable = found = len(cached) + self._find_on_host(wanted[len(cached) :])
        if self._snapshots:
            usable = next((count for count in range(found, 0, -1) if self._has_snapshot(digests[count - 1])), 0)
            if usable and digests[usable - 1] in self._being_saved:
                return False  # waiting one step is cheaper than running the prefix again
            # Later prompts are likeliest to part from this one where it left a cached prefix, or at its end.
            sequence.stops = sorted({count for count in (found, len(digests)) if count > usable})
            cached = cached[:usable]
        state_on_host = bool(self._snapshots and usable and digests[usable - 1] not in self._snapshots)
        if self._restoring and (usable > len(cached) or state_on_host):
            return False  # one at a time is no slower, and this one may then find its pages on the device
        pages = self.pool.take(needed - len(cached), cached)
        if pages is None:
            return False
        sequence.state_index, sequence.pages, sequence.started = self._free_states.pop(), pages, False
        sequence.prefilled, sequence.published = usable * self._page_size, len(cached)
        if not sequence.admissions:
            sequence.tokens, sequence.digests = list(sequence.tokens), list(sequence.digests)
            sequence.reused_tokens = sequence.prefilled
            sequence.restored_tokens = (usable - len(cached)) * self._page_size
        sequence.admissions += 1
        self.waiting.take(sequence)
        self.running.append(sequence)
        if self._snapshots and usable and not state_on_host:
            self._copies.append(Resume(self._snapshots.use(digests[usable - 1]), sequence.state_index))
        if self._host and (usable > len(cached) or state_on_host):
            self._restoring = sequence
            self._loads += self._host.pages.load(
                dict(zip(digests[len(cached) : usable], pages[len(cached) :], strict=False))
            )
            self._loads += self._host.states.load({digests[usable - 1]: sequence.state_index} if state_on_host else {})
        return True

    def _find_on_host(self, digests: list[bytes]) -> int:
        """How many of these pages, from the first on, can be restored."""
        if not self._host:
            return 0
        self._copies += self._host.before_finding(digests)
        return self._host.pages.leading(digests)

    def _has_snapshot(self, digest: bytes) -> bool:
        assert self._snapshots
        return digest in self._snapshots or bool(self._host and digest in self._host.states)

    def _prefill(self, sequence: Sequence, budget: int) -> Work:
        start, first, save = sequence.prefilled, not sequence.started, None
        end = sequence.stops[0] * self._page_size if sequence.stops else len(sequence.tokens)
        sequence.prefilled, sequence.started = min(start + budget, end), True
        if sequence.stops and sequence.prefilled == end:
            save = self._snapshot_for(sequence.digests[sequence.stops.pop(0) - 1])
        sequence.decoding = sequence.prefilled == len(sequence.tokens)
        sequence.in_flight += sequence.decoding
        self._before_writing(
            sequence.pages[start // self._page_size : self._pages_for(sequence.prefilled + self._drafts)]
        )
        # These pages are not written yet, but every layer writes a step's rows before it reads any.
        self._publish(sequence, sequence.prefilled)
        return Work(sequence, sequence.admissions, start, sequence.prefilled - start, sequence.decoding, first, save)

    def _snapshot_for(self, digest: bytes) -> int:
        assert self._snapshots
        if self._host and (evicted := self._snapshots.evicted_by(digest)) and evicted[0] not in self._being_saved:
            self._copies += self._host.save_snapshot(*evicted)
        self._being_saved.add(digest)
        return self._snapshots.use(digest)

    def _publish(self, sequence: Sequence, cached_tokens: int) -> None:
        digests = self.digests(sequence)
        start, end = sequence.published, min(cached_tokens // self._page_size, len(digests))
        if start < end:
            self.pool.publish(sequence.pages[start:end], digests[start:end])
            sequence.published = end

    def digests(self, sequence: Sequence) -> list[bytes]:
        """Each stands for all that a full page depends on. The draft layer's rows depend on the next token too."""
        digests, span = sequence.digests, self._page_size + bool(self._drafts)
        while self._prefix_caching and (start := len(digests) * self._page_size) + span <= len(sequence.tokens):
            earlier = digests[-1] if digests else _root_digest(sequence.salt)
            digest = hashlib.sha256(earlier + array("I", sequence.tokens[start : start + span]).tobytes())
            for image in sequence.images:  # all have the same tokens; later pages depend on this one
                if start <= image.start < start + self._page_size:
                    digest.update(image.start.to_bytes(4) + image.digest)
            digests.append(digest.digest())
        return digests

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self._page_size)
