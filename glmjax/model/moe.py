"""A mixture of experts: each token goes through a few routed experts, and through the shared one."""

import jax
import jax.numpy as jnp
from flax import nnx

from glmjax.errors import InputError
from glmjax.model.batch import Step
from glmjax.model.collectives import Peers
from glmjax.model.config import ModelConfig
from glmjax.model.mlp import SwiGLU
from glmjax.model.plan import Parts
from glmjax.model.residual import Residual, mlp_input
from glmjax.model.weights import Scope
from pallas_kernels.activations import Activations, Forms
from pallas_kernels.backend import FLOAT32
from pallas_kernels.router import Routing, RoutingRule, route
from pallas_kernels.stacks import Layer


class MixtureOfExperts(nnx.Module):
    """A fused shared expert is the last of `experts` on each device, and every token gets it with weight 1."""

    def __init__(self, config: ModelConfig, scope: Scope) -> None:
        hidden, width, experts = config.hidden_size, config.moe_intermediate_size, config.n_routed_experts
        self.config = config
        self.input = mlp_input(config, scope)
        scope = scope.within("mlp")
        self.gate = scope.linear("gate", experts, hidden)
        self.gate_bias = scope.gain("gate.e_score_correction_bias", experts)

        self.unfused_because = _why_not_fuse(config, scope)
        fused, each = self.unfused_because is None, experts // scope.runtime.layout.ways("experts")
        names = []
        for first in range(0, experts, each):
            names += [f"experts.{first + number}" for number in range(each)] + ["shared_experts"] * fused
        self.experts = SwiGLU(config, scope.within_each(names), width, "expert_mlp")
        shared_width = width * config.n_shared_experts
        self.shared = None if fused else SwiGLU(config, scope.within("shared_experts"), shared_width, "moe")

    def __call__(self, step: Step, at: Parts[Layer], residual: Residual) -> Residual:
        config, backend, layer = self.config, step.backend, at.mlp
        gate, experts = self.gate.at(layer), self.experts.at(layer)
        shared = self.shared.at(layer) if self.shared else None
        if not shared and step.runtime.fusion == "auto":
            crossover = backend.tiles("fuse_shared_expert", weight_bits=experts.gate.format.bits)["from_tokens"]
            tokens = len(step.slots) * step.layout.ways("moe_tokens")
            shared = experts.expert(config.n_routed_experts) if tokens < crossover else None
        readers = [experts.gate, experts.up, *((shared.gate, shared.up) if shared else ())]
        forms = Forms.read_by(backend, [gate, *readers])
        (logits,), x, residual = self.input.project(backend, layer, residual, [gate], FLOAT32, forms)
        assert x is not None

        chosen = config.num_experts_per_tok
        rule = RoutingRule(chosen, config.norm_topk_prob, config.routed_scaling_factor, SHARED=int(shared is None))
        routing = route(backend, logits, step.rows.lengths, self.gate_bias.at(layer), rule)

        # Where devices split both the sequences and the experts, each one's experts serve all their tokens.
        everyone = step.layout.peers("moe_tokens")
        x = x if Forms.read_by(backend, readers).wide else Activations(None, x.codes, x.scales)
        x, routing = jax.tree.map(everyone.gather, (x, routing))
        routing = self._held_here(routing, step.layout.peers("experts"))
        step.observe("experts", at.number, routing.experts[:, :chosen])
        output = experts.routed(backend, x, routing, shared.dense(backend, x) if shared else None)
        return residual.add(step.all_reduce(everyone.scatter_sum(output), "moe"))

    def _held_here(self, routing: Routing, peers: Peers) -> Routing:
        """Numbers the experts within this device's share. The devices take turns at a fused shared expert."""
        if peers.count == 1:
            return routing
        shared, each = self.config.n_routed_experts, self.config.n_routed_experts // peers.count
        turns = jnp.arange(len(routing.experts))[:, None] % peers.count
        owners = jnp.where(routing.experts == shared, turns, routing.experts // each)
        numbers = jnp.where(routing.experts == shared, each, routing.experts % each)
        return routing._replace(experts=jnp.where(owners == peers.index, numbers, -1))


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
