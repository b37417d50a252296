"""The one reader of users' YAML files, in which letter case means nothing."""

from pathlib import Path
from typing import Any

import yaml

from glmjax.errors import InputError
from glmjax.io.textfiles import read_saved_text


class _Loader(yaml.SafeLoader):
    def construct_scalar(self, node: Any) -> str:
        return str(super().construct_scalar(node)).lower()

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """Refuses a key that stands twice. PyYAML would keep the last."""
        mapping, seen = super().compose_mapping_node(anchor), set()
        for key in (key for key, _ in mapping.value if isinstance(key, yaml.ScalarNode)):
            if (name := key.value.lower()) in seen:
                raise yaml.MarkedYAMLError(problem=f"the key {name} stands twice", problem_mark=key.start_mark)
            seen.add(name)
        return mapping


def read_yaml(path: Path) -> Any:
    text = read_saved_text(path).replace("\N{NO-BREAK SPACE}", " ")  # as copied from a web page
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{line}: this is not valid YAML: {error.problem}") from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
