"""Writes the tiny BF16 and FP8 checkpoints in tests/data, each with the answers that transformers gives for it.

Needs torch and transformers 5.27. From the repository root: `python -m scripts.make_test_checkpoints`.
"""

import json
import re
from pathlib import Path

import numpy as np
import transformers

from scripts.tiny_answers import write_answers
from scripts.tiny_models import KDA, MLA, respell_flash_as_published, save_dsa, save_flash, turn_last_layer_into_mtp
from tests.support.checkpoints import BLOCK, DATA, quantize_blocks, read_tensors, write_json, write_shards

PROMPT_LENGTHS = (15, 16, 17, 64, 150)
# Around the first pool, the indexer's budget, the first pool that it must drop, and a chunk of the recurrence.
FLASH_PROMPT_LENGTHS = (3, 4, 5, 15, 16, 17, 19, 20, 21, 63, 64, 65, 150)

INDEXER_TYPES = ["full", "full", "shared", "full", "shared", "shared"]
FLASH_LAYER_TYPES = [KDA, KDA, MLA, KDA, MLA]
# No two of these are equal, so one size cannot stand in for another unnoticed.
BF16_WIDTHS = {
    "hidden_size": 96,
    "q_lora_rank": 56,
    "kv_lora_rank": 48,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 32,
    "v_head_dim": 16,
    "index_head_dim": 64,
    "intermediate_size": 128,
    "moe_intermediate_size": 40,
}
# kv_a_proj_with_mqa, o_proj and the dense MLP have two scale blocks each way, the second of them ragged.
FP8_WIDTHS = {
    "hidden_size": 192,
    "q_lora_rank": 48,
    "kv_lora_rank": 128,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 24,
    "index_head_dim": 32,
    "intermediate_size": 160,
    "moe_intermediate_size": 32,
}
FLASH_BF16_WIDTHS = {
    "hidden_size": 80,
    "q_lora_rank": 56,
    "kv_lora_rank": 48,
    "qk_nope_head_dim": 24,
    "v_head_dim": 16,
    "linear_head_dim": 32,
    "index_head_dim": 64,
    "intermediate_size": 128,
    "moe_intermediate_size": 40,
}
# o_proj and the dense MLP have two scale blocks each way, the second of them ragged.
FLASH_FP8_WIDTHS = {
    "hidden_size": 144,
    "q_lora_rank": 48,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 40,
    "v_head_dim": 24,
    "linear_head_dim": 16,
    "index_head_dim": 32,
    "intermediate_size": 160,
    "moe_intermediate_size": 24,
}
NEVER_QUANTIZED = ("embed_tokens", "lm_head", "gate", "weights_proj", "eh_proj")
FLASH_FP8_PROJECTIONS = ("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj")
LEFT_IN_BF16 = ("model.layers.3.self_attn.kv_a_proj_with_mqa", "model.layers.2.mlp.shared_experts.up_proj")


def write_fp8(folder: Path, rng: np.random.Generator) -> None:
    save_dsa(folder, FP8_WIDTHS, [*INDEXER_TYPES, "full"], rng)
    turn_last_layer_into_mtp(folder, rng)
    modules = matrices(folder)
    unconverted = [name for name in modules if name.split(".")[-1] in NEVER_QUANTIZED or name in LEFT_IN_BF16]
    quantize(folder, set(modules) - set(unconverted), unconverted)


def write_flash_fp8(folder: Path, rng: np.random.Generator) -> None:
    save_flash(folder, FLASH_FP8_WIDTHS, [*FLASH_LAYER_TYPES, MLA], rng)
    turn_last_layer_into_mtp(folder, rng)
    respell_flash_as_published(folder)
    converted = flash_fp8_modules(folder)
    # The published list does not use the prefixes that the tensors have.
    unconverted = [
        name.replace("language_model.", "").replace("model.visual", "visual")
        for name in matrices(folder)
        if name not in converted
    ]
    quantize(folder, converted, unconverted)


def flash_fp8_modules(folder: Path) -> set[str]:
    """What Z.ai quantises: the text model's MLPs, and four projections of each MLA layer."""
    modules = matrices(folder)
    mla_prefixes = [name.removesuffix("q_a_proj") for name in modules if name.endswith("q_a_proj")]
    attention = {prefix + leaf for prefix in mla_prefixes for leaf in FLASH_FP8_PROJECTIONS}
    return attention | {name for name in modules if re.search(r"layers\.\d+\.mlp\..*_proj", name)}


def matrices(folder: Path) -> list[str]:
    return [name.removesuffix(".weight") for name, tensor in sorted(read_tensors(folder).items()) if tensor.ndim == 2]


def quantize(folder: Path, modules: set[str], listed_as_unconverted: list[str]) -> None:
    tensors = read_tensors(folder)
    for name in (f"{module}.weight" for module in modules):
        tensors[name], tensors[f"{name}_scale_inv"] = quantize_blocks(tensors[name])
    (folder / "model.safetensors").unlink()
    write_shards(folder, tensors, count=2)

    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [BLOCK, BLOCK],
        "modules_to_not_convert": listed_as_unconverted,
    }
    write_json(folder / "config.json", config)


def main() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    save_dsa(DATA / "tiny-bf16", BF16_WIDTHS, INDEXER_TYPES, np.random.default_rng(0))
    write_fp8(DATA / "tiny-fp8", np.random.default_rng(1))
    save_flash(DATA / "tiny-flash-bf16", FLASH_BF16_WIDTHS, FLASH_LAYER_TYPES, np.random.default_rng(2))
    write_flash_fp8(DATA / "tiny-flash-fp8", np.random.default_rng(3))
    for name in ("tiny-bf16", "tiny-fp8", "tiny-flash-bf16", "tiny-flash-fp8"):
        write_answers(DATA / name, FLASH_PROMPT_LENGTHS if "flash" in name else PROMPT_LENGTHS)


if __name__ == "__main__":
    main()
