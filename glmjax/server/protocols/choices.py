"""The envelope that OpenAI's chat and text completions share: `choices` and `usage`."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable

from glmjax.chat import Tokenizer
from glmjax.engine.completion import Delta
from glmjax.server.errors import ApiError
from glmjax.server.http.wire import Json, event
from glmjax.server.protocols.fields import GenerationFields
from glmjax.server.protocols.logprobs import prompt_logprobs
from glmjax.server.protocols.task import Usage


class ChoicesWriter(ABC):
    def __init__(
        self,
        fields: GenerationFields,
        id_prefix: str,
        kind: str,
        model: str,
        prompt_tokens: int,
        tokenizer: Tokenizer | None,
    ) -> None:
        self.id = f"{id_prefix}-{secrets.token_hex(16)}"
        self._head = {"id": self.id, "object": kind, "created": int(time.time()), "model": model}
        self._fields, self._tokenizer, self._usage = fields, tokenizer, Usage(prompt_tokens)
        self._options = fields.stream_options
        self._begun: set[int] = set()

    @abstractmethod
    def choice(self, index: int, delta: Delta, *, is_first: bool) -> Json: ...

    def reply_extras(self, first: Delta) -> Json:
        """For the whole reply, or its first chunk."""
        return {}

    def about_prompt(self, delta: Delta) -> Json:
        about: Json = {"prompt_token_ids": delta.completion.prompt_token_ids} if self._fields.return_token_ids else {}
        if self._fields.prompt_logprobs is not None:
            about["prompt_logprobs"] = prompt_logprobs(delta.completion, self._tokenizer)
        return about

    def usage(self) -> Json:
        return {
            "prompt_tokens": self._usage.prompt,
            "completion_tokens": self._usage.output,
            "total_tokens": self._usage.prompt + self._usage.output,
            "prompt_tokens_details": {"cached_tokens": self._usage.cached},
        }

    def whole(self, choices: Iterable[Delta]) -> Json:
        reply: Json = self._head | {"choices": []}
        for index, delta in enumerate(choices):
            reply |= {} if index else self.reply_extras(delta)
            reply["choices"].append(self._numbered(index, delta))
        return reply | {"usage": self.usage()}

    def step(self, index: int, delta: Delta) -> str:
        is_first = index not in self._begun
        extras = {} if self._begun else self.reply_extras(delta)
        chunk = self._head | extras | {"choices": [self._numbered(index, delta)]}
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
        token_ids = {"token_ids": delta.token_ids} if self._fields.return_token_ids else {}
        return {"index": index} | self.choice(index, delta, is_first=is_first) | token_ids
