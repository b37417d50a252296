"""Sorts (token, expert) assignments by expert and cuts each expert's run into blocks, one for each matrix tile.

An expert's first block is `min(start, start // block_size + expert)`, where `start` counts the assignments of lower
experts. That leaves room for every run, and each expert can work it out alone: one launch, no atomics, a fixed order.
The price is some empty blocks, whose programs return at once.

A few tokens need no sort and no launch. Each assignment keeps its place and has a block. With a block size of 1, that
holds it alone. A larger block has a row for each token, and an expert's first block takes all its assignments.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import triton
import triton.language as tl
from jaxtyping import Array, Float, Int32

from pallas_kernels.backend import Backend
from pallas_kernels.formats.stacks import Matrix
from pallas_kernels.launcher import Output, launch
from pallas_kernels.operation import operation

_NOWHERE = tl.constexpr(2**30)


class GroupsRef(NamedTuple):
    """`Groups` as kernels see them."""

    order: Any
    blocks: Any
    PER_TOKEN: int
    TOKENS: int = 0  # if they are unsorted


@dataclass(frozen=True)
class Groups:
    order: Int32[Array, " assignments"]  # token * per_token + rank at each place; garbage after the last real one
    blocks: Int32[Array, "blocks 3"]  # expert, first place, count; or [blocks, 1], the expert alone, if unsorted
    block_size: int
    per_token: int

    @property
    def block_count(self) -> int:
        return self.blocks.shape[0]

    def ref(self) -> GroupsRef:
        if self.blocks.shape[1] > 1:
            return GroupsRef(self.order, self.blocks, self.per_token)
        # Unsorted, the order is not read, and passing it would cost the launch that makes it.
        return GroupsRef(self.blocks, self.blocks, self.per_token, self.block_count // self.per_token)


@operation
def group_by_expert(backend: Backend, experts: Int32[Array, "tokens per_token"], weights: Matrix) -> Groups:
    """For the experts that `weights` holds. Assignments to expert -1 are left out."""
    return sort_into_blocks(experts, weights.experts, fitting_block_size(experts.size, weights.experts))


@group_by_expert.register("triton")
def _triton(backend: Backend, experts: Int32[Array, "tokens per_token"], weights: Matrix) -> Groups:
    (tokens, per_token), expert_count = experts.shape, weights.experts
    tiles = backend.tiles("group_by_expert", tokens=tokens, weight_bits=weights.format.bits)
    if tiles["block_m"] == 1 or "scan" not in tiles:
        return Groups(jnp.arange(experts.size), experts.reshape(-1, 1), tiles["block_m"], per_token)
    block_count = _block_count(experts.size, expert_count, tiles["block_m"])
    out = launch(backend, group_kernel, (expert_count,), tiles)(
        experts=experts,
        out=GroupsRef(Output((experts.size,), jnp.int32), Output((block_count, 3), jnp.int32), per_token),
        assignments=np.int32(experts.size),
        block_count=np.int32(block_count),
    )["out"]
    return Groups(out.order, out.blocks, tiles["block_m"], per_token)


def _block_count(assignments: int, expert_count: int, block_size: int) -> int:
    return min(assignments, assignments // block_size + expert_count)


def fitting_block_size(assignments: int, expert_count: int) -> int:
    return min(triton.next_power_of_2(triton.cdiv(2 * assignments, expert_count)), 256)


def sort_into_blocks(experts: Int32[Array, "tokens per_token"], expert_count: int, block_size: int) -> Groups:
    flat = jnp.where(experts < 0, expert_count, experts).reshape(-1)
    counts = jnp.bincount(flat, length=expert_count + 1)[:expert_count]
    starts = counts.cumsum() - counts
    first_blocks = jnp.minimum(starts, starts // block_size + jnp.arange(expert_count))
    blocks = jnp.arange(_block_count(flat.size, expert_count, block_size))
    expert = (blocks[:, None] >= first_blocks).sum(axis=1) - 1
    done = (blocks - first_blocks[expert]) * block_size
    table = jnp.stack([expert, starts[expert] + done, jnp.clip(counts[expert] - done, 0, block_size)], axis=1)
    return Groups(jnp.argsort(flat, stable=True), table, block_size, experts.shape[1])


def map_blocks(
    one_block: Callable[[Int32[Array, ""], Int32[Array, " block"]], Float[Array, "block width"]],
    groups: Groups,
    dtype: np.dtype,
) -> Float[Array, "assignments width"]:
    """For the references: `one_block(expert, places)` on every block, with the results put at their places."""
    experts, firsts, counts = groups.blocks.T
    within = jnp.arange(groups.block_size)
    places = jnp.where(within < counts[:, None], firsts[:, None] + within, groups.order.size)
    values = jax.lax.map(lambda block: one_block(*block).astype(dtype), (experts, places), batch_size=64)
    return jnp.zeros((groups.order.size, values.shape[-1]), dtype).at[places].set(values, mode="drop")


@triton.jit
def load_block(groups: GroupsRef, block: tl.tensor, BLOCK_M: tl.constexpr) -> "tuple[tl.tensor, ...]":
    """A block's expert, its places, which of those are real, and whether it is empty."""
    rows = tl.arange(0, BLOCK_M)
    if groups.TOKENS == 0:
        entry = groups.blocks + 3 * block
        expert, first, count = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
        return expert, first + rows, rows < count, count == 0
    elif BLOCK_M == 1:
        expert = tl.load(groups.blocks + block)
        return expert, block + rows, rows < (expert >= 0).to(tl.int32), expert < 0
    else:
        # Rank by rank, so that the shared expert's empty blocks come last and leave no holes in the first wave.
        own = block % groups.TOKENS * groups.PER_TOKEN + block // groups.TOKENS
        ranks = tl.arange(0, triton.next_power_of_2(groups.PER_TOKEN))[None, :]
        every, real = (
            rows[:, None] * groups.PER_TOKEN + ranks,
            (rows[:, None] < groups.TOKENS) & (ranks < groups.PER_TOKEN),
        )
        expert, experts = tl.load(groups.blocks + own), tl.load(groups.blocks + every, real, -1)
        places = tl.min(tl.where(experts == expert, every, _NOWHERE), 1)  # a token has an expert at most once
        return expert, places, places < _NOWHERE, (expert < 0) | (tl.min(places) < own)


@triton.jit
def load_assignments(groups: GroupsRef, places: tl.tensor, live: tl.tensor) -> tl.tensor:
    return tl.load(groups.order + places, live, 0) if groups.TOKENS == 0 else places


@triton.jit
def load_tokens(groups: GroupsRef, places: tl.tensor, live: tl.tensor) -> tl.tensor:
    if groups.TOKENS == 0 or places.shape[0] == 1:
        return load_assignments(groups, places, live) // groups.PER_TOKEN
    else:
        return tl.arange(0, places.shape[0])


@triton.jit
def group_kernel(
    experts: tl.tensor,
    out: GroupsRef,
    assignments: tl.tensor,
    block_count: tl.tensor,
    BLOCK_M: tl.constexpr,
    SCAN: tl.constexpr,
) -> None:
    expert = tl.program_id(0)
    lanes = tl.arange(0, SCAN)
    lower = tl.zeros((SCAN,), tl.int32)
    for first in range(0, assignments, SCAN):
        ids = tl.load(experts + first + lanes, first + lanes < assignments, -1)
        lower += ((ids >= 0) & (ids < expert)).to(tl.int32)
    start = tl.sum(lower)

    stop = start
    for first in range(0, assignments, SCAN):
        mine = tl.load(experts + first + lanes, first + lanes < assignments, -1) == expert
        tl.store(out.order + stop + tl.cumsum(mine.to(tl.int32), 0) - 1, first + lanes, mine)
        stop += tl.sum(mine.to(tl.int32))

    first_block = tl.minimum(start, start // BLOCK_M + expert)
    stop_block = tl.where(expert == tl.num_programs(0) - 1, block_count, tl.minimum(stop, stop // BLOCK_M + expert + 1))
    for first in range(first_block, stop_block, 64):
        blocks = first + tl.arange(0, 64)
        places = start + (blocks - first_block) * BLOCK_M
        tl.store(out.blocks + 3 * blocks, expert, blocks < stop_block)
        tl.store(out.blocks + 3 * blocks + 1, places, blocks < stop_block)
        tl.store(out.blocks + 3 * blocks + 2, tl.minimum(tl.maximum(stop - places, 0), BLOCK_M), blocks < stop_block)
