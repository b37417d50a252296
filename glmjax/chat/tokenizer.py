"""Text to token ids and back, whole or a token at a time."""

import copy
import functools
import re
from collections import deque
from collections.abc import Iterable
from pathlib import Path

import tokenizers

from glmjax.chat.control import MARK, ChatPrompt, ControlTokens
from glmjax.chat.tags import TAGS
from glmjax.errors import InputError
from glmjax.io.textfiles import read_text

# Reasoning and tool calls are parsed from the decoded text, so their tags must survive decoding.
_KEPT_TAGS = frozenset([*TAGS, "<tool_response>", "</tool_response>"])
_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
_MAX_CHARACTER_BYTES = 4
# A byte-level vocabulary writes a visible Latin-1 byte as itself, and the others as the characters from U+0100 on.
_INVISIBLE_BYTES = (*range(0x21), *range(0x7F, 0xA1), 0xAD)
_BYTE_OF_STAND_IN = dict(enumerate(_INVISIBLE_BYTES, 0x100))


class Tokenizer:
    """A checkpoint's `tokenizer.json`. Ids from `size` up pad the model's head and have no text."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "tokenizer.json"
        definition = read_text(self._path)
        try:
            self._backend = tokenizers.Tokenizer.from_str(definition)
        except Exception as error:  # the library raises nothing narrower
            raise InputError(f"{self._path} is not a valid tokenizer: {error}") from error
        self._backend.no_padding()
        self._backend.no_truncation()
        added = self._backend.get_added_tokens_decoder()
        self._added = set(added)
        self._byte_level = isinstance(self._backend.decoder, tokenizers.decoders.ByteLevel)
        self._hidden = {
            token_id for token_id, token in added.items() if token.special and token.content not in _KEPT_TAGS
        }
        self._control_ids = {token.content: token_id for token_id, token in added.items() if _is_control(token)}
        self.control = ControlTokens(self._control_ids)
        self.size: int = max(self._backend.get_vocab().values(), default=-1) + 1

    def encode(self, text: str) -> list[int]:
        """The text's tokens and no others: the chat template writes the opening ones itself."""
        if not isinstance(text, ChatPrompt) or MARK not in text:
            return self._encode(self._backend, [text])[0]
        texts, controls = self.control.split(text)
        token_ids, *rest = self._encode(self._plain_backend, texts)
        for control, following in zip(controls, rest, strict=True):
            token_ids += [self._control_ids[control], *following]
        return token_ids

    def _encode(self, backend: tokenizers.Tokenizer, texts: list[str]) -> list[list[int]]:
        try:
            "".join(texts).encode()
        except UnicodeEncodeError as error:
            at, surrogate = error.start, error.object[error.start]
            raise InputError(
                f"the text is not valid Unicode: character {at} is the lone surrogate {surrogate!a}"
            ) from error
        try:
            # Unlike `encode`, this lets other threads run meanwhile.
            return [each.ids for each in backend.encode_batch_fast(texts, add_special_tokens=False)]
        except Exception as error:
            raise InputError(f"{self._path} cannot encode the text: {error}") from error

    @functools.cached_property
    def _plain_backend(self) -> tokenizers.Tokenizer:
        """Spells control tokens out. The library does so only for those that are special, and for every thread."""
        backend = copy.deepcopy(self._backend)
        backend.add_special_tokens(list(self._control_ids))
        backend.encode_special_tokens = True
        return backend

    def decode(self, token_ids: Iterable[int]) -> str:
        """The text without special tokens such as roles, but with think and tool tags."""
        return self._backend.decode([int(i) for i in token_ids if self.is_shown(i)], skip_special_tokens=False)

    def spell(self, token_ids: Iterable[int]) -> str:
        """The text with every special token."""
        # Unlike `decode`, this lets other threads run meanwhile.
        return self._backend.decode_batch([[int(i) for i in token_ids]], skip_special_tokens=False)[0]

    def token_bytes(self, token_id: int) -> bytes:
        """One token's UTF-8, which may begin or end inside a character."""
        if token_id in self._added or not self._byte_level:
            return self.spell([token_id]).encode()
        return (self._backend.id_to_token(token_id) or "").translate(_BYTE_OF_STAND_IN).encode("latin-1")

    def control_id(self, spelling: str) -> int | None:
        return self._control_ids.get(spelling)

    def ids_holding(self, character: str) -> list[int]:
        """Of the ordinary tokens with this visible ASCII character."""
        vocabulary = self._backend.get_vocab(with_added_tokens=False)
        return [
            token_id for token, token_id in vocabulary.items() if character in token and token_id not in self._added
        ]

    def definition(self) -> str:
        """As `tokenizer.json` holds it."""
        return self._backend.to_str()

    def is_shown(self, token_id: int) -> bool:
        return 0 <= token_id < self.size and int(token_id) not in self._hidden


class TextStream:
    """Decodes one sequence as it grows. What `push` and `finish` return adds up to `Tokenizer.decode` of it all."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        # A token is at least a byte, so these hold all of the last character. Nothing before it can still change.
        self._recent: deque[int] = deque(maxlen=_MAX_CHARACTER_BYTES)

    def push(self, token_id: int) -> str:
        """The text that this token completes."""
        if not self._tokenizer.is_shown(token_id):
            return ""
        before, after = self._settled(self._recent), self._settled([*self._recent, token_id])
        self._recent.append(token_id)
        return after[len(before) :]

    def finish(self) -> str:
        """The text still held back: U+FFFD if the sequence ends inside a character."""
        text = self._tokenizer.decode(self._recent)
        self._recent.clear()
        return _REPLACEMENT if text.endswith(_REPLACEMENT) else ""

    def _settled(self, token_ids: Iterable[int]) -> str:
        # An unfinished character decodes to a single U+FFFD, which later bytes may turn into something else.
        return self._tokenizer.decode(token_ids).removesuffix(_REPLACEMENT)


def _is_control(token: tokenizers.AddedToken) -> bool:
    """GLM does not call its think and tool tags special. A word that a fine-tune has added is ordinary text."""
    return len(token.content) > 1 and (token.special or not re.fullmatch(r"[\w\s]+", token.content))
