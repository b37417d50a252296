"""The MoE router: from the terms of FP32 logits, the best experts by sigmoid score plus bias."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array, Float, Int32

from pallas_kernels.arrays.ordered_scores import ABSENT, as_rank
from pallas_kernels.backend import Backend
from pallas_kernels.formats.stacks import Vector, load_vector
from pallas_kernels.launcher import Output, launch
from pallas_kernels.operation import operation


class Routing(NamedTuple):
    experts: Int32[Array, "tokens per_token"]  # -1 for padding, which so touches no expert
    weights: Float[Array, "tokens per_token"]


class RoutingRule(NamedTuple):
    CHOSEN: int
    NORMALIZE: bool
    SCALE: float
    SHARED: int  # further experts, numbered after the gate's, that every token gets with weight 1


@operation
def route(
    backend: Backend,
    logits: Float[Array, "splits tokens experts"],
    lengths: Int32[Array, " tokens"],
    bias: Vector,
    rule: RoutingRule,
) -> Routing:
    """The bias decides which experts are chosen and has no part in their weights. A length of 0 marks padding."""
    scores, (_, tokens, routed) = jax.nn.sigmoid(logits.sum(axis=0)), logits.shape
    _, experts = jax.lax.top_k(scores + bias.read(), rule.CHOSEN)
    weights = jnp.take_along_axis(scores, experts, axis=1)
    if rule.NORMALIZE:
        weights /= weights.sum(axis=1, keepdims=True) + 1e-20
    experts = jnp.concatenate([experts, jnp.tile(routed + jnp.arange(rule.SHARED), (tokens, 1))], axis=1)
    weights = jnp.pad(weights * rule.SCALE, ((0, 0), (0, rule.SHARED)), constant_values=1)
    return Routing(jnp.where(lengths[:, None] > 0, experts, -1), weights)


@route.register("triton")
def _triton(
    backend: Backend,
    logits: Float[Array, "splits tokens experts"],
    lengths: Int32[Array, " tokens"],
    bias: Vector,
    rule: RoutingRule,
) -> Routing:
    splits, tokens, experts = logits.shape
    shape = (tokens, rule.CHOSEN + rule.SHARED)
    return launch(backend, route_kernel, (tokens,), backend.tiles("route", tokens=tokens))(
        logits=logits,
        lengths=lengths,
        bias=bias,
        out=Routing._make([Output(shape, jnp.int32), Output(shape, jnp.float32)]),
        rule=rule,
        SPLITS=splits,
        EXPERTS=experts,
    )["out"]


@triton.jit
def route_kernel(
    logits: tl.tensor,
    lengths: tl.tensor,
    bias: Vector,
    out: Routing,
    rule: RoutingRule,
    SPLITS: tl.constexpr,
    EXPERTS: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    real = tl.load(lengths + token) > 0
    experts = tl.arange(0, triton.next_power_of_2(EXPERTS))
    biases = load_vector(bias, experts, EXPERTS)
    total = 0.0
    for split in tl.static_range(SPLITS):
        total += tl.load(logits + (split * tl.num_programs(0) + token) * EXPERTS + experts, experts < EXPERTS, 0.0)
    scores = tl.sigmoid(total)

    merit = tl.where(experts < EXPERTS, as_rank(scores + biases), ABSENT)
    places = tl.full(experts.shape, -1, tl.int32)
    for place in range(rule.CHOSEN):
        best = experts == tl.min(tl.where(merit == tl.max(merit), experts, EXPERTS))
        places, merit = tl.where(best, place, places), tl.where(best, ABSENT, merit)
    if rule.NORMALIZE:
        scores /= tl.sum(tl.where(places >= 0, scores, 0.0)) + 1e-20

    row = token * (rule.CHOSEN + rule.SHARED)
    tl.store(out.experts + row + places, tl.where(real, experts, -1), places >= 0)
    tl.store(out.weights + row + places, scores * rule.SCALE, places >= 0)
    for shared in tl.static_range(rule.SHARED):
        tl.store(out.experts + row + rule.CHOSEN + shared, tl.where(real, EXPERTS + shared, -1))
        tl.store(out.weights + row + rule.CHOSEN + shared, 1.0)
