"""The least time that a step could take on a card, from datasheet peaks. It is an estimate: nothing is measured."""

from dataclasses import dataclass
from typing import NamedTuple

import jax

from glmjax.checkpoint.tensors import split_name
from glmjax.engine.sizing import bytes_per_state
from glmjax.errors import InputError
from glmjax.model.decoder import Decoder


class Card(NamedTuple):
    architecture: str
    memory_gib: int
    terabytes_per_second: float
    teraflops: dict[int, int]  # dense, by the operands' bits


_CDNA3, _HOPPER = {16: 1307, 8: 2615}, {16: 989, 8: 1979}
CARDS = {
    "mi355x": Card("gfx950", 288, 8.0, {16: 2516, 8: 5033, 4: 10066}),
    "mi350x": Card("gfx950", 288, 8.0, {16: 2307, 8: 4614, 4: 9227}),
    "mi325x": Card("gfx942", 256, 6.0, _CDNA3),
    "mi300x": Card("gfx942", 192, 5.3, _CDNA3),
    "h200": Card("sm_90", 139, 4.8, _HOPPER),
    "h100": Card("sm_90", 79, 3.35, _HOPPER),
}


@dataclass(frozen=True)
class StepEstimate:
    step: str  # "prefill" or "decode"
    sequences: int  # on each data-parallel rank
    context: int
    milliseconds: float
    bound: str  # "memory" or "compute"


def card_named(name: str) -> Card:
    if name.lower() not in CARDS:
        raise InputError(f"unknown GPU {name}; the choices are {', '.join(CARDS)}")
    return CARDS[name.lower()]


def estimate_step(model: Decoder, card: Card, step: str, sequences: int, context: int) -> StepEstimate:
    """A whole prompt, or one token of each sequence, without drafts, collectives or launch times."""
    tokens = sequences * (context if step == "prefill" else 1)
    weights = _weights(model, card, tokens, sequences)
    attention = _attention(model, card, tokens, sequences, context, step == "prefill")
    memory = (weights[0] + attention[0]) / (card.terabytes_per_second * 1e12)
    compute = weights[1] + attention[1]
    bound = "memory" if memory >= compute else "compute"
    return StepEstimate(step, sequences, context, float(f"{1e3 * max(memory, compute):.3g}"), bound)


def _weights(model: Decoder, card: Card, tokens: int, sampled: int) -> tuple[float, float]:
    """The bytes of the weights that one device reads, under even routing, and the seconds of their products."""
    config, layout, backend = model.config, model.runtime.layout, model.runtime.backend
    routed, moe_tokens = config.n_routed_experts, tokens * layout.ways("moe_tokens")
    chance = config.num_experts_per_tok / routed
    read = seconds = 0.0
    for spec in jax.tree.leaves(model):
        if not spec.names.size or spec.names.flat[0].endswith("embed_tokens.weight"):
            continue
        first_names = spec.names.reshape(len(spec.names), -1)[:, 0]
        in_step = sum((split_name(name).layer or 0) < len(config.layers) for name in first_names)
        held = spec.bytes_on_device(layout) * in_step / len(first_names)
        touched, rows = 1.0, float(tokens)
        if spec.names.ndim == 2:
            share = routed / spec.names.shape[1]  # the rest are copies of a fused shared expert
            touched = share * (1 - (1 - chance) ** moe_tokens) + 1 - share
            rows = moe_tokens * (share * chance + (1 - share) / layout.ways("experts"))
        elif ".shared_experts." in first_names[0]:
            rows = moe_tokens
        elif first_names[0].startswith("lm_head"):
            rows = sampled
        read += held * touched
        if spec.format and not spec.scale_copies:
            is_narrow = backend.fp4_activations if spec.format.packed else spec.format.bits == 8 and not backend.exact
            peak = card.teraflops[spec.format.bits if is_narrow else 16] * 1e12
            seconds += 2 * rows * (held * 8 / spec.format.bits) / peak
    return read, seconds


def _attention(
    model: Decoder, card: Card, tokens: int, sequences: int, context: int, prefill: bool
) -> tuple[float, float]:
    """The bytes of cache and state that one device touches, and the seconds of attention and of the indexer."""
    config, layout = model.config, model.runtime.layout
    attending = sum(layer.mixer == "mla" for layer in config.layers)
    owners = sum(layer.indexer == "own" for layer in config.layers)
    keys, selected = context / config.index_kpool, min(context, config.index_topk)
    row = config.kv_lora_rank + config.qk_rope_head_dim
    latents = attending * (context if prefill else selected) * row * model.runtime.cache_dtype.itemsize
    touched = sequences * (latents + owners * keys * config.index_head_dim + 2 * bytes_per_state(model))

    attended = selected * (1 - selected / (2 * context)) if prefill else selected  # by a query, on average
    scored = keys / (2 * layout.ways("index_queries")) if prefill else keys
    heads = config.num_attention_heads / layout.ways("heads")
    products = attended * (row + config.kv_lora_rank)
    if prefill:  # a short prompt takes fewer if it attends densely
        products = min(products, context / 2 * (config.qk_nope_head_dim + config.qk_rope_head_dim + config.v_head_dim))
    attention = 2 * attending * heads * products / card.teraflops[16]
    indexer = 2 * owners * config.index_n_heads * config.index_head_dim * scored / card.teraflops[8]
    return touched, tokens * (attention + indexer) / 1e12
