"""Replies from an OpenAI-compatible server."""

import asyncio
from collections.abc import Callable
from typing import Any

from glmjax.chat.reasoning import split_reasoning
from glmjax.clients.openai import ServerClient, ServerError, Session, expecting
from glmjax.errors import InputError
from glmjax.evaluate.items import Deliver, Item, Reply, params_for, scored_reply
from glmjax.sampling.params import SamplingParams

_PASSING = (None, 429, 502, 503, 504)  # statuses that say nothing about the item
_RETRY_SECONDS = (0.5, 2.0, 8.0)
_MOST_FAILURES_IN_A_ROW = 20


class ServerResponder:
    def __init__(
        self, server: ServerClient, params: SamplingParams, reasoning_effort: str | None, concurrency: int
    ) -> None:
        self._server, self._params, self._concurrency = server, params, concurrency
        self._extras = {} if reasoning_effort is None else {"reasoning_effort": reasoning_effort}
        self._items: dict[int, Item] = {}
        self.max_model_len = server.max_model_len
        self.tokenize: Callable[[str], list[int]] = server.tokenize
        self.settings: dict[str, Any] = {"base_url": server.url, "model": server.model}

    def prepare(self, items: dict[int, Item]) -> dict[int, str]:
        self._items = items
        return {}  # only the server knows its template, and it refuses a prompt at once

    def start(self) -> None:
        pass

    def run(self, deliver: Deliver) -> None:
        failures = 0

        async def work(session: Session, index: int) -> None:
            nonlocal failures
            try:
                reply, failures = await self._ask_patiently(session, index), 0
            except ServerError as error:
                reply, failures = Reply(error=str(error)), failures + 1 if error.status in _PASSING else 0
            deliver(index, reply)
            if failures >= _MOST_FAILURES_IN_A_ROW:
                raise InputError(f"{failures} items in a row failed; the same command resumes the run. {reply.error}")

        self._server.run(self._items, self._concurrency, work)

    async def _ask_patiently(self, session: Session, index: int) -> Reply:
        for seconds in _RETRY_SECONDS:
            try:
                return await self._ask(session, index)
            except ServerError as error:
                if error.status not in _PASSING:
                    raise
            await asyncio.sleep(seconds)
        return await self._ask(session, index)

    async def _ask(self, session: Session, index: int) -> Reply:
        item = self._items[index]
        if item.expected is None:
            body: dict[str, Any] = {"prompt": item.prompt, "max_tokens": 0, "echo": True, "logprobs": 1}
            response = await session.post("completions", body)
            with expecting("a completion with its prompt's log-probabilities"):
                logprobs = response["choices"][0]["logprobs"]["token_logprobs"]
                return scored_reply(logprobs[: response["usage"]["prompt_tokens"]])
        # Only what the user set is sent: a strict server refuses the options that it does not know.
        unset = vars(SamplingParams())
        given = {name: value for name, value in vars(params_for(index, self._params)).items() if value != unset[name]}
        body = {"messages": [{"role": "user", "content": item.prompt}], **given, **self._extras}
        response = await session.post("chat/completions", body)
        with expecting("a chat completion"):
            return _chat_reply(response["choices"][0], response.get("usage") or {})


def _chat_reply(choice: dict[str, Any], usage: dict[str, Any]) -> Reply:
    message, finish_reason = choice["message"], choice["finish_reason"]
    if finish_reason not in ("stop", "length"):
        return Reply(error=f"the reply ended with finish_reason {finish_reason}")
    reasoning, content = (
        message.get("reasoning") or message.get("reasoning_content") or "",
        message.get("content") or "",
    )
    if not reasoning:  # a server without a reasoning parser leaves it in the content, perhaps with no opening tag
        reasoning, content = split_reasoning(content, begins_in_reasoning=finish_reason == "length")
    return Reply(
        finish_reason=finish_reason,
        reasoning=reasoning.strip(),
        content=content.strip(),
        prompt_tokens=usage.get("prompt_tokens"),
        completion_tokens=usage.get("completion_tokens"),
    )
