"""The transformers model of a checkpoint: the reference for glmjax's exact mode. Needs torch and transformers 5.27."""

import json
import tempfile
from pathlib import Path

import torch
from transformers import Glm5NextForConditionalGeneration, GlmMoeDsaForCausalLM, PreTrainedModel

from tests.support.checkpoints import dequantized_copy, read_tensors, write_json

MODEL_CLASSES = {"glm_moe_dsa": GlmMoeDsaForCausalLM, "glm5_next": Glm5NextForConditionalGeneration}
VISION_PREFIX = "model.visual."
# Never run, so its output need not be as wide as the text model.
MINUTE_VISION = {
    "depth": 1,
    "hidden_size": 8,
    "num_heads": 2,
    "intermediate_size": 12,
    "projection_intermediate_size": 4,
    "out_hidden_size": 8,
    "image_size": 8,
    "patch_size": 2,
}


def load_oracle(folder: Path) -> PreTrainedModel:
    """The model in FP32 with eager attention, without its MTP layer. Flash's vision weights may be absent."""
    # transformers misreads ragged FP8 scale blocks without an error, so it only ever sees a dequantised copy.
    with tempfile.TemporaryDirectory() as scratch:
        copy = dequantized_copy(folder, scratch)
        config = json.loads((copy / "config.json").read_text())
        if config["model_type"] == "glm5_next" and not any(n.startswith(VISION_PREFIX) for n in read_tensors(copy)):
            # transformers builds a tower regardless, by default one of half a billion parameters.
            write_json(copy / "config.json", config | {"vision_config": MINUTE_VISION})
        model, report = MODEL_CLASSES[config["model_type"]].from_pretrained(
            copy,
            dtype=torch.float32,
            attn_implementation="eager",
            experts_implementation="eager",
            output_loading_info=True,
        )
    text = model.config.get_text_config()
    missing = [name for name in report["missing_keys"] if not name.startswith(VISION_PREFIX)]
    unused = [name for name in report["unexpected_keys"] if f".layers.{text.num_hidden_layers}." not in name]
    if missing or unused:
        raise ValueError(f"{folder}: transformers lacks {sorted(missing)} and ignores {sorted(unused)}")

    # For glm_moe_dsa transformers fixes these two at 1e-6, where the serving engines use the config's value.
    for name, module in model.named_modules():
        if name.endswith(("q_a_layernorm", "kv_a_layernorm")):
            module.variance_epsilon = text.rms_norm_eps
    return model.eval().requires_grad_(False)
