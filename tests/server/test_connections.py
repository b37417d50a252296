"""Clients that send nothing, send slowly, do not read, or come in crowds."""

import contextlib
import http.client
import json
import socket

import pytest

from tests.support.servers import PATIENCE, TEXT, ScriptedEngine, raw_request, serving, wait_until

HEALTH = b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n"
REQUEST = raw_request(TEXT, {"prompt": "a"})


def answer(connection):
    with http.client.HTTPResponse(connection) as response:
        response.begin()
        body = response.read()
    return response.status, json.loads(body or "{}").get("error", {}).get("message")


def is_closed(connection):
    with contextlib.suppress(ConnectionResetError):
        return connection.recv(1) == b""
    return True


@pytest.fixture
def impatient(client, monkeypatch):
    monkeypatch.setattr("glmjax.server.http.connections._SECONDS_TO_SEND", 0.3)
    return client


def test_a_silent_connection_is_dropped_and_a_waiting_request_is_not(impatient, engine):
    engine.stall_at = 0
    with impatient.connect(REQUEST) as waiting:
        wait_until(lambda: engine.busy)
        with impatient.connect() as silent:
            assert is_closed(silent)
        engine.stall_at = None
        assert answer(waiting) == (200, None)


@pytest.mark.parametrize("sent", [REQUEST[:10], REQUEST[:-1]], ids=["head", "body"])
@pytest.mark.parametrize("earlier", [b"", HEALTH], ids=["first", "second"])
def test_a_request_that_stops_halfway_gets_a_408(impatient, earlier, sent):
    with impatient.connect(earlier) as connection:
        assert not earlier or answer(connection) == (200, None)
        connection.sendall(sent)
        assert answer(connection) == (408, "the request came too slowly; the limit is 65536 bytes in 0.3 s")
        assert is_closed(connection)


def test_a_trickle_does_not_keep_a_connection(impatient):
    with impatient.connect(b"GET /") as connection, pytest.raises(ConnectionError):
        wait_until(lambda: not connection.send(b"a"))


def test_a_client_that_does_not_read_is_dropped(monkeypatch):
    engine = ScriptedEngine()
    engine.prompter.tokenizer.spell = lambda _: "a" * 2**24
    with serving(engine) as client, client.connect() as connection:
        client.close()
        state = client.server._http.server_state
        wait_until(lambda: len(state.connections) == 1)
        monkeypatch.setattr("glmjax.server.http.connections._SECONDS_IDLE", 0.1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
        connection.sendall(raw_request("/detokenize", {"tokens": [1]}))
        wait_until(lambda: not state.connections)
        with pytest.raises((http.client.IncompleteRead, ConnectionError)):
            answer(connection)


def test_a_body_in_too_many_chunks(client, monkeypatch):
    monkeypatch.setattr("glmjax.server.http.connections.MAX_BODY_CHUNKS", 3)
    head = f"POST {TEXT} HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\n".encode()
    start = head + b'e\r\n{"prompt":"a"}\r\n' + b"1\r\n \r\n" * 2
    with client.connect() as connection:
        for _ in range(2):
            connection.sendall(start + b"0\r\n\r\n")
            assert answer(connection) == (200, None)
        connection.sendall(start + b"1\r\n \r\n")
        assert answer(connection) == (400, "the request body has too many chunks; the limit is 3")


def test_a_crowd_pushes_out_the_quietest_and_leaves_room_for_health(monkeypatch):
    monkeypatch.setattr("glmjax.server.http.connections.MAX_CONNECTIONS", 8)
    engine = ScriptedEngine()
    engine.stall_at = 0
    with serving(engine) as client, contextlib.ExitStack() as stack:
        waiting = [stack.enter_context(client.connect(REQUEST)) for _ in range(7)]
        wait_until(lambda: len(engine.writers) == 7)
        silent = [stack.enter_context(client.connect()) for _ in range(20)]
        assert all(map(is_closed, silent[:-1]))
        last = stack.enter_context(client.connect(REQUEST))
        assert answer(last) == (429, "7 requests are open, which is the limit; try again later")
        assert answer(stack.enter_context(client.connect(HEALTH))) == (200, None)
        engine.stall_at = None
        assert [answer(each) for each in waiting] == [(200, None)] * 7


def test_a_request_that_is_still_arriving_is_answered_when_the_server_ends():
    with serving(ScriptedEngine()) as client, client.connect(REQUEST[:-1]) as connection:
        assert client.get("/health").status_code == 200
        wait_until(lambda: client.server._http.server_state.tasks)
        client.server.drain()
        assert answer(connection) == (503, "the server is shutting down")
        assert client.outcome.result(PATIENCE) is True
