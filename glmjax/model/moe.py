"""A mixture of experts: each token goes through a few routed experts, and through the shared one."""

from glmjax.model.block import Block, Entries, State
from glmjax.model.config import ModelConfig
from glmjax.model.mlp import gated_mlp
from glmjax.model.parts.experts import Experts
from glmjax.model.parts.projections import Projected, Readers, forms_for
from glmjax.model.parts.step import Partial, Step
from glmjax.model.parts.weights import Scope
from glmjax.model.residual import mlp_input
from pallas_kernels.backend import FLOAT32
from pallas_kernels.moe.expert_down import expert_down
from pallas_kernels.moe.grouping import group_by_expert
from pallas_kernels.moe.router import route
from pallas_kernels.moe.swiglu import expert_swiglu


class MixtureOfExperts(Block):
    def __init__(self, config: ModelConfig, scope: Scope) -> None:
        self.input, self.chosen = mlp_input(config, scope), config.num_experts_per_tok
        scope = scope.within("mlp")
        self.gate = scope.linear("gate", config.n_routed_experts, config.hidden_size)
        self.gate_bias = scope.gain("gate.e_score_correction_bias", config.n_routed_experts)
        self.experts = Experts(config, scope)

    def readers(self, step: Step, at: Entries) -> Readers:
        return Readers({"gate": self.gate.at(at.weights)}, self.experts.at(step, at.weights).readers, FLOAT32)

    def __call__(self, step: Step, at: Entries, x: Projected, state: State) -> tuple[Partial, State]:
        backend, experts = step.backend, self.experts.at(step, at.weights)

        # The best experts by sigmoid(gate) + bias, weighted by the sigmoid alone.
        bias, lengths = self.gate_bias.at(at.weights), step.attention.rows.lengths
        routing = route(backend, x.products["gate"], lengths, bias, experts.rule)
        tokens, routing = experts.dispatch(step, x.normed, routing)
        step.observe("experts", at.number, routing.experts[:, : self.chosen])

        # The shared expert, plus the weighted sum of each token's own.
        shared = gated_mlp(step, tokens, experts.shared) if experts.shared else None
        gate, up, down, limit = experts.routed
        groups = group_by_expert(backend, routing.experts, gate)
        hidden = expert_swiglu(backend, tokens, groups, gate, up, forms_for(step, down), limit)
        return experts.combine(step, expert_down(backend, hidden, groups, down, routing, shared)), state
