"""Stop signals, heard at once. Python's own handlers wait for the main thread, which may be inside a long step."""

import os
import signal
import threading
from collections.abc import Callable

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


def on_stop_signal(drain: Callable[[], None]) -> None:
    """The first calls `drain` in a thread of its own, and the second ends the process. For the main thread to call."""
    heard, told = os.pipe()

    def next_signal() -> int:
        while (number := os.read(heard, 1)[0]) not in _STOP_SIGNALS:
            pass
        return number

    def listen() -> None:
        next_signal()
        drain()
        os._exit(128 + next_signal())

    os.set_blocking(told, False)
    signal.set_wakeup_fd(told)
    for number in _STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
    threading.Thread(target=listen, name="signals", daemon=True).start()
