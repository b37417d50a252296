"""HTTP connections that a silent or slow client cannot keep open. Uvicorn times only the pause between requests."""

import asyncio
import contextlib
import enum
import logging
import resource
import socket
from http import HTTPStatus
from typing import Any

import h11
import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from glmjax.server.errors import ApiError, shutting_down
from glmjax.server.http.listener import BACKLOG
from glmjax.server.http.wire import json_response
from glmjax.server.limits import MAX_BODY_CHUNKS, MAX_CONNECTIONS

_log = logging.getLogger(__name__)
_SECONDS_TO_SEND, _BYTES_TO_SEND = 30.0, 2**16
_SECONDS_IDLE = 75  # longer than clients and proxies keep a connection, so they never reuse one as it closes
_ACCEPTED_AT_ONCE = 16


class _Awaited(enum.Enum):
    """What the server is waiting for the client to do."""

    SENDING = enum.auto()
    READING = enum.auto()
    ASKING_AGAIN = enum.auto()


class Connections:
    """Keeps their number within the process's open files, by dropping those that have been quiet the longest."""

    def __init__(self) -> None:
        self._limit = _room_for_connections()
        self._open: set[_Connection] = set()
        self._quiet: dict[_Connection, None] = {}  # those with no whole request to answer, the oldest first

    def check_room(self) -> None:
        """Requests may not take every connection, so that `/health` always finds one."""
        if len(self._open) - len(self._quiet) > (most := self._limit * 7 // 8):
            raise ApiError(429, f"{most} requests are open, which is the limit; try again later")

    def note(self, connection: "_Connection", *, quiet: bool) -> None:
        self._open.add(connection)
        self._quiet.pop(connection, None)
        if quiet:
            self._quiet[connection] = None
        if len(self._open) > self._limit:
            self.forget(oldest := next(iter(self._quiet)))
            oldest.drop()

    def forget(self, connection: "_Connection") -> None:
        self._open.discard(connection)
        self._quiet.pop(connection, None)


class HttpServer(uvicorn.Server):
    def __init__(self, app: Any, connections: Connections) -> None:
        protocol = type("Connection", (_Connection,), {"registry": connections})
        options: dict[str, Any] = {"log_config": None, "lifespan": "off", "ws": "none", "http": protocol}
        super().__init__(uvicorn.Config(app, backlog=_ACCEPTED_AT_ONCE, timeout_keep_alive=_SECONDS_IDLE, **options))

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        """asyncio accepts a whole backlog before any connection can be dropped, so it is told of a short one."""
        await super().startup(sockets)
        for listener in sockets or ():
            listener.listen(BACKLOG)


class _TooManyChunksError(Exception):
    pass


class _Parser(h11.Connection):
    """Counts a body's chunks, since the event loop parses each on its own, however small."""

    _chunks = 0

    def next_event(self) -> Any:
        event = super().next_event()
        if isinstance(event, h11.Request):
            self._chunks = 0
        elif isinstance(event, h11.Data):
            self._chunks += event.chunk_start
            if self._chunks > MAX_BODY_CHUNKS:
                raise _TooManyChunksError
        return event


class _Connection(H11Protocol):
    registry: Connections

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.conn = _Parser(h11.SERVER)
        self._received, self._dropped = 0, False
        self._progress: object = None
        self._timer: asyncio.TimerHandle | None = None
        self._watch()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._stop_watching()

    def data_received(self, data: bytes) -> None:
        self._received += len(data)
        try:
            super().data_received(data)
        except _TooManyChunksError:
            self._refuse(ApiError(400, f"the request body has too many chunks; the limit is {MAX_BODY_CHUNKS}"))
        if self.conn.their_state is h11.DONE and 0 < len(self.conn.trailing_data[0]) < _BYTES_TO_SEND:
            self.flow.resume_reading()  # Uvicorn stops at bytes that follow a request, and would miss a hang-up
        self._watch()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._watch()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._watch()

    def shutdown(self) -> None:
        if self.conn.their_state is h11.SEND_BODY and self.conn.our_state is h11.SEND_RESPONSE:
            self._refuse(shutting_down())
        elif not self.transport.is_closing():
            super().shutdown()

    def drop(self) -> None:
        self._stop_watching()
        self.transport.abort()  # `close` would wait for the client to read

    def _awaited(self) -> _Awaited | None:
        if self.flow.write_paused:
            return _Awaited.READING
        state = self.conn.their_state
        if state is h11.SEND_BODY or (state is h11.IDLE and (self.cycle is None or self.conn.trailing_data[0])):
            return _Awaited.SENDING
        return _Awaited.ASKING_AGAIN if state is h11.IDLE or self.transport.is_closing() else None

    def _watch(self) -> None:
        """Restarts the clock if the client has got further."""
        awaited = self._awaited()
        progress = awaited, self.cycle, awaited is _Awaited.SENDING and self._received // _BYTES_TO_SEND
        if self._dropped or progress == self._progress:
            return
        self._progress = progress
        self._start_clock(awaited)
        self.registry.note(self, quiet=awaited in (_Awaited.SENDING, _Awaited.ASKING_AGAIN))

    def _start_clock(self, awaited: _Awaited | None) -> None:
        if self._timer:
            self._timer.cancel()
        if awaited:
            seconds = _SECONDS_TO_SEND if awaited is _Awaited.SENDING else _SECONDS_IDLE
            self._timer = self.loop.call_later(seconds, self._time_out, awaited, self.transport.get_write_buffer_size())

    def _time_out(self, awaited: _Awaited, unread_before: int) -> None:
        if awaited is _Awaited.READING and self.transport.get_write_buffer_size() != unread_before:
            self._start_clock(awaited)
        elif awaited is _Awaited.SENDING and self._received and not self.transport.is_closing():
            pace = f"{_BYTES_TO_SEND} bytes in {_SECONDS_TO_SEND:g} s"
            self._refuse(ApiError(408, f"the request came too slowly; the limit is {pace}"))
            self._start_clock(awaited)
        else:
            self.drop()

    def _refuse(self, error: ApiError) -> None:
        """Answers a request that is still arriving, unless that has been done. To the routes, its client has left."""
        if self.conn.our_state in (h11.IDLE, h11.SEND_RESPONSE):
            _log.warning("a request that was still arriving got %d: %s", error.status, error)
            body = error.body_for(self.scope["path"] if self.scope else "")
            response, reason = json_response(body, headers={"Connection": "close"}), HTTPStatus(error.status)
            head = h11.Response(status_code=error.status, headers=response.raw_headers, reason=reason.phrase)
            with contextlib.suppress(h11.LocalProtocolError):  # the answer to HEAD has no body
                for event in (head, h11.Data(bytes(response.body)), h11.EndOfMessage()):
                    self.transport.write(self.conn.send(event) or b"")
        if self.cycle:
            self.cycle.disconnected = True
        self.transport.close()

    def _stop_watching(self) -> None:
        self._dropped = True
        self._start_clock(None)
        self.registry.forget(self)


def _room_for_connections() -> int:
    """Raises the limit on open files, and leaves a quarter of them to the rest of the process."""
    wanted, (files, ceiling) = -(-MAX_CONNECTIONS * 4 // 3), resource.getrlimit(resource.RLIMIT_NOFILE)
    if files != resource.RLIM_INFINITY and files < wanted:
        with contextlib.suppress(ValueError):  # macOS allows fewer than it says
            allowed = wanted if ceiling == resource.RLIM_INFINITY else min(wanted, ceiling)
            resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, ceiling))
            files = allowed
        if files < wanted:
            _log.info("the limit of %d open files (ulimit -Hn) allows %d connections", files, files * 3 // 4)
            return files * 3 // 4
    return MAX_CONNECTIONS
