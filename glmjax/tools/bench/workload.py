"""What the serving benchmark sends: conversations of random tokens. A lone request is a conversation of one turn."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from glmjax.errors import InputError
from glmjax.sampling.params import SamplingParams

_WARM_UP_TURNS, _WARM_UP_TOKENS = 2, 16


class Defaults(NamedTuple):
    prefix_len: int
    input_len: int
    output_len: int
    num_turns: int
    concurrency: str
    prompts_per_user: int


DATASETS = {"random": Defaults(0, 8192, 1024, 1, "4,8,16,32,64", 4), "agent": Defaults(90000, 2048, 400, 8, "1,4,8", 1)}


@dataclass
class Conversation:
    prompt: list[int]  # of the turn that is due
    later_inputs: list[list[int]]
    turn: int = 0

    def continue_after(self, reply: list[int]) -> None:
        self.prompt = [*self.prompt, *reply, *self.later_inputs.pop(0)]
        self.turn += 1


@dataclass(frozen=True, kw_only=True)
class Workload:
    dataset_name: str
    prefix_len: int  # before a conversation's first input
    input_len: int
    output_len: int
    num_turns: int
    concurrency: list[int]
    num_prompts: int | None  # conversations in each run
    num_warmups: int | None  # before each concurrency's first run
    repeats: int
    temperature: float | None
    assumed_acceptance_length: float | None

    def __post_init__(self) -> None:
        if self.num_prompts is not None and self.num_prompts < max(self.concurrency):
            raise InputError(
                f"--num-prompts {self.num_prompts} cannot keep {max(self.concurrency)} requests in flight: "
                "raise it, or lower --concurrency"
            )
        if self.assumed_acceptance_length is not None and not 1 <= self.assumed_acceptance_length < np.inf:
            raise InputError(
                "--assumed-acceptance-length is the tokens that a step yields, so 1 or more, "
                f"not {self.assumed_acceptance_length:g}"
            )

    @property
    def params(self) -> SamplingParams:
        return SamplingParams(max_tokens=self.output_len, temperature=self.temperature, ignore_eos=True)

    @property
    def final_len(self) -> int:
        """Of a conversation, with its last reply."""
        return self.prefix_len + self.num_turns * (self.input_len + self.output_len)

    @property
    def warm_up(self) -> Self:
        turns, tokens = min(self.num_turns, _WARM_UP_TURNS), min(self.output_len, _WARM_UP_TOKENS)
        return replace(self, num_turns=turns, output_len=tokens)

    def conversations_at(self, concurrency: int) -> int:
        return self.num_prompts or DATASETS[self.dataset_name].prompts_per_user * concurrency

    def draw(self, count: int, vocab_size: int) -> list[Conversation]:
        """Never seeded: a server may still have the prompts of an earlier run, or an earlier command, in its cache."""
        random = np.random.default_rng()
        firsts = random.integers(vocab_size, size=(count, self.prefix_len + self.input_len)).tolist()
        laters = random.integers(vocab_size, size=(count, self.num_turns - 1, self.input_len)).tolist()
        return [Conversation(first, later) for first, later in zip(firsts, laters, strict=True)]

    def check_fits(self, max_model_len: int | None) -> None:
        if not max_model_len or self.final_len <= max_model_len:
            return
        asked = f"--input-len {self.input_len} and --output-len {self.output_len}"
        fitting = f"--input-len {max_model_len // 2} --output-len {max(max_model_len // 8, 1)}"
        if self.num_turns > 1:
            asked = f"--prefix-len {self.prefix_len} and {self.num_turns} turns of {asked}"
            fitting = (
                f"--prefix-len {max_model_len // 2} --num-turns 4 --input-len {max(max_model_len // 16, 1)} "
                f"--output-len {max(max_model_len // 32, 1)}"
            )
        raise InputError(
            f"{asked} need {self.final_len} tokens, but the maximum context length is {max_model_len}: try {fitting}"
        )

    def check_drafts(self, drafts: int) -> None:
        if self.assumed_acceptance_length is not None and self.assumed_acceptance_length > 1 + drafts:
            raise InputError(
                f"--assumed-acceptance-length is {self.assumed_acceptance_length:g}, but a step with {drafts} drafts "
                f"yields at most {1 + drafts}: lower it, or ask for more drafts with --speculative-config"
            )
