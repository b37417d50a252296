"""Grades in stored samples. No figure mixes those of two graders."""

from collections.abc import Iterable

from glmjax.evaluate.grading.answers import GRADER, grade
from glmjax.offline.runs import Sample


def graded(sample: Sample) -> Sample:
    answer, correct = (None, False) if sample["error"] else grade(sample["content"], sample["expected"])
    return sample | {"correct": correct, "answer": answer, "grader": GRADER}


def regraded(samples: Iterable[Sample]) -> tuple[list[Sample], str | None]:
    """The samples as the present grader has them; and a notice, if another had graded any."""
    current, verdicts_changed = [], []
    for sample in samples:
        is_stale = "correct" in sample and sample.get("grader") != GRADER
        current.append(graded(sample) if is_stale else sample)
        if is_stale:
            verdicts_changed.append(current[-1]["correct"] != sample["correct"])
    if not verdicts_changed:
        return current, None
    counts = f"{sum(verdicts_changed)} of {len(verdicts_changed)} verdicts changed"
    return current, f"stored replies were graded again, by {GRADER}: {counts}"
