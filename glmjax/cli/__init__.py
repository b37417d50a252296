"""The `glmjax` command. Each subcommand imports what it needs when it runs, so that `--help` is instant."""

import contextlib
import errno
import importlib.metadata
import io
import logging
import os
import sys
from typing import Annotated

import typer

from glmjax.cli import bench, bench_serve, convert, doctor, evaluate, generate, plan, serve, tune
from glmjax.cli.spellings import Command
from glmjax.errors import InputError
from glmjax.io.terminal import PrintableStream, printable

app = typer.Typer(
    help="Run, serve and evaluate GLM-5.x in JAX.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command(cls=Command)(generate.generate)
app.command(cls=Command)(serve.serve)
app.command("eval", cls=Command)(evaluate.evaluate)
bench.app.command("serve", cls=Command)(bench_serve.bench_serve)
bench.app.command("compare")(bench_serve.bench_compare)
app.add_typer(bench.app, name="bench")
app.command(cls=Command)(plan.plan)
app.command(cls=Command)(convert.convert)
app.command(cls=Command)(doctor.doctor)
app.command(cls=Command)(tune.tune)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"glmjax {importlib.metadata.version('glmjax')}")
        raise typer.Exit


@app.callback()
def _root(
    _version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    pass


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # results are UTF-8 whatever the locale, as in files
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    notices = logging.getLogger("glmjax")
    handler = logging.StreamHandler(PrintableStream(sys.stderr))
    handler.setFormatter(logging.Formatter("glmjax: %(message)s"))
    notices.handlers, notices.propagate = [handler], False
    notices.setLevel(logging.INFO)
    try:
        with contextlib.redirect_stdout(PrintableStream(sys.stdout)):
            app(prog_name="glmjax")
    except (InputError, PermissionError) as error:
        print(printable(f"glmjax: error: {error}"), file=sys.stderr)
        sys.exit(2)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS):
            raise
        print(f"glmjax: error: {error.filename or 'the output'} cannot be written: {error.strerror}", file=sys.stderr)
        os._exit(2)  # an ordinary exit would try to write it again
