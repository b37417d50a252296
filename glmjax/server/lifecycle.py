"""The server's life: answer 503 while the model loads, serve, drain."""

import faulthandler
import gc
import logging
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable

from glmjax.engine.setup import Setup
from glmjax.server.app import build_app
from glmjax.server.driver import Driver
from glmjax.server.http.connections import Connections, HttpServer
from glmjax.server.http.cors import with_cors
from glmjax.server.http.listener import url_of
from glmjax.server.http.request_log import RequestLog
from glmjax.server.metrics import Metrics
from glmjax.server.options import ServerOptions
from glmjax.server.routes import Routes
from glmjax.server.throughput import log_throughput

_log = logging.getLogger(__name__)
_SECONDS_TO_FLUSH = 30  # for slow clients to read finished replies
_SECONDS_TO_EXIT = 10  # after that, once the engine has failed
_SECONDS_A_TURN = 0.0005  # a step gives up the GIL many times, and each time waits this long for a busy worker thread
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_SECONDS_OF_ECHO = 0.5  # a launcher such as `timeout` signals both the process and its group


class Server:
    """The engine stays in the calling thread, where a failed load raises as usual. HTTP has a thread of its own."""

    def __init__(self, setup: Setup, options: ServerOptions, listener: socket.socket) -> None:
        self._setup, self._options, self._listener = setup, options, listener
        self._driver = Driver(Metrics(options.served_model_name), setup.sizes.concurrency + options.max_num_queued_seqs)
        connections = Connections()
        app = build_app(Routes(setup, self._driver, options, connections), options.api_key)
        self._http = HttpServer(RequestLog(with_cors(app, options.allowed_origins)), connections)
        self._http_failed, self._ended = False, threading.Event()

    def run(self) -> bool:
        """Returns True once drained, and False as soon as the open requests have been told of a failure."""
        owns_process = threading.current_thread() is threading.main_thread()
        http_thread = threading.Thread(target=self._serve_http, name="http", daemon=True)
        http_thread.start()
        try:
            engine = self._setup.start()
            engine.runner.warm_up()
            if owns_process:
                _on_stop_signal(self.drain)
                sys.setswitchinterval(_SECONDS_A_TURN)
                gc.collect()
                gc.freeze()  # a large request sets off full collections, which stop all threads
            self._driver.open(engine)
            if not self._options.disable_log_stats:
                threading.Thread(target=log_throughput, args=(engine, self._ended), name="stats", daemon=True).start()
            access = "with an API key" if self._options.api_key else "without an API key"
            _log.info("serving %s at %s, %s", self._options.served_model_name, url_of(self._listener), access)
            drained = self._driver.run() and not self._http_failed
            if owns_process and not drained:  # an ordinary exit waits for the device, which may never answer
                faulthandler.dump_traceback_later(_SECONDS_TO_FLUSH + _SECONDS_TO_EXIT, exit=True)
            return drained
        finally:
            self._ended.set()
            self._http.should_exit = True
            http_thread.join(_SECONDS_TO_FLUSH)
            gc.unfreeze()  # or JAX reports its objects as leaked at exit

    def drain(self) -> None:
        self._driver.drain()

    def _serve_http(self) -> None:
        try:
            self._http.run([self._listener])
        finally:
            if not self._http.should_exit:
                self._http_failed = True
                self.drain()


def _on_stop_signal(drain: Callable[[], None]) -> None:
    """The first calls `drain` in a thread of its own, and the second ends the process. For the main thread to call.

    Python's own handlers would wait for the main thread, which may be inside a long step.
    """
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
