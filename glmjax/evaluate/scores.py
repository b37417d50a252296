"""A run's grades and figures, and the paired tests that compare two runs."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from scipy import stats

from glmjax.evaluate.grading.answers import GRADER, grade
from glmjax.offline.runs import Sample

_CONFIDENCE = 0.95


def graded(sample: Sample) -> Sample:
    answer, correct = (None, False) if sample["error"] else grade(sample["content"], sample["expected"])
    return sample | {"correct": correct, "answer": answer, "grader": GRADER}


def regraded(samples: Collection[Sample]) -> tuple[list[Sample], str | None]:
    """All by the present grader, so that no figure mixes two; and a notice, if another had graded any."""
    current = [graded(each) if "correct" in each and each.get("grader") != GRADER else each for each in samples]
    changed = [new["correct"] != old["correct"] for old, new in zip(samples, current, strict=True) if new is not old]
    if not changed:
        return current, None
    counts = f"{sum(changed)} of {len(changed)} verdicts changed"
    return current, f"stored replies were graded again, by {GRADER}: {counts}"


def summarize(task: str, samples: Sequence[Sample]) -> dict[str, Any]:
    """A failed item counts as wrong. Perplexity has to leave it out."""
    score, interval = _perplexity(samples) if task == "perplexity" else _accuracy(samples)
    endings = [sample["finish_reason"] for sample in samples]
    return {
        "task": task,
        "examples": len(samples),
        "metric": "perplexity" if task == "perplexity" else "accuracy",
        "score": score,
        "confidence_interval": interval,
        "stop_rate": endings.count("stop") / len(samples),
        "truncated_rate": endings.count("length") / len(samples),
        "error_rate": endings.count("error") / len(samples),
    }


def mcnemar(only_a: int, only_b: int) -> float:
    """The exact two-sided p-value, from how many items each run alone got right."""
    return float(stats.binomtest(only_a, only_a + only_b).pvalue) if only_a + only_b else 1.0


def paired_t(differences: Sequence[float]) -> float | None:
    """The two-sided p-value of a mean difference of zero. One pair gives none."""
    if len(differences) < 2:
        return None
    if min(differences) == max(differences):
        return float(differences[0] == 0)
    return float(2 * stats.t.sf(abs(np.mean(differences)) / stats.sem(differences), len(differences) - 1))


def _accuracy(samples: Sequence[Sample]) -> tuple[float, list[float]]:
    correct = sum(sample["correct"] for sample in samples)
    interval = stats.binomtest(correct, len(samples)).proportion_ci(_CONFIDENCE, method="wilson")
    return correct / len(samples), [float(interval.low), float(interval.high)]


def _perplexity(samples: Sequence[Sample]) -> tuple[float, list[float] | None]:
    """A text's tokens are not independent, so the interval is that of a ratio of sums over texts."""
    scored = [(-sample["log_likelihood"], sample["prompt_tokens"] - 1) for sample in samples if not sample["error"]]
    losses, tokens = np.array(scored).T
    mean = losses.sum() / tokens.sum()
    if len(scored) < 2:
        return math.exp(mean), None
    margin = stats.t.ppf((1 + _CONFIDENCE) / 2, len(scored) - 1) * stats.sem(losses - mean * tokens) / tokens.mean()
    return math.exp(mean), [math.exp(max(mean - margin, 0)), math.exp(min(mean + margin, 700))]  # within a float
