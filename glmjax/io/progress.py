"""Progress on stderr: a bar on a terminal, and otherwise a line now and then, which suits a log file."""

import contextlib
import time
from collections.abc import Callable, Iterator

from rich import progress
from rich.console import Console

_SECONDS_BETWEEN_LINES = 10

Advance = Callable[[int], None]


def byte_progress(description: str, total: int) -> contextlib.AbstractContextManager[Advance]:
    return _progress(description, total, progress.DownloadColumn(), progress.TransferSpeedColumn())


def item_progress(description: str, total: int) -> contextlib.AbstractContextManager[Advance]:
    return _progress(description, total, progress.MofNCompleteColumn())


@contextlib.contextmanager
def _progress(description: str, total: int, *amounts: progress.ProgressColumn) -> Iterator[Advance]:
    console = Console(stderr=True, markup=False, highlight=False)
    columns = progress.BarColumn(), *amounts, progress.TimeRemainingColumn()
    with progress.Progress(
        description, *columns, console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal
    ) as bar:
        task, last_line = bar.add_task(description, total=total), time.monotonic()

        def advance(amount: int) -> None:
            nonlocal last_line
            bar.advance(task, amount)
            if bar.disable and time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
                last_line = time.monotonic()
                console.print(f"{description}: {bar.tasks[0].percentage:.0f}%")

        yield advance
