"""Runs a published shape's engine on all eight stand-in GPUs, and prints, as JSON, what its steps ask of them.

Arguments: `EngineOptions` as JSON, then `--every-shape` to run more than one prompt and one decoding sequence.
The cache is as large as `serve` would make it.
"""

import json
import os
import re
import sys
from collections import Counter
from dataclasses import replace

import jax
import numpy as np

from glmjax.engine.options import EngineOptions
from glmjax.engine.sizing import choose_sizes
from glmjax.loading import platform
from glmjax.machine import command_buffers
from glmjax.tools.doctor import steps
from tests.rigs.rocm.machine import Log, faults

_UNTIL_STEADY, _STEADY_STEPS = 6, 8


def start(options):
    platform.start_jax(None)
    declared = steps.declare(options)
    usable = int(platform.DEFAULT_GPU_SHARE * int(os.environ["STAND_IN_GIB"]) * 2**30)
    pages = choose_sizes(declared, options, usable - declared.bytes_on_device).pages
    return steps.random_engine(declared, replace(options, num_gpu_blocks_override=pages))


def by_device(calls):
    """How often each function is called."""
    return [Counter(f"{call.kind} {call.function}" for call in calls if call.device == device) for device in range(8)]


def main(options, every_shape):
    command_buffers.forced = True  # no probe can pass where no kernel runs
    log, engine = Log(os.environ["STAND_IN_LOG"]), start(options)
    if every_shape:
        engine.runner.warm_up()
    if engine.runner.images:
        engine.runner.images.encode(np.zeros((80, 100, 28, 28, 3), np.uint8))
    steps.start_decoding(engine, 1, context=engine.sizes.token_budget)
    earlier, steady = [], []
    for number in range(_UNTIL_STEADY + _STEADY_STEPS):
        engine.step()
        jax.block_until_ready(engine.runner.states)
        (earlier if number < _UNTIL_STEADY else steady).append(log.new_calls())
    calls = [call for step in earlier + steady for call in step]
    programs = "".join(program.as_text() for program in engine.runner._programs.values())
    result = {
        "faults": faults(calls),
        "kernels": sorted({call.details for call in calls if call.details.endswith("_kernel")}),
        "recomputed": re.findall(r"%(\S*\.remat\d*\b\S*) = ", programs),
        "collectives": sorted(
            set(re.findall(r" ((?:all|collective|ragged)-[a-z-]+?|reduce-scatter)(?:-start|-done)?\(", programs))
        ),
        "steps": [by_device(step) for step in steady],
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main(EngineOptions(**json.loads(sys.argv[1])), "--every-shape" in sys.argv)
