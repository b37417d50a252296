"""Runs a task to its end, from wherever an earlier run of it stopped."""

import logging
from dataclasses import asdict
from typing import Any

from glmjax.errors import InputError
from glmjax.evaluate.grading.answers import GRADER
from glmjax.evaluate.items import Item, Reply, Responder
from glmjax.evaluate.scores import graded, regraded, summarize
from glmjax.evaluate.tasks.catalog import Task
from glmjax.io.progress import item_progress
from glmjax.offline.runs import Run, RunSpec, Sample, item_digest, report_nothing_to_do

_log = logging.getLogger(__name__)
_KEPT_CHARACTERS = 4000  # of a question; a lookup list can take megabytes


def run_task(task: Task, responder: Responder, sampling: dict[str, Any], run: Run) -> dict[str, Any]:
    """Returns the summary. `sampling` is only recorded: the responder has it already."""
    items = task.items(responder)
    settings = {"limit": task.limit, "context": task.context, **responder.settings, **sampling}
    grader = None if task.name == "perplexity" else GRADER
    spec = RunSpec(task=task.name, examples=len(items), settings=settings, grader=grader)
    digests = [item_digest(item.prompt, item.expected) for item in items]
    finished, notice = regraded(run.finished(spec, digests).values())
    if notice:
        _log.warning("%s", notice)
    samples = {sample["index"]: sample for sample in finished}
    pending = {index: item for index, item in enumerate(items) if index not in samples}
    refused = {index: item.error for index, item in pending.items() if item.error}
    refused |= responder.prepare({index: item for index, item in pending.items() if not item.error})
    if len(refused) == len(items):
        hint = "; --context cuts texts into windows" if task.name == "perplexity" and not task.context else ""
        raise InputError(f"no item can run. Item {items[0].id}: {refused[0]}{hint}")
    run.begin(spec, samples)

    def record(index: int, reply: Reply) -> None:
        samples[index] = _sample(index, items[index], digests[index], reply)
        run.append(samples[index])

    for index, error in refused.items():
        record(index, Reply(error=error))
    if runnable := len(pending) - len(refused):
        responder.start()
        with item_progress(task.name, runnable) as advance:

            def deliver(index: int, reply: Reply) -> None:
                record(index, reply)
                advance(1)

            responder.run(deliver)
    else:
        report_nothing_to_do(len(finished), len(items))

    in_order = [samples[index] for index in range(len(items))]
    if failed := [sample for sample in in_order if sample["error"]]:
        first = f"Item {failed[0]['id']}: {failed[0]['error']}"
        if len(failed) == len(items):
            raise InputError(f"every item failed. {first}")
        _log.error("%d of %d items failed; the same command tries them again. %s", len(failed), len(items), first)
    summary = summarize(task.name, in_order)
    run.finish(summary | {"grader": grader})
    return summary


def _sample(index: int, item: Item, digest: str, reply: Reply) -> Sample:
    sample, fields = {"index": index, "id": item.id, "item_digest": digest}, asdict(reply)
    if item.expected is None:
        return sample | {name: fields[name] for name in ("finish_reason", "error", "prompt_tokens", "log_likelihood")}
    del fields["log_likelihood"]
    question = item.prompt if len(item.prompt) <= _KEPT_CHARACTERS else f"...{item.prompt[-_KEPT_CHARACTERS:]}"
    return graded({**sample, "expected": item.expected, "question": question, **fields})
