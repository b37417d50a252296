"""`glmjax serve` with a scripted engine, and at most 256 open files. The first argument says what a step does."""

import resource
import signal
import sys
import threading

from glmjax.cli import main
from glmjax.engine import setup
from tests.support.servers import PATIENCE, ScriptedEngine


def hang():
    """Like a wait for the device, it lets no Python signal handler run."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGINT])
    print("in a step", file=sys.stderr, flush=True)
    threading.Event().wait(PATIENCE)


def fail():
    raise RuntimeError("the device is lost")


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 256))
    engine = ScriptedEngine()
    engine.step = {"hang": hang, "fail": fail}[sys.argv.pop(1)]
    setup.Setup = lambda _: engine
    main()
