"""One device in the place of several, to time or check one rank's work on a machine that lacks the others."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int32, Shaped

from glmjax.parallel.peers import Peers


class StandIn(Peers):
    """It plays the last of `count`, and copies of its data stand in for the others'. With a count of 1 it is exact."""

    @property
    def index(self) -> int:
        return self.count - 1

    def sum(self, partial: Shaped[Array, "*shape"]) -> Shaped[Array, "*shape"]:
        return partial

    def gather(self, part: Shaped[Array, "..."], axis: int = 0) -> Shaped[Array, "..."]:
        return jnp.concatenate([part] * self.count, axis)

    def stack(self, part: Shaped[Array, "*shape"]) -> Shaped[Array, "count *shape"]:
        # In words, which XLA copies at the memory's speed. The barriers make each array once, as for a collective.
        words = jax.lax.optimization_barrier(part.view(jnp.uint32))
        return jax.lax.optimization_barrier(jnp.broadcast_to(words, (self.count, *words.shape))).view(part.dtype)

    def scatter_sum(self, partial: Shaped[Array, "all_rows width"]) -> Shaped[Array, "own_rows width"]:
        return partial[: len(partial) // self.count]

    def all_to_all(self, shares: Shaped[Array, "count *shape"]) -> Shaped[Array, "count *shape"]:
        return shares

    def local_ids(self, ids: Int32[Array, " tokens"], each: int) -> Int32[Array, " tokens"]:
        return ids % each  # or most tokens would be zeros, and route alike

    def on_whole_rows(self, work: Callable[..., Array], part: Float[Array, "rows columns"]) -> Shaped[Array, "rows n"]:
        return work(self.gather(part, axis=1), jnp.arange(len(part)))  # all, or sequences would get others' tokens

    def argmax(self, score: Callable[..., Array], part: Float[Array, "rows columns"]) -> Int32[Array, " rows"]:
        return jax.lax.argmax(score(self.gather(part, axis=1), 0), 1, jnp.int32)

    def _all_shares(self, share: Callable[..., Array]) -> Int32[Array, "runs count run width"]:
        return jnp.maximum(super()._all_shares(share), 0)  # a copied selection may be too short for its row


class ThoroughStandIn(StandIn):
    """It does every device's share of rows. Copied selections would hold later tokens, on which kernels may differ."""

    def _all_shares(self, share: Callable[..., Array]) -> Int32[Array, "runs count run width"]:
        return jax.lax.map(share, jnp.arange(self.count))[:, :, 0].swapaxes(0, 1)
