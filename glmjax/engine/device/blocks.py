"""Packs pages or snapshots of the cache into blocks, and unpacks them. Both are for use inside `shard_map`.

A device's piece of a block is one flat array, so one transfer. Where devices hold the same part of a page, each packs
only its share of the block, and an all-gather restores the rest.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int32, Shaped, UInt32

from glmjax.engine.scheduling.host_tier import UNUSED, Kind
from glmjax.model.parts.cache import Cache
from glmjax.parallel.peers import Peers

Piece = UInt32[Array, " words"]
_FIELDS = {"pages": ("latent", "index_keys"), "state": ("recurrent",)}


@dataclass(frozen=True)
class Packing:
    kind: Kind
    count: int  # of the cache's pages or states
    copies: Cache  # as `Cache.copies` gives them
    in_words: bool  # a GPU copies words twice as fast, but a CPU would copy the cache to view it so

    def take(self, cache: Cache, places: Int32[Array, "1 blocks entries"]) -> list[Piece]:
        def share(array: Shaped[Array, "layers ..."], peers: Peers, entries: Int32[Array, " entries"]) -> Piece:
            own = jnp.maximum(entries.reshape(peers.count, -1)[peers.index], 0)
            return self._by_entry(array)[self._rows(array, own)].reshape(-1).view(jnp.uint32)

        return [jnp.concatenate([share(*each, entries) for each in self._arrays(cache)]) for entries in places[0]]

    def put(self, cache: Cache, places: Int32[Array, "1 blocks entries"], pieces: list[Piece]) -> Cache:
        written, start = [], 0
        for array, peers in self._arrays(cache):
            flat = self._by_entry(array)
            end = start + array.nbytes // self.count * places.shape[2] // peers.count // pieces[0].dtype.itemsize
            for entries, piece in zip(places[0], pieces, strict=True):
                values = peers.gather(piece[start:end].view(flat.dtype).reshape(-1, flat.shape[1]))
                flat = flat.at[self._rows(array, entries)].set(values, mode="drop", unique_indices=True)
            written.append(flat.view(array.dtype).reshape(array.shape))
            start = end
        names = _FIELDS[self.kind]
        parts = jax.tree.unflatten(jax.tree.structure([getattr(cache, name) for name in names]), written)
        return cache._replace(**dict(zip(names, parts, strict=True)))

    def _arrays(self, cache: Cache) -> list[tuple[Shaped[Array, "layers ..."], Peers]]:
        """Those that a block holds, each with the devices that have the same."""
        fields = ((getattr(cache, name), getattr(self.copies, name)) for name in _FIELDS[self.kind])
        return [(array, peers) for part, peers in fields for array in jax.tree.leaves(part)]

    def _by_entry(self, array: Shaped[Array, "layers ..."]) -> Shaped[Array, "layers*count width"]:
        """To scatter along any axis but the first, XLA would transpose the whole cache."""
        return array.reshape(len(array) * self.count, -1).view(jnp.uint32 if self.in_words else array.dtype)

    def _rows(self, array: Shaped[Array, "layers ..."], places: Int32[Array, " entries"]) -> Int32[Array, " rows"]:
        """Entry by entry. Those of an unused one lie past the end, and are all different."""
        layers = len(array)
        past_the_end = layers * self.count + jnp.arange(len(places) * layers).reshape(-1, layers)
        rows = places[:, None] + self.count * jnp.arange(layers)
        return jnp.where(places[:, None] == UNUSED, past_the_end, rows).reshape(-1)
