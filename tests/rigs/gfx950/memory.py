"""Device memory and the LDS, with every access checked."""

from collections.abc import Iterator

import numpy as np

POISON = 0xFF
_SPACING_BITS = 40  # no overrun of one buffer reaches another, and 255 of them fit in 48-bit addresses
_START = 2**32 - 256  # so that the addresses in a buffer soon carry into their high word


class Fault(Exception):
    """The code did something that it must not."""


def _items(data: np.ndarray, size: int) -> np.ndarray:
    """A view in which item i is the `size` bytes from byte i on."""
    return np.ndarray(max(len(data) - size + 1, 0), f"V{size}", data, strides=(1,))


class Memory:
    """Gives the host's arrays addresses. They are not copied, and one that is read-only stays so."""

    def __init__(self) -> None:
        self._buffers: dict[int, tuple[str, np.ndarray]] = {}

    def place(self, name: str, array: np.ndarray) -> int:
        number = len(self._buffers) + 1
        self._buffers[number] = name, array.reshape(-1).view(np.uint8)
        return (number << _SPACING_BITS) + _START

    def load(self, addresses: np.ndarray, size: int) -> np.ndarray:
        values = np.empty(len(addresses), f"V{size}")
        for which, data, offsets in self._find(addresses, size, writing=False):
            values[which] = _items(data, size)[offsets]
        return values

    def store(self, addresses: np.ndarray, values: np.ndarray) -> None:
        for which, data, offsets in self._find(addresses, values.itemsize, writing=True):
            _items(data, values.itemsize)[offsets] = values[which]

    def update(self, addresses: np.ndarray, operation: np.ufunc, words: np.ndarray) -> None:
        """Atomically."""
        for which, data, offsets in self._find(addresses, 4, writing=True):
            if (offsets % 4).any():
                raise Fault("an atomic access is not aligned")
            operation.at(data.view(np.uint32), offsets // 4, words[which])

    def _find(
        self, addresses: np.ndarray, size: int, writing: bool
    ) -> Iterator[tuple[np.ndarray | slice, np.ndarray, np.ndarray]]:
        """For each buffer that is met: which of the addresses lie in it, its bytes, and their offsets."""
        if not len(addresses):
            return
        lowest, highest = int(addresses.min()), int(addresses.max())
        number = lowest >> _SPACING_BITS
        if number not in self._buffers:
            raise Fault(f"address {lowest:#x} is in no buffer")
        if highest >> _SPACING_BITS != number:
            numbers = addresses >> _SPACING_BITS
            for which in (numbers == each for each in np.unique(numbers)):
                yield from ((which, *found[1:]) for found in self._find(addresses[which], size, writing))
            return
        (name, data), start = self._buffers[number], (number << _SPACING_BITS) + _START
        if lowest < start or highest + size > start + len(data):
            reach = f"bytes {lowest - start} to {highest + size - start}"
            raise Fault(f"an access reaches {reach} of {name}, which has {len(data)}")
        if writing and not data.flags.writeable:
            raise Fault(f"{name} is written, but is not a result")
        yield slice(None), data, addresses - start


class Lds:
    """That of several workgroups, end to end."""

    def __init__(self, workgroups: int, size: int) -> None:
        self._size, self._data = size, np.full(workgroups * size, POISON, np.uint8)

    def places(self, workgroups: np.ndarray, addresses: np.ndarray, size: int, active: np.ndarray) -> np.ndarray:
        """Where these addresses lie in `items`. Those of inactive lanes lie anywhere."""
        addresses = addresses * active
        if (end := int(addresses.max()) + size) > self._size:
            raise Fault(f"an access reaches byte {end} of the LDS, which has {self._size}")
        return workgroups * self._size + addresses

    def items(self, size: int) -> np.ndarray:
        return _items(self._data, size)
