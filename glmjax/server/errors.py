"""Failures in OpenAI's shape."""

from typing import Any

from glmjax.errors import NOT_FINITE

_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}
_LONGEST_TEXT = 1000  # an error may quote the request


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param = status, param

    @property
    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        param = self.param and _shortened(self.param)
        return {"error": {"message": _shortened(str(self)), "type": kind, "param": param, "code": self.status}}


def not_finite() -> ApiError:
    return ApiError(500, NOT_FINITE)


def shutting_down() -> ApiError:
    return ApiError(503, "the server is shutting down")


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_TEXT else f"{text[: _LONGEST_TEXT // 2]}...{text[-_LONGEST_TEXT // 2 :]}"
