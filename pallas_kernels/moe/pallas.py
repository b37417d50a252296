"""`expert_swiglu` and `expert_down` for block FP8: a program takes one block of `Groups` and one tile of outputs."""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int32

from pallas_kernels.backend import Backend
from pallas_kernels.formats.activations import Activations, Forms
from pallas_kernels.formats.stacks import Matrix, WeightFormat, from_storage
from pallas_kernels.moe.expert_down import expert_down, weighted_sum
from pallas_kernels.moe.grouping import Groups, fitting_block_size, group_by_expert, sort_into_blocks
from pallas_kernels.moe.router import Routing
from pallas_kernels.moe.swiglu import activate, expert_swiglu
from pallas_kernels.pallas.call import NOWHERE, Ref, call, load, product, store
from pallas_kernels.pallas.limits import multiplies

_OUTPUTS = 64  # of a tile
_LEAST_INPUTS = 32  # that the FP8 matrix instructions take


@group_by_expert.register("pallas")
def _group_by_expert(backend: Backend, experts: Int32[Array, "tokens per_token"], weights: Matrix) -> Groups:
    """A block is one side of a matrix tile."""
    block_size = min(max(fitting_block_size(experts.size, weights.experts), 16), 64)
    return sort_into_blocks(experts, weights.experts, block_size)


@expert_swiglu.register("pallas")
def _expert_swiglu(
    backend: Backend, x: Activations, groups: Groups, gate: Matrix, up: Matrix, forms: Forms, limit: float | None = None
) -> Activations:
    if not multiplies(gate.format, up.format):  # `check_experts` says so at load
        return expert_swiglu.reference(backend, x, groups, gate, up, forms, limit)

    def expert_swiglu_kernel(x: Ref, order: Ref, blocks: Ref, gates: Ref, ups: Ref, out: Ref) -> None:
        expert, places, outputs, count = _tile(blocks, groups.block_size)

        @pl.when(count > 0)
        def _() -> None:
            tokens = load(order, places, other=NOWHERE) // groups.per_token
            gated, lifted = (_project(x, tokens, each, gate.format, expert, outputs) for each in (gates, ups))
            store(out, places[:, None], outputs[None, :], values=activate(gated, lifted, limit))

    assert gate.format == up.format
    inputs = _codes(backend, x, gate), groups.order, groups.blocks, _arrays(gate), _arrays(up)
    hidden = jax.ShapeDtypeStruct((groups.order.size, gate.outputs), backend.dtype)
    grid = groups.block_count, pl.cdiv(gate.outputs, _OUTPUTS)
    return forms.make(backend, *call(expert_swiglu_kernel, grid, inputs, [hidden]))


@expert_down.register("pallas")
def _expert_down(
    backend: Backend,
    hidden: Activations,
    groups: Groups,
    down: Matrix,
    routing: Routing,
    shared: Float[Array, "tokens width"] | None = None,
) -> Float[Array, "tokens width"]:
    if not multiplies(down.format):
        return expert_down.reference(backend, hidden, groups, down, routing, shared)

    def expert_down_kernel(hidden: Ref, order: Ref, blocks: Ref, downs: Ref, out: Ref) -> None:
        expert, places, outputs, count = _tile(blocks, groups.block_size)

        @pl.when(count > 0)
        def _() -> None:
            values = _project(hidden, places, downs, down.format, expert, outputs)
            store(out, load(order, places, other=NOWHERE)[:, None], outputs[None, :], values=values)

    inputs = _codes(backend, hidden, down), groups.order, groups.blocks, _arrays(down)
    result = jax.ShapeDtypeStruct((groups.order.size, down.outputs), backend.dtype)
    (outputs,) = call(expert_down_kernel, (groups.block_count, pl.cdiv(down.outputs, _OUTPUTS)), inputs, [result])
    return weighted_sum(backend, outputs.reshape(*routing.experts.shape, -1), routing, shared)


def _codes(backend: Backend, x: Activations, weight: Matrix) -> Activations:
    if x.codes is not None:
        return Activations(None, x.codes, x.scales)
    assert x.wide is not None
    return Forms.meeting(backend, weight.format).make(backend, x.wide)


def _arrays(weight: Matrix) -> tuple[Array | None, ...]:
    return weight.stack, weight.scales, weight.layer.entry[None]


def _tile(blocks: Ref, block_size: int) -> tuple[Array, ...]:
    """This program's expert, its places, its outputs, and how many of the places are real."""
    expert, first, count = (blocks[pl.program_id(0), column] for column in range(3))
    within = jnp.arange(block_size)
    outputs = pl.program_id(1) * _OUTPUTS + jnp.arange(_OUTPUTS)
    return expert, jnp.where(within < count, first + within, NOWHERE), outputs, count


def _project(
    x: Ref,
    rows: Int32[Array, " block"],
    weight: Ref,
    weight_format: WeightFormat,
    expert: Int32[Array, ""],
    outputs: Int32[Array, " tile"],
) -> Float[Array, "block tile"]:
    """x[rows] @ weight[expert, outputs].T, one scale block of the inputs at a time."""
    assert weight_format.block is not None
    (stack, scales, entry), (block_outputs, block_inputs) = weight, weight_format.block
    matrix, lanes = (entry[0], expert), jnp.arange(max(block_inputs, _LEAST_INPUTS))[None, :]

    def add_block(block: Array, total: Array) -> Array:
        inputs = block * block_inputs + lanes
        if block_inputs < _LEAST_INPUTS:
            inputs = jnp.where(lanes < block_inputs, inputs, NOWHERE)
        codes = from_storage(load(stack, *matrix, outputs[:, None], inputs), weight_format.dtype)
        scale = load(x.scales, rows, block)[:, None] * load(scales, *matrix, outputs // block_outputs, block)[None, :]
        return total + product(load(x.codes, rows[:, None], inputs), codes) * scale

    return jax.lax.fori_loop(0, scales.shape[-1], add_block, jnp.zeros((len(rows), len(outputs)), jnp.float32))
