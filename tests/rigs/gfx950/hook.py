"""Puts the emulator in the place of Triton's interpreter."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import jax
import numpy as np

from glmjax.loading import platform
from pallas_kernels.launcher import compiler, interpreter
from pallas_kernels.launcher.spec import Launch
from tests.rigs.gfx950.assembly import Unsupported
from tests.rigs.gfx950.machine import load_kernel


@contextlib.contextmanager
def emulating(edit: Callable[[str], str] = lambda assembly: assembly) -> Iterator[Counter[str]]:
    """Inside, glmjax takes the CPU for a gfx950, and every launch runs as gfx950 code, after `edit` has had it.

    Gives the number of launches of each kernel so far. JAX reports an error of the emulator as its own, with the text.
    """
    launched = Counter[str]()

    def emulate(spec: Launch, arguments: list[np.ndarray | int]) -> None:
        if (architecture := spec.specialization.architecture.name) != "gfx950":
            raise Unsupported(f"{spec.name} is launched for {architecture}")
        binary = compiler.build(spec.specialization)
        kernel = load_kernel(edit(binary.asm["amdgcn"]), binary.metadata.num_warps, binary.metadata.shared)
        kernel.launch(spec.grid, arguments)
        launched[spec.name] += 1

    with (
        ThreadPoolExecutor(1, "gfx950") as thread,
        patch.object(interpreter, "execute", lambda *launch: thread.submit(emulate, *launch).result()),
        patch.object(platform, "architecture_of", lambda device: "gfx950"),
    ):
        # XLA's threads flush subnormals, and so would one that they started. The kernels keep them.
        thread.submit(int).result()
        try:
            yield launched
        finally:
            # A program that still runs would end in the interpreter. Its errors are for whoever reads its results.
            with contextlib.suppress(jax.errors.JaxRuntimeError):
                jax.effects_barrier()
