"""The registry."""

from dataclasses import replace

import jax.numpy as jnp
import pytest

from pallas_kernels import create
from pallas_kernels.backend import BFLOAT16
from pallas_kernels.create import create_backend
from pallas_kernels.formats.activations import Activations
from pallas_kernels.formats.stacks import PER_CHANNEL, WeightFormat
from pallas_kernels.operation import Operation


def reference(backend):
    return "reference"


def test_a_variant_takes_the_portable_kernels_place_on_its_architectures():
    which = Operation(reference)
    which.register("triton", "gfx950")(lambda backend: "variant")
    which.register("triton")(lambda backend: "portable")
    backends = [("triton", "gfx950"), ("triton", "sm_90"), ("xla", "gfx950")]
    assert [which(create_backend(kernels, BFLOAT16, name)) for kernels, name in backends] == [
        "variant",
        "portable",
        "reference",
    ]


def test_an_operation_without_a_kernel_is_refused_at_load(monkeypatch):
    which = Operation(reference)
    which.register("triton", "gfx950")(lambda backend: "variant")
    monkeypatch.setattr(create, "OPERATIONS", [which])
    assert which(create_backend("triton", BFLOAT16, "gfx950")) == "variant"
    with pytest.raises(ValueError, match="the triton kernels have no reference for sm_90"):
        create_backend("triton", BFLOAT16, "sm_90")


def test_a_launch_that_a_listener_would_miss_is_an_error():
    backend = replace(create_backend("triton", BFLOAT16, "sm_90"), listener=print)
    with pytest.raises(AssertionError, match="quantize_kernel is launched outside an operation"):
        Activations(jnp.ones((2, 128), BFLOAT16)).made_for(backend, WeightFormat(backend.fp8, PER_CHANNEL))
