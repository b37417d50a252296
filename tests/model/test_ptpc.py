import jax
import numpy as np
import pytest

import glmjax
from glmjax import InputError
from glmjax.engine.options import EngineOptions
from glmjax.engine.setup import Setup
from tests.support.checkpoints import DATA
from tests.support.models import PTPC_MODULES, abstract_rank, cases, observed, ptpc_window

FLASH = DATA / "tiny-flash-fp8"


@pytest.mark.slow
@pytest.mark.parametrize("kernels", ["xla", "triton"])
def test_it_rounds_a_little_inside_its_window_and_not_at_all_outside(kernels, tmp_path):
    def streams(**options):
        model = glmjax.load(FLASH, dtype="bfloat16", kernels=kernels, **options)
        return observed(model, cases(FLASH.name)[-1]["prompt_token_ids"][:20], "stream")[0].astype(np.float32)

    plain = streams()
    np.testing.assert_array_equal(streams(kda_ptpc=PTPC_MODULES, tile_table=ptpc_window(tmp_path, 21, 99)), plain)
    inside = streams(kda_ptpc=PTPC_MODULES, tile_table=ptpc_window(tmp_path, 20, 20))
    assert 0.005 < np.linalg.norm(inside - plain) / np.linalg.norm(plain) < 0.1  # FP8 errs by 4% a product


@pytest.mark.parametrize(
    ("sharding", "inputs", "output"), [("tp4", (4096, 16384), (256, 16384)), ("tp8", (8192, 16384), (8192, 16384))]
)
def test_gfx950_starts_from_the_published_windows(sharding, inputs, output):
    windows = abstract_rank("gfx950", shape="glm-5.3-flash", sharding=sharding, kda_ptpc=PTPC_MODULES).runtime.ptpc
    assert [(each[0], each[-1]) for each in windows] == [inputs, output]


def test_only_the_chosen_projections_are_copied():
    def size(**options):
        model = abstract_rank("sm_90", shape="glm-5.3-flash", layers=4, **options)
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(model))

    assert size(kda_ptpc="o_proj") - size() == 3 * 4096 * (1024 + 4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kda_ptpc": "qkv_proj,b_proj"}, "unknown module 'b_proj'; the choices are qkv_proj"),
        ({"kda_ptpc": "qkv_proj,o_proj"}, "lacks f_a_proj and g_a_proj"),
        ({"kda_ptpc": PTPC_MODULES, "dtype": "float32"}, "exact mode"),
        ({"kda_ptpc": PTPC_MODULES, "model": "demo"}, "needs a model with KDA layers"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(InputError, match=message):
        glmjax.load(**{"model": FLASH, **options})


def test_a_window_that_no_step_can_reach_is_refused(tmp_path):
    with pytest.raises(InputError, match="starts at 300 tokens a step, and max_num_batched_tokens is 256"):
        Setup(EngineOptions(model=FLASH, kda_ptpc=PTPC_MODULES, tile_table=ptpc_window(tmp_path, 300, 400)))
    with pytest.raises(InputError, match="qkv_proj is never faster"):
        glmjax.load(FLASH, kda_ptpc=PTPC_MODULES, tile_table=ptpc_window(tmp_path, 1, 0))
