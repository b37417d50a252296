"""When the shared expert joins the routed ones, and that the answer is the same either way."""

import json
import logging
import re

import numpy as np
import pytest

import glmjax
from glmjax import InputError
from glmjax.loading.checkpoints import declare
from glmjax.loading.choices import report_choices
from glmjax.loading.options import ModelOptions
from glmjax.model.moe import MixtureOfExperts
from pallas_kernels.backend import BFLOAT16
from tests.support.checkpoints import DATA, dequantize, quantize_blocks
from tests.support.models import EXACT, cases, edited_copy
from tests.support.shardings import last_logprobs


def stored(pattern, store=lambda weight: (weight.astype(BFLOAT16),)):
    """An edit that stores the matching quantised modules of layer 1 another way. By default it excludes them."""

    def edit(tensors):
        scales = [name for name in tensors if re.match(rf"model.layers.1.mlp.{pattern}.*weight_scale", name)]
        assert scales
        for scale in scales:
            name = scale.rpartition("_scale")[0]
            tensors.update(zip((name, scale), store(dequantize(tensors[name], tensors.pop(scale))), strict=False))

    return edit


def two_layers(name, folder, edit):
    """Layer 2 of each tiny checkpoint is a mismatch already."""
    lists = {
        key: value for key, value in json.loads((DATA / name / "config.json").read_text()).items() if "_types" in key
    }
    return edited_copy(name, folder, edit, num_hidden_layers=2, **{key: value[:2] for key, value in lists.items()})


def per_channel(weight):
    return quantize_blocks(weight)[0], np.ones(len(weight), np.float32)


def unfused_layers(model):
    stacks = [stack for stack in model.stacks.values() if isinstance(stack, MixtureOfExperts) and stack.experts.shared]
    return [int(name.split(".")[2]) for stack in stacks for name in stack.gate.weight.get_value().names]


# Each checkpoint also leaves its norms, router and head unquantised.
@pytest.mark.parametrize(("name", "quantized"), [("tiny-mxfp4", "MXFP4"), ("tiny-fp8", "block FP8")])
@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (lambda tensors: None, None),
        (stored("(shared_)?experts"), None),
        (stored("(shared_)?experts.*up_proj"), None),
        (stored("shared_experts"), "gate_proj is bfloat16 in the shared expert and {} in the routed ones"),
        (stored("experts"), "gate_proj is {} in the shared expert and bfloat16 in the routed ones"),
        (stored("shared_experts.down_proj"), "down_proj is bfloat16 in the shared expert and {}"),
        (stored("shared_experts.down_proj", per_channel), "down_proj is per-channel FP8 in the shared expert and {}"),
    ],
    ids=["both quantised", "both excluded", "up excluded", "shared", "routed", "one projection", "another scheme"],
)
def test_fusion_needs_all_three_projections_alike(name, quantized, edit, reason, tmp_path, caplog):
    folder = two_layers(name, tmp_path, edit)
    automatic = declare(ModelOptions(model=folder))[0]
    assert unfused_layers(automatic) == ([1] if reason else [])
    with caplog.at_level(logging.INFO, "glmjax"):
        report_choices(automatic)
    (report,) = (message for message in caplog.messages if "fused" in message)
    if reason:
        assert f"; in 1, {reason.format(quantized)}" in report
        with pytest.raises(InputError, match=rf"is on, but in model\.layers\.1 {reason.format(quantized)}"):
            declare(ModelOptions(model=folder, fuse_shared_expert="on"))
    else:
        assert not unfused_layers(declare(ModelOptions(model=folder, fuse_shared_expert="on"))[0])


def test_off_fuses_nothing_and_auto_does_not_copy_it_to_every_device():
    for options in ({"fuse_shared_expert": "off"}, {"sharding": "tp8-ep8"}):
        assert unfused_layers(declare(ModelOptions(model=DATA / "tiny-mxfp4", **options))[0]) == [1, 2]


@pytest.mark.slow
@pytest.mark.parametrize(("fusion", "sharding"), [("off", "tp4"), ("on", "tp8-ep8"), ("auto", "tp4")])
def test_it_is_counted_once(fusion, sharding, tmp_path):
    """Under this table `auto` holds it fused, and runs it apart."""
    (tmp_path / "tiles.yaml").write_text("format_version: 1\noperations: {fuse_shared_expert: [{from_tokens: 999}]}")
    options = {"sharding": sharding, "fuse_shared_expert": fusion, "tile_table": tmp_path / "tiles.yaml"}
    model, case = glmjax.load(DATA / "tiny-bf16", **options), cases("tiny-bf16")[2]
    program = last_logprobs(model, case["prompt_token_ids"])
    np.testing.assert_allclose(program(model), case["last_logprobs"], atol=EXACT, rtol=0)
    assignments = f"i32[{len(case['prompt_token_ids'])},{model.config.num_experts_per_tok + 1}]"
    assert (assignments in str(program.trace(model).jaxpr)) == (fusion == "on")
