"""Log-probabilities in the shapes of OpenAI's chat and text completions."""

import codecs
import math
from collections.abc import Iterable

from glmjax.chat import Tokenizer
from glmjax.engine.completion import Completion, Delta, TopLogprobs
from glmjax.server.errors import not_finite
from glmjax.server.http.wire import Json

_IMPOSSIBLE = -9999.0  # JSON has no infinity
_Row = tuple[int, float | None, TopLogprobs | None]  # a token, its log-probability, and its rivals


def chat_logprobs(delta: Delta, tokenizer: Tokenizer) -> Json:
    def entry(token_id: int, logprob: float) -> Json:
        data = tokenizer.token_bytes(token_id)
        return {"token": _name(token_id, data), "logprob": _number(logprob), "bytes": list(data)}

    rows = zip(delta.token_ids, delta.logprobs, delta.top_logprobs or (), strict=True)
    return {
        "content": [
            entry(token_id, logprob) | {"top_logprobs": [entry(*rival) for rival in top]}
            for token_id, logprob, top in rows
        ]
    }


def prompt_logprobs(completion: Completion, tokenizer: Tokenizer | None) -> list[Json | None]:
    """In vLLM's shape: for each token but the first, a table by id. One that is not among the likeliest has no rank."""

    def entry(token_id: int, logprob: float, rank: int | None) -> Json:
        name = _name(token_id, tokenizer.token_bytes(token_id) if tokenizer else b"")
        return {str(token_id): {"logprob": _number(logprob), "rank": rank, "decoded_token": name}}

    def table(token_id: int, logprob: float, top: TopLogprobs) -> Json:
        entries = entry(token_id, logprob, None)
        for rank, rival in enumerate(top, 1):
            entries |= entry(*rival, rank)
        return entries

    scores = completion.prompt_logprobs or (), completion.prompt_top_logprobs or ()
    rows = zip(completion.prompt_token_ids, *scores, strict=True)
    return [None if logprob is None else table(token_id, logprob, top or []) for token_id, logprob, top in rows]


class TextLogprobs:
    """One choice's four parallel lists. It keeps count of where in the choice's text each token starts."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._tokenizer, self._offset = tokenizer, 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def lists(self, delta: Delta, *, with_prompt: bool) -> Json:
        lists: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        if with_prompt:
            whole = delta.completion
            scores = whole.prompt_logprobs or (), whole.prompt_top_logprobs or ()
            self._extend(lists, zip(whole.prompt_token_ids, *scores, strict=True), in_prompt=True)
        new = zip(delta.token_ids, delta.logprobs, delta.top_logprobs or (), strict=True)
        self._extend(lists, new, in_prompt=False)
        return lists

    def _extend(self, lists: Json, rows: Iterable[_Row], *, in_prompt: bool) -> None:
        for token_id, logprob, top in rows:
            data = self._bytes(token_id)
            lists["tokens"].append(_name(token_id, data))
            lists["token_logprobs"].append(None if logprob is None else _number(logprob))
            lists["top_logprobs"].append(None if logprob is None else self._table([*(top or ()), (token_id, logprob)]))
            lists["text_offset"].append(self._offset)
            if in_prompt or (self._tokenizer and self._tokenizer.is_shown(token_id)):
                self._offset += len(self._decoder.decode(data))

    def _table(self, entries: TopLogprobs) -> dict[str, float]:
        return {_name(token_id, self._bytes(token_id)): _number(logprob) for token_id, logprob in entries}

    def _bytes(self, token_id: int) -> bytes:
        return self._tokenizer.token_bytes(token_id) if self._tokenizer else b""


def _name(token_id: int, data: bytes) -> str:
    """Distinct for each token, since names are the keys of a table."""
    try:
        return data.decode() or f"token_id:{token_id}"
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _number(logprob: float) -> float:
    if math.isnan(logprob):
        raise not_finite()
    return max(logprob, _IMPOSSIBLE)
