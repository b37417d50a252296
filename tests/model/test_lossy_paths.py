"""PTPC and the quick all-reduce are for prompts. A decoding row gets neither, whatever shares its step."""

import jax
import numpy as np
import pytest

import glmjax
from glmjax.engine.options import EngineOptions
from glmjax.engine.sizing import StepShape
from glmjax.model.parts.batch import Batch
from glmjax.tools.doctor.target import declare_for, step_launches
from tests.support.checkpoints import DATA

TP = "format_version: 1\nmesh: {dp: 2, tp: 2}\naxes: {sequences: dp, heads: tp, mlp: tp, expert_mlp: tp}\n"
QUICK = "quick_all_reduce: {codec: int4, min_bytes: 0}"


def hidden_states(model):
    """On each rank, a prompt of five tokens, then a sequence that decodes with one draft."""
    ranks = model.ranks
    parts = [3, 1, 4, 1, 5, 9, 2, 0] * ranks, [5, 2] * ranks, [0, 0] * ranks, [[0], [1]] * ranks
    batch = Batch(*(np.array(part, np.int32) for part in parts), ranks=ranks)

    def run(model, batch):
        return model(batch.with_decoding(np.array([False, True] * ranks), 2), model.new_cache(2, 2))[0]

    return np.asarray(jax.jit(run)(model, batch), np.float32).reshape(ranks, 8, -1)


def check_only_the_prompt_differs(lossy, plain):
    lossy, plain = hidden_states(lossy), hidden_states(plain)
    np.testing.assert_array_equal(lossy[:, 5:7], plain[:, 5:7])
    assert (lossy[:, :5] != plain[:, :5]).any(axis=2).all()


@pytest.mark.ci
def test_ptpc_spares_the_rows_that_decode_beside_a_prompt():
    load = {"model": DATA / "tiny-flash-bf16", "dtype": "bfloat16"}
    check_only_the_prompt_differs(
        glmjax.load(**load, kda_ptpc="qkv_proj,f_a_proj,g_a_proj,o_proj"), glmjax.load(**load)
    )


@pytest.mark.ci
def test_the_quick_all_reduce_spares_them_too(tmp_path):
    def load(text):
        (tmp_path / "sharding.yaml").write_text(text)
        return glmjax.load(DATA / "tiny-bf16", sharding=tmp_path / "sharding.yaml", dtype="bfloat16")

    check_only_the_prompt_differs(load(TP + QUICK), load(TP))


def test_a_decode_step_past_the_threshold_takes_no_quick_all_reduce(tmp_path):
    (tmp_path / "sharding.yaml").write_text(TP + "quick_all_reduce: {codec: int8}")
    drafts = {"method": "mtp", "num_speculative_tokens": 3}
    options = EngineOptions(shape="glm-5.3", layers=1, sharding=tmp_path / "sharding.yaml", speculative_config=drafts)
    shapes = [StepShape(256, 64, 4), StepShape(256, 64, None)]
    launches = step_launches(*declare_for(options, "gfx950"), shapes)
    assert {shape for shape, launch in launches if launch.name == "codec_kernel"} == {shapes[1]}
