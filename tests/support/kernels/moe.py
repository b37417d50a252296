"""Inputs for the experts' kernels, and calls of them."""

import numpy as np

from pallas_kernels.formats.activations import Forms
from pallas_kernels.moe.expert_down import expert_down
from pallas_kernels.moe.grouping import group_by_expert
from pallas_kernels.moe.router import Routing
from pallas_kernels.moe.swiglu import expert_swiglu


def random_routing(random, size, tokens):
    """Skewed, so that some experts get several blocks and some none. The last token of several is padding."""
    merit = random.numpy.gumbel(size=(tokens, size.experts)) - np.linspace(0, 8, size.experts)
    experts = np.argsort(-merit, axis=1)[:, : size.per_token].astype(np.int32)
    experts[max(tokens - 1, 1) :] = -1
    return Routing(experts, random.numpy.uniform(size=experts.shape).astype(np.float32))


def routed_mlp(backend, x, routing, gate, up, down, limit=None, shared=None):
    forms = Forms.read_by(backend, [down.matrix()])
    groups = group_by_expert(backend, routing.experts, gate.matrix())
    hidden = expert_swiglu(backend, x, groups, gate.matrix(), up.matrix(), forms, limit)
    return expert_down(backend, hidden, groups, down.matrix(), routing, shared)


def expert_stacks(random, size, weight_format):
    shapes = [(size.expert_width, size.hidden)] * 2 + [(size.hidden, size.expert_width)]
    return [random.matrix(weight_format, *shape, experts=(size.experts,)) for shape in shapes]
