"""Tiny unquantised models of both families, with random weights in which every part shows in the answers."""

import json
import shutil
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import torch
import transformers

from scripts.oracle import MINUTE_VISION
from tests.support.checkpoints import BLOCK, read_tensors, write_json, write_tensors

KDA, MLA = "linear_attention", "deepseek_sparse_attention"
COMMON_FIELDS = {
    "vocab_size": 256,
    "max_position_embeddings": 512,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "index_n_heads": 16,
    "index_topk": 16,
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "scoring_func": "sigmoid",
    "eos_token_id": [253, 254, 255],
}
DSA_FIELDS = {
    "rope_parameters": {"rope_theta": 8e6, "rope_type": "default"},
    "rope_interleave": True,
    "indexer_rope_interleave": True,
    "bos_token_id": None,
}
FLASH_FIELDS = {
    "pad_token_id": 253,
    "linear_num_heads": 8,
    "index_kpool": 4,
    "swiglu_limit": 1.25,  # gate and up values are about standard normal, so this clamps a tenth and a fifth of them
}
# Outside the vocabulary, so that every token is text.
VISION_TOKENS = {
    f"{kind}_token_id": token_id
    for token_id, kind in enumerate(("image", "video", "image_start", "image_end", "video_start", "video_end"), 256)
}
MTP_FIELDS = {"num_nextn_predict_layers": 1, "index_share_for_mtp_iteration": True}
# In the published Flash config, but not in one that transformers writes.
PUBLISHED_FLASH_FIELDS = {
    "index_kpool_compress": True,
    "indexer_rope_interleave": True,
    "mhc": True,
    "mla_use_nope": True,
    "moe_router_dtype": "float32",
    "topk_method": "noaux_tc",
}
KDA_SPELLINGS = {
    "linear_num_heads": "num_heads",
    "linear_lower_bound": "gate_lower_bound",
    "linear_head_dim": "head_dim",
    "linear_conv_kernel_dim": "short_conv_kernel_size",
}


def random_tensor(name: str, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    if name.endswith("e_score_correction_bias"):
        return rng.uniform(6.8, 7.1, shape)  # BF16 has ten values in this range
    if name.endswith(("norm.weight", "norm1.weight", "norm2.weight")):
        return rng.uniform(0.5, 1.5, shape)
    if name.endswith("dt_bias"):
        return rng.uniform(-10, 4, shape)  # from channels that last a thousand tokens to ones at the decay's floor
    if name.endswith("A_log"):
        return rng.uniform(-0.6, 0.6, shape)
    if name.endswith("_hc.scale"):
        return rng.permutation([0.6, 1.0, 1.4]) * rng.uniform(0.9, 1.1, shape)
    if name.endswith("bias"):
        return rng.normal(0, 0.3, shape)
    if name.endswith(("embed_tokens.weight", "_hc.base", "compress_ape")):
        return rng.normal(0, 1, shape)
    # Blocks differ in size, so that reading a neighbour's scale is a large error.
    rows, columns = (np.arange(size) // BLOCK for size in shape[-2:])
    gains = rng.uniform(0.6, 1.4, (*shape[:-2], rows[-1] + 1, columns[-1] + 1))
    return rng.normal(0, shape[-1] ** -0.5, shape) * gains[..., rows[:, None], columns]


def save_dsa(folder: Path, widths: dict[str, int], indexer_types: list[str], rng: np.random.Generator) -> None:
    config = transformers.GlmMoeDsaConfig(
        num_hidden_layers=len(indexer_types), indexer_types=indexer_types, **COMMON_FIELDS, **DSA_FIELDS, **widths
    )
    model = transformers.GlmMoeDsaForCausalLM(config)
    _randomize(model, model.model.layers[1].self_attn, rng)
    for parameter in model.parameters():  # the router biases are buffers, and stay FP32
        parameter.data = parameter.data.bfloat16()
    _save(model, folder)


def save_flash(folder: Path, widths: dict[str, int], layer_types: list[str], rng: np.random.Generator) -> None:
    layers = len(layer_types)
    schedule = {"layer_types": layer_types, "mlp_layer_types": ["dense"] + ["sparse"] * (layers - 1)}
    config = transformers.Glm5NextConfig(
        text_config={"num_hidden_layers": layers, **schedule, **COMMON_FIELDS, **FLASH_FIELDS, **widths},
        vision_config=MINUTE_VISION,
        **VISION_TOKENS,
    )
    # This leaves in FP32 what transformers keeps so in a BF16 model.
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    _randomize(model, model.model.language_model.layers[layer_types.index(MLA)].self_attn, rng)
    _save(model, folder)


def turn_last_layer_into_mtp(folder: Path, rng: np.random.Generator) -> None:
    """transformers has no MTP layer: save one more decoder layer, and this adds what makes it one."""
    config = json.loads((folder / "config.json").read_text())
    text = config.get("text_config", config)
    layers, hidden = text["num_hidden_layers"] - 1, text["hidden_size"]
    prefix = f"model.layers.{layers}." if text is config else f"model.language_model.layers.{layers}."

    tensors = {name: tensor for name, tensor in read_tensors(folder).items() if not name.startswith(f"{prefix}hc_")}
    for module in ("eh_proj", "enorm", "hnorm", "shared_head.norm"):
        name = f"{prefix}{module}.weight"
        shape = (hidden, 2 * hidden) if module == "eh_proj" else (hidden,)
        tensors[name] = random_tensor(name, shape, rng).astype(ml_dtypes.bfloat16)
    write_tensors(folder / "model.safetensors", tensors)

    text |= {key: text[key][:layers] for key in ("indexer_types", "layer_types", "mlp_layer_types")}
    text |= {"num_hidden_layers": layers, **MTP_FIELDS}
    write_json(folder / "config.json", config)


def respell_flash_as_published(folder: Path) -> None:
    """Gives a Flash checkpoint from transformers the dtypes and the config keys of Z.ai's release."""
    tensors = read_tensors(folder)
    for name in tensors:
        if name.endswith(("conv1d.weight", "mlp.gate.weight")):
            tensors[name] = tensors[name].astype(ml_dtypes.bfloat16)
    write_tensors(folder / "model.safetensors", tensors)

    config = json.loads((folder / "config.json").read_text())
    text = config["text_config"] | PUBLISHED_FLASH_FIELDS
    text["layer_types"] = [KDA if kind == KDA else MLA for kind in text["layer_types"]]
    text["linear_attn_config"] = {published: text.pop(own) for own, published in KDA_SPELLINGS.items()} | {
        key: [layer for layer, kind in enumerate(text["layer_types"]) if kind == wanted]
        for key, wanted in (("kda_layers", KDA), ("full_attn_layers", MLA))
    }
    vision = config["vision_config"]
    del text["bos_token_id"], config["dtype"], vision["dtype"], vision["rope_parameters"]
    write_json(folder / "config.json", config | {"text_config": dict(sorted(text.items()))})


def _randomize(model: torch.nn.Module, attention: Any, rng: np.random.Generator) -> None:
    for name, tensor in model.requires_grad_(False).state_dict().items():
        tensor.copy_(torch.from_numpy(random_tensor(name, tuple(tensor.shape), rng)))
    # One layer's latents are small, so that the epsilon of their norms shows in the answers.
    attention.q_a_proj.weight /= 32
    attention.kv_a_proj_with_mqa.weight[: attention.kv_lora_rank] /= 32


def _save(model: transformers.PreTrainedModel, folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    model.save_pretrained(folder)
