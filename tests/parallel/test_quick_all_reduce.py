import math
import re

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec

import glmjax
from glmjax import InputError
from glmjax.parallel.sharding import Sharding
from pallas_kernels.backend import BFLOAT16
from pallas_kernels.create import create_backend
from tests.support.checkpoints import DATA
from tests.support.kernels.inputs import error
from tests.support.shardings import collectives, last_logprobs, written

QUICK = "format_version: 1\nmesh: {tp: 8}\naxes: {heads: tp, mlp: tp, expert_mlp: tp}\nquick_all_reduce: "


def summing(kernels, bits):
    """From each device's term to each device's result."""
    layout, backend = Sharding.read("tp8").layout(), create_backend(kernels, BFLOAT16, "cpu")
    specs = {"in_specs": PartitionSpec("tp"), "out_specs": PartitionSpec("tp"), "check_vma": False}
    return jax.jit(
        jax.shard_map(lambda x: layout.peers("heads").quick_sum(backend, x, bits), mesh=layout.mesh, **specs)
    )


@pytest.mark.parametrize(("kernels", "bits", "expected"), [("xla", 4, 0.121), ("xla", 8, 0.0076), ("triton", 4, 0.121)])
def test_every_device_ends_with_the_same_values_within_the_documented_error(kernels, bits, expected):
    terms = np.random.default_rng(0).standard_normal((8, 37, 480)).astype(BFLOAT16)
    totals = np.asarray(summing(kernels, bits)(terms))
    assert (totals == totals[0]).all()
    assert error(totals[0], terms.astype(np.float32).sum(axis=0)) == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize(("bits", "share"), [(4, 9 / 32), (8, 17 / 32)])
def test_bytes_on_the_wire(bits, share):
    program = summing("xla", bits).lower(jax.ShapeDtypeStruct((8, 64, 6144), BFLOAT16)).compile().as_text()
    moved = {
        name: sum(math.prod(map(int, shape.split(","))) for shape in re.findall(r"u8\[([\d,]+)\]", results))
        for results, name in re.findall(r"= (.*?) (all-\w+|all-to-all)\(", program)
    }
    assert moved == dict.fromkeys(["all-to-all", "all-gather"], share * 2 * 64 * 6144)


@pytest.mark.slow
@pytest.mark.parametrize(("tokens", "quick"), [(3, False), (4, True)])
def test_it_starts_at_its_threshold(tokens, quick, tmp_path):
    sharding = written(tmp_path, QUICK + f"{{codec: INT8, min_bytes: {4 * 2 * 96}}}")
    model = glmjax.load(DATA / "tiny-mxfp4", sharding=sharding)
    found = collectives(last_logprobs(model, [1] * tokens).lower(model))
    assert found.keys() == ({"all-to-all", "all-gather"} if quick else {"all-reduce"})


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (QUICK + "{codec: int6}", {}, "codec must be int4 or int8, not 'int6'"),
        (QUICK + "{codec: int4, min_bytes: 2MB}", {}, "min_bytes must be an integer of at least 0, not '2mb'"),
        (QUICK + "int4", {}, "quick_all_reduce must be a mapping"),
        (QUICK + "{codec: int4}", {"dtype": "float32"}, "exact mode"),
        (QUICK.replace("heads: tp, mlp", "sequences") + "{codec: int4}", {}, "this sharding has no all-reduce"),
    ],
)
def test_refusals(text, options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        glmjax.load(sharding=written(tmp_path, text), **options)
