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
