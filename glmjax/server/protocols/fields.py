"""The fields that routes share, and how a request's are read."""

import json
from collections.abc import Iterator
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, create_model, model_validator

from glmjax.io.validation import FieldError, Must, checked, marked_fields
from glmjax.sampling.params import LogprobCount, SamplingParams
from glmjax.server import limits
from glmjax.server.errors import ApiError
from glmjax.server.http.wire import Json, JsonSize, measure
from glmjax.server.limits import MAX_STOP_CHARACTERS, check_count
from glmjax.server.protocols.field_policy import pass_or_refuse


class Fields(BaseModel):
    """A request, or an object of options in it. A field that is null counts as left out."""

    model_config = ConfigDict(strict=True, frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _own_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        own, present = cls.model_fields, {name: value for name, value in given.items() if value is not None}
        for name, value in present.items():
            if name not in own:
                pass_or_refuse(name, value)
        return {name: value for name, value in present.items() if name in own}


class RequestFields(Fields):
    model: str | None = None

    @classmethod
    def read(cls, body: Json) -> Self:
        check_sizes(body)
        try:
            return checked(cls, body)
        except FieldError as error:
            raise ApiError(400, str(error), error.field) from None


class TemplateFields(RequestFields):
    chat_template_kwargs: Json = Field(default_factory=dict)

    def template_arguments(self, **others: Any) -> Json:
        """With those that the protocol's own fields set."""
        arguments = {name: value for name, value in self.chat_template_kwargs.items() if value is not None}
        for name, value in others.items():
            if value is not None and arguments.setdefault(name, value) != value:
                raise ApiError(400, f"chat_template_kwargs.{name} and the request's other fields disagree", name)
        return arguments


# The routes spell the other options each in its own way.
_SAMPLING: dict[str, Any] = {
    name: (kind, getattr(SamplingParams, name))
    for name, kind in marked_fields(SamplingParams).items()
    if name not in ("max_tokens", "logprobs", "prompt_logprobs")
}
_Sampling: Any = create_model("_Sampling", __base__=RequestFields, **_SAMPLING)
User = Annotated[
    str, Must("a string of at most 1024 characters", lambda user: isinstance(user, str) and len(user) <= 1024)
]


class SamplingFields(_Sampling):
    stream: bool = False

    def sampling_params(self, **others: Any) -> SamplingParams:
        values: Json = {name: getattr(self, name) for name in _SAMPLING} | others
        params = SamplingParams(**values)
        if any(len(text) > MAX_STOP_CHARACTERS for text in params.stop or ()):
            raise ApiError(400, f"a stop string is over the limit of {MAX_STOP_CHARACTERS} characters", "stop")
        return params


class OneReplyFields(SamplingFields, TemplateFields):
    n: Annotated[int, Must("1 on this route", lambda n: n == 1)] = 1


class StreamOptions(Fields):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class GenerationFields(SamplingFields):
    """Of OpenAI's chat and text completions."""

    stream_options: StreamOptions = StreamOptions()
    user: User | None = None
    prompt_logprobs: LogprobCount | None = None
    return_token_ids: bool = False

    def model_post_init(self, _: Any) -> None:
        if not self.stream and any(vars(self.stream_options).values()):
            raise ApiError(400, "stream_options needs stream to be true", "stream_options")
        if self.stream and self.prompt_logprobs is not None:
            raise ApiError(400, "prompt_logprobs needs stream to be false", "prompt_logprobs")

    @property
    def repeats_prompt(self) -> bool:
        return self.return_token_ids or self.prompt_logprobs is not None

    def check_repeats(self, prompt_tokens: int) -> None:
        if self.repeats_prompt:
            name = "return_token_ids" if self.prompt_logprobs is None else "prompt_logprobs"
            entries = prompt_tokens * self.n * (1 + (self.prompt_logprobs or 0))
            what = "entries (the prompts' tokens, times n, times 1 + prompt_logprobs)"
            check_count(name, entries, what, limits.MAX_ECHOED)


class TextFields(RequestFields):
    prompt: str


class TokenFields(RequestFields):
    tokens: list[Any]


def numbered(items: list[Any], where: str) -> Iterator[tuple[str, Any]]:
    """Each item, with the name that errors call it by."""
    return ((f"{where}[{number}]", item) for number, item in enumerate(items))


def malformed(where: str, wanted: str, given: object = None) -> ApiError:
    found = f"; this one has the type {given['type']!r}" if isinstance(given, dict) and "type" in given else ""
    return ApiError(400, f"{where} must be {wanted}{found}", where)


def check_sizes(given: Json) -> None:
    """Comes before any check of types, which would copy or walk what may be too large."""
    for name, limit in (("messages", limits.MAX_MESSAGES), ("tools", limits.MAX_TOOLS), ("tokens", limits.MAX_TOKENS)):
        check_count(name, len(_items(given, name)), name, limit)
    for name in ("chat_template_kwargs", "reasoning_effort", "stream_options", "reasoning", "thinking"):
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
