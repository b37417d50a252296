"""Restores a prefix from host memory beside a decoding sequence, on all eight stand-in GPUs. Prints as `census` does.

The argument is `EngineOptions` as JSON. The cache holds one prefix, so each block that is loaded also saves one.
"""

import json
import os
import sys

import jax
import numpy as np

from glmjax.engine.engine import Engine
from glmjax.engine.options import EngineOptions
from glmjax.engine.sizing import choose_sizes
from glmjax.loading import checkpoints, platform
from glmjax.machine import command_buffers
from glmjax.sampling.params import SamplingParams
from glmjax.tools.doctor import steps
from pallas_kernels.arrays.paging import PAGE_SIZE
from tests.rigs.rocm.census import by_device
from tests.rigs.rocm.machine import Log, faults
from tests.support.engines import scratch_share_of_copies

_PREFIX_PAGES, _SPARE_PAGES, _UNTIL_STEADY = 1024, 8, 6


def main(options):
    command_buffers.forced = True
    platform.start_jax(None)
    options = EngineOptions(**options, num_gpu_blocks_override=_PREFIX_PAGES + _SPARE_PAGES, max_num_seqs=2)
    log, declared = Log(os.environ["STAND_IN_LOG"]), steps.declare(options)
    engine = Engine(checkpoints.read_weights(declared, files=None), choose_sizes(declared, options, 10**11), None)
    first, second = np.random.default_rng(0).integers(1000, size=(2, _PREFIX_PAGES * PAGE_SIZE + 2)).tolist()
    for prompt in (first, second):
        engine.submit(prompt, SamplingParams(max_tokens=1))
        while engine.busy:
            engine.step()
    steps.start_decoding(engine, 1, context=2)
    for _ in range(_UNTIL_STEADY):
        engine.step()
    (restoring,) = choices = engine.prepare(first, SamplingParams(max_tokens=1))
    engine.enqueue(choices)
    jax.block_until_ready(engine.runner.states)
    calls = [log.new_calls()]
    while not restoring.sequence.started:
        engine.step()
        jax.block_until_ready(engine.runner.states)
        calls.append(log.new_calls())
    result = {
        "faults": faults([call for step in calls for call in step]),
        "steps": [by_device(step) for step in calls[1:-1]],
        "scratch_share": scratch_share_of_copies(engine),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
