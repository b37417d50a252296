"""Keeps text that came from a model or a file from acting on the terminal that shows it."""

import re
import sys
from typing import Any, TextIO

_CONTROL = re.compile(r"\r(?!\n)|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Control characters become escapes, in JSON's form so that a line of JSON keeps its meaning."""
    return _CONTROL.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


class PrintableStream:
    """Takes the place of standard output, or of the log's stream."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def write(self, text: str) -> int:
        self.stream.write(printable(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


def for_replies() -> Any:
    """Standard output, where a file or a pipe gets the model's text exactly."""
    out: Any = sys.stdout
    return out.stream if isinstance(out, PrintableStream) and not out.isatty() else out
