"""How a layer's experts are held and reached: the fused shared expert, and expert parallelism (EP)."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from glmjax.errors import InputError
from glmjax.model.config import ModelConfig
from glmjax.model.parts.projections import forms_for
from glmjax.model.parts.step import Partial, Step
from glmjax.model.parts.swiglu import SwiGLU, SwiGLULayer
from glmjax.model.parts.weights import Scope
from pallas_kernels.formats.activations import Activations
from pallas_kernels.formats.stacks import Layer, Matrix
from pallas_kernels.moe.router import Routing, RoutingRule


class ExpertsLayer(NamedTuple):
    routed: SwiGLULayer
    shared: SwiGLULayer | None  # None where `rule` sends every token to it, as one more routed expert
    rule: RoutingRule
    routed_count: int  # on all devices

    @property
    def readers(self) -> list[Matrix]:
        return [weight for mlp in (self.routed, self.shared) if mlp for weight in (mlp.gate, mlp.up)]

    def dispatch(self, step: Step, x: Activations, routing: Routing) -> tuple[Activations, Routing]:
        """Gathers the tokens that this device's experts serve, and numbers the experts within its share."""
        x = x if forms_for(step, *self.readers).wide else replace(x, wide=None)
        x, routing = jax.tree.map(step.layout.peers("moe_tokens").gather, step.shares.gather((x, routing)))
        if (peers := step.layout.peers("experts")).count == 1:
            return x, routing
        is_shared, each = routing.experts == self.routed_count, self.routed_count // peers.count
        turns = jnp.arange(len(routing.experts))[:, None] % peers.count  # which devices take at a fused shared expert
        owners = jnp.where(is_shared, turns, routing.experts // each)
        numbers = jnp.where(is_shared, each, routing.experts % each)
        return x, routing._replace(experts=jnp.where(owners == peers.index, numbers, -1))

    def combine(self, step: Step, output: Float[Array, "served hidden"]) -> Partial:
        return Partial(step.layout.peers("moe_tokens").scatter_sum(output), "moe")


class Experts(nnx.Module):
    """A fused shared expert is the last of `routed` on each device."""

    def __init__(self, config: ModelConfig, scope: Scope) -> None:
        self.config, self.unfused_because = config, _why_not_fuse(config, scope)
        width, experts = config.moe_intermediate_size, config.n_routed_experts
        fused, each = self.unfused_because is None, experts // scope.runtime.layout.ways("experts")
        names = []
        for first in range(0, experts, each):
            names += [f"experts.{first + number}" for number in range(each)] + ["shared_experts"] * fused
        self.routed = SwiGLU(config, scope.within_each(names), width, "expert_mlp")
        shared_width = width * config.n_shared_experts
        self.shared = None if fused else SwiGLU(config, scope.within("shared_experts"), shared_width, "moe")

    def at(self, step: Step, layer: Layer) -> ExpertsLayer:
        config, routed, shared = self.config, self.routed.at(layer), self.shared.at(layer) if self.shared else None
        if not shared and step.runtime.fusion == "auto":  # a tile table may run it apart in small steps
            crossover = step.backend.tiles("fuse_shared_expert", weight_bits=routed.gate.format.bits)["from_tokens"]
            if step.tokens * step.layout.ways("moe_tokens") < crossover:
                shared = routed.expert(config.n_routed_experts)
        scaling = config.norm_topk_prob, config.routed_scaling_factor
        rule = RoutingRule(config.num_experts_per_tok, *scaling, SHARED=int(shared is None))
        return ExpertsLayer(routed, shared, rule, config.n_routed_experts)


def _why_not_fuse(config: ModelConfig, scope: Scope) -> str | None:
    fusion = scope.runtime.fusion
    if fusion == "off":
        return "fuse_shared_expert is off"
    for prefix in scope.prefixes.flat:
        if (mismatch := _mismatch(config, scope, prefix)) and fusion == "on":
            raise InputError(f"fuse_shared_expert is on, but in {prefix.removesuffix('.mlp.')} {mismatch}")
        if mismatch:
            return mismatch
    if fusion == "auto" and scope.runtime.layout.ways("experts") > 1:
        return "the experts are split, so every device would read a whole copy of it"
    return None


def _mismatch(config: ModelConfig, scope: Scope, prefix: str) -> str | None:
    if config.n_shared_experts != 1:
        return f"the shared expert is {config.n_shared_experts} times as wide as a routed one"
    for name in ("gate_proj", "up_proj", "down_proj"):
        routed, shared = (scope.format_of(f"{prefix}{each}.{name}.weight") for each in ("experts.0", "shared_experts"))
        if routed != shared:
            return f"{name} is {shared} in the shared expert and {routed} in the routed ones"
    return None
