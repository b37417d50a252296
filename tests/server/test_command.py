"""The flags of `glmjax serve`. test_demo.py runs the command for real."""

from unittest import mock

import pytest

from glmjax.cli import app
from glmjax.errors import InputError
from glmjax.server.http.listener import listen
from glmjax.server.options import ServerOptions


@pytest.fixture
def server(monkeypatch):
    """Is called with the engine's options, the server's options and the socket."""
    for name in ("GLMJAX_API_KEY", "VLLM_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("glmjax.engine.setup.Setup", lambda options: options)
    with mock.patch("glmjax.server.lifecycle.Server") as server:
        yield server


def serve(*arguments):
    return app(["serve", "--port", "0", *arguments], standalone_mode=False)


def test_a_vllm_launch_line(server):
    serve(
        *("some/model", "-tp", "8", "--served-model-name", "glm", "--api-key", "k", "--trust-remote-code"),
        *("--tool-call-parser", "glm47", "--reasoning-parser", "glm45", "--enable-auto-tool-choice"),
        *("--max-body-bytes", "10", "--max-num-queued-seqs", "0"),
    )
    engine_options, options, _ = server.call_args.args
    assert (engine_options.model, engine_options.tensor_parallel_size) == ("some/model", 8)
    assert options == ServerOptions(
        served_model_name="glm", host="127.0.0.1", port=0, api_key="k", max_body_bytes=10, max_num_queued_seqs=0
    )


@pytest.mark.parametrize("arguments", [["a/b"], ["--model", "a/b"], ["--shape", "glm-5.3"]])
def test_the_model_is_served_under_its_own_name(server, arguments):
    serve(*arguments)
    assert server.call_args.args[1].served_model_name == arguments[-1]


@pytest.mark.parametrize("name", ["GLMJAX_API_KEY", "VLLM_API_KEY"])
def test_the_key_can_come_from_the_environment(server, monkeypatch, name):
    monkeypatch.setenv(name, "secret")
    serve()
    assert server.call_args.args[1].api_key == "secret"


def test_a_failed_engine_is_the_exit_status(server):
    server.return_value.run.return_value = False
    assert serve() == 1


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--tool-call-parser", "hermes"], "--tool-call-parser cannot be 'hermes'"),
        (["--reasoning-parser", "qwen3"], "--reasoning-parser cannot be 'qwen3'"),
        (["a", "--model", "b"], "not both"),
        (["--api-key", ""], "--api-key is empty"),
        (["--host", ""], "--host is empty"),
        (["--port", "70000"], "--port must be"),
        (["--max-body-bytes", "0"], "--max-body-bytes must be"),
        (["--max-num-queued-seqs", "-1"], "--max-num-queued-seqs must be"),
    ],
)
def test_refused_flags(server, arguments, cause):
    with pytest.raises(InputError, match=cause):
        serve(*arguments)


def test_a_busy_port_fails_before_the_model_is_looked_for():
    with listen("127.0.0.1", 0) as taken, pytest.raises(InputError, match=r"cannot listen on 127\.0\.0\.1:\d+"):
        serve("./no/such/model", "--port", str(taken.getsockname()[1]))
