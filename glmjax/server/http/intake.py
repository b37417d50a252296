"""Reads a request's body and works on it in a thread, for as long as its caller is there."""

import asyncio
import contextlib
import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from fastapi import Request
from starlette.requests import ClientDisconnect
from starlette.types import Receive

from glmjax.server.errors import ApiError
from glmjax.server.http.connections import Connections
from glmjax.server.http.wire import Json, parse_object
from glmjax.server.limits import MAX_HELD_BODIES

_Value = TypeVar("_Value")
# A thread cannot be stopped from outside. So long work calls this between its parts, and it raises if the caller left.
CheckConnected = Callable[[], None]
_SHORT_BODY_BYTES, _LARGE_BODY_BYTES = 2**16, 2**20


class Intake:
    def __init__(self, max_body_bytes: int, connections: Connections) -> None:
        self._max_body_bytes, self._connections, self._held_bytes = max_body_bytes, connections, 0
        # No body waits for one of a larger class. Tokenising takes about a hundred times the text's size in memory.
        self._short, self._medium, self._large = (ThreadPoolExecutor(count, "intake") for count in (4, 4, 2))

    async def run(self, request: Request, work: Callable[[Json, CheckConnected], _Value]) -> _Value:
        def parse_and_work(check_connected: CheckConnected) -> _Value:
            content = parse_object(body)
            check_connected()
            return work(content, check_connected)

        body = bytearray()
        try:
            await self._read(request, body)
            self._connections.check_room()
            with connection_check() as check_connected:
                working = asyncio.wrap_future(self._threads_for(len(body)).submit(parse_and_work, check_connected))
                return await while_connected(working, request.receive)
        finally:
            self._held_bytes -= len(body)
            body = bytearray()  # cancelled work stays in its queue until its turn, and must not keep the body

    async def _read(self, request: Request, body: bytearray) -> None:
        limit = self._max_body_bytes
        too_large = f"the request body is over the limit of {limit} bytes (--max-body-bytes)"
        if int(request.headers.get("content-length", 0)) > limit:
            raise ApiError(413, too_large)
        async for chunk in request.stream():
            body += chunk
            self._held_bytes += len(chunk)
            if len(body) > limit:
                raise ApiError(413, too_large)
            if len(body) > _SHORT_BODY_BYTES and self._held_bytes > (most := MAX_HELD_BODIES * limit):
                raise ApiError(429, f"the bodies of waiting requests are over {most} bytes; try again later")

    def _threads_for(self, size: int) -> ThreadPoolExecutor:
        return self._large if size > _LARGE_BODY_BYTES else self._medium if size > _SHORT_BODY_BYTES else self._short


@contextlib.contextmanager
def connection_check() -> Iterator[CheckConnected]:
    """What it yields raises once the block has ended."""
    ended = threading.Event()

    def check_connected() -> None:
        if ended.is_set():
            raise ClientDisconnect

    try:
        yield check_connected
    finally:
        ended.set()


async def while_connected(work: Awaitable[_Value], receive: Receive) -> _Value:
    """Cancels the work and raises ClientDisconnect if the client leaves first."""

    async def disconnection() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working, watching = asyncio.ensure_future(work), asyncio.create_task(disconnection())
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        watching.cancel()
