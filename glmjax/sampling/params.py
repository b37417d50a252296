"""How to sample a request, and when to stop.

Each option is declared here alone. The flags, the server's fields, the sampler's arrays and what is read from a
checkpoint's `generation_config.json` all follow from these fields.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Annotated, Any

from glmjax.errors import InputError
from glmjax.io.validation import Boolean, Must, Natural, check_fields, flag, integer, is_number, number, positive
from glmjax.sampling.structured import checked_structure

MAX_TOP_LOGPROBS = 20
MAX_CHOICES = 128
MAX_STOP_STRINGS = 64
MAX_STOP_TOKEN_IDS = 256
MAX_BIASED_TOKENS = 1024

LogprobCount = Annotated[int, integer(0, MAX_TOP_LOGPROBS)]
_Penalty = Annotated[float, number(-2, 2)]
_TOP_K = replace(integer(-1), wanted="a positive integer, or 0 or -1 for no limit")
_TOKEN_IDS = Must(
    "a list of token ids",
    lambda ids: isinstance(ids, list | tuple | None) and all(isinstance(each, Hashable) for each in ids or ()),
    lambda ids: tuple(ids or ()),
)


def _as_tuple(stop: Any) -> Any:
    return (stop,) if isinstance(stop, str) else () if stop is None else tuple(stop)


STOP_STRINGS = Must(
    "a string or a list of strings, none of them empty",
    lambda stop: isinstance(stop, str | list | tuple | None) and all(isinstance(s, str) and s for s in _as_tuple(stop)),
    _as_tuple,
)
_SALT = Must("a string of 1 to 1024 characters", lambda salt: isinstance(salt, str) and 0 < len(salt) <= 1024)
_MAPPING = Must("a mapping", lambda value: isinstance(value, Mapping))


def _is_bias(bias: Any) -> bool:
    """JSON's keys are strings."""
    if not isinstance(bias, Mapping) or len(bias) > MAX_BIASED_TOKENS:
        return False
    are_ids = all(str(key).isdecimal() and len(str(key)) < 10 for key in bias)
    return are_ids and all(is_number(value) and abs(value) <= 100 for value in bias.values())


_BIAS = Must(
    f"a mapping of at most {MAX_BIASED_TOKENS} token ids to numbers from -100 to 100",
    _is_bias,
    lambda bias: {int(key): float(value) for key, value in bias.items()} or None,
)


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """The names and meanings are vLLM's. A sampling option left at None takes the checkpoint's default."""

    n: Annotated[int, integer(1, MAX_CHOICES)] = 1
    temperature: Annotated[float, number(0)] | None = flag(
        None, "0 is greedy. This and the next three default to the checkpoint's.", neutral=1.0
    )
    top_p: Annotated[float, positive(1)] | None = flag(
        None, "Sample from the likeliest tokens that make up this probability.", neutral=1.0
    )
    top_k: Annotated[int, _TOP_K] | None = flag(None, "Sample from this many of the likeliest tokens.", neutral=0)
    min_p: Annotated[float, number(0, 1)] | None = flag(
        None, "Drop tokens less likely than this share of the likeliest.", neutral=0.0
    )
    presence_penalty: _Penalty = flag(0.0, "Subtracted from the logit of a token that was generated.", neutral=0.0)
    frequency_penalty: _Penalty = flag(0.0, "Subtracted once for each time that it was.", neutral=0.0)
    repetition_penalty: Annotated[float, number(0.001, 1000)] | None = flag(
        None, "Scales the logits of tokens in the prompt or the output.", neutral=1.0
    )
    seed: Annotated[int, integer()] | None = flag(None, "Makes sampling repeatable.")
    max_tokens: Natural | None = flag(None, "The most new tokens.")  # None fills the context; 0 only scores the prompt
    min_tokens: Natural | None = flag(None, "The fewest new tokens before a stop token or string may end the reply.")
    thinking_token_budget: Natural | None = flag(None, "The most tokens of reasoning; then the answer must begin.")
    structured_outputs: Annotated[Mapping[str, Any], _MAPPING] | None = None  # what the answer must match
    logit_bias: Annotated[Mapping[int, float], _BIAS] | None = None  # added to these tokens' logits
    stop: Annotated[str | Sequence[str] | None, STOP_STRINGS] = ()  # the text ends before the first of these
    stop_token_ids: Annotated[Sequence[int] | None, _TOKEN_IDS] = ()  # besides the checkpoint's
    ignore_eos: Boolean = False  # do not stop at the checkpoint's stop tokens
    logprobs: LogprobCount | None = None  # how many of the likeliest tokens to list beside each new token
    prompt_logprobs: LogprobCount | None = None  # the same for the prompt, which is scored only if this is set
    cache_salt: Annotated[str, _SALT] | None = None  # only requests with the same share the prefix cache

    def __post_init__(self) -> None:
        check_fields(self)
        if self.structured_outputs is not None:
            object.__setattr__(self, "structured_outputs", checked_structure(self.structured_outputs))
            if self.ignore_eos:
                raise InputError("ignore_eos cannot be used with structured outputs, which end with a stop token")
        if self.max_tokens is not None and (self.min_tokens or 0) > self.max_tokens:
            raise InputError(f"min_tokens is {self.min_tokens}, which is more than max_tokens ({self.max_tokens})")
        if (count := len(self.stop or ())) > MAX_STOP_STRINGS:
            raise InputError(f"stop has {count} strings; the limit is {MAX_STOP_STRINGS}")
        if (count := len(self.stop_token_ids or ())) > MAX_STOP_TOKEN_IDS:
            raise InputError(f"stop_token_ids has {count} ids; the limit is {MAX_STOP_TOKEN_IDS}")


# The sampler's options, each with the value at which it does nothing.
NEUTRAL = {field.name: field.metadata["neutral"] for field in fields(SamplingParams) if "neutral" in field.metadata}


@dataclass(frozen=True, kw_only=True)
class ReplyParams(SamplingParams):
    """For a reply in a conversation. Its stop strings apply to the answer, and not to the reasoning before it."""

    begins_in_reasoning: bool
    call_grammar: str | None = None  # of an answer that may hold tool calls, in place of `structured_outputs`

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.call_grammar and self.ignore_eos:
            raise InputError("ignore_eos cannot be used with strict or forced tools")
