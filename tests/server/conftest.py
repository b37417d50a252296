import logging

import pytest

from tests.support.servers import ScriptedEngine, serving


@pytest.fixture(scope="session")
def scripted():
    engine = ScriptedEngine()
    with serving(engine, max_body_bytes=100_000, max_num_queued_seqs=2) as client:
        yield engine, client


@pytest.fixture
def engine(scripted):
    yield scripted[0]
    scripted[0].reset()


@pytest.fixture
def client(scripted, engine):
    return scripted[1]


@pytest.fixture
def log(caplog, monkeypatch):
    """What glmjax logs, whatever an earlier command has made of its logger."""
    monkeypatch.setattr(logging.getLogger("glmjax"), "handlers", [caplog.handler])
    monkeypatch.setattr(logging.getLogger("glmjax"), "propagate", False)
    with caplog.at_level("INFO", "glmjax"):
        yield caplog
