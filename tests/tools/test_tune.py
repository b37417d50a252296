"""The search, with a made-up clock in place of the GPU's."""

import math
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from jax.errors import JaxRuntimeError

from glmjax.engine.sizing import Sizes, StepShape
from glmjax.loading.checkpoints import declare_one_rank
from glmjax.loading.options import ModelOptions
from glmjax.loading.tile_files import tuned_table_path
from glmjax.tools.bench import timing
from glmjax.tools.tune import run, search
from glmjax.tools.tune.outcome import Outcome
from glmjax.tools.tune.run import Tuning, winning_window
from glmjax.tools.tune.trial import UnfitTiles
from pallas_kernels.tiles import Rule, TileTable
from tests.support.checkpoints import DATA

FLASH = DATA / "tiny-flash-mxfp4"


def declared(model=FLASH, **options):
    return declare_one_rank(ModelOptions(model=model, kernels="triton", **options))


class Landscape:
    """Fastest at block_n 128 and 8 warps. But block_n 128 does not build, and 8 warps give a wrong result."""

    def compile(self, runtime):
        block_n = runtime.backend.tiles("weighted_sum", tokens=1)["block_n"]
        warps = runtime.backend.tiles("route", tokens=1)["num_warps"]
        if block_n == 128:
            print("the kernel's whole assembly")
            raise UnfitTiles("out of registers")
        return lambda: (1 + abs(math.log2(block_n / 128)) + abs(math.log2(warps / 8)), np.full(4, 1.0 + (warps == 8)))

    def first_outcome(self, program):
        return Outcome(program()[1])


def test_the_search_climbs_to_the_fastest_tiles_that_are_right(monkeypatch, capsys, caplog):
    monkeypatch.setattr(timing, "kernel_seconds", lambda runs: {n: Counter(k=run()[0]) for n, run in runs.items()})
    start = [("weighted_sum", {"block_n": 1024}), ("route", {"num_warps": 1})]
    rules = [Rule.for_shape(operation, {"tokens": 1}, tiles) for operation, tiles in start]
    found = search.climb(Landscape(), declared().runtime, rules, rounds=5)
    assert [dict(rule.tiles) for rule in found.rules] == [{"block_n": 256}, {"num_warps": 4}]
    assert (found.seconds_before, found.seconds) == (7, 3)
    assert not capsys.readouterr().out
    assert "left out route {'num_warps': 8}, with which the result is 100% off" in caplog.text


def test_an_error_of_the_machine_is_not_taken_for_bad_tiles():
    def times(error):
        trial = SimpleNamespace(compile=mock.Mock(side_effect=error), first_outcome=None)
        return search.measure(trial, [None], is_right=lambda number, outcome: True)

    assert times(UnfitTiles()) == times(JaxRuntimeError("RESOURCE_EXHAUSTED: 90 GiB of scratch")) == [np.inf]
    for error in (JaxRuntimeError("NOT_FOUND: a.hsaco"), JaxRuntimeError("INTERNAL: illegal address"), OSError()):
        with pytest.raises(type(error)):
            times(error)


def attention(swapped=0):
    """Eight queries each take the mean of 2,048 random rows."""
    rows = np.random.default_rng(0).normal(size=(8, 4096, 64))
    selected = np.tile(np.arange(2048) + swapped, (8, 1))
    return Outcome(rows[:, selected[0]].mean(axis=1), selected)


def test_the_keys_that_rounding_swaps_are_no_fault():
    found, expected = attention(swapped=20), attention()
    assert found.fault(expected) is None
    assert found._replace(selected=expected.selected).fault(expected) == "the result is 14% off"


def test_swapped_keys_hide_no_fault():
    found, expected = attention(swapped=20), attention()
    assert attention(swapped=100).fault(expected) == "5% of the selected keys differ"
    found.output[0] = 0
    assert found.fault(expected) == "the result is 36% off"  # an eighth of it is missing
    found.output[0] = np.nan
    assert found.fault(expected) == "the result is not finite"


def test_a_window_is_the_last_run_of_wins():
    assert winning_window({64: True, 128: False, 256: True, 512: True, 1024: False}) == (256, 512)
    assert winning_window({64: False}) == (1, 0)


def test_dense_attention_is_kept_where_it_pays_though_it_loses_in_the_largest_step(tmp_path, monkeypatch):
    """And a new rule goes before an older one that names fewer sizes."""
    path = tmp_path / "tiles.yaml"
    path.write_text("format_version: 1\noperations: {group_by_expert: [{up_to: {tokens: 4}, block_m: 16, scan: 64}]}")
    monkeypatch.setattr(run, "with_random_weights", lambda model: model)
    monkeypatch.setattr(Tuning, "_trial", lambda self, name, shape, context: context)
    monkeypatch.setattr(run, "measure", lambda context, _: (1, 0.5 if 16 <= context <= 32 else 2))
    tuning = Tuning(declared(), Sizes(64, 2, 64, 0, 4), context=64, path=path)
    (line,) = tuning._find_dense("mla_0", [StepShape(tokens, 2, None) for tokens in (4, 8, 16, 32, 64)])
    tuning._keep([Rule.for_shape("group_by_expert", {"tokens": 4, "weight_bits": 4}, {"block_m": 8, "scan": 64})])

    backend = declared(tile_table=path).runtime.backend
    assert line.endswith("faster from 16 to 32 tokens")
    assert backend.tiles("dense_prompts", tokens=64, heads=1) == {
        "from_tokens": 16,
        "most_keys": 32,
        "keys_per_query": 4,
    }
    assert [backend.tiles("group_by_expert", tokens=4, weight_bits=bits)["block_m"] for bits in (4, 8)] == [8, 16]


def test_steps_larger_than_those_tuned_keep_their_dense_attention_and_ptpc(tmp_path, monkeypatch):
    path, shapes = tmp_path / "tiles.yaml", [StepShape(tokens, 2, None) for tokens in (8, 16)]
    older = "{from_tokens: 8, most_keys: 999, keys_per_query: 6}"
    path.write_text(f"format_version: 1\noperations:\n  dense_prompts: [{older}]")
    monkeypatch.setattr(run, "with_random_weights", lambda model: model)
    monkeypatch.setattr(Tuning, "_trial", lambda *_: None)
    monkeypatch.setattr(run, "measure", lambda _, choices: (1, 0.5, 0.5)[: len(choices)])
    tuning = Tuning(declared(), Sizes(64, 2, 16, 0, 4), context=64, path=path)
    assert len([*tuning._find_dense("mla_0", shapes), *tuning._find_ptpc("kda_0", shapes)]) == 3

    runtime = declared(tile_table=path, kda_ptpc="o_proj").runtime
    assert [runtime.backend.tiles("dense_prompts", tokens=n, heads=1)["most_keys"] for n in (16, 32)] == [96, 999]
    assert runtime.ptpc.output == range(8, 2**20 + 1)  # the bundled end


def test_later_runs_of_the_same_model_pick_the_table_up(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    model = declared()
    path = tuned_table_path(model.config, model.runtime.layout)
    path.parent.mkdir(parents=True)
    path.write_text(TileTable((Rule.for_shape("route", {"tokens": 4}, {"num_warps": 2}),)).text())
    (tmp_path / "own.yaml").write_text("format_version: 1\noperations: {route: [{num_warps: 8}]}")
    models = declared(), declared(tile_table=tmp_path / "own.yaml"), declared(DATA / "tiny-fp8")
    assert [each.runtime.backend.tiles("route", tokens=4)["num_warps"] for each in models] == [2, 8, 1]


@pytest.mark.slow
def test_every_kind_of_block_is_tuned_and_the_table_loads(tmp_path, monkeypatch):
    """Each program that is timed is faster than the one before it."""
    ticks, neighbours = iter(range(10**6)), search._neighbours
    monkeypatch.setattr(timing, "kernel_seconds", lambda runs: {n: Counter(k=0.9 ** next(ticks)) for n in runs})
    monkeypatch.setattr(search, "_neighbours", lambda rule: [*neighbours(rule)][: rule.operation == "expert_down"])
    tuning = Tuning(declared(), Sizes(64, 2, 16, 0, 4), context=64, path=tmp_path / "tiles.yaml")
    lines = list(tuning.run(["moe", "dense", "mla", "kda"], [StepShape(2, 2, 1), StepShape(16, 2, None)], rounds=1))
    assert {line.partition("_")[0] for line in lines} == {"moe", "dense", "mla", "kda"}

    runtime = declared(tile_table=tmp_path / "tiles.yaml", kda_ptpc="o_proj").runtime
    assert runtime.backend.tiles("expert_down", tokens=2, weight_bits=4)["block_n"] == 128  # half the bundled 256
    assert runtime.backend.tiles("fuse_shared_expert", weight_bits=4) == {"from_tokens": 17}
    assert runtime.ptpc.output == range(16, 2**20 + 1)
    assert runtime.backend.tiles("dense_prompts", tokens=16, heads=1)["most_keys"] == 64  # four for each query
    assert [line.split()[3:5] for line in lines if line.startswith("mla")][2] == ["prompt,", "dense"]
