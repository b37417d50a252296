"""The one error that means "your input is wrong", as opposed to "glmjax is wrong"."""

import contextlib
from collections.abc import Iterator

NOT_FINITE = "the model's output was not finite"


class InputError(ValueError):
    """A checkpoint, file, option or prompt cannot be used. The message names the cause."""


class ContextOverflow(InputError):
    """A request needs `tokens` or more. Clients such as litellm look for the message's first words."""

    def __init__(self, limit: int, tokens: int, prompt_has: str) -> None:
        super().__init__(f"this model's maximum context length is {limit} tokens, but the prompt has {prompt_has}")
        self.limit, self.tokens = limit, tokens


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


@contextlib.contextmanager
def located(where: str) -> Iterator[None]:
    """Says which of many inputs an error is about."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{where}: {error}") from error
