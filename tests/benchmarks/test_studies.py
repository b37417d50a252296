"""The step's studies without a GPU: each variant is another program, and builds. No figure here means anything."""

from collections import Counter

import jax
import pytest

from benchmarks import studies, workers
from benchmarks.workers import Failure
from glmjax.engine.options import EngineOptions
from glmjax.engine.sizing import StepShape
from glmjax.tools.bench.step import StepTiming
from glmjax.tools.bench.step_report import step_report
from glmjax.tools.bench.timing import Profile
from glmjax.tools.doctor.builds import build_all
from glmjax.tools.doctor.target import declare_for, step_launches

STEPS = [StepShape(8192, 1, None), *(StepShape(batch, batch, 1) for batch in studies.BATCHES)]


def timing(seconds, **fields):
    defaults = {"xla_seconds": None, "unbuffered_seconds": None, "experts_touched": None, "profile": None}
    return StepTiming("a step", seconds, floor_seconds=1e-3, scratch_bytes=5e6, **defaults | fields)


def launches_of(variant):
    """JAX keeps traces, and knows nothing of patches. In a study, each variant has a process of its own."""
    jax.clear_caches()
    try:
        with variant.patch():
            return list(step_launches(*declare_for(EngineOptions(**variant.options), "sm_90"), STEPS))
    finally:
        jax.clear_caches()


def test_a_loss_is_reported_as_one_and_a_failure_loses_no_other_row(monkeypatch, capsys):
    def outcome(variant):
        if variant.patch is studies.indexer_by_xla:
            return Failure("no room")
        return [timing(4e-3 if variant.patch is studies.an_indexer_in_every_layer else 5e-3)]

    monkeypatch.setattr(workers, "take_turns", lambda variants: ((each, outcome(each)) for each in variants))
    assert studies.main(["gains"]) == 1
    output = capsys.readouterr().out
    assert "| Index Share | a step | 5.00 | 4.00 | +25.0% |" in output and "- Fused indexer: no room" in output


def test_a_profile_counts_launches():
    profile = Profile(Counter(linear=3e-3, norm=1e-3), Counter(linear=20, norm=10))
    lines = list(step_report([timing(5e-3, profile=profile, unbuffered_seconds=9e-3)], layers=4))
    assert lines[2].endswith("4.00 ms in 30 launches, 7.5 a layer") and "off, the step takes 9.00 ms" in lines[3]
    assert lines[4].split() == ["linear", "3.000", "ms", "75.0%", "20", "x"]


@pytest.mark.slow
@pytest.mark.parametrize("name", studies.GAINS)
def test_on_and_off_are_different_programs_that_build_for_hopper(name):
    programs = []
    for variant in studies.GAINS[name]:
        launches = launches_of(variant)
        builds = build_all(launches)
        assert not [build.problems for build in builds if build.problems]
        programs.append((len(launches), {build.specialization for build in builds}))
    assert programs[0] != programs[1]
