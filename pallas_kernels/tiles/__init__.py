"""Tile sizes as data: one YAML table for each architecture.

A table lists rules for each operation. The first that fits a launch's shape gives its tiles: the shape must be within
the rule's `up_to` bounds, and have the sizes in its `at`.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

FORMAT_VERSION = 1
_AMD_OPTIONS, _NVIDIA_OPTIONS = ("waves_per_eu", "matrix_instr_nonkdim"), ("maxnreg",)
COMPILER_OPTIONS = ("num_warps", "num_stages", *_AMD_OPTIONS, *_NVIDIA_OPTIONS)
_POWERS_OF_TWO = ("block_m", "block_n", "block_k", "block_h", "block_v", "key_rows", "scan", "num_warps")

_GROWING = ("tokens", "programs")  # with the step

# What a rule's `up_to` and `at` may name, for each operation.
SHAPES = {
    "rms_norm": ("tokens", "width"),
    "linear": ("tokens", "outputs", "inputs", "block_scales", "weight_bits"),
    "norm_linear": ("outputs", "inputs", "weight_bits"),
    "swiglu": ("tokens", "outputs", "weight_bits"),
    "route": ("tokens",),
    "group_by_expert": ("tokens", "weight_bits"),
    "expert_swiglu": ("tokens", "weight_bits"),
    "expert_down": ("tokens", "weight_bits"),
    "down_and_sum": ("inputs", "weight_bits"),
    "weighted_sum": ("tokens",),
    "prepare_index": ("tokens",),
    "mqa_logits": ("tokens", "per_sequence"),
    "top_k": ("tokens", "k"),
    "prepare_mla": ("tokens",),
    "sparse_mla": ("tokens", "heads", "item_bytes"),
    "merge_splits": ("tokens",),
    "expand_values": ("tokens",),
    "dense_prompts": ("tokens", "heads"),
    "expand_keys": ("tokens",),
    "dense_mla": ("tokens", "heads"),
    "hyper_post": ("tokens",),
    "hyper_pre": ("tokens",),
    "kda_decode": ("programs",),
    "kda_keep": (),
    "kda_factor": (),
    "kda_scan": ("tokens", "heads"),
    "kda_chain": (),
    "gated_norm": ("tokens", "width"),
    "codec": (),
    "fuse_shared_expert": ("weight_bits",),
    "ptpc_input": ("heads",),
    "ptpc_output": ("heads",),
}
# Sizes that a rule may leave out, besides the compiler's options.
_OPTIONAL = {
    "linear": ("block_k", "halves"),
    "swiglu": ("block_k",),
    "expert_swiglu": ("block_k",),
    "expert_down": ("block_k",),
    "top_k": ("splits",),
    "sparse_mla": ("block_k",),
}

Tiles = Mapping[str, int]


@dataclass(frozen=True)
class Rule:
    operation: str
    up_to: tuple[tuple[str, int], ...]
    tiles: tuple[tuple[str, int], ...]
    at: tuple[tuple[str, int], ...] = ()

    @classmethod
    def for_shape(cls, operation: str, shape: Mapping[str, int], tiles: Tiles) -> "Rule":
        """For a launch of these sizes, in a step no larger than this."""
        sizes = [(name, int(shape[name])) for name in SHAPES[operation]]
        up_to = tuple(size for size in sizes if size[0] in _GROWING)
        return cls(operation, up_to, tuple(tiles.items()), tuple(size for size in sizes if size not in up_to))

    def fits(self, shape: Mapping[str, int]) -> bool:
        return all(shape[name] <= most for name, most in self.up_to) and all(shape[name] == n for name, n in self.at)


@dataclass(frozen=True)
class TileTable:
    rules: tuple[Rule, ...]
    source: str = ""

    @classmethod
    def parse(cls, table: Any, source: str) -> "TileTable":
        """From what its YAML holds. Raises ValueError, naming the source and the mistake."""
        table = _mapping(table, source, ("format_version", "operations"))
        if table.get("format_version") != FORMAT_VERSION:
            raise ValueError(f"{source} has format_version {table.get('format_version')}, not {FORMAT_VERSION}")
        operations = _mapping(table.get("operations"), f"{source}: operations", tuple(SHAPES))
        if unlisted := [operation for operation, rules in operations.items() if not isinstance(rules, list)]:
            raise ValueError(f"{source}: {unlisted[0]} must be a list of rules")
        return cls(tuple(_rule(name, rule, source) for name, rules in operations.items() for rule in rules), source)

    def text(self) -> str:
        operations: dict[str, list[Any]] = {}
        for rule in self.rules:
            bounds = {name: dict(sizes) for name, sizes in (("at", rule.at), ("up_to", rule.up_to)) if sizes}
            operations.setdefault(rule.operation, []).append(bounds | dict(rule.tiles))
        table = {"format_version": FORMAT_VERSION, "operations": operations}
        return yaml.safe_dump(table, default_flow_style=None, sort_keys=False)

    def under(self, other: "TileTable") -> "TileTable":
        """With `other`'s rules in front. They must give the sizes that this table's rules do."""
        used = {name for rule in self.rules for name, _ in rule.tiles}
        # Triton would ignore the other vendor's options.
        foreign = _NVIDIA_OPTIONS if used & {*_AMD_OPTIONS} else _AMD_OPTIONS if used & {*_NVIDIA_OPTIONS} else ()
        for rule in other.rules:
            known = [dict(own.tiles) for own in self.rules if own.operation == rule.operation]
            if known:
                where = f"{other.source}: a rule of {rule.operation}"
                optional = [
                    name for name in COMPILER_OPTIONS + _OPTIONAL.get(rule.operation, ()) if name not in foreign
                ]
                given = _mapping(dict(rule.tiles), where, tuple({**known[-1], **dict.fromkeys(optional)}))
                if missing := [name for name in known[-1] if name not in given and all(name in each for each in known)]:
                    raise ValueError(f"{where} lacks {', '.join(missing)}")
        return TileTable(other.rules + self.rules, f"{other.source}, then {self.source}")

    def choose(self, operation: str, shape: Mapping[str, int]) -> Tiles:
        assert shape.keys() == set(SHAPES[operation])
        for rule in self.rules:
            if rule.operation == operation and rule.fits(shape):
                return dict(rule.tiles)
        raise LookupError(f"no tile rule covers {operation} at {dict(shape)}")


@functools.cache
def bundled_tables() -> dict[str, TileTable]:
    paths = sorted(Path(__file__).parent.glob("*.yaml"))
    return {path.stem: TileTable.parse(yaml.safe_load(path.read_bytes()), path.name) for path in paths}


def _rule(operation: str, rule: Any, source: str) -> Rule:
    where = f"{source}: a rule of {operation}"
    tiles = dict(_mapping(rule, where))
    bounds, at = (_mapping(tiles.pop(key, {}), f"{where}: {key}", SHAPES[operation]) for key in ("up_to", "at"))
    for name, value in (*bounds.items(), *at.items(), *tiles.items()):
        if type(value) is not int or value < (0 if name in (*SHAPES[operation], "waves_per_eu", "to_tokens") else 1):
            raise ValueError(f"{where} has {name}: {value!r}, which is not a positive integer")
        if name in _POWERS_OF_TWO and value & (value - 1):
            raise ValueError(f"{where} has {name}: {value}, which is not a power of two")
    if operation in ("linear", "swiglu") and tiles.get("block_m") == 1 and tiles.get("splits", 1) > 1:
        raise ValueError(f"{where} has splits: {tiles['splits']}, but block_m: 1 takes all its inputs at once")
    return Rule(operation, tuple(bounds.items()), tuple(tiles.items()), tuple(at.items()))


def _mapping(value: Any, where: str, keys: tuple[str, ...] | None = None) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{where} must be a mapping, not {value!r}")
    if keys is not None and (unknown := [key for key in value if key not in keys]):
        raise ValueError(f"{where} has the unknown key {unknown[0]}; the choices are {', '.join(keys) or 'none'}")
    return value
