"""How much a JSON text holds, counted without parsing it. The parser keeps all other threads waiting."""

from typing import NamedTuple

_BLOCK = 2**16  # other threads can run between two


class JsonSize(NamedTuple):
    values: int  # an empty array or object counts twice
    objects: int  # strings, keys, arrays and objects


def measure(text: str, limit: JsonSize) -> JsonSize:
    """Stops soon after either count has passed its `limit`."""
    values, containers, quotes, escape = 1, 0, 0, ""
    for start in range(0, len(text), _BLOCK):
        block = (escape + text[start : start + _BLOCK]).replace("\\\\", "").replace('\\"', "")
        escape = "\\" if block.endswith("\\") else ""
        parts = block.split('"')
        outside = "".join(parts[quotes % 2 :: 2])
        opened = outside.count("[") + outside.count("{")
        values, containers, quotes = values + opened + outside.count(","), containers + opened, quotes + len(parts) - 1
        if values > limit.values or containers + quotes // 2 > limit.objects:
            break
    return JsonSize(values, containers + quotes // 2)
