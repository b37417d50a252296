"""The sequences that wait to run, in a line for each request."""

import itertools
from collections import Counter, OrderedDict
from collections.abc import Iterator
from typing import Generic, TypeVar

_Item = TypeVar("_Item")


class Waiting(Generic[_Item]):
    """Any thread may count or list them."""

    def __init__(self) -> None:
        self._lines: OrderedDict[int, OrderedDict[_Item, None]] = OrderedDict()  # in the order of their turns
        self._request_of: dict[_Item, int] = {}

    def __len__(self) -> int:
        return len(self._request_of)

    def __iter__(self) -> Iterator[_Item]:
        return iter(list(self._request_of))

    def add(self, item: _Item, request: int, *, in_front: bool = False) -> None:
        self._request_of[item] = request
        self._lines.setdefault(request, OrderedDict())[item] = None
        if in_front:
            self._lines[request].move_to_end(item, last=False)
            self._lines.move_to_end(request, last=False)

    def next(self, running: Counter[int]) -> _Item:
        """The first of the request that has the fewest `running`. Requests with equally few take turns."""
        candidates = itertools.islice(self._lines, len(running) + 1)  # so many include one that has none
        return next(iter(self._lines[min(candidates, key=running.__getitem__)]))

    def take(self, item: _Item) -> None:
        """Its request has had its turn."""
        self._lines.move_to_end(self._request_of[item])
        self.remove(item)

    def remove(self, item: _Item) -> None:
        request = self._request_of.pop(item)
        del self._lines[request][item]
        if not self._lines[request]:
            del self._lines[request]
