import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import triton
import triton.language as tl

from pallas_kernels.architecture import FP8_OCP
from pallas_kernels.backend import BFLOAT16
from pallas_kernels.launcher import InPlace, Output, launch
from tests.support.kernels.attention import latent_inputs, write_latents
from tests.support.kernels.indexer import index_inputs, write_index
from tests.support.kernels.inputs import FP8_BLOCKS, Random


@triton.jit
def convert(source, target, SIZE: tl.constexpr):
    tl.store(target + tl.arange(0, SIZE), tl.load(source + tl.arange(0, SIZE)).to(target.dtype.element_ty))


@triton.jit
def increment(values, amount):
    tl.store(values + tl.arange(0, 4), tl.load(values + tl.arange(0, 4)) + amount)


def converted(backend, values, dtype):
    target = Output(values.shape, dtype)
    return np.asarray(launch(backend, convert, (1,), {})(source=values, target=target, SIZE=values.size)["target"])


@pytest.mark.parametrize("dtype", [BFLOAT16, FP8_OCP], ids=str)
def test_narrowing_rounds_to_nearest(pair, dtype):
    values = Random().normal(4096, dtype=np.float32, scale=30)
    np.testing.assert_array_equal(converted(pair.triton, values, dtype), values.astype(dtype))


def test_every_fp8_byte_widens_to_its_value(pair):
    values = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn)
    np.testing.assert_array_equal(converted(pair.triton, values, np.float32), values.astype(np.float32))


def test_an_in_place_kernel_runs_once_and_spares_an_input_that_is_still_live(pair):
    def add(values):
        return launch(pair.triton, increment, (1,), {})(values=InPlace(values, jnp.int32), amount=np.int32(5))["values"]

    values = jnp.arange(4)
    for _ in range(2):
        after, before = jax.jit(lambda values: (add(values), 2 * values))(values)
        assert (after.tolist(), before.tolist(), values.tolist()) == ([5, 6, 7, 8], [0, 2, 4, 6], [0, 1, 2, 3])
    assert jax.jit(add, donate_argnums=0)(values).tolist() == [5, 6, 7, 8]


@pytest.mark.parametrize("which", ["index", "latent"])
def test_cache_writes_repeat_whether_donated_or_live(pair, size, which):
    if which == "index":
        write, (*inputs, cache) = write_index, index_inputs(Random(), size)
    else:
        write, (*inputs, cache) = write_latents, latent_inputs(Random(), size, 5, FP8_BLOCKS, FP8_OCP)
    live, donating = (jax.jit(lambda cache: write(pair.triton, *inputs, cache), donate_argnums=d) for d in ((), 0))
    on_device = jax.tree.map(jnp.array, cache)
    first = jax.device_get(live(on_device))
    assert (first[1].data != cache.data).any()
    np.testing.assert_array_equal(on_device.data, cache.data)
    for again in (live(on_device), donating(jax.tree.map(jnp.array, cache)), donating(on_device)):
        jax.tree.map(np.testing.assert_array_equal, jax.device_get(again), first)
