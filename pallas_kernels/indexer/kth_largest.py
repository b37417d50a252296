"""The k-th largest of a matrix of scores in registers. NaN stands for what is absent, since it reaches no bar."""

import triton
import triton.language as tl

from pallas_kernels.arrays.ordered_scores import as_rank, as_score
from pallas_kernels.indexer.compaction import as_bits, bits_before, count_bits

_GUESSES = tl.constexpr(14)


@triton.jit
def comparable(scores: tl.tensor, present: tl.tensor) -> tl.tensor:
    """A score that is itself NaN counts as -inf."""
    return tl.where(present, tl.where(scores == scores, scores, float("-inf")), float("nan"))


@triton.jit
def count_true(marked: tl.tensor) -> tl.tensor:
    """A comparison of floats gives 1.0 in one instruction, and a warp sums integers in one."""
    return tl.sum(tl.sum(tl.where(marked, 1.0, 0.0), 1).to(tl.int32), 0)


@triton.jit
def find_bar(scores: tl.tensor, count: tl.tensor, K: tl.constexpr, SLACK: tl.constexpr) -> "tuple[tl.tensor, ...]":
    """A rank that K to K + SLACK of the `count` scores reach, or under ties the K-th largest; and how many reach it.

    False position (the Illinois rule) takes half as many rounds as bisection, which follows it to bound the worst case.
    """
    AIM: tl.constexpr = K + SLACK / 2
    largest = tl.max(tl.where(scores == scores, scores, float("-inf")), 1)
    least = tl.min(tl.where(scores == scores, scores, float("inf")), 1)
    high, low = tl.max(tl.join(as_rank(largest), -as_rank(least)), 0).split()  # both in one reduction
    high, low, reached = high + 1, -low, count
    excess, lack, rounds, rose = reached - AIM, AIM + 0.0, 0, -1
    while (reached > K + SLACK) & (low + 1 < high):
        guess = as_rank(as_score(low) + (as_score(high) - as_score(low)) * (excess / (excess + lack)))
        middle = (low & high) + ((low ^ high) >> 1)  # their mean, without overflow
        middle = tl.where((guess > low) & (guess < high) & (rounds < _GUESSES), guess, middle)
        found = count_true(scores >= as_score(middle))
        rises = found >= K
        low, reached = tl.where(rises, middle, low), tl.where(rises, found, reached)
        high, kept = tl.where(rises, high, middle), tl.where(rises.to(tl.int32) == rose, 0.5, 1.0)
        excess, lack = tl.where(rises, found - AIM, excess * kept), tl.where(rises, lack * kept, AIM - found)
        rounds, rose = rounds + 1, rises.to(tl.int32)
    return low, reached


@triton.jit
def mark_best(runs: tl.tensor, count: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """For each run, the bits of its scores that are among the best K of all `count`."""
    bar, reached = find_bar(runs, count, K, 0)
    bits = as_bits(runs >= as_score(bar))
    if reached > K:  # the last ties lose
        ties = as_bits(runs == as_score(bar))
        winning = tl.sum(count_bits(ties)) - (reached - K) - bits_before(ties)
        for n in range(runs.shape[1]):
            ties = tl.where(winning > n, ties & (ties - 1), ties)
        bits ^= ties
    return bits
