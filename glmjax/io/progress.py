"""Progress on stderr: a bar on a terminal, and otherwise a line now and then, which suits a log file."""

import contextlib
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import (
    BarColumn,
    DownloadColumn,
    MofNCompleteColumn,
    Progress,
    ProgressColumn,
    TimeRemainingColumn,
    TransferSpeedColumn,
)

_SECONDS_BETWEEN_LINES = 10

Advance = Callable[[int], None]


def byte_progress(description: str, total: int) -> contextlib.AbstractContextManager[Advance]:
    return _progress(description, total, DownloadColumn(), TransferSpeedColumn())


def item_progress(description: str, total: int) -> contextlib.AbstractContextManager[Advance]:
    return _progress(description, total, MofNCompleteColumn())


@contextlib.contextmanager
def _progress(description: str, total: int, *amounts: ProgressColumn) -> Iterator[Advance]:
    console = Console(stderr=True, markup=False, highlight=False)
    columns: tuple[str | ProgressColumn, ...] = (description, BarColumn(), *amounts, TimeRemainingColumn())
    with Progress(
        *columns, console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal
    ) as bar:
        task, last_line = bar.add_task(description, total=total), time.monotonic()

        def advance(amount: int) -> None:
            nonlocal last_line
            bar.advance(task, amount)
            if bar.disable and time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
                last_line = time.monotonic()
                console.print(f"{description}: {bar.tasks[0].percentage:.0f}%")

        yield advance
