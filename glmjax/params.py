"""How to sample a request, and when to stop."""

import math
import reprlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from glmjax.errors import InputError

MAX_TOP_LOGPROBS = 20
MAX_CHOICES = 128
MAX_STOP_STRINGS = 64
MAX_STOP_TOKEN_IDS = 256

_Rule = tuple[type, str, Callable[[Any], bool]]
_PENALTY: _Rule = (Real, "a number from -2 to 2", lambda value: -2 <= value <= 2)
_TOP_LOGPROBS: _Rule = (Integral, f"an integer from 0 to {MAX_TOP_LOGPROBS}", lambda n: 0 <= n <= MAX_TOP_LOGPROBS)
_RULES: dict[str, _Rule] = {
    "n": (Integral, f"an integer from 1 to {MAX_CHOICES}", lambda n: 1 <= n <= MAX_CHOICES),
    "temperature": (Real, "a number of at least 0", lambda value: 0 <= value < math.inf),
    "top_p": (Real, "a number above 0 and at most 1", lambda value: 0 < value <= 1),
    "top_k": (Integral, "a positive integer, or 0 or -1 for no limit", lambda k: k >= -1),
    "min_p": (Real, "a number from 0 to 1", lambda value: 0 <= value <= 1),
    "presence_penalty": _PENALTY,
    "frequency_penalty": _PENALTY,
    "repetition_penalty": (Real, "a number from 0.001 to 1000", lambda value: 1e-3 <= value <= 1e3),
    "seed": (Integral, "an integer", lambda _: True),
    "max_tokens": (Integral, "an integer of at least 0", lambda n: n >= 0),
    "logprobs": _TOP_LOGPROBS,
    "prompt_logprobs": _TOP_LOGPROBS,
}


def check_option(name: str, value: object) -> None:
    kind, description, holds = _RULES[name]
    if isinstance(value, bool) or not isinstance(value, kind) or not holds(value):
        raise InputError(f"{name} must be {description}, not {reprlib.repr(value)}")


def check_token_ids(what: str, token_ids: Sequence[object], vocab_size: int) -> None:
    for token_id in token_ids:
        is_integer = type(token_id) is int or (isinstance(token_id, Integral) and not isinstance(token_id, bool))
        if not is_integer or not 0 <= token_id < vocab_size:  # type: ignore[operator]
            shown = reprlib.repr(token_id)
            raise InputError(f"{what} holds {shown}, but token ids are integers from 0 to {vocab_size - 1}")


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """The names and meanings are vLLM's. A sampling option left at None takes the checkpoint's default."""

    n: int = 1
    temperature: float | None = None  # 0 is greedy
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float | None = None
    seed: int | None = None
    max_tokens: int | None = None  # None runs to the end of the context; 0 only scores the prompt
    stop: str | Sequence[str] | None = ()  # the text ends before the first of these
    stop_token_ids: Sequence[int] | None = ()  # besides the checkpoint's
    ignore_eos: bool = False  # do not stop at the checkpoint's stop tokens
    logprobs: int | None = None  # how many of the likeliest tokens to list beside each new token
    prompt_logprobs: int | None = None  # the same for the prompt, which is scored only if this is set

    def __post_init__(self) -> None:
        for name in _RULES:
            if (value := getattr(self, name)) is not None or getattr(SamplingParams, name) is not None:
                check_option(name, value)
        stop = (self.stop,) if isinstance(self.stop, str) else () if self.stop is None else self.stop
        if not isinstance(stop, list | tuple) or not all(isinstance(text, str) and text for text in stop):
            shown = reprlib.repr(self.stop)
            raise InputError(f"stop must be a string or a list of strings, none of them empty, not {shown}")
        if len(stop) > MAX_STOP_STRINGS:
            raise InputError(f"stop has {len(stop)} strings; the limit is {MAX_STOP_STRINGS}")
        if not isinstance(self.stop_token_ids, list | tuple | None):
            raise InputError(f"stop_token_ids must be a list of token ids, not {reprlib.repr(self.stop_token_ids)}")
        if (count := len(self.stop_token_ids or ())) > MAX_STOP_TOKEN_IDS:
            raise InputError(f"stop_token_ids has {count} ids; the limit is {MAX_STOP_TOKEN_IDS}")
        if not isinstance(self.ignore_eos, bool):
            raise InputError(f"ignore_eos must be true or false, not {self.ignore_eos!r}")
        object.__setattr__(self, "stop", tuple(stop))
        object.__setattr__(self, "stop_token_ids", tuple(self.stop_token_ids or ()))


@dataclass(frozen=True, kw_only=True)
class ReplyParams(SamplingParams):
    """For a reply in a conversation. Its stop strings apply to the answer, and not to the reasoning before it."""

    begins_in_reasoning: bool
