"""What oversized requests cost other callers. It starts a demo server on loopback, under a cap on memory and time."""

import argparse
import contextlib
import http.client
import itertools
import json
import os
import re
import resource
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.report import markdown_table

_CHAT, _TEXT = "/v1/chat/completions", "/v1/completions"
_CAPS = ("timeout", "600", "prlimit", f"--as={8 * 2**30}", "--nofile=1024")
_LONG_REPLY = {"prompt": "a", "max_tokens": 1000, "ignore_eos": True}


class Server:
    def __init__(self, process: subprocess.Popen[str]) -> None:
        assert process.stderr
        found = next(filter(None, (re.search(r"at http://127\.0\.0\.1:(\d+)", line) for line in process.stderr)))
        threading.Thread(target=sys.stderr.writelines, args=[process.stderr], daemon=True).start()
        self.port = int(found[1])
        self.pid = int(Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text())

    @contextlib.contextmanager
    def sending(self, path: str, body: bytes | None = None) -> Iterator[http.client.HTTPConnection]:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request("POST" if body else "GET", path, body)
            yield connection

    def ask(self, path: str, body: bytes | None = None) -> int:
        with self.sending(path, body) as connection, connection.getresponse() as response:
            response.read()
            return response.status

    def peak_mebibytes(self) -> int:
        return int(Path(f"/proc/{self.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) >> 10


class Bystanders:
    """A stream that is always running, and a caller of `/health`."""

    def __init__(self, server: Server) -> None:
        self._server, self._chunks, self._health = server, [time.monotonic()], [0.0]
        for watch in (self._stream, self._poll):
            threading.Thread(target=watch, daemon=True).start()

    def longest_waits(self) -> tuple[float, float]:
        """Since the last call: between two chunks, and for `/health`."""
        time.sleep(0.5)
        assert self._server.ask("/health") == 200
        chunks, health = [*self._chunks, time.monotonic()], self._health
        self._chunks, self._health = chunks[-1:], []
        return max(after - before for before, after in itertools.pairwise(chunks)), max(health, default=float("inf"))

    def _stream(self) -> None:
        with contextlib.suppress(OSError, http.client.HTTPException):
            while True:
                with self._server.sending(_TEXT, _json(**_LONG_REPLY, stream=True)) as connection:
                    for _ in (response := connection.getresponse()):
                        self._chunks += [time.monotonic()] * (response.status == 200)

    def _poll(self) -> None:
        with contextlib.suppress(OSError):
            while (started := time.monotonic()) and self._server.ask("/health") == 200:
                self._health.append(time.monotonic() - started)
                time.sleep(0.02)


def _json(**fields: object) -> bytes:
    return json.dumps(fields).encode()


def cases(server: Server) -> Iterator[tuple[str, Callable[[], int]]]:
    """Each name comes with the request to time. What surrounds that request lasts until the next is asked for."""

    def post(path: str, **fields: object) -> Callable[[], int]:
        body = _json(**fields)
        return lambda: server.ask(path, body)

    user, words, short = {"role": "user", "content": "a"}, "apple=123 " * 100_000, post(_TEXT, prompt="a", max_tokens=1)
    yield "A short request", short
    yield "400,000 `stop_token_ids`", post(_TEXT, prompt="a", n=128, stop_token_ids=[1] * 400_000)
    yield "500,000 messages", post(_CHAT, messages=[user] * 500_000)
    yield "50,000 tools", post(_CHAT, messages=[user], tools=[{"name": "add"}] * 50_000)
    yield "7 million empty arrays", post(_CHAT, messages=[[]] * 7_000_000)
    yield "490,000 empty arrays, which are parsed", post(_CHAT, messages=[[]] * 490_000)
    yield "A prompt of 2 million ids", post(_TEXT, prompt=[300] * 2_000_000)
    yield "A prompt of 30 MB", post(_TEXT, prompt=words * 30)
    yield "`/tokenize`, 8 MB", post("/tokenize", prompt=words * 8)
    yield "`/tokenize`, 1 MB", post("/tokenize", prompt=words)
    yield "`/detokenize`, 2 million ids", post("/detokenize", tokens=[300] * 2_000_000)
    yield "4,096 sequences", post(_TEXT, **_LONG_REPLY | {"prompt": ["a"] * 32, "n": 128})
    with server.sending(_TEXT, _json(**_LONG_REPLY | {"prompt": ["a"] * 8, "n": 128})):
        time.sleep(1)
        yield "A short request behind 1,024 long sequences", short
    with contextlib.ExitStack() as silent:
        for _ in range(1100):
            silent.enter_context(socket.create_connection(("127.0.0.1", server.port)))
        yield "A short request beside 1,100 silent connections", short
    large = _json(prompt=words).ljust(2**20 + 1)

    def after_hang_ups() -> int:
        for _ in range(40):
            with server.sending("/tokenize", large):
                time.sleep(0.02)
        return server.ask("/tokenize", large)

    yield "`/tokenize`, 1 MB, behind 40 such that hang up", after_hang_ups


def main() -> None:
    argparse.ArgumentParser("python -m benchmarks.stalls", description=__doc__).parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    command, rows = [*_CAPS, sys.executable, "-m", "glmjax", "serve", "--port", "0"], []
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            server = Server(process)
            bystanders = Bystanders(server)
            for name, request in cases(server):
                bystanders.longest_waits()  # making the body has held them up in this process
                started = time.monotonic()
                status = request()
                seconds = time.monotonic() - started, *bystanders.longest_waits()
                rows.append([name, str(status), *(f"{each:.2f}" for each in seconds), str(server.peak_mebibytes())])
            with server.sending(_TEXT, _json(**_LONG_REPLY, stream=True)) as connection, connection.getresponse():
                started = time.monotonic()
                os.kill(server.pid, signal.SIGTERM)
                while (status := server.ask("/health")) == 200:
                    pass
                rows.append(["`/health` after SIGTERM", str(status), f"{time.monotonic() - started:.2f}", "", "", ""])
            assert process.wait() == 0
        finally:
            process.terminate()
    print(markdown_table(("Request", "Status", "Answered, s", "Stream's gap, s", "`/health`, s", "Peak MiB"), rows))


if __name__ == "__main__":
    main()
