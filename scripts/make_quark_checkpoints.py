"""Has AMD's Quark export the tiny MXFP4 checkpoints in tests/data, and stores transformers' answers for them.

Needs torch, transformers 5.27, pytest and amd-quark 0.13, best in an environment of their own. From the repository
root: `PYTHONHASHSEED=0 python -m scripts.make_quark_checkpoints` (Quark orders its config by hash).
"""

import json
import re
import shutil
import tempfile
from pathlib import Path

import numpy as np
import transformers
from quark.torch import ModelQuantizer
from quark.torch.quantization.config.config import QConfig
from quark.torch.quantization.config.template import MXFP4Scheme, PTPCFP8Scheme

from scripts.make_test_checkpoints import NEVER_QUANTIZED, PROMPT_LENGTHS, flash_fp8_modules, matrices
from scripts.tiny_answers import write_answers
from scripts.tiny_models import KDA, MLA, respell_flash_as_published, save_dsa, save_flash, turn_last_layer_into_mtp
from tests.support.checkpoints import BLOCK, DATA, quantize_blocks, read_tensors, write_json, write_tensors

FLASH_PROMPT_LENGTHS = (3, 17, 20, 65, 150)
ALWAYS_EXCLUDED = [f"*{module}" for module in NEVER_QUANTIZED]
FP8 = {"dtype": "fp8_e4m3", "round_method": "half_even", "symmetric": True}
# As Quark describes the modules that it keeps from one of Z.ai's FP8 releases.
BLOCK_FP8_SCHEME = {
    "weight": {
        **FP8,
        "is_dynamic": False,
        "qscheme": "per_block",
        "block_size": [BLOCK, BLOCK],
        "ch_axis": None,
        "group_size": None,
        "scale_type": "float32",
        "observer_cls": "PerBlock2DMinMaxObserver",
    },
    "input_tensors": {
        **FP8,
        "is_dynamic": True,
        "qscheme": "per_group",
        "ch_axis": -1,
        "group_size": BLOCK,
        "scale_type": None,
        "observer_cls": "PerGroupMinMaxObserver",
    },
    "output_tensors": None,
    "bias": None,
    "target_device": None,
}

# Each of eight shards of an MLP holds one whole group of 32. kv_a_proj_with_mqa and o_proj end in a ragged block.
BLOCK_WIDTHS = {
    "hidden_size": 96,
    "q_lora_rank": 48,
    "kv_lora_rank": 128,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 24,
    "index_head_dim": 32,
    "intermediate_size": 256,
    "moe_intermediate_size": 256,
}
# Eight shards of an expert cut its groups.
CHANNEL_WIDTHS = {
    "hidden_size": 160,
    "q_lora_rank": 56,
    "kv_lora_rank": 48,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 16,
    "v_head_dim": 40,
    "index_head_dim": 32,
    "intermediate_size": 128,
    "moe_intermediate_size": 64,
}
FLASH_WIDTHS = {
    "hidden_size": 96,
    "q_lora_rank": 48,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 40,
    "v_head_dim": 24,
    "linear_head_dim": 16,
    "index_head_dim": 32,
    "intermediate_size": 160,
    "moe_intermediate_size": 256,
}


def write_block(source: Path, folder: Path, rng: np.random.Generator) -> None:
    """Like amd/GLM-5.3-Quark-MXFP4-AttnFP8, but for one shared expert in BF16."""
    save_dsa(source, BLOCK_WIDTHS, ["full", "full", "shared", "full"], rng)
    turn_last_layer_into_mtp(source, rng)
    add_block_fp8(source, [name for name in matrices(source) if "self_attn" in name and "weights_proj" not in name])
    export(source, folder, ["*self_attn*", "*layers.2.mlp.shared_experts.*"], keep_fp8=True)


def write_channel(source: Path, folder: Path, rng: np.random.Generator) -> None:
    """Like amd/GLM-5.2-Quark-MXFP4-AttnFP8, but with the dense MLP and the MTP layer's experts in BF16."""
    save_dsa(source, CHANNEL_WIDTHS, ["full", "full", "shared", "full"], rng)
    turn_last_layer_into_mtp(source, rng)
    export(source, folder, ["*layers.0.mlp.*", "*layers.3.mlp.*"], per_channel=("*self_attn*",))


def write_flash(source: Path, folder: Path, rng: np.random.Generator) -> None:
    """Like amd/GLM-5.3-Flash-Quark-MXFP4: Z.ai's FP8 layout, with the main layers' experts in MXFP4."""
    save_flash(source, FLASH_WIDTHS, [KDA, MLA, KDA, MLA], rng)
    turn_last_layer_into_mtp(source, rng)
    respell_flash_as_published(source)
    add_block_fp8(source, [name for name in flash_fp8_modules(source) if not re.search(r"layers\.[12]\.mlp", name)])
    export(source, folder, ["*self_attn*", "*visual*", "*layers.0.mlp.*", "*layers.3.*"], keep_fp8=True)


def add_block_fp8(source: Path, modules: list[str]) -> None:
    """Quark cannot make block FP8, only keep it in excluded modules; and on a CPU it reads it only in its own form."""
    tensors = read_tensors(source)
    for name in (f"{module}.weight" for module in modules):
        tensors[name], tensors[f"{name}_scale"] = quantize_blocks(tensors[name])
    write_tensors(source / "model.safetensors", tensors)
    config = json.loads((source / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "quark", "global_quant_config": BLOCK_FP8_SCHEME}
    write_json(source / "config.json", config)


def export(
    source: Path, folder: Path, exclude: list[str], *, per_channel: tuple[str, ...] = (), keep_fp8: bool = False
) -> None:
    config = QConfig(
        global_quant_config=MXFP4Scheme().config,
        layer_quant_config={pattern: PTPCFP8Scheme().config for pattern in per_channel},
        exclude=ALWAYS_EXCLUDED + exclude,
    )
    shutil.rmtree(folder, ignore_errors=True)
    ModelQuantizer(config).direct_quantize_checkpoint(
        str(source), str(folder), keep_excluded_layers_as_original_model_state=keep_fp8, device="cpu"
    )


def main() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    writers = {"tiny-mxfp4": write_block, "tiny-mxfp4-channel": write_channel, "tiny-flash-mxfp4": write_flash}
    for seed, (name, write) in enumerate(writers.items(), start=4):
        with tempfile.TemporaryDirectory() as source:
            write(Path(source), DATA / name, np.random.default_rng(seed))
        write_answers(DATA / name, FLASH_PROMPT_LENGTHS if "flash" in name else PROMPT_LENGTHS)


if __name__ == "__main__":
    main()
