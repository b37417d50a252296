"""Stop signals, heard at once. Python's own handlers wait for the main thread, which may be inside a long step."""

import os
import signal
import threading
import time
from collections.abc import Callable

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_SECONDS_OF_ECHO = 0.5  # a launcher such as `timeout` signals both the process and its group


def on_stop_signal(drain: Callable[[], None]) -> None:
    """The first calls `drain` in a thread of its own, and the second ends the process. For the main thread to call."""
    heard, told = os.pipe()

    def next_signal() -> int:
        while (number := os.read(heard, 1)[0]) not in _STOP_SIGNALS:
            pass
        return number

    def listen() -> None:
        next_signal()
        first = time.monotonic()
        drain()
        while True:
            number = next_signal()
            if time.monotonic() - first > _SECONDS_OF_ECHO:
                os._exit(128 + number)

    os.set_blocking(told, False)
    signal.set_wakeup_fd(told)
    for number in _STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
    threading.Thread(target=listen, name="signals", daemon=True).start()
