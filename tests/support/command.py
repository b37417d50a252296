"""Runs the `glmjax` command in this process."""

import contextlib
import io
import logging
import sys
from typing import NamedTuple
from unittest import mock

from glmjax.cli import main


class Outcome(NamedTuple):
    code: int
    out: str
    err: str


def glmjax(*arguments):
    out, err, logger = io.StringIO(), io.StringIO(), logging.getLogger("glmjax")
    with (
        mock.patch.object(sys, "argv", ["glmjax", *map(str, arguments)]),
        mock.patch.multiple(logger, handlers=[], propagate=True),  # `main` replaces both
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            main()
        except SystemExit as stop:
            return Outcome(stop.code, out.getvalue(), err.getvalue())
    raise AssertionError("the command did not exit")


def refusal(*arguments):
    """The message of a command that must end as bad input does."""
    outcome = glmjax(*arguments)
    assert outcome.code == 2 and outcome.err.count("glmjax: error: ") == 1, outcome
    return outcome.err
