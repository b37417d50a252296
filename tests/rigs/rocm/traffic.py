"""Runs one prompt step on all eight stand-in GPUs. Prints, as JSON, what RCCL was asked for and what `bench` counts.

Arguments: `EngineOptions` as JSON. The step has `max_num_batched_tokens` tokens.
"""

import json
import os
import sys

import jax

from glmjax.engine.options import EngineOptions
from glmjax.loading import checkpoints, platform, synthetic
from glmjax.machine import command_buffers, compiling
from glmjax.tools.bench.inputs import random_batch
from glmjax.tools.bench.step import bare_step, traffic_of
from tests.rigs.rocm.machine import Log, faults

# RCCL counts an all-gather's input and a reduce-scatter's output.
_SENT = {"ncclAllReduce": 2 * 7 / 8, "ncclAllGather": 7, "ncclReduceScatter": 7, "ncclSend": 1}


def main(options):
    command_buffers.forced = False  # so that every round of a loop calls the library
    platform.start_jax(None)
    declared, tokens = checkpoints.declare(options).declared, options.max_num_batched_tokens
    model, log = synthetic.with_random_weights(declared), Log(os.environ["STAND_IN_LOG"])
    batch = random_batch(model.config.vocab_size, 1, tokens, tokens, decoding=False)
    step = compiling.jit(lambda model, batch: bare_step(model, batch, model.new_cache(tokens // 64))[0], model.runtime)
    for _ in range(2):
        jax.block_until_ready(step(model, batch))
        calls = log.new_calls()
    asked = [call for call in calls if call.device == 0 and call.function in _SENT]
    sent = sum(_SENT[call.function] * int(call.details.removesuffix(" bytes")) for call in asked)
    print(json.dumps({"faults": faults(calls), "rccl": [len(asked), sent], "counted": traffic_of(declared, batch)}))


if __name__ == "__main__":
    main(EngineOptions(**json.loads(sys.argv[1])))
