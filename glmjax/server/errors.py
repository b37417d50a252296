"""Failures, and their shape in each protocol."""

from typing import Any

from glmjax.errors import NOT_FINITE, ContextOverflow

_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {500: "api_error", 503: "overloaded_error"}
_LONGEST_TEXT = 1000  # an error may quote the request


class ApiError(Exception):
    code: str | None = None

    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param = status, param

    @property
    def message(self) -> str:
        return _shortened(str(self))

    @property
    def body(self) -> dict[str, Any]:
        """OpenAI's shape, with the status as its code, as in vLLM."""
        kind = _TYPES.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        param = self.param and _shortened(self.param)
        return {"error": {"message": self.message, "type": kind, "param": param, "code": self.status}}

    @property
    def anthropic_body(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": self.message}}

    def body_for(self, path: str) -> dict[str, Any]:
        if path.startswith("/v1/messages"):
            return self.anthropic_body
        if path.startswith("/v1/responses"):
            return {"error": self.body["error"] | {"code": self.code}}
        return self.body


class OverflowApiError(ApiError):
    """Clients know it by its wording or its code, and then shorten the conversation."""

    code = "context_length_exceeded"

    def __init__(self, overflow: ContextOverflow) -> None:
        super().__init__(400, str(overflow))
        self._anthropic_message = f"prompt is too long: {overflow.tokens} tokens > {overflow.limit} maximum"

    @property
    def anthropic_body(self) -> dict[str, Any]:
        return ApiError(400, self._anthropic_message).anthropic_body


def not_finite() -> ApiError:
    return ApiError(500, NOT_FINITE)


def shutting_down() -> ApiError:
    return ApiError(503, "the server is shutting down")


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_TEXT else f"{text[: _LONGEST_TEXT // 2]}...{text[-_LONGEST_TEXT // 2 :]}"
