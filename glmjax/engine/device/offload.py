"""Moves blocks of pages, and snapshots, between the cache and pinned host memory.

Where devices hold the same part of a page, each keeps only its share of a block, and an all-gather restores the rest.
Transfers run on streams of their own. A load runs beside one step and enters the cache after it, so no step waits.
"""

import functools
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, SingleDeviceSharding
from jaxtyping import Array, Int32, Shaped

from glmjax.engine.scheduling.host_tier import UNUSED, Copy, Kind
from glmjax.engine.sizing import SAVES_IN_FLIGHT, Sizes
from glmjax.errors import InputError, first_line
from glmjax.loading.host_memory import LIMIT_VARIABLE
from glmjax.machine import compiling
from glmjax.model.decoder import Decoder
from glmjax.model.parts.cache import Cache
from glmjax.parallel.peers import Peers

Block = list[list[Array]]  # for each of its arrays, the piece of each of this host's devices in the rank


class _Programs(NamedTuple):
    take: Callable[..., list[Array]]
    put: Callable[..., Cache]
    entries: int


class Offload:
    def __init__(self, model: Decoder, sizes: Sizes) -> None:
        assert sizes.host
        self._sizes, self._host_sizes, layout = sizes, sizes.host, model.runtime.layout
        self._pieces = NamedSharding(layout.mesh, PartitionSpec(layout.mesh.axis_names))
        by_rank, cache = layout.sharding("sequences"), jax.tree.map(lambda each: each.spec, model.cache_shardings)
        self._rank_of = {
            device: index[0].start or 0 for device, index in by_rank.devices_indices_map((sizes.ranks,)).items()
        }

        def programs(kind: Kind, count: int, entries: int) -> _Programs:
            parts = functools.partial(_parts, kind, Cache.copies(layout))
            on_devices = functools.partial(jax.shard_map, mesh=layout.mesh, check_vma=False)
            specs, pieces = (cache, by_rank.spec), self._pieces.spec
            take = on_devices(functools.partial(_take, parts, count), in_specs=specs, out_specs=pieces)
            put = on_devices(functools.partial(_put, parts, count), in_specs=(*specs, pieces), out_specs=cache)
            put = compiling.jit_copy(put, model.runtime, donate_argnums=0, out_shardings=model.cache_shardings)
            return _Programs(compiling.jit_copy(take, model.runtime), put, entries)

        self._programs: dict[Kind, _Programs] = {"pages": programs("pages", sizes.pages, sizes.host.block_pages)}
        if sizes.host.snapshots:
            self._programs["state"] = programs("state", sizes.snapshot_indices.stop, 1)
        self._blocks: dict[tuple[int, Kind, int], Block] = {}
        self._saving: deque[Block] = deque()
        self._due: list[tuple[int, Copy, Block]] = []  # loads that have not started
        self._loading: list[tuple[int, Copy, Block]] = []
        self._blank: dict[Kind, list[Array]] = {}  # what the other ranks are given meanwhile

    def reserve(self, cache: Cache) -> Cache:
        """Compiles, and fills every block once: pinning memory is too slow to do beside steps, and may fail."""
        counts = {"pages": self._host_sizes.blocks, "state": self._host_sizes.snapshots}
        try:
            for kind, programs in self._programs.items():
                nowhere = self._places(0, (UNUSED,) * programs.entries)
                self._blank[kind] = programs.take(cache, nowhere)
                cache = programs.put(cache, nowhere, self._blank[kind])
                for rank in range(self._sizes.ranks):
                    for block in range(counts[kind]):
                        self._blocks[rank, kind, block] = self._to_host(rank, self._blank[kind])
            jax.block_until_ready(list(self._blocks.values()))
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            raise InputError(
                f"the host cannot pin kv_offloading_size ({first_line(error)}): lower it, or if JAX starts before "
                f"glmjax, set {LIMIT_VARIABLE} above each GPU's share of it"
            ) from error
        return cache

    @property
    def has_loads_due(self) -> bool:
        return bool(self._due)

    def fetch(self) -> None:
        """Starts the loads' transfers. Whatever else is sent to the device then waits behind them."""
        due, self._due = self._due, []
        self._loading += [(rank, copy, _moved(block, "device")) for rank, copy, block in due]

    def land(self, cache: Cache) -> Cache:
        """Puts the blocks that the last step's loads brought into the cache."""
        self.fetch()  # if there was no step to do it
        loading, self._loading = self._loading, []
        for rank, copy, block in loading:
            arrays = [self._whole(blank, pieces) for blank, pieces in zip(self._blank[copy.kind], block, strict=True)]
            cache = self._programs[copy.kind].put(cache, self._places(rank, copy.places), arrays)
        return cache

    def begin(self, cache: Cache, rank: int, copy: Copy) -> None:
        key = rank, copy.kind, copy.block
        if copy.direction == "load":
            self._due.append((rank, copy, self._blocks[key]))
            return
        if len(self._saving) == SAVES_IN_FLIGHT:  # each holds device memory until it arrives
            jax.block_until_ready(self._saving.popleft())
        self._blocks.pop(key, None)
        taken = self._programs[copy.kind].take(cache, self._places(rank, copy.places))
        self._blocks[key] = self._to_host(rank, taken)
        self._saving.append(self._blocks[key])

    def _to_host(self, rank: int, arrays: Sequence[Array]) -> Block:
        own = [
            [shard.data for shard in each.addressable_shards if self._rank_of[shard.device] == rank] for each in arrays
        ]
        return _moved(own, "pinned_host")

    def _whole(self, blank: Array, pieces: Sequence[Array]) -> Array:
        given = {piece.device: piece for piece in pieces}
        every = [given.get(shard.device, shard.data) for shard in blank.addressable_shards]
        return jax.make_array_from_single_device_arrays(blank.shape, blank.sharding, every)

    def _places(self, rank: int, places: Sequence[int]) -> Int32[np.ndarray, "ranks entries"]:
        every = np.full((self._sizes.ranks, len(places)), UNUSED, np.int32)
        every[rank] = places
        return every


def _moved(block: Block, memory: str) -> Block:
    targets = jax.tree.map(lambda piece: SingleDeviceSharding(piece.device, memory_kind=memory), block)
    moved: Block = jax.device_put(block, targets)
    return moved


def _parts(kind: Kind, copies: Cache, cache: Cache) -> dict[str, tuple[Any, Peers]]:
    """The cache's fields that a block holds, each with the devices that have the same."""
    names = ("latent", "index_keys") if kind == "pages" else ("recurrent",)
    return {name: (getattr(cache, name), getattr(copies, name)) for name in names}


def _take(parts: Callable[..., Any], count: int, cache: Cache, places: Int32[Array, "1 entries"]) -> list[Array]:
    pieces = []
    for part, peers in parts(cache).values():
        own = jnp.maximum(places.reshape(peers.count, -1)[peers.index], 0)
        pieces += [_by_entry(array, count)[_rows(array, count, own)] for array in jax.tree.leaves(part)]
    return pieces


def _put(
    parts: Callable[..., Any], count: int, cache: Cache, places: Int32[Array, "1 entries"], pieces: Sequence[Array]
) -> Cache:
    remaining, written = iter(pieces), {}
    for name, (part, peers) in parts(cache).items():

        def put(array: Shaped[Array, "layers ..."], peers: Peers = peers) -> Shaped[Array, "layers ..."]:
            rows, values = _rows(array, count, places[0]), peers.gather(next(remaining))
            return _by_entry(array, count).at[rows].set(values, mode="drop", unique_indices=True).reshape(array.shape)

        written[name] = jax.tree.map(put, part)
    return cache._replace(**written)


def _by_entry(array: Shaped[Array, "layers ..."], count: int) -> Shaped[Array, "layers*count width"]:
    """To scatter along any axis but the first, XLA would transpose the whole cache."""
    return array.reshape(len(array) * count, -1)


def _rows(array: Shaped[Array, "layers ..."], count: int, places: Int32[Array, " entries"]) -> Int32[Array, " rows"]:
    """Entry by entry. Those of an unused one lie past the end, and are all different."""
    layers = len(array)
    past_the_end = layers * count + jnp.arange(len(places) * layers).reshape(-1, layers)
    return jnp.where(places[:, None] == UNUSED, past_the_end, places[:, None] + count * jnp.arange(layers)).reshape(-1)
