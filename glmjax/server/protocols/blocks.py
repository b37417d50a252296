"""For protocols whose reply is a list of blocks, each opened, extended and closed before the next."""

import base64
import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from glmjax.engine.completion import Delta
from glmjax.server.errors import ApiError
from glmjax.server.http.wire import Json, named_event
from glmjax.server.protocols.conversation import Turn
from glmjax.server.protocols.events import Arguments, Call, End, Text, Thought
from glmjax.server.protocols.task import Usage

_PACKED = "glmjax:"


@dataclass
class Block:
    kind: Literal["thought", "text", "call"]
    name: str = ""  # of a call's tool
    pieces: list[str] = field(default_factory=list)
    is_whole: bool = True

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockWriter(ABC):
    """A subclass yields its protocol's events, and gathers its `result` as it does."""

    def __init__(self, turn: Turn) -> None:
        self.usage, self.reader = Usage(len(turn.prompt)), turn.new_reader()
        self.ending: End | None = None
        self._block: Block | None = None
        self._has_begun, self._calls = False, 0
        self._blanks = ""  # alone, they make no block

    @abstractmethod
    def begun(self) -> Iterator[Json]: ...

    @abstractmethod
    def opened(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def extended(self, block: Block, text: str) -> Iterator[Json]: ...

    @abstractmethod
    def closed(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def ended(self, error: ApiError | None) -> Iterator[Json]: ...

    @abstractmethod
    def result(self) -> Json: ...

    def whole(self, choices: Iterable[Delta]) -> Json:
        (delta,) = choices
        list(self._events(delta))
        return self.result()

    def step(self, index: int, delta: Delta) -> str:
        return "".join(map(named_event, self._events(delta)))

    def end(self, error: ApiError | None) -> str:
        return "".join(map(named_event, self.ended(error)))

    def _events(self, delta: Delta) -> Iterator[Json]:
        self.usage.add(delta, is_first=not self._has_begun)
        if not self._has_begun:
            self._has_begun = True
            yield from self.begun()
        events = self.reader.read(delta)
        self.ending = next((event for event in events if isinstance(event, End)), None)
        for event in events:
            match event:
                case Thought(text):
                    yield from self._write("thought", text)
                case Text(text) if text.isspace() and not (self._block and self._block.kind == "text"):
                    self._blanks += text
                case Text(text):
                    text, self._blanks = self._blanks + text, ""
                    yield from self._write("text", text)
                case Call(name):
                    yield from self._open(Block("call", name))
                    self._calls, self._blanks = self._calls + 1, ""
                case Arguments(text):
                    yield from self._write("call", text)
                case End(reason):
                    yield from self._close(is_cut_off=reason == "length")

    def _write(self, kind: Literal["thought", "text", "call"], text: str) -> Iterator[Json]:
        if (block := self._block) is None or block.kind != kind:
            yield from self._open(block := Block(kind))
        block.pieces.append(text)
        yield from self.extended(block, text)

    def _open(self, block: Block) -> Iterator[Json]:
        yield from self._close(is_cut_off=False)
        self._block = block
        yield from self.opened(block)

    def _close(self, *, is_cut_off: bool) -> Iterator[Json]:
        if block := self._block:
            is_whole_call = self.ending is None or self._calls <= self.ending.whole_calls
            block.is_whole = is_whole_call if block.kind == "call" else not is_cut_off
            yield from self.closed(block)


def pack_reasoning(text: str) -> str:
    """For the opaque field that clients send back unread. It is encoded, not encrypted or signed."""
    return _PACKED + base64.b64encode(text.encode()).decode()


def unpack_reasoning(packed: object) -> str:
    """Nothing, if another server wrote it."""
    if isinstance(packed, str) and packed.startswith(_PACKED):
        with contextlib.suppress(ValueError):
            return base64.b64decode(packed.removeprefix(_PACKED)).decode()
    return ""
