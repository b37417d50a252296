import os
from pathlib import Path

import pytest

from glmjax.evaluate.responders import server as server_responder
from tests.support.mock_server import MockServer


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(server_responder, "_RETRY_SECONDS", (0, 0, 0))
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    with MockServer() as mock:
        yield mock


@pytest.fixture
def gsm8k_file():
    path = Path(os.environ.get("GLMJAX_TEST_DATA", "")) / "data" / "gsm8k" / "test.jsonl"
    if not ("GLMJAX_TEST_DATA" in os.environ and path.exists()):
        pytest.skip("needs GSM8K's test set at $GLMJAX_TEST_DATA/data/gsm8k/test.jsonl")
    return path
