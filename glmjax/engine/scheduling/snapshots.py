"""Saved recurrent states. Cached pages alone cannot resume a sequence whose layers also keep such a state."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence


class Snapshots:
    """Spare state indices, each under the digest of the page at whose end it was saved."""

    def __init__(self, state_indices: Iterable[int]) -> None:
        self._free = list(state_indices)
        self._index_of: OrderedDict[bytes, int] = OrderedDict()  # the least recently used first

    def longest(self, digests: Sequence[bytes]) -> int:
        """The most of these pages that end in a snapshot."""
        return next((count for count in range(len(digests), 0, -1) if digests[count - 1] in self._index_of), 0)

    def use(self, digest: bytes) -> int:
        """The state index of this snapshot, or the one to save it in."""
        if digest not in self._index_of:
            self._index_of[digest] = self._free.pop() if self._free else self._index_of.popitem(last=False)[1]
        self._index_of.move_to_end(digest)
        return self._index_of[digest]

    def forget(self, digests: Iterable[bytes]) -> None:
        self._free += [self._index_of.pop(digest) for digest in digests if digest in self._index_of]
