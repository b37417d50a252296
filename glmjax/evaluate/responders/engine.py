"""Replies from an engine in this process."""

from collections.abc import Callable

from glmjax.chat.reasoning import split_reasoning
from glmjax.engine.batching import Request, checked_request, run_requests
from glmjax.engine.completion import Completion
from glmjax.engine.options import EngineOptions
from glmjax.engine.setup import Setup
from glmjax.errors import InputError
from glmjax.evaluate.items import Deliver, Item, Reply, params_for, scored_reply
from glmjax.sampling.params import ReplyParams, SamplingParams

_SCORE_ONLY = SamplingParams(max_tokens=0, prompt_logprobs=0)


class EngineResponder:
    def __init__(self, options: EngineOptions, params: SamplingParams, reasoning_effort: str | None) -> None:
        self._setup, self._params, self._effort = Setup(options), params, reasoning_effort
        self.tokenize: Callable[[str], list[int]] = self._setup.prompter.require_tokenizer().encode
        self._setup.prompter.check_effort(reasoning_effort)
        self._requests: dict[int, Request] = {}
        self.max_model_len: int | None = self._setup.sizes.max_model_len
        self.settings = self._setup.reply_settings

    def prepare(self, items: dict[int, Item]) -> dict[int, str]:
        errors = {}
        for index, item in items.items():
            try:
                self._requests[index] = self._request(index, item)
            except InputError as error:
                errors[index] = str(error)
        return errors

    def start(self) -> None:
        self._setup.fit_to(list(self._requests.values()))
        self._engine = self._setup.start()

    def run(self, deliver: Deliver) -> None:
        indices = list(self._requests)
        for place, (completion,) in run_requests(self._engine, self._requests.values()):
            deliver(indices[place], _reply(completion, self._requests[indices[place]].params))

    def _request(self, index: int, item: Item) -> Request:
        if item.expected is None:
            return checked_request(self._setup, item.prompt, _SCORE_ONLY)
        prompt = self._setup.prompter.render_question(str(item.prompt), self._effort)
        return checked_request(self._setup, prompt, params_for(index, self._params))


def _reply(completion: Completion, params: SamplingParams) -> Reply:
    if not isinstance(params, ReplyParams):
        return scored_reply(completion.prompt_logprobs or ())
    reasoning, content = split_reasoning(completion.text, begins_in_reasoning=params.begins_in_reasoning)
    return Reply(
        finish_reason=str(completion.finish_reason),
        error=completion.error,
        reasoning=reasoning.strip(),
        content=content.strip(),
        prompt_tokens=len(completion.prompt_token_ids),
        completion_tokens=len(completion.token_ids),
    )
