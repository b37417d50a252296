"""What Flash adds around the projections: the gated norm, scales for each token and channel, and the SwiGLU limit."""

import numpy as np
import pytest

from pallas_kernels.architecture import FP8_OCP
from pallas_kernels.backend import BFLOAT16, FLOAT32
from pallas_kernels.formats.activations import Activations, Forms
from pallas_kernels.formats.stacks import PER_CHANNEL, WHOLE, WeightFormat
from pallas_kernels.kda.gated_norm import gated_norm
from pallas_kernels.linear.projection import linear
from pallas_kernels.moe.swiglu import swiglu
from tests.support.kernels.flash import SMALL_FLASH
from tests.support.kernels.gfx950_cases import GFX950, as_gfx950_code
from tests.support.kernels.inputs import (
    BF16_ERROR,
    FP8_BLOCKS,
    FP8_ERROR,
    PLAIN,
    Random,
    dequantized,
    error,
    run,
    vector,
)

FP8_CHANNELS = WeightFormat(FP8_OCP, PER_CHANNEL)


def regimes(*quick):
    slow = [name for name in ("one", "few", "decode", "prefill") if name not in quick]
    return pytest.mark.parametrize("regime", [*quick, *(pytest.param(name, marks=pytest.mark.slow) for name in slow)])


def uneven_rows(random, tokens, width):
    """So that a scale taken from another token shows."""
    return (random.normal(tokens, width) * random.numpy.uniform(0.25, 4, (tokens, 1))).astype(BFLOAT16)


@pytest.mark.parametrize(
    ("forms", "width"),
    [(Forms(wide=False, group=WHOLE), None), (Forms(group=128), 128), (Forms(wide=False, group=16), None)],
    ids=["per-token", "per-head", "left-to-the-consumer"],
)
@pytest.mark.filterwarnings("ignore:All-NaN")
def test_gated_norm(pair, flash, forms, width):
    random, width = Random(), width or flash.kda_width
    x, gate = (uneven_rows(random, 5, flash.heads * width) for _ in range(2))
    x[3], x[4] = 0, np.nan

    def operation(backend, x, gate, weight):
        return gated_norm(backend, x, gate, vector(weight), 1e-5, forms)

    actual, expected = pair.run(operation, x, gate, random.vector(width))
    group = min(forms.group, x.shape[1])
    assert not dequantized(actual, group)[3].any()
    if forms.group == 16:
        assert error(actual.wide[:3], dequantized(expected, 16)[:3]) < 2 * FP8_ERROR  # one side is not rounded
        return
    assert (actual.wide is not None) == forms.wide
    assert error(actual.scales[:3], expected.scales[:3]) < BF16_ERROR
    assert error(dequantized(actual, group)[:3], dequantized(expected, group)[:3]) < FP8_ERROR
    if forms.wide:
        assert error(actual.wide[:3], expected.wide[:3]) < BF16_ERROR


@regimes("few")
def test_per_channel_weights_share_a_launch_with_plain_ones(pair, flash, regime):
    random, channels = Random(), flash.heads * flash.kda_width
    shapes = [(FP8_CHANNELS, channels), (FP8_CHANNELS, flash.kda_width), (PLAIN, flash.heads)]
    stacks = [random.matrix(weight_format, outputs, flash.hidden) for weight_format, outputs in shapes]
    x = run(pair.xla, Forms(group=WHOLE).make, uneven_rows(random, flash.tokens[regime], flash.hidden))
    results = pair.run(lambda backend, x, stacks: linear(backend, x, [s.matrix() for s in stacks]), x, stacks)
    for actual, expected in zip(*results, strict=True):
        assert error(actual, expected) < BF16_ERROR


@regimes()
def test_wide_activations_are_quantised_for_per_channel_weights(pair, flash, regime):
    random, channels = Random(), flash.heads * flash.kda_width
    x, stack = uneven_rows(random, flash.tokens[regime], channels), random.matrix(FP8_CHANNELS, flash.hidden, channels)
    results = pair.run(lambda backend, x, stack: linear(backend, Activations(x), [stack.matrix()])[0], x, stack)
    assert error(*results) < FP8_ERROR


@regimes()
def test_projections_of_different_inputs_share_a_launch(pair, flash, regime):
    random, width = Random(), flash.kda_width
    xs = [Activations(random.normal(flash.tokens[regime], width)) for _ in range(2)]
    stacks = [random.matrix(PLAIN, flash.heads * width, width) for _ in xs]
    results = pair.run(lambda backend, xs, stacks: linear(backend, xs, [s.matrix() for s in stacks]), xs, stacks)
    for actual, expected in zip(*results, strict=True):
        assert error(actual, expected) < BF16_ERROR


@regimes("one")
@pytest.mark.parametrize(
    "weight_format", [FP8_BLOCKS, pytest.param(FP8_CHANNELS, marks=pytest.mark.slow)], ids=["blocks", "channels"]
)
def test_the_swiglu_limit(pair, flash, regime, weight_format):
    random, limit, width = Random(), 10.0, flash.expert_width // 4
    gate, up = (random.matrix(weight_format, width, flash.hidden) for _ in range(2))
    wide = random.normal(flash.tokens[regime], flash.hidden, scale=15)
    x = run(pair.xla, Forms(group=weight_format.input_group).make, wide)

    def operation(backend, x, gate, up):
        return swiglu(backend, x, gate.matrix(), up.matrix(), Forms(), limit).wide

    actual, expected = pair.run(operation, x, gate, up)
    assert error(actual, expected) < BF16_ERROR
    assert np.abs(actual.astype(FLOAT32)).max() == limit * limit


test_as_gfx950_code = as_gfx950_code(
    {
        "quantize": (test_wide_activations_are_quantised_for_per_channel_weights, GFX950, SMALL_FLASH, "few"),
        "gated_norm": (test_gated_norm, GFX950, SMALL_FLASH, Forms(group=128), 128),
    }
)
