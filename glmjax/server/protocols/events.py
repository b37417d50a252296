"""A reply as events in order, free of any protocol: reasoning, text, each call with its arguments, and the end."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from glmjax.chat import Tokenizer
from glmjax.chat.parser import ReplyParser
from glmjax.chat.reasoning import Reasoning, opens_reasoning
from glmjax.engine.completion import Delta
from glmjax.server.http.wire import Json


@dataclass(frozen=True)
class Thought:
    text: str


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Call:
    name: str


@dataclass(frozen=True)
class Arguments:
    """Of the latest call. They add up to a JSON object, unless it is the last and was cut off or is in doubt."""

    text: str


@dataclass(frozen=True)
class End:
    reason: Literal["stop", "length", "tool_calls"]
    stop_string: str | None
    whole_calls: int  # these come first


Event = Thought | Text | Call | Arguments | End


class ReplyReader:
    """Is given one choice's deltas in order. However they are cut, the events add up to the same."""

    def __init__(
        self, prompt: str, tools: Sequence[Json] | None, tokenizer: Tokenizer, *, parallel_calls: bool
    ) -> None:
        self.reasoning_tokens = 0  # with the tags
        self._parser, self._tokenizer, self._parallel_calls = ReplyParser(prompt, tools), tokenizer, parallel_calls
        self._reasoning = Reasoning(opens_reasoning(prompt))
        self._text_after_calls = ""  # waits for the end, since a call's arguments must not be interrupted

    def read(self, delta: Delta) -> list[Event]:
        self._count_reasoning(delta.token_ids)
        part = self._parser.feed(delta.text, last=delta.finish_reason is not None, cut_off=self._is_cut_off(delta))
        events: list[Event] = [Thought(part.reasoning), Text(part.content[: part.calls_at])]
        self._text_after_calls += part.content[part.calls_at :]
        for call in part.calls:
            if self._parallel_calls or call.index == 0:
                events += [Call(call.name), Arguments(call.arguments)] if call.name else [Arguments(call.arguments)]
        if delta.finish_reason:
            events += [Text(self._text_after_calls), self._end(delta)]
        return [event for event in events if isinstance(event, Call | End) or event.text]

    def _count_reasoning(self, token_ids: list[int]) -> None:
        for token_id in token_ids:
            if self._reasoning.is_over:
                break
            reasoning, _ = self._reasoning.split(self._tokenizer.token_bytes(token_id).decode(errors="replace"))
            self.reasoning_tokens += bool(reasoning)

    def _is_cut_off(self, delta: Delta) -> bool:
        """The model ends its turn with a token that has no text. Any other stop is the caller's."""
        if delta.finish_reason == "stop":
            return self._tokenizer.is_shown(delta.token_ids[-1])
        return delta.finish_reason is not None

    def _end(self, delta: Delta) -> End:
        parser = self._parser
        if delta.finish_reason == "length":
            return End("length", None, parser.whole_calls)
        has_called = parser.called_tools if self._parallel_calls else parser.whole_calls > 0
        return End("tool_calls" if has_called else "stop", delta.completion.stop_string, parser.whole_calls)
