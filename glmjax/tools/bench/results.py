"""A serving benchmark's result file: its format, and writing and reading it."""

from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, Self

from glmjax.errors import InputError, located
from glmjax.io.textfiles import json_line, read_json_object, replace_text
from glmjax.io.validation import Must, Text, checked, is_number

FORMAT = 2
_KIND = "glmjax bench serve"
_FORMAT_1_WORKLOAD = {"dataset_name": "random", "prefix_len": 0, "num_turns": 1, "assumed_acceptance_length": None}
LOAD = ("dataset_name", "prefix_len", "num_turns", "input_len", "output_len")  # what comparable runs have in common
_Figure = Annotated[Any, Must("a number", lambda value: value is None or is_number(value))]


@dataclass(kw_only=True)
class Results:
    model: Text
    device: Text  # or the server's address
    versions: dict[str, Any]
    options: dict[str, Any]
    workload: dict[str, Any]
    started: str = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))
    runs: list[dict[str, _Figure]] = field(default_factory=list)

    @property
    def title(self) -> str:
        turns = "a prefix of {prefix_len}, then {num_turns} turns of " * self.has_turns
        return f"{self.model}; {self.device}; " + (turns + "{input_len} in, {output_len} out").format_map(self.workload)

    @property
    def has_turns(self) -> bool:
        return bool(self.workload["num_turns"] != 1)

    @property
    def concurrency(self) -> list[int]:
        return list(dict.fromkeys(run["concurrency"] for run in self.runs))

    def values(self, concurrency: int, figure: str) -> list[float]:
        """One for each repeat that has the figure."""
        return [run[figure] for run in self.runs if run["concurrency"] == concurrency and run.get(figure) is not None]

    def save(self, path: Path) -> None:
        replace_text(path, json_line({"kind": _KIND, "format": FORMAT, **asdict(self)}, indent=2))

    @classmethod
    def read(cls, path: Path) -> Self:
        content = read_json_object(path)
        if content.get("kind") != _KIND:
            raise InputError(f"{path} is not a result of `{_KIND}`")
        if content.get("format") not in range(1, FORMAT + 1):
            raise InputError(f"{path} has format {content.get('format')}, and this glmjax reads formats 1 to {FORMAT}")
        with located(f"{path} is damaged"):
            results = checked(cls, content)
            if content["format"] == 1:
                results.workload = _FORMAT_1_WORKLOAD | results.workload
            has_runs = results.runs and all("concurrency" in run for run in results.runs)
            if not (has_runs and set(LOAD) <= results.workload.keys()):
                raise InputError("it lacks its runs, their concurrency or the workload's lengths")
        return results
