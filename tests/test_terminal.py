"""No command lets text from a file or a model act on the terminal."""

import json
import logging
from unittest import mock

from glmjax.errors import InputError
from tests.command import glmjax

HOSTILE = "a\x1b]0;title\x07\x9b2J\rb\tc\r\n"
SHOWN = "a\\u001b]0;title\\u0007\\u009b2J\\u000db\tc\r\n"


def test_results_warnings_and_errors_show_escapes_as_text():
    def command(**_):
        print(HOSTILE, json.dumps(HOSTILE, ensure_ascii=False))
        logging.getLogger("glmjax.records").warning("%s", HOSTILE)
        raise InputError(HOSTILE)

    with mock.patch("glmjax.cli.app", command):
        _, out, err = glmjax()
    assert out.startswith(SHOWN) and "\x9b" not in out and json.loads(out.removeprefix(SHOWN)) == HOSTILE
    assert err == f"glmjax: {SHOWN}\nglmjax: error: {SHOWN}\n"
