"""Evaluation results for people: one run's figures, or two runs side by side."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from glmjax.errors import InputError
from glmjax.evaluate.scores import mcnemar, paired_t, regraded, summarize
from glmjax.offline.runs import RunSpec, Sample, read_run

_SIGNIFICANCE = 0.05
_LARGEST_CHANGES = 10
Pairs = list[tuple[Sample, Sample]]


def figures(summary: dict[str, Any]) -> dict[str, str]:
    form = "{:.4f}" if summary["metric"] == "perplexity" else "{:.2%}"
    return {
        "task": summary["task"],
        "examples": str(summary["examples"]),
        summary["metric"]: form.format(summary["score"]),
        "95% interval": " to ".join(map(form.format, summary["confidence_interval"] or [])) or "-",
        **{f"{name} rate": f"{summary[f'{name}_rate']:.2%}" for name in ("stop", "truncated", "error")},
    }


def comparison(folder_a: Path, folder_b: Path) -> Iterator[str]:
    (spec_a, a, notice_a), (spec_b, b, notice_b) = _finished_run(folder_a), _finished_run(folder_b)
    for what, value_a, value_b in (("task", spec_a.task, spec_b.task), ("item count", len(a), len(b))):
        if value_a != value_b:
            raise InputError(f"the runs are not comparable: the {what} is {value_a} in one and {value_b} in the other")
    if not (pairs := [pair for pair in zip(a, b, strict=True) if not (pair[0]["error"] or pair[1]["error"])]):
        raise InputError("the runs are not comparable: every item failed in one or the other")
    if any(in_a["item_digest"] != in_b["item_digest"] for in_a, in_b in pairs):
        raise InputError("the runs are not comparable: their items differ (other --data, --context or tokenizer)")

    yield from (f"A: {folder_a}", f"B: {folder_b}")
    yield from (f"In {name}, {notice}." for name, notice in (("A", notice_a), ("B", notice_b)) if notice)
    yield from (f"{flag}: {in_a} in A, {in_b} in B" for flag, in_a, in_b in spec_a.differences(spec_b))
    figures_a, figures_b = (figures(summarize(spec_a.task, samples)) for samples in (a, b))
    yield f"\n{'':16}{'A':>24}{'B':>24}"
    yield from (f"{name:16}{figures_a[name]:>24}{figures_b[name]:>24}" for name in figures_a)
    yield ""
    if failed := len(a) - len(pairs):
        yield f"Left out of the test, having failed in either run: {failed}."
    yield from _likelihood_changes(pairs) if spec_a.task == "perplexity" else _flips(pairs)


def _finished_run(folder: Path) -> tuple[RunSpec, list[Sample], str | None]:
    spec, samples = read_run(folder)
    if len(samples) < max(spec.examples, 1):
        raise InputError(f"{folder} has {len(samples)} of its {spec.examples} items: resume it first")
    return spec, *regraded([samples[index] for index in range(spec.examples)])


def _flips(pairs: Pairs) -> Iterator[str]:
    flipped = [(a, b) for a, b in pairs if a["correct"] != b["correct"]]
    only_b = sum(b["correct"] for _, b in flipped)
    only_a = len(flipped) - only_b
    yield f"Right only in A: {only_a}. Right only in B: {only_b}."
    yield _verdict("Exact McNemar test", mcnemar(only_a, only_b), only_b > only_a)
    if flipped:
        yield "\n" + _row("item", "right in", "expected", "A", "B")
    for a, b in flipped:
        yield _row(a["id"], "A" if a["correct"] else "B", a["expected"], _answer(a), _answer(b))


def _likelihood_changes(pairs: Pairs) -> Iterator[str]:
    if any(a["prompt_tokens"] != b["prompt_tokens"] for a, b in pairs):
        raise InputError("the runs are not comparable: their tokenizers cut the texts differently")
    changes = [b["log_likelihood"] - a["log_likelihood"] for a, b in pairs]
    tokens = sum(a["prompt_tokens"] - 1 for a, _ in pairs)
    yield f"Log-likelihood of B minus A: {sum(changes) / tokens:+.3g} a token."
    yield _verdict("Paired t-test", paired_t(changes), sum(changes) > 0)
    yield "\n" + _row("item", "tokens", "A", "B", "change")
    for change, (a, b) in sorted(zip(changes, pairs, strict=True), key=lambda each: -abs(each[0]))[:_LARGEST_CHANGES]:
        yield _row(a["id"], a["prompt_tokens"], *(f"{each['log_likelihood']:.3f}" for each in (a, b)), f"{change:+.3g}")


def _verdict(test: str, p_value: float | None, b_is_ahead: bool) -> str:
    if p_value is None:
        return "One item allows no test: cut the text into windows with --context."
    finding = f"{'B' if b_is_ahead else 'A'} is better" if p_value < _SIGNIFICANCE else "no significant difference"
    return f"{test}: p = {p_value:.3g}, so {finding} at the {_SIGNIFICANCE:.0%} level."


def _answer(sample: Sample) -> str:
    return sample["answer"] or ("(truncated)" if sample["finish_reason"] == "length" else "(none)")


def _row(*cells: object) -> str:
    texts = (" ".join(str(cell).encode(errors="replace").decode().split()) for cell in cells)
    return "".join(f"{text if len(text) <= 40 else '...' + text[-37:]:15} " for text in texts).rstrip()
