"""Gives each request an id, and logs those that are refused or that brought an id of their own."""

import json
import logging
import re
import secrets

from fastapi import Request
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from glmjax.server.errors import ApiError

_log = logging.getLogger(__name__)
ID_HEADER = "X-Request-Id"
_LONGEST_ID, _LONGEST_TEXT = 200, 300
_ID = re.compile(f"[!-~]{{1,{_LONGEST_ID}}}")
# Where an error begins to quote the request: a string, list or object; a wrong value; or what a template said.
_QUOTATION = re.compile(r"""(?<![\w\]])b?['"\[{]|, not |(?<=these messages): """)


async def check_request_id(request: Request) -> None:
    """Called from inside the application, so that the refusal has its protocol's shape."""
    if (sent := request.headers.get(ID_HEADER)) and not _ID.fullmatch(sent):
        raise ApiError(400, f"{ID_HEADER} must be at most {_LONGEST_ID} visible ASCII characters, with no spaces")


class RequestLog:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        sent = Headers(scope=scope).get(ID_HEADER, "")
        request_id = sent if _ID.fullmatch(sent) else secrets.token_hex(16)
        subject, status = f"request {request_id}: {_one_line(scope['method'] + ' ' + scope['path'])}", 0

        async def send_and_log(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status, header = message["status"], (ID_HEADER.lower().encode(), request_id.encode())
                message = {**message, "headers": [*message.get("headers", ()), header]}
                if status < 400 and request_id == sent:
                    _log.info("%s got %d", subject, status)
            elif status >= 400 and (scope["path"], status) != ("/health", 503):  # a probe's answer is no refusal
                _log.warning("%s got %d: %s", subject, status, _cause(message.get("body", b"")))
            await send(message)

        await self._app(scope, receive, send_and_log)


def _cause(body: bytes) -> str:
    """The error's message, up to where it quotes the request: no prompt may reach the log."""
    message = json.loads(body)["error"]["message"] if body.startswith(b"{") else body.decode(errors="replace")
    own_words, *quoted = _QUOTATION.split(message, maxsplit=1)
    return _one_line(own_words.rstrip()) + " ..." * bool(quoted)


def _one_line(text: str) -> str:
    return text[:_LONGEST_TEXT].encode("unicode_escape").decode()
