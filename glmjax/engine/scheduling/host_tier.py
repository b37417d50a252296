"""The prefix cache's second tier: which evicted pages and snapshots are in host memory, and the copies that move them.

Pages travel and are kept in blocks, since a copy for each page would cost the host more time than it saves.
An evicted page stays intact until its new owner first writes it, so that is when it is saved.
"""

import itertools
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from glmjax.engine.scheduling.pages import PagePool

Kind = Literal["pages", "state"]
UNUSED = -1


class Copy(NamedTuple):
    """Between a block in host memory and the device. A load lands only when the next step's copies begin."""

    direction: Literal["save", "load"]
    kind: Kind
    block: int
    places: tuple[int, ...]  # for each of the block's entries: a page or a state index, or UNUSED


class Blocks:
    """Those of one kind. The least recently used is overwritten first."""

    def __init__(self, kind: Kind, count: int, size: int) -> None:
        self.kind, self.size = kind, size
        self.pinned: set[int] = set()  # still to be loaded
        self._digests: OrderedDict[int, list[bytes]] = OrderedDict((block, []) for block in range(count))
        self._entry_of: dict[bytes, tuple[int, int]] = {}

    def __contains__(self, digest: bytes) -> bool:
        return digest in self._entry_of

    def leading(self, digests: Iterable[bytes]) -> int:
        """How many of these, from the first on, are here. A waiting sequence asks at every step."""
        return len(list(itertools.takewhile(self._entry_of.__contains__, digests)))

    def touch(self, digests: Iterable[bytes]) -> None:
        """Of those that are here, the last one's block becomes the most recently used."""
        for block, _ in itertools.groupby(self._entry_of[each][0] for each in digests if each in self._entry_of):
            self._digests.move_to_end(block)

    def missing(self, digest_of: dict[int, bytes]) -> dict[int, bytes]:
        return {place: digest for place, digest in digest_of.items() if digest not in self._entry_of}

    def save(self, places: dict[bytes, int]) -> list[Copy]:
        """None if every block is pinned. Then the entries are lost, as they would be without this tier."""
        block = next((block for block in self._digests if block not in self.pinned), None)
        if block is None:
            return []
        self.forget(digest for digest in self._digests.pop(block) if self._entry_of.get(digest, (None,))[0] == block)
        self._digests[block] = list(places)
        self._entry_of |= {digest: (block, entry) for entry, digest in enumerate(places)}
        return [Copy("save", self.kind, block, (*places.values(), *[UNUSED] * (self.size - len(places))))]

    def load(self, places: dict[bytes, int]) -> list[Copy]:
        """Pins the blocks. The first entry's is then the most recently used, so a prefix is evicted from its end."""
        targets: dict[int, list[int]] = {}
        for digest, place in reversed(places.items()):
            block, entry = self._entry_of[digest]
            if block not in targets:
                targets[block] = [UNUSED] * self.size
            targets[block][entry] = place
        self.touch(reversed(places))
        self.pinned |= targets.keys()
        return [Copy("load", self.kind, block, tuple(each)) for block, each in targets.items()]

    def forget(self, digests: Iterable[bytes]) -> None:
        for digest in digests:
            self._entry_of.pop(digest, None)

    def forget_all(self) -> None:
        self._entry_of.clear()


class HostTier:
    def __init__(self, pool: PagePool, blocks: int, block_pages: int, snapshots: int = 0) -> None:
        self.pages, self.states = Blocks("pages", blocks, block_pages), Blocks("state", snapshots, 1)
        self._pool = pool
        self._unsaved: dict[int, bytes] = {}  # evicted pages, oldest first
        pool.on_eviction = self._evicted

    def _evicted(self, digest_of: dict[int, bytes]) -> None:
        self.pages.touch(digest_of.values())
        self._unsaved |= self.pages.missing(digest_of)

    def before_writing(self, pages: Iterable[int]) -> list[Copy]:
        """Saves what these pages held. The pages that are next to go fill the rest of a block."""
        copies: list[Copy] = []
        urgent = [page for page in pages if page in self._unsaved]
        while urgent := [page for page in urgent if page in self._unsaved]:
            places: dict[bytes, int] = {}
            oldest = itertools.islice(self._unsaved, self.pages.size)
            evicted = [(page, self._unsaved[page]) for page in [*urgent, *oldest]]
            for page, digest in itertools.chain(evicted, self._pool.next_to_go()):
                if len(places) == self.pages.size:
                    break
                self._unsaved.pop(page, None)
                if digest not in self.pages:
                    places.setdefault(digest, page)
            copies += self.pages.save(places) if places else []
        return copies

    def before_finding(self, digests: Sequence[bytes]) -> list[Copy]:
        """Saves those that have left the device's tier and not yet reached this one."""
        wanted = set(digests) if self._unsaved else ()
        return self.before_writing([page for page, digest in self._unsaved.items() if digest in wanted])

    def save_snapshot(self, digest: bytes, state_index: int) -> list[Copy]:
        if digest not in self.states:
            return self.states.save({digest: state_index})
        self.states.touch([digest])
        return []

    def unpin(self) -> None:
        self.pages.pinned.clear()
        self.states.pinned.clear()

    def forget(self, digests: Sequence[bytes]) -> None:
        unwanted = set(digests)
        self._unsaved = {page: digest for page, digest in self._unsaved.items() if digest not in unwanted}
        self.pages.forget(unwanted)
        self.states.forget(unwanted)

    def forget_all(self) -> None:
        self._unsaved.clear()
        self.pages.forget_all()
        self.states.forget_all()
