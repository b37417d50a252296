import numpy as np
import pytest

from pallas_kernels.comm import codec
from tests.support.kernels.gfx950_cases import GFX950, as_gfx950_code
from tests.support.kernels.inputs import SMALL, Random, error, run


def round_trip(backend, values, bits):
    return codec.decode(backend, codec.encode(backend, values, bits), bits)


@pytest.mark.parametrize(("bits", "limit"), [(4, 0.09), (8, 0.006)])
def test_a_round_trip_errs_by_no_more_than_the_steps_imply(pair, bits, limit):
    values = Random().normal(5, codec.BLOCK)
    values[1, :64], values[2, :32] = 0, -np.abs(values[2, :32])
    for decoded in pair.run(lambda backend, values: round_trip(backend, values, bits), values):
        assert error(decoded, values) < limit
        assert not decoded[1, :64].any()


@pytest.mark.parametrize("bits", [4, 8])
def test_each_side_reads_the_others_bytes(pair, size, bits):
    values = Random().normal(8 * (3 if size is SMALL else 1024), codec.BLOCK)
    sent, expected = pair.run(lambda backend, values: codec.encode(backend, values, bits), values)
    assert (sent != expected).mean() < 1e-3  # a GPU divides less exactly, which moves a few ties
    total, expected = pair.run(lambda backend, rows: codec.add(backend, rows, bits), sent.reshape(8, -1, sent.shape[1]))
    assert (total != expected).mean() < 1e-3
    np.testing.assert_array_equal(*pair.run(lambda backend, rows: codec.decode(backend, rows, bits), total))


@pytest.mark.filterwarnings("ignore:All-NaN slice")
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_value_that_is_not_finite_spoils_only_its_own_group(pair, value):
    values = Random().normal(1, codec.BLOCK)
    values[0, :32] = value
    for backend in pair:
        decoded = run(backend, lambda backend, values: round_trip(backend, values, 8), values)
        assert error(decoded[:, 32:], values[:, 32:]) < 0.006
        assert not np.isfinite(decoded[:, :32].astype(np.float32)).any()


test_as_gfx950_code = as_gfx950_code({"codec": (test_each_side_reads_the_others_bytes, GFX950, SMALL, 4)})
