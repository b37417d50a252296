"""The envelope that OpenAI's chat and text completions share: `choices` and `usage`."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable

from glmjax.engine.completion import Delta
from glmjax.server.errors import ApiError
from glmjax.server.http.wire import Json, event
from glmjax.server.protocols.fields import GenerationFields
from glmjax.server.protocols.task import Usage


class ChoicesWriter(ABC):
    def __init__(self, fields: GenerationFields, id_prefix: str, kind: str, model: str, prompt_tokens: int) -> None:
        self.id = f"{id_prefix}-{secrets.token_hex(16)}"
        self._head = {"id": self.id, "object": kind, "created": int(time.time()), "model": model}
        self._options, self._usage = fields.stream_options, Usage(prompt_tokens)
        self._begun: set[int] = set()

    @abstractmethod
    def choice(self, index: int, delta: Delta, *, is_first: bool) -> Json: ...

    def usage(self) -> Json:
        return {
            "prompt_tokens": self._usage.prompt,
            "completion_tokens": self._usage.output,
            "total_tokens": self._usage.prompt + self._usage.output,
            "prompt_tokens_details": {"cached_tokens": self._usage.cached},
        }

    def whole(self, choices: Iterable[Delta]) -> Json:
        return self._head | {"choices": [self._numbered(*each) for each in enumerate(choices)], "usage": self.usage()}

    def step(self, index: int, delta: Delta) -> str:
        is_first = index not in self._begun
        chunk = self._head | {"choices": [self._numbered(index, delta)]}
        if self._options.continuous_usage_stats:
            chunk["usage"] = self.usage()
        return event(chunk, is_long=is_first)

    def end(self, error: ApiError | None) -> str:
        usage = event(self._head | {"choices": [], "usage": self.usage()}) if self._options.include_usage else ""
        return f"{event(error.body) if error else usage}data: [DONE]\n\n"

    def _numbered(self, index: int, delta: Delta) -> Json:
        is_first = index not in self._begun
        self._begun.add(index)
        self._usage.add(delta, is_first=is_first)
        return {"index": index} | self.choice(index, delta, is_first=is_first)
