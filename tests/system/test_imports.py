"""Imports point one way."""

import ast
from pathlib import Path

ROOT = Path(__file__).parents[2]
# A part may import from its own level and from those after it.
LEVELS = [
    ["__init__", "__main__", "cli"],
    ["server", "evaluate", "bench", "doctor", "tune", "llm", "prompt_files", "client"],
    ["engine"],
    ["generation", "checkpoint"],
    ["sampling", "sharding", "platform", "compiling", "command_buffers", "chat"],
    ["model"],
    ["hosts", "params", "records", "runs", "progress", "textfiles", "yamlfiles"],
    ["installation", "plugins", "probing", "validation"],
    ["errors", "terminal"],
    ["pallas_kernels"],
]
LEVEL_OF = {part: level for level, parts in enumerate(LEVELS) for part in parts}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def level_of(parts):
    return LEVEL_OF[parts[1] if parts[0] == "glmjax" else parts[0]]


def test_imports_point_down_and_never_at_a_test_oracle():
    sources = [*ROOT.glob("glmjax/**/*.py"), *ROOT.glob("pallas_kernels/**/*.py")]
    assert len(sources) > 50
    for path in sources:
        own_level = level_of(path.relative_to(ROOT).with_suffix("").parts)
        for imported in imports_of(path):
            assert imported[0] not in ("torch", "transformers", "tests", "scripts"), path
            if imported[0] in ("glmjax", "pallas_kernels"):
                assert level_of(imported) >= own_level, f"{path} imports {'.'.join(imported)}"


def test_the_scheduler_knows_no_arrays():
    for name in ("scheduler.py", "pages.py"):
        assert not {imported[0] for imported in imports_of(ROOT / "glmjax/engine" / name)} & {"jax", "numpy"}
