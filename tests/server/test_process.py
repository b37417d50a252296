"""What only a whole process shows: signals, its exit status, and its limit on open files."""

import contextlib
import signal
import sys
from pathlib import Path

import pytest

from tests.support.processes import served
from tests.support.servers import PATIENCE, TEXT, Client, raw_request, wait_until

pytestmark = pytest.mark.ci


@contextlib.contextmanager
def scripted_process(step):
    command = [sys.executable, "-m", "tests.support.scripted_process", step, "serve"]
    with served(command, cwd=Path(__file__).parents[2]) as process, Client(process.url) as client:
        yield process, client


def test_sigterm_shows_during_a_step_and_a_second_one_ends_the_process():
    with scripted_process("hang") as (process, client), client.connect(raw_request(TEXT, {"prompt": "a"})):
        wait_until(lambda: "in a step" in process.log.read_text())
        process.send_signal(signal.SIGTERM)
        wait_until(lambda: client.get("/health").status_code == 503)
        wait_until(lambda: process.send_signal(signal.SIGTERM) or process.poll() is not None)
        assert process.returncode == 128 + signal.SIGTERM


def test_health_outlasts_more_connections_than_files_and_a_failed_engine_exits_with_1():
    with scripted_process("fail") as (process, client), contextlib.ExitStack() as silent:
        for _ in range(600):
            silent.enter_context(client.connect())
        assert client.get("/health").status_code == 200
        assert client.post(TEXT, json={"prompt": "a"}).status_code == 500
        assert process.wait(PATIENCE) == 1
        log = process.log.read_text()
    assert "allows 192 connections" in log and "the device is lost" in log
