"""Checks one collective against its known result, and times it, at sizes that take each of XLA's ways."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, BFloat16, UInt8

from glmjax.machine import compiling, plugins, probing
from glmjax.tools.bench.timing import wall_seconds
from pallas_kernels.backend import BFLOAT16

# Of the larger of a device's input and result. XLA's own all-reduce is one-shot up to 256 KiB, and two-shot up to
# 4 MiB. Past that it calls RCCL.
SIZES = (2**14, 2**20, 2**23, 2**26)
_IN_A_ROW = 16  # so that one program's start-up weighs little in the time
_GROUP = "group"

_Rows = UInt8[np.ndarray, "peers values"]  # one for each device of a group


class Collective(NamedTuple):
    run: Callable[[BFloat16[Array, " values"]], BFloat16[Array, " results"]]
    expected: Callable[[_Rows], _Rows]


def _pass_on(x: BFloat16[Array, " values"]) -> BFloat16[Array, " values"]:
    peers = jax.lax.axis_size(_GROUP)
    return jax.lax.ppermute(x, _GROUP, [(peer, (peer + 1) % peers) for peer in range(peers)])


COLLECTIVES = {
    "all-reduce": Collective(lambda x: jax.lax.psum(x, _GROUP), lambda rows: np.tile(_total(rows), (len(rows), 1))),
    "all-gather": Collective(
        lambda x: jax.lax.all_gather(x, _GROUP, tiled=True), lambda rows: np.tile(rows.ravel(), (len(rows), 1))
    ),
    "reduce-scatter": Collective(
        lambda x: jax.lax.psum_scatter(x, _GROUP, tiled=True), lambda rows: _total(rows).reshape(len(rows), -1)
    ),
    "all-to-all": Collective(
        lambda x: jax.lax.all_to_all(x, _GROUP, 0, 0, tiled=True),
        lambda rows: rows.reshape(len(rows), len(rows), -1).swapaxes(0, 1).reshape(rows.shape),
    ),
    # XLA adds this one itself, where devices hold different sequences.
    "collective-permute": Collective(_pass_on, lambda rows: np.roll(rows, 1, axis=0)),
}


def check_and_time(name: str, groups: list[list[int]]) -> None:
    """For each of `SIZES` in turn, says the seconds that it takes, or None if its result is wrong.

    `groups` are the local devices that work together, by number.
    """
    plugins.start()
    collective, (count, peers) = COLLECTIVES[name], np.shape(groups)
    mesh = Mesh(np.array(jax.local_devices())[np.array(groups)], ("others", _GROUP))
    each_device = PartitionSpec(mesh.axis_names)

    def in_a_row(x: BFloat16[Array, " values"]) -> BFloat16[Array, " values"]:
        for _ in range(_IN_A_ROW):  # each waits for a value from the one before
            x = x.at[0].set(jax.lax.optimization_barrier(collective.run(x))[0])
        return x

    once, repeated = (
        jax.jit(
            jax.shard_map(function, mesh=mesh, in_specs=each_device, out_specs=each_device, check_vma=False),
            compiler_options=compiling.NO_COMMAND_BUFFERS,
        )
        for function in (collective.run, in_a_row)
    )
    for size in SIZES:
        width = math.ceil(size / BFLOAT16.itemsize / peers) * (1 if name == "all-gather" else peers)
        # Their sums are exact in BF16.
        values = np.random.default_rng(size).integers(256 // peers, size=(count, peers, width), dtype=np.uint8)
        x = jax.device_put(values.astype(BFLOAT16).ravel(), NamedSharding(mesh, each_device))
        right = np.array_equal(once(x), np.ravel([collective.expected(rows) for rows in values]))
        probing.say(wall_seconds(functools.partial(repeated, x), budget=0.1) / _IN_A_ROW if right else None)


def _total(rows: _Rows) -> UInt8[np.ndarray, " values"]:
    return rows.sum(axis=0, dtype=np.uint8)
