"""A step's tokens, dealt out to devices. The step holds its rows in the dealt order, so no exchange reorders them."""

from dataclasses import dataclass
from typing import TypeVar, cast

import jax
from jaxtyping import Array, Shaped

from glmjax.parallel.peers import Peers
from pallas_kernels.arrays.padding import pad_rows

T = TypeVar("T")


@dataclass(frozen=True)
class TokenShares:
    peers: Peers
    run: int  # adjacent tokens that go to one device, before the next gets its turn

    def dealt(self, rows: Shaped[Array, "tokens ..."]) -> Shaped[Array, "padded_tokens ..."]:
        """The first device's rows, then the second's, and so on."""
        runs = pad_rows(rows, self.peers.count * self.run).reshape(-1, self.peers.count, self.run, *rows.shape[1:])
        return runs.swapaxes(0, 1).reshape(-1, *rows.shape[1:])

    def own(self, dealt: Shaped[Array, "tokens ..."]) -> Shaped[Array, "own_tokens ..."]:
        return dealt.reshape(self.peers.count, -1, *dealt.shape[1:])[self.peers.index]

    def gather(self, own: T) -> T:
        """All devices' rows of these arrays, in the dealt order."""
        return cast(T, jax.tree.map(self.peers.gather, own))

    def in_order(self, own: Shaped[Array, "own_tokens width"], tokens: int) -> Shaped[Array, "tokens width"]:
        """All devices' rows, in the order that they had before they were dealt."""
        runs = self.gather(own).reshape(self.peers.count, -1, self.run, own.shape[1])
        return runs.swapaxes(0, 1).reshape(-1, own.shape[1])[:tokens]
