"""A config's `quantization_config`. Only its schemes are read here: which module uses which, the tensors say."""

from typing import Any

from glmjax.checkpoint.fields import Fields
from glmjax.io.validation import Text
from glmjax.model.config import Quantization

SUPPORTED = "glmjax loads BF16, FP8 (in blocks of 128 x 128, or per channel) and MXFP4"
_FP8_BLOCKS = {"fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_MXFP4 = {"dtype": "fp4", "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}
# For each of Quark's weight types and schemes: what its weights, and then its activations, must declare.
_QUARK_SCHEMES: dict[tuple[str, str], tuple[dict[str, Any], dict[str, Any]]] = {
    ("fp4", "per_group"): (_MXFP4, {**_MXFP4, "scale_calculation_mode": "even", "round_method": "half_even"}),
    ("fp8_e4m3", "per_block"): (
        {"block_size": [128, 128]},
        {"dtype": "fp8_e4m3", "qscheme": "per_group", "group_size": 128},
    ),
    ("fp8_e4m3", "per_channel"): ({"ch_axis": 0}, {"dtype": "fp8_e4m3", "qscheme": "per_channel"}),
}


def read_quantization(fields: Fields) -> Quantization:
    if "quantization_config" not in fields:
        return Quantization()
    section = fields.section("quantization_config")
    method = section.get("quant_method", Text)
    if method == "quark":
        return _quark(section)
    if method != "fp8":
        nvfp4 = "nvfp4" in str(section.values).lower()
        raise section.error("quant_method", f'is "{method}"{", and NVFP4 is not supported" * nvfp4}: {SUPPORTED}')
    if "weight_block_size" not in section:
        raise section.error("weight_block_size", "is missing: only FP8 in blocks of 128 x 128 is supported")
    section.refuse_other_than(_FP8_BLOCKS)
    return Quantization()


def _quark(section: Fields) -> Quantization:
    if "rot" in str([step.get("name") for step in section.values.get("algo_config") or [] if isinstance(step, dict)]):
        raise section.error("algo_config", "rotates activations, which glmjax does not do")
    _refuse_quantizing(section, {"kv_cache_quant_config": "the KV cache", "softmax_quant_spec": "attention's softmax"})
    if "export" in section:
        section.section("export").refuse_other_than({"weight_format": "real_quantized", "kv_cache_group": []})
    entries = [section.section("global_quant_config")]
    for name in ("layer_quant_config", "layer_type_quant_config"):
        entries += (
            [section.section(name).section(key) for key in section.section(name).values] if name in section else []
        )
    fp4_activations = {"input_tensors" in entry for entry in entries if _check_entry(entry) == "fp4"}
    if len(fp4_activations) > 1:
        raise section.error("layer_quant_config", "quantises the activations of some MXFP4 modules and not of others")
    return Quantization("_scale", fp4_activations == {True})


def _refuse_quantizing(section: Fields, what_of: dict[str, str]) -> None:
    for name, what in what_of.items():
        if section.values.get(name):
            raise section.error(name, f"quantises {what} as Quark does, which glmjax does not do")


def _check_entry(entry: Fields) -> str | None:
    """Returns the weights' type."""
    _refuse_quantizing(entry, {"output_tensors": "a module's output", "bias": "a bias"})
    if "weight" not in entry:
        _refuse_quantizing(entry, {"input_tensors": "the input of a module whose weights are not quantised"})
        return None
    if isinstance(entry.values["weight"], list):
        raise entry.error("weight", f"has two levels of scales, and NVFP4 is not supported: {SUPPORTED}")
    weight = entry.section("weight")
    dtype, scheme = weight.get("dtype", Text), weight.get("qscheme", Text)
    if (dtype, scheme) not in _QUARK_SCHEMES:
        raise entry.error("weight", f"is {dtype} {scheme}, but {SUPPORTED}")
    weights, activations = _QUARK_SCHEMES[dtype, scheme]
    weight.refuse_other_than(weights)
    if dtype != "fp4" or "input_tensors" in entry:
        entry.section("input_tensors").refuse_other_than({**activations, "is_dynamic": True})
    return dtype
