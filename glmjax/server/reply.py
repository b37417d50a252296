"""Runs a task and sends its results, whole or as a stream, for as long as the client is there."""

import asyncio
import contextlib
import functools
import logging
import secrets
import time
from collections import defaultdict

from fastapi import Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from glmjax.engine.completion import Completion, Delta
from glmjax.server.driver import Driver, Job
from glmjax.server.errors import ApiError
from glmjax.server.http.intake import connection_check, while_connected
from glmjax.server.http.wire import Json, event, json_response
from glmjax.server.protocols.task import ChoiceWriter, GenerationTask

_log = logging.getLogger(__name__)
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


class GenerationResponse(Response):
    def __init__(self, task: GenerationTask, job: Job, driver: Driver, model_name: str) -> None:
        super().__init__()
        self._task, self._job, self._driver = task, job, driver
        self._writers: dict[int, ChoiceWriter] = defaultdict(task.new_writer)
        self._head = {
            "id": f"{task.id_prefix}-{secrets.token_hex(16)}",
            "object": task.object_name,
            "created": int(time.time()),
            "model": model_name,
        }
        self._prompt_tokens, self._cached_tokens, self._new_tokens = job.prompt_tokens, 0, 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        fields = self._task.fields
        with self._driver.running(self._job), contextlib.suppress(ClientDisconnect):
            if fields.user:
                _log.info("%s is for the user %r", self._head["id"], fields.user)
            await while_connected(self._stream(send) if fields.stream else self._whole(scope, receive, send), receive)

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        completions = {index: delta.completion async for index, delta in self._job}

        def write() -> Response:
            choices = []
            for index in sorted(completions):
                check_connected()
                choices.append(self._choice(index, _as_one_delta(completions[index])))
            return json_response(self._head | {"choices": choices, "usage": self._usage()})

        with connection_check() as check_connected:
            response = await asyncio.to_thread(write)
        await response(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        """The status goes out with the first chunk, so a failure before that is an ordinary HTTP error."""
        started, ending = False, ""
        try:
            async for index, delta in self._job:
                is_long = self._task.echoes and index not in self._writers
                write = functools.partial(self._chunk, index, delta, is_long)
                chunk = await asyncio.to_thread(write) if is_long else write()
                if not started:
                    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
                    started = True
                await send({"type": "http.response.body", "body": chunk.encode(), "more_body": True})
                await asyncio.sleep(0)  # a backlog must not keep other clients waiting
            if self._task.fields.stream_options.include_usage:
                ending = event(self._head | {"choices": [], "usage": self._usage()})
        except ApiError as error:
            if not started:
                raise
            ending = event(error.body)
        await send({"type": "http.response.body", "body": f"{ending}data: [DONE]\n\n".encode()})

    def _chunk(self, index: int, delta: Delta, is_long: bool) -> str:
        chunk = self._head | {"choices": [self._choice(index, delta)]}
        if self._task.fields.stream_options.continuous_usage_stats:
            chunk["usage"] = self._usage()
        return event(chunk, is_long=is_long)

    def _choice(self, index: int, delta: Delta) -> Json:
        if index not in self._writers and delta.completion.index == 0:  # a prompt counts once, whatever `n` is
            self._cached_tokens += delta.completion.cached_tokens
        self._new_tokens += len(delta.token_ids)
        return {"index": index} | self._writers[index](delta)

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._new_tokens,
            "total_tokens": self._prompt_tokens + self._new_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }


def _as_one_delta(done: Completion) -> Delta:
    return Delta(done, done.text, done.token_ids, done.logprobs, done.top_logprobs, done.finish_reason)
