"""What may crash or hang a process. `glmjax.machine.probing` runs this module as a program, for one probe at a time."""

import json
import os
import sys
from collections.abc import Callable
from typing import Any

import jax

from glmjax.chat.reasoning import split_reasoning
from glmjax.engine.batching import run_requests
from glmjax.engine.options import EngineOptions
from glmjax.engine.setup import Setup
from glmjax.machine import command_buffers, probing
from glmjax.sampling.params import SamplingParams
from glmjax.tools.doctor import collectives, steps
from glmjax.tools.doctor.trial import check_kernels

KNOWN_ANSWERS = {"What is 348 + 275?": "623", "apple=42, pear=7. What is pear?": "7", "What is 864 + 394?": "1258"}


def decode(kernels: str, devices: int) -> None:
    """Says which answers are wrong. With drafts, so that both of a step's loops are replayed."""
    options = EngineOptions(
        kernels=kernels if jax.default_backend() == "gpu" else "auto",  # an interpreter has no command buffers
        tensor_parallel_size=devices,
        speculative_config={"method": "mtp", "num_speculative_tokens": 3},
        max_num_seqs=1,
        max_num_batched_tokens=64,
        max_model_len=192,
    )
    setup, questions = Setup(options), list(KNOWN_ANSWERS)
    prompts = [setup.prompter.encode(setup.prompter.render_question(each)) for each in questions]
    for place, (completion,) in run_requests(setup.start(), [(p, SamplingParams(temperature=0)) for p in prompts]):
        question, reply = questions[place], completion.text
        if not split_reasoning(reply, begins_in_reasoning=True)[1].endswith(f" {KNOWN_ANSWERS[question]}."):
            probing.say(f"ended its answer with {reply[-24:]!r}, where {KNOWN_ANSWERS[question]} is right")


def kernels(options: dict[str, Any]) -> None:
    for finding in check_kernels(Setup(EngineOptions(**options))):
        probing.say(finding)


PROBES: dict[str, Callable[..., None]] = {
    "decode": decode,
    "kernels": kernels,
    "collective": collectives.check_and_time,
    "steps": steps.time_steps,
}


def main(probe: str, arguments: dict[str, Any]) -> None:
    probing.end_with_parent()
    command_buffers.forced = arguments.pop("command_buffers")
    flags = os.environ.get("XLA_FLAGS", "").split()  # the user's own setting must not hide a failure
    os.environ["XLA_FLAGS"] = " ".join(each for each in flags if not each.startswith(f"--{command_buffers.FLAG}="))
    PROBES[probe](**arguments)


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]))
