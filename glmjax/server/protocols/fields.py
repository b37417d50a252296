"""The fields that routes share. One that a route lacks is refused, unless its value asks for what happens anyway."""

import json
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, create_model

from glmjax.io.validation import FieldError, Must, checked, marked_fields
from glmjax.sampling.params import SamplingParams
from glmjax.server import limits
from glmjax.server.errors import ApiError
from glmjax.server.http.wire import Json, JsonSize, measure
from glmjax.server.limits import MAX_STOP_CHARACTERS, check_count

NEUTRAL_VALUES: dict[str, list[Any]] = {
    "add_special_tokens": [False, True],  # GLM's tokenizer adds none either way
    "bad_words": [[]],
    "best_of": [1],
    "continue_final_message": [False],
    "echo": [False],
    "include_reasoning": [True],
    "include_stop_str_in_output": [False],
    "length_penalty": [1],
    "logit_bias": [{}],
    "metadata": [{}],
    "min_tokens": [0],
    "modalities": [["text"]],
    "priority": [0],
    "response_format": [{"type": "text"}],
    "return_token_ids": [False],
    "return_token_strs": [False],
    "return_tokens_as_token_ids": [False],
    "service_tier": ["auto", "default"],
    "skip_special_tokens": [True],
    "spaces_between_special_tokens": [True],
    "store": [False],
    "suffix": [""],
    "use_beam_search": [False],
}


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", frozen=True)


class RequestFields(_Strict):
    model: str | None = None

    @classmethod
    def read(cls, body: Json) -> Self:
        """A field that is null counts as left out."""
        given = {name: value for name, value in body.items() if value is not None}
        for name, value in given.items():
            if name not in cls.model_fields and value not in (neutral := NEUTRAL_VALUES.get(name, [])):
                allowed = f", other than as {' or '.join(map(json.dumps, neutral))}" if neutral else ""
                raise ApiError(400, f"{name} is not supported{allowed}", name)
        _check_sizes(given)
        try:
            return checked(cls, {name: value for name, value in given.items() if name in cls.model_fields})
        except FieldError as error:
            raise ApiError(400, str(error), error.field) from None


class StreamOptions(_Strict):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


# The routes spell the other options each in its own way.
_SAMPLING: dict[str, Any] = {
    name: (kind, getattr(SamplingParams, name))
    for name, kind in marked_fields(SamplingParams).items()
    if name not in ("max_tokens", "logprobs", "prompt_logprobs")
}
_Sampling: Any = create_model("_Sampling", __base__=RequestFields, **_SAMPLING)
_USER = Must("a string of at most 1024 characters", lambda user: isinstance(user, str) and len(user) <= 1024)


class GenerationFields(_Sampling):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: Annotated[str, _USER] | None = None

    def model_post_init(self, _: Any) -> None:
        if not self.stream and any(vars(self.stream_options).values()):
            raise ApiError(400, "stream_options needs stream to be true", "stream_options")

    def sampling_params(self, **others: int | None) -> SamplingParams:
        values: Json = {name: getattr(self, name) for name in _SAMPLING} | others
        params = SamplingParams(**values)
        if any(len(text) > MAX_STOP_CHARACTERS for text in params.stop or ()):
            raise ApiError(400, f"a stop string is over the limit of {MAX_STOP_CHARACTERS} characters", "stop")
        return params


class TextFields(RequestFields):
    prompt: str


class TokenFields(RequestFields):
    tokens: list[Any]


def _check_sizes(given: Json) -> None:
    """Comes before any check of types, which would copy or walk what may be too large."""
    for name, limit in (("messages", limits.MAX_MESSAGES), ("tools", limits.MAX_TOOLS), ("tokens", limits.MAX_TOKENS)):
        check_count(name, len(_items(given, name)), name, limit)
    for name in ("chat_template_kwargs", "reasoning_effort", "stream_options"):
        if name in given:
            characters = len(json.dumps(given[name], ensure_ascii=False))
            check_count(name, characters, "characters of JSON", limits.MAX_OPTION_CHARACTERS)
    messages = _items(given, "messages")
    parts = sum(len(_items(message, "content")) for message in messages)
    check_count("messages", parts, "content parts", limits.MAX_CONTENT_PARTS)
    calls = [call for message in messages for call in _items(message, "tool_calls")]
    check_count("messages", len(calls), "tool calls", limits.MAX_TOOL_CALLS)
    room = most = limits.MAX_ARGUMENT_VALUES
    for function in (call.get("function", call) for call in calls if isinstance(call, dict)):
        if isinstance(function, dict) and isinstance(arguments := function.get("arguments"), str):
            room -= max(measure(arguments, JsonSize(room, room)))
        if room < 0:
            raise ApiError(
                400, f"messages has too many values in its calls' arguments; the limit is {most}", "messages"
            )


def _items(holder: object, name: str) -> list[Any]:
    return items if isinstance(holder, dict) and isinstance(items := holder.get(name), list) else []
