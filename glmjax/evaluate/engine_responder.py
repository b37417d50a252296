"""Replies from an engine in this process."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

from glmjax.chat.stops import opens_reasoning, reply_params, split_reasoning
from glmjax.engine.batching import run_requests
from glmjax.engine.completion import Completion
from glmjax.engine.options import EngineOptions
from glmjax.engine.setup import Setup
from glmjax.errors import NOT_FINITE, InputError
from glmjax.evaluate.items import Deliver, Item, Reply, params_for, scored_reply
from glmjax.params import SamplingParams

_SCORE_ONLY = SamplingParams(max_tokens=0, prompt_logprobs=0)


class _Request(NamedTuple):
    item_index: int
    token_ids: Sequence[int]
    params: SamplingParams
    begins_in_reasoning: bool


class EngineResponder:
    def __init__(self, options: EngineOptions, params: SamplingParams, reasoning_effort: str | None) -> None:
        self._setup, self._params = Setup(options), params
        self._tokenizer = self._setup.prompter.require_tokenizer()
        self._template_arguments = self._setup.prompter.effort_arguments(reasoning_effort)
        self._requests: list[_Request] = []
        self.max_model_len: int | None = self._setup.sizes.max_model_len
        self.settings = self._setup.reply_settings

    def tokenize(self, text: str) -> list[int]:
        return self._tokenizer.encode(text)

    def prepare(self, items: dict[int, Item]) -> dict[int, str]:
        errors = {}
        for index, item in items.items():
            try:
                self._requests.append(self._request(index, item))
            except InputError as error:
                errors[index] = str(error)
        return errors

    def start(self) -> None:
        self._setup.fit_to([(request.token_ids, request.params) for request in self._requests])
        self._engine = self._setup.start()

    def run(self, deliver: Deliver) -> None:
        for place, (completion,) in run_requests(
            self._engine, ((each.token_ids, each.params) for each in self._requests)
        ):
            request = self._requests[place]
            deliver(request.item_index, _reply(completion, request.begins_in_reasoning))

    def _request(self, index: int, item: Item) -> _Request:
        prompter, prompt, params = self._setup.prompter, item.prompt, _SCORE_ONLY
        if item.expected is not None:
            prompt = prompter.render([{"role": "user", "content": prompt}], None, self._template_arguments)
            params = reply_params(params_for(index, self._params), prompt)
        token_ids = prompter.encode(prompt)
        self._setup.check(token_ids, params)
        begins_in_reasoning = isinstance(prompt, str) and opens_reasoning(prompt)
        return _Request(index, array("i", token_ids), params, begins_in_reasoning)  # a list takes nine times the memory


def _reply(completion: Completion, begins_in_reasoning: bool) -> Reply:
    if completion.prompt_logprobs is not None:
        return scored_reply(completion.prompt_logprobs)
    reasoning, content = split_reasoning(completion.text, begins_in_reasoning=begins_in_reasoning)
    return Reply(
        finish_reason=str(completion.finish_reason),
        error=NOT_FINITE if completion.finish_reason == "error" else None,
        reasoning=reasoning.strip(),
        content=content.strip(),
        prompt_tokens=len(completion.prompt_token_ids),
        completion_tokens=len(completion.token_ids),
    )
