"""From a task's name and flags to its items."""

import itertools
import logging
from collections.abc import Iterator
from pathlib import Path

from glmjax.clients.openai import ServerError
from glmjax.errors import InputError, located
from glmjax.evaluate.items import Item, Responder
from glmjax.evaluate.tasks import datasets, generated

_log = logging.getLogger(__name__)
NAMES = ("gsm8k", "arithmetic", "lookup", "perplexity", "custom")
_GENERATED_ITEMS = 200
_CHARACTERS_PER_TOKEN = 2.5  # of a lookup list, roughly


class Task:
    """Making one reads its file, so a bad one shows before any model is touched."""

    def __init__(
        self, name: str, data: Path | None = None, limit: int | None = None, context: int | None = None
    ) -> None:
        if name not in NAMES:
            raise InputError(
                f"there is no task {name}; the choices are {', '.join(NAMES)}. Your own questions: custom --data FILE"
            )
        if context and name not in ("lookup", "perplexity"):
            raise InputError(f"--context is for lookup and perplexity, not {name}")
        if data and name in ("arithmetic", "lookup"):
            raise InputError(f"{name} is generated, so it takes no --data")
        if not data and name in ("perplexity", "custom"):
            raise InputError(f"{name} needs --data FILE")
        self.name, self.limit, self.context = name, limit, context
        self._read: list[Item] = []
        if name == "gsm8k":
            self._read = datasets.gsm8k(data)
        elif data:
            self._read = datasets.custom(data) if name == "custom" else datasets.texts(data)

    def items(self, responder: Responder) -> list[Item]:
        count, context = self.limit or _GENERATED_ITEMS, self.context
        if context and context > (responder.max_model_len or context):
            raise InputError(f"--context is {context}, but the maximum context length is {responder.max_model_len}")
        if self.name == "arithmetic":
            return generated.arithmetic(count)
        if self.name == "lookup":
            return generated.lookup(count, _entries(context, responder)) if context else generated.lookup(count)
        return list(itertools.islice(_windows(self._read, context, responder) if context else self._read, self.limit))


def _entries(context: int, responder: Responder) -> int:
    try:
        return generated.entries_for(context, lambda text: len(responder.tokenize(text)))
    except ServerError as error:
        _log.warning("the lists' length in tokens is an estimate, since %s", error)
        return generated.entries_for(context, lambda text: round(len(text) / _CHARACTERS_PER_TOKEN))


def _windows(texts: list[Item], context: int, responder: Responder) -> Iterator[Item]:
    """Each starts on the last token of the one before, so every token but a text's first is scored once."""
    for text in texts:
        if text.error:
            yield text
            continue
        with located(f"--context needs the tokens of text {text.id}"):
            token_ids = responder.tokenize(str(text.prompt))
        for start in range(0, max(len(token_ids) - 1, 1), context - 1):
            yield Item(f"{text.id}@{start}", token_ids[start : start + context])
