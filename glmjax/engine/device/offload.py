"""Moves blocks of pages, and snapshots, between the cache and pinned host memory.

Transfers run on streams of their own. A load runs beside one step and enters the cache after it, so no step waits.
A short step leaves the host few milliseconds, so each call of a program serves a step's blocks of all the ranks.
"""

import functools
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, SingleDeviceSharding
from jaxtyping import Array, Int32

from glmjax.engine.device.blocks import Packing, Piece
from glmjax.engine.scheduling.host_tier import UNUSED, Copy, Kind
from glmjax.engine.scheduling.scheduler import LOADS_A_STEP
from glmjax.engine.sizing import SAVES_IN_FLIGHT, Sizes
from glmjax.errors import InputError, first_line
from glmjax.loading.host_memory import LIMIT_VARIABLE
from glmjax.machine import compiling
from glmjax.model.decoder import Decoder
from glmjax.model.parts.cache import Cache

Block = list[Piece]  # of each of this host's devices in the rank


class _Programs(NamedTuple):
    take: Callable[..., list[Array]]
    put: Callable[..., Cache]
    blocks: int  # of each rank, in one call
    entries: int  # of a block


class _Move(NamedTuple):
    rank: int
    copy: Copy
    number: int  # among its rank's blocks in the call

    @property
    def key(self) -> tuple[int, Kind, int]:
        return self.rank, self.copy.kind, self.copy.block


class _Load(NamedTuple):
    """One call of `put`."""

    kind: Kind
    moves: list[_Move]
    blocks: list[Block]


class Offload:
    def __init__(self, model: Decoder, sizes: Sizes) -> None:
        assert sizes.host
        self._sizes, self._host_sizes, layout = sizes, sizes.host, model.runtime.layout
        by_rank, cache = layout.sharding("sequences"), jax.tree.map(lambda each: each.spec, model.cache_shardings)
        self._pieces = NamedSharding(layout.mesh, PartitionSpec(layout.mesh.axis_names))
        self._rank_of = {
            device: index[0].start or 0 for device, index in by_rank.devices_indices_map((sizes.ranks,)).items()
        }

        def programs(kind: Kind, count: int, blocks: int, entries: int) -> _Programs:
            packing = Packing(kind, count, Cache.copies(layout), in_words=jax.default_backend() == "gpu")
            on_devices = functools.partial(jax.shard_map, mesh=layout.mesh, check_vma=False)
            specs, pieces = (cache, by_rank.spec), self._pieces.spec
            take = on_devices(packing.take, in_specs=specs, out_specs=pieces)
            put = on_devices(packing.put, in_specs=(*specs, pieces), out_specs=cache)
            put = compiling.jit_copy(put, model.runtime, donate_argnums=0, out_shardings=model.cache_shardings)
            return _Programs(compiling.jit_copy(take, model.runtime), put, blocks, entries)

        self._programs: dict[Kind, _Programs] = {
            "pages": programs("pages", sizes.pages, LOADS_A_STEP, sizes.host.block_pages)
        }
        if sizes.host.snapshots:
            self._programs["state"] = programs("state", sizes.snapshot_indices.stop, 1, 1)
        self._blocks: dict[tuple[int, Kind, int], Block] = {}
        self._saving: deque[list[Block]] = deque()
        self._due: list[_Load] = []  # whose transfers have not started
        self._loading: list[_Load] = []
        self._blank: dict[Kind, Array] = {}  # what a rank is given in place of a block

    @property
    def least_piece_bytes(self) -> int:
        return min(blank.addressable_data(0).nbytes for blank in self._blank.values())

    def reserve(self, cache: Cache) -> Cache:
        """Compiles, and fills every block once: pinning memory is too slow to do beside steps, and may fail."""
        counts = {"pages": self._host_sizes.blocks, "state": self._host_sizes.snapshots}
        try:
            for kind, programs in self._programs.items():
                blank = self._blank[kind] = programs.take(cache, self._places(kind, []))[0]
                cache = programs.put(cache, self._places(kind, []), [blank] * programs.blocks)
                for rank in range(self._sizes.ranks):
                    for block in range(counts[kind]):
                        [self._blocks[rank, kind, block]] = _moved([self._of_rank(rank, blank)], "pinned_host")
            jax.block_until_ready(list(self._blocks.values()))
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            raise InputError(
                f"the host cannot pin kv_offloading_size ({first_line(error)}): lower it, or if JAX starts before "
                f"glmjax, set {LIMIT_VARIABLE} above each GPU's share of it"
            ) from error
        return cache

    def begin(self, cache: Cache, copies: Sequence[tuple[int, Copy]]) -> None:
        """A step's copies, each with its rank. Saves can go first, since none overwrites a block that it loads."""
        for kind, moves in self._calls([each for each in copies if each[1].direction == "save"]):
            if len(self._saving) == SAVES_IN_FLIGHT:  # each holds device memory until it arrives
                jax.block_until_ready(self._saving.popleft())
            for move in moves:
                self._blocks.pop(move.key, None)
            taken = self._programs[kind].take(cache, self._places(kind, moves))
            blocks = _moved([self._of_rank(move.rank, taken[move.number]) for move in moves], "pinned_host")
            self._blocks.update(zip((move.key for move in moves), blocks, strict=True))
            self._saving.append(blocks)
        for kind, moves in self._calls([each for each in copies if each[1].direction == "load"]):
            self._due.append(_Load(kind, moves, [self._blocks[move.key] for move in moves]))

    @property
    def has_loads_due(self) -> bool:
        return bool(self._due)

    def fetch(self) -> None:
        """Starts the loads' transfers. Whatever else is sent to the device then waits behind them."""
        self._loading += [load._replace(blocks=_moved(load.blocks, "device")) for load in self._due]
        self._due = []

    def land(self, cache: Cache) -> Cache:
        """Puts the blocks that the last step's loads brought into the cache."""
        self.fetch()  # if there was no step to do it
        loading, self._loading = self._loading, []
        for kind, moves, blocks in loading:
            pieces: list[list[Piece]] = [[] for _ in range(self._programs[kind].blocks)]
            for move, block in zip(moves, blocks, strict=True):
                pieces[move.number] += block
            arrays = [_filled_in(self._blank[kind], each) for each in pieces]
            cache = self._programs[kind].put(cache, self._places(kind, moves), arrays)
        return cache

    def _calls(self, copies: Sequence[tuple[int, Copy]]) -> list[tuple[Kind, list[_Move]]]:
        calls, earlier = defaultdict[tuple[Kind, int], list[_Move]](list), Counter[tuple[Kind, int]]()
        for rank, copy in copies:
            call, number = divmod(earlier[copy.kind, rank], self._programs[copy.kind].blocks)
            calls[copy.kind, call].append(_Move(rank, copy, number))
            earlier[copy.kind, rank] += 1
        return [(kind, moves) for (kind, _), moves in calls.items()]

    def _places(self, kind: Kind, moves: Sequence[_Move]) -> Int32[np.ndarray, "ranks blocks entries"]:
        places = np.full(
            (self._sizes.ranks, self._programs[kind].blocks, self._programs[kind].entries), UNUSED, np.int32
        )
        for rank, copy, number in moves:
            places[rank, number] = copy.places
        return places

    def _of_rank(self, rank: int, array: Array) -> Block:
        return [shard.data for shard in array.addressable_shards if self._rank_of[shard.device] == rank]


def _moved(blocks: list[Block], memory: str) -> list[Block]:
    targets = jax.tree.map(lambda piece: SingleDeviceSharding(piece.device, memory_kind=memory), blocks)
    moved: list[Block] = jax.device_put(blocks, targets)
    return moved


def _filled_in(blank: Array, pieces: Sequence[Piece]) -> Array:
    given = {piece.device: piece for piece in pieces}
    every = [given.get(shard.device, shard.data) for shard in blank.addressable_shards]
    return jax.make_array_from_single_device_arrays(blank.shape, blank.sharding, every)
