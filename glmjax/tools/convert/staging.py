"""The folder that a conversion writes to, which loads only once it is whole."""

import contextlib
import fcntl
import logging
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from glmjax.checkpoint.converted import MANIFEST, UNFINISHED, WEIGHTS
from glmjax.checkpoint.locate import SMALL_FILES
from glmjax.errors import InputError
from glmjax.io.textfiles import writing

_log = logging.getLogger(__name__)


def check_output(output: Path) -> None:
    with writing(output):
        present = {path.name for path in output.iterdir()} - {"lost+found"} if output.is_dir() else set()
        if output.is_file() or (present and UNFINISHED not in present):
            raise InputError(f"{output} already exists: give --output a new or empty folder")


@contextlib.contextmanager
def unfinished(output: Path) -> Iterator[TextIO]:
    """Marks and locks the folder. On success the mark, which the caller has written to, becomes the manifest."""
    existed = output.exists()
    output.mkdir(parents=True, exist_ok=True)
    check_output(output)
    with (output / UNFINISHED).open("a") as mark:
        try:
            fcntl.flock(mark, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise InputError(f"another conversion is writing to {output}") from error
        except OSError:
            _log.warning("%s cannot be locked, so run only one conversion to it", output)
        try:
            _clear(output)  # of what a killed conversion left
            mark.truncate(0)
            yield mark
            mark.flush()
            for path in [*output.glob("*"), *output.glob(f"{WEIGHTS}/*")]:  # TensorStore has synced the rest
                if path.is_file():
                    with path.open("rb") as file:
                        os.fsync(file)
            (output / UNFINISHED).rename(output / MANIFEST)
        except BaseException:
            _clear(output)
            (output / UNFINISHED).unlink()
            if not existed:
                with contextlib.suppress(OSError):
                    output.rmdir()
            raise


def _clear(output: Path) -> None:
    for folder in [*output.glob(WEIGHTS), *output.glob(f"{WEIGHTS}.orbax-checkpoint-tmp*")]:
        shutil.rmtree(folder)
    for name in SMALL_FILES:
        (output / name).unlink(missing_ok=True)
