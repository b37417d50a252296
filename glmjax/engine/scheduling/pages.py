"""The page pool and the state snapshots, which are also the prefix cache: each is kept until its room is needed."""

import itertools
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence


class PagePool:
    def __init__(self, size: int) -> None:
        self.size = size
        self.on_eviction: Callable[[dict[int, bytes]], None] = lambda digest_of: None
        self._free: OrderedDict[int, None] = OrderedDict.fromkeys(range(size))  # the next to go first
        self._users: Counter[int] = Counter()
        self._page_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        """Pages that no sequence holds, cached ones included."""
        return len(self._free)

    def find(self, digests: Iterable[bytes]) -> list[int]:
        """The cached pages of the longest prefix."""
        return [self._page_of[digest] for digest in itertools.takewhile(self._page_of.__contains__, digests)]

    def take(self, count: int, cached: Sequence[int] = ()) -> list[int] | None:
        """The `cached` pages followed by `count` new ones; or None, and no change, if there are too few."""
        if count + sum(page in self._free for page in cached) > self.free:
            return None
        for page in cached:
            self._free.pop(page, None)
        new = [self._free.popitem(last=False)[0] for _ in range(count)]
        if evicted := self._forget(new):
            self.on_eviction(evicted)
        self._users.update([*cached, *new])
        return [*cached, *new]

    def next_to_go(self) -> Iterator[tuple[int, bytes]]:
        """The cached pages that nobody holds, with their digests, in the order of eviction."""
        return ((page, self._digest_of[page]) for page in self._free if page in self._digest_of)

    def publish(self, pages: Sequence[int], digests: Sequence[bytes]) -> None:
        """Offers full pages to later sequences that start with the same tokens."""
        for page, digest in zip(pages, digests, strict=True):
            if digest not in self._page_of:
                self._page_of[digest], self._digest_of[page] = page, digest

    def release(self, pages: Sequence[int], *, spoiled: bool = False) -> None:
        if spoiled:
            self._forget(pages)
        # Last page first, so a cached prefix is eaten from its end and what remains of it can still be found.
        for page in reversed(pages):
            self._users[page] -= 1
            if not self._users[page]:
                self._free[page] = None
                self._free.move_to_end(page, last=page in self._digest_of)

    def forget_all(self) -> None:
        """Empties the prefix cache. Sequences keep the pages that they hold."""
        self._page_of.clear()
        self._digest_of.clear()

    def _forget(self, pages: Iterable[int]) -> dict[int, bytes]:
        """Returns those that were cached, with their digests."""
        cached = {page: self._digest_of.pop(page) for page in pages if page in self._digest_of}
        for digest in cached.values():
            del self._page_of[digest]
        return cached


class Snapshots:
    """Saved recurrent states, without which pages cannot resume a sequence. Each is under its last page's digest."""

    def __init__(self, state_indices: Iterable[int]) -> None:
        self._free = list(state_indices)
        self._index_of: OrderedDict[bytes, int] = OrderedDict()  # the least recently used first

    def __contains__(self, digest: bytes) -> bool:
        return digest in self._index_of

    def evicted_by(self, digest: bytes) -> tuple[bytes, int] | None:
        """The snapshot, with its state index, that saving this one would overwrite."""
        return None if self._free or digest in self else next(iter(self._index_of.items()))

    def use(self, digest: bytes) -> int:
        """The state index of this snapshot, or the one to save it in."""
        if digest not in self._index_of:
            self._index_of[digest] = self._free.pop() if self._free else self._index_of.popitem(last=False)[1]
        self._index_of.move_to_end(digest)
        return self._index_of[digest]

    def forget(self, digests: Iterable[bytes]) -> None:
        self._free += [self._index_of.pop(digest) for digest in digests if digest in self._index_of]

    def forget_all(self) -> None:
        self.forget(list(self._index_of))
