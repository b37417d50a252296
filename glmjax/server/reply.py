"""Runs a task and sends its results, whole or as a stream, for as long as the client is there."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import Iterator

from fastapi import Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from glmjax.engine.completion import Completion, Delta
from glmjax.server.driver import Driver, Job
from glmjax.server.errors import ApiError
from glmjax.server.http.intake import connection_check, while_connected
from glmjax.server.http.wire import json_response
from glmjax.server.protocols.task import GenerationTask

_log = logging.getLogger(__name__)
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


class GenerationResponse(Response):
    def __init__(self, task: GenerationTask, job: Job, driver: Driver, model_name: str) -> None:
        super().__init__()
        self._task, self._job, self._driver = task, job, driver
        self._writer = task.new_writer(model_name)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        task = self._task
        with self._driver.running(self._job), contextlib.suppress(ClientDisconnect):
            if task.user:
                _log.info("%s is for the user %r", self._writer.id, task.user)
            await while_connected(self._stream(send) if task.stream else self._whole(scope, receive, send), receive)

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        completions = {index: delta.completion async for index, delta in self._job}

        def choices() -> Iterator[Delta]:
            for index in sorted(completions):
                check_connected()
                yield _as_one_delta(completions[index])

        with connection_check() as check_connected:
            response = await asyncio.to_thread(lambda: json_response(self._writer.whole(choices())))
        await response(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        """The status goes out with the first step, so a failure before that is an ordinary HTTP error."""
        begun: set[int] = set()
        repeats_prompt = self._task.repeats_prompt
        try:
            async for index, delta in self._job:
                is_long = repeats_prompt and index not in begun
                write = functools.partial(self._writer.step, index, delta)
                events = await asyncio.to_thread(write) if is_long else write()
                if not begun:
                    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
                begun.add(index)
                await send({"type": "http.response.body", "body": events.encode(), "more_body": True})
                await asyncio.sleep(0)  # a backlog must not keep other clients waiting
            ending = await asyncio.to_thread(self._writer.end, None) if repeats_prompt else self._writer.end(None)
        except ApiError as error:
            if not begun:
                raise
            ending = self._writer.end(error)
        await send({"type": "http.response.body", "body": ending.encode()})


def _as_one_delta(done: Completion) -> Delta:
    return Delta(done, done.text, done.token_ids, done.logprobs, done.top_logprobs, done.finish_reason)
