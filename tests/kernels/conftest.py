import jax
import pytest

from pallas_kernels.architecture import architecture_of
from pallas_kernels.backend import BFLOAT16
from pallas_kernels.create import create_backend
from tests.rigs import gfx950
from tests.support.kernels.flash import REAL_FLASH, SMALL_FLASH
from tests.support.kernels.inputs import REAL, SMALL, TRITON_PAIRS, Pair


@pytest.fixture
def emulator():
    """Launches run as gfx950 code. Gives the number of those of each kernel."""
    if jax.default_backend() != "cpu":
        pytest.skip("the emulator takes the interpreter's place, which is on a CPU")
    with gfx950.emulating() as launched:
        yield launched


@pytest.fixture(params=TRITON_PAIRS)
def pair(request):
    """The kernels and their references.

    A GPU runs its own tiles, the interpreter runs each GPU's, and the emulator runs the code that is built for gfx950.
    """
    architecture = request.param
    if architecture == "emulated":
        request.getfixturevalue("emulator")
        architecture = "gfx950"
    if architecture == "pallas":  # which has the same tiles everywhere
        try:
            architecture = architecture_of(jax.devices()[0])
            return Pair(*(create_backend(kernels, BFLOAT16, architecture) for kernels in ("pallas", "xla")))
        except ValueError as error:
            pytest.skip(str(error))
    if architecture_of(jax.devices()[0]) not in ("cpu", architecture):
        pytest.skip(f"this GPU is not {architecture}")
    return Pair(create_backend("triton", BFLOAT16, architecture), create_backend("xla", BFLOAT16, architecture))


@pytest.fixture(params=[pytest.param(SMALL, id="small"), pytest.param(REAL, id="tp8", marks=pytest.mark.gpu)])
def size(request):
    """Odd little sizes for the interpreter, and one GPU's share of GLM-5.3."""
    return request.param


@pytest.fixture(
    params=[pytest.param(SMALL_FLASH, id="small"), pytest.param(REAL_FLASH, id="tp8", marks=pytest.mark.gpu)]
)
def flash(request):
    """The same for GLM-5.3-Flash."""
    return request.param
