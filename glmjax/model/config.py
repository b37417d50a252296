"""The architecture: sizes, and what each layer is made of."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class LayerType:
    """The blocks of one decoder layer."""

    mixer: Literal["mla", "kda"]
    indexer: Literal["own", "shared"] | None  # a shared layer reuses the selection of the nearest owner below it
    mlp: Literal["dense", "moe"]


@dataclass(frozen=True)
class KDAConfig:
    heads: int
    head_width: int
    taps: int  # of the convolution
    decay_floor: float  # the lowest log-decay of a token


@dataclass(frozen=True)
class HyperConfig:
    streams: int
    eps: float
    sinkhorn_rounds: int


@dataclass(frozen=True)
class Quantization:
    scale_suffix: str = "_scale_inv"  # makes the name of a weight's scales
    fp4_activations: bool = False


@dataclass(frozen=True)
class ModelConfig:
    """Sizes have their names in `config.json`, and no defaults: a default would hide a field that was not read."""

    prefix: str  # of the tensors' names, but for the output head's
    quantization: Quantization
    layers: tuple[LayerType, ...]
    kda: KDAConfig | None
    hyper: HyperConfig | None  # None for a plain residual
    vocab_size: int
    hidden_size: int
    max_position_embeddings: int
    rms_norm_eps: float

    num_attention_heads: int
    q_lora_rank: int
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int
    rope_theta: float | None  # None without RoPE

    index_n_heads: int
    index_head_dim: int
    index_topk: int  # in tokens
    index_kpool: int  # tokens that share one key

    intermediate_size: int
    moe_intermediate_size: int
    n_routed_experts: int
    n_shared_experts: int
    num_experts_per_tok: int
    norm_topk_prob: bool
    routed_scaling_factor: float
    swiglu_limit: float | None

    num_nextn_predict_layers: int
    index_share_for_mtp_iteration: bool


@dataclass(frozen=True)
class GenerationDefaults:
    """How the checkpoint asks to be sampled. What it leaves out is neutral."""

    stop_token_ids: tuple[int, ...] = ()
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
