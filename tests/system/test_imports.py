"""`lint-imports` holds the source's imports. Its patterns cannot name the tests."""

import re
from pathlib import Path


def test_no_test_imports_another():
    files = list(Path(__file__).parents[1].rglob("*.py"))
    pattern = re.compile(r"^\s*(from|import) tests\b.*\b(test_\w+|conftest)\b", re.MULTILINE)
    assert len(files) > 100 and [path for path in files if pattern.search(path.read_text())] == []
