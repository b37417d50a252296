"""No command lets text from a file or a model act on the terminal."""

import contextlib
import io
import json
import logging
from unittest import mock

import pytest

from glmjax.errors import InputError
from glmjax.io import terminal
from tests.support.command import glmjax

HOSTILE = "a\x1b]0;title\x07\x9b2J\rb\tc\r\n"
SHOWN = "a\\u001b]0;title\\u0007\\u009b2J\\u000db\tc\r\n"


def test_results_warnings_and_errors_show_escapes_as_text():
    def command(**_):
        print(HOSTILE, json.dumps(HOSTILE, ensure_ascii=False))
        logging.getLogger("glmjax.io.records").warning("%s", HOSTILE)
        raise InputError(HOSTILE)

    with mock.patch("glmjax.cli.app", command):
        _, out, err = glmjax()
    assert out.startswith(SHOWN) and "\x9b" not in out and json.loads(out.removeprefix(SHOWN)) == HOSTILE
    assert err == f"glmjax: {SHOWN}\nglmjax: error: {SHOWN}\n"


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_reply_is_changed_for_a_terminal_alone(is_terminal):
    out = io.StringIO()
    out.isatty = lambda: is_terminal
    with contextlib.redirect_stdout(terminal.PrintableStream(out)):
        print(HOSTILE, end="", file=terminal.for_replies())
    assert out.getvalue() == (SHOWN if is_terminal else HOSTILE)
