"""Checks token ids that come from outside."""

import contextlib
import operator
import reprlib
from array import array
from collections.abc import Iterable
from typing import Any

import numpy as np

from glmjax.errors import InputError


def check_token_ids(what: str, token_ids: Iterable[Any], vocab_size: int) -> None:
    """Each turn of an agent has 100K, so Python looks only at the doubtful ones. A 0 or 1 may be a boolean."""
    doubtful = every = list(token_ids)
    with contextlib.suppress(TypeError, OverflowError):
        packed = np.asarray(array("I", every))
        doubtful = [every[place] for place in np.flatnonzero((packed <= 1) | (packed >= vocab_size)).tolist()]
    for token_id in doubtful:
        if not _is_token_id(token_id, vocab_size):
            shown = reprlib.repr(token_id)
            raise InputError(f"{what} holds {shown}, but token ids are integers from 0 to {vocab_size - 1}")


def _is_token_id(value: Any, vocab_size: int) -> bool:
    try:
        return not isinstance(value, bool) and 0 <= operator.index(value) < vocab_size
    except TypeError:
        return False
