"""`glmjax generate --output`: a file of results, which only the run that wrote it may write again.

Until the file is complete, a run's directory beside it keeps every result. From then on the file holds the only copy,
and a receipt beside it says which settings and prompts gave its lines.
"""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

from glmjax.errors import InputError
from glmjax.io.textfiles import json_line, read_json_lines, read_json_object, replace_text, writing
from glmjax.offline.runs import (
    FORMAT,
    AnotherRun,
    Run,
    RunSpec,
    Sample,
    StoredRun,
    item_digest,
    locked,
    read_spec,
    require_same,
)
from glmjax.parallel.hosts import Hosts

IfExists = Literal["resume", "overwrite", "adopt"]
STOPS_IN_ANSWER = "stops_in_answer"  # marks a result whose reasoning no stop string could end
_ALWAYS = {"id", "text", "token_ids", "finish_reason"}
_RESULT_FIELDS = ("text", "token_ids", "finish_reason", "logprobs", "prompt_logprobs", "error")
_LINE_START = b'{"id": '


class Stream(Run):
    """Standard output, or what else cannot be written twice, such as a pipe."""

    def __init__(self, hosts: Hosts, path: Path | None, ids: Sequence[Any]) -> None:
        super().__init__(hosts)
        self._path, self._ids = path, ids

    def write(self, results: Iterable[Sample]) -> None:
        with contextlib.ExitStack() as stack:
            file = None
            if self._path:
                stack.enter_context(writing(self._path))
                file = stack.enter_context(self._path.open("a", encoding="utf-8"))  # the shell's >> may lie behind it
            for name, result in zip(self._ids, results, strict=True):
                print(json_line(_line(name, result)), end="", file=file, flush=True)


class File(StoredRun):
    _ADVICE = "Repeat that one, change --output, or give --overwrite"

    def __init__(self, hosts: Hosts, path: Path, ids: Sequence[Any], if_exists: IfExists) -> None:
        super().__init__(hosts, path.with_name(f"{path.name}.unfinished"))
        self._path, self._ids, self._if_exists = path, ids, if_exists
        self._receipt = path.with_name(f".{path.name}.receipt")

    def begin(self, spec: RunSpec, finished: dict[int, Sample]) -> None:
        super().begin(spec, finished)
        self._spec = spec

    def write(self, results: Iterable[Sample]) -> None:
        """Takes a result for each record, in order, and completes the run."""
        entries = []
        with writing(self._path), self._path.open("w", buffering=1, encoding="utf-8") as file:
            for name, result in zip(self._ids, results, strict=True):
                file.write(text := json_line(_line(name, result)))
                entries.append([item_digest(json.loads(text)), result.get("item_digest")])
            os.fsync(file.fileno())
        replace_text(self._receipt, json_line({"format": FORMAT, **asdict(self._spec), "lines": entries}))
        self.discard()

    def _stored(self, spec: RunSpec, digests: Sequence[str]) -> list[Sample]:
        if self._if_exists == "overwrite":
            try:
                return super()._stored(spec, digests)  # the same command still resumes after a kill
            except AnotherRun:
                return []
        kept, (numbered, torn) = super()._stored(spec, digests), read_json_lines(self._path)
        lines = list(numbered.values())
        if not (lines or torn):
            return kept
        if all(map(_is_result, lines)) and _LINE_START.startswith(torn[: len(_LINE_START)]):
            if self.is_begun and _come_from(lines, kept):
                return kept
            if not torn and (receipted := self._receipted(lines, spec, digests)) is not None:
                return list({sample["index"]: sample for sample in receipted + kept}.values())
            if self._if_exists == "adopt":
                return list({sample["index"]: sample for sample in self._adopted(lines, spec, digests) + kept}.values())
            cause = "was changed after it was written" if self._receipt.exists() else f"has no {self._receipt.name}"
            problem = f"{cause}, so its lines may come from other prompts or settings. If they do not, give --adopt"
        else:
            problem = "exists, and holds something other than results of `glmjax generate`"
        resume = f" Once it is moved away, the results in {self.folder} resume." if kept else ""
        raise InputError(f"{self._path} {problem}. To replace it, give --overwrite; or change --output.{resume}")

    def _receipted(self, lines: list[Sample], spec: RunSpec, digests: Sequence[str]) -> list[Sample] | None:
        """The finished samples, if the receipt knows every line."""
        if not self._receipt.exists():
            return None
        receipt = read_json_object(self._receipt)
        earlier, by_digest = read_spec(self._receipt, receipt), {item_digest(line): line for line in lines}
        entries = receipt.get("lines")
        if not (isinstance(entries, list) and all(isinstance(each, list) and len(each) == 2 for each in entries)):
            raise InputError(f"{self._receipt} is damaged: delete it, and give --adopt or --overwrite")
        if by_digest.keys() - {line_digest for line_digest, _ in entries}:
            return None
        finished = [
            line | {"index": index, "item_digest": prompt_digest, "error": None, STOPS_IN_ANSWER: True}
            for index, (line_digest, prompt_digest) in enumerate(entries)
            if (line := by_digest.get(line_digest)) and not line.get("error")
        ]
        require_same(self._path, earlier, finished, spec, digests, self._ADVICE)
        return finished

    def _adopted(self, lines: list[Sample], spec: RunSpec, digests: Sequence[str]) -> list[Sample]:
        """The finished samples, on the user's word for whatever a line does not show."""
        finished = []
        for index, line in enumerate(lines):
            if line.get("error"):
                continue
            where = f"{self._path} cannot be adopted: its result {index + 1}"
            if index >= len(self._ids) or line["id"] != self._ids[index]:
                raise InputError(f"{where} has the id {line['id']}, and the input has no such record in that place")
            for name in ("logprobs", "prompt_logprobs"):
                if (name in line) != (spec.settings[name] is not None):
                    raise InputError(f"{where} {'has' if name in line else 'lacks'} {name}, unlike this command's")
            finished.append(line | {"index": index, "item_digest": digests[index], "error": None})
        return finished


@contextlib.contextmanager
def open_output(path: Path | None, ids: Sequence[Any], if_exists: IfExists, hosts: Hosts) -> Iterator[Stream | File]:
    if path is None or hosts.node_rank:
        yield Stream(hosts, None, ids)
    elif path.is_fifo() or path.is_char_device() or str(path.parent) in ("/dev", "/dev/fd", "/proc/self/fd"):
        yield Stream(hosts, path, ids)
    else:
        with writing(path), path.open("a"):
            pass  # it can be written, and keeps what it holds until the model has loaded
        file = File(hosts, path, ids, if_exists)
        with locked(file.folder):
            try:
                yield file
            except InputError:
                if file.is_empty:  # a refusal leaves nothing behind
                    file.discard()
                raise


def _line(name: Any, result: Sample) -> Sample:
    return {"id": name} | {field: result[field] for field in _RESULT_FIELDS if result.get(field) is not None}


def _is_result(line: Any) -> bool:
    return isinstance(line, dict) and _ALWAYS <= line.keys() <= {"id", *_RESULT_FIELDS}


def _come_from(lines: list[Sample], kept: list[Sample]) -> bool:
    """Whether an unfinished run wrote them. After a power cut, its directory may lack some of their samples."""
    by_index = {sample["index"]: sample for sample in kept}
    finished = {index: line for index, line in enumerate(lines) if not line.get("error")}
    alike = [line == _line(line["id"], by_index[index]) for index, line in finished.items() if index in by_index]
    return all(alike) and bool(alike or not finished)
