"""Small programs for the stand-in GPUs. The argument names one."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import triton
import triton.language as tl

from glmjax.machine import command_buffers
from pallas_kernels.backend import BFLOAT16
from pallas_kernels.create import create_backend
from pallas_kernels.launcher import Output, launch

_THREADS, _ROUNDS, _KERNELS = 8, 10, 4


@triton.jit
def add_kernel(x, y, AMOUNT: tl.constexpr):
    tl.store(y + tl.arange(0, 64), tl.load(x + tl.arange(0, 64)) + AMOUNT)


def add(x, amounts, grid=(1,)):
    backend = create_backend("triton", BFLOAT16, "gfx950")
    for amount in amounts:
        x = launch(backend, add_kernel, grid, {})(x=x, y=Output(x.shape, x.dtype), AMOUNT=amount)["y"]
    return x


def side_by_side():
    """Different programs that hold the same new kernels are compiled at the same moment, as in a warm-up."""
    together = threading.Barrier(_THREADS)

    def compile_and_run(lowered, x):
        together.wait()
        lowered.compile()(x).block_until_ready()

    inputs = [np.zeros(64 + number, np.int32) for number in range(_THREADS)]
    with ThreadPoolExecutor(_THREADS) as threads:
        for first in range(0, _ROUNDS * _KERNELS, _KERNELS):
            lowered = [jax.jit(add, static_argnums=1).lower(x, range(first, first + _KERNELS)) for x in inputs]
            list(threads.map(compile_and_run, lowered, inputs))


def too_tall_a_grid():
    add(np.zeros(64, np.int32), [1], grid=(1, 70000)).block_until_ready()


def pass_command_buffers():
    """Records what no probe can find where no kernel runs."""
    verdict = command_buffers.Verdict(True, "as a test has it")
    command_buffers.remember(command_buffers.Setting("gfx950", "triton", 8), verdict)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
