import itertools

import numpy as np
import pytest

from pallas_kernels.sampling.filtered_argmax import filtered_argmax
from tests.support.kernels.gfx950_cases import GFX950, as_gfx950_code
from tests.support.kernels.inputs import SMALL

FILTERS = list(itertools.product([0, 1, 7, 300, 1e9], [1, 0.9, 0.3, 1e-40]))


def by_sorting(scores, odds, top_k, top_p):
    descending = np.sort(odds)[::-1].astype(float)
    if 0 < top_k < len(odds):
        descending = descending[descending >= descending[int(top_k) - 1]]
    bar = descending[np.searchsorted(descending.cumsum(), top_p * descending.sum()) if top_p < 1 else -1]
    return np.where(odds >= bar, scores, -np.inf).argmax()


@pytest.mark.parametrize("ties", [False, True])
def test_the_best_kept_token_wins(pair, size, ties):
    random, shape = np.random.default_rng(0), (len(FILTERS), 9001 if size is SMALL else 154_880)
    logits, noise = random.normal(size=shape), random.gumbel(size=shape)
    if ties:
        logits, noise = logits.round(), noise.round()
    odds = np.exp(logits - logits.max(axis=1, keepdims=True)).astype(np.float32)
    odds[:, ::5] *= odds[:, ::5] == 1
    arguments = np.where(odds > 0, logits + noise, -np.inf).astype(np.float32), odds, *np.float32(FILTERS).T
    expected = list(map(by_sorting, *arguments))
    assert (expected != arguments[0].argmax(axis=1)).sum() > len(FILTERS) // 2
    for tokens in pair.run(filtered_argmax, *arguments):
        assert tokens.tolist() == expected


def test_rows_with_fewer_tokens_than_top_k_or_with_none(pair):
    odds = np.float32([[0, 0.5, 1, 0.25, 0], [0, 0.5, 1, 0.25, 0], [0, 0, 0, 0, 0]])
    scores = np.where(odds > 0, -odds, -np.inf)
    for tokens in pair.run(filtered_argmax, scores, odds, np.float32([4, 4, 4]), np.float32([0.9, 0.8, 0.8])):
        assert tokens.tolist() == [3, 1, 0]


test_as_gfx950_code = as_gfx950_code({"filtered_argmax": (test_the_best_kept_token_wins, GFX950, SMALL, True)})
