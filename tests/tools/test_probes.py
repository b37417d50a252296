"""What `doctor` and a first start make of their probes. Small scripts play the probes, and crash or hang as told."""

import json
import logging
import os
import socket
import subprocess
import sys
from dataclasses import replace

import jax
import pytest

from glmjax.engine.options import EngineOptions
from glmjax.loading import platform
from glmjax.loading.checkpoints import declare_one_rank
from glmjax.machine import command_buffers, compiling, installation, probing
from glmjax.parallel.sharding import Sharding
from glmjax.tools.doctor import collectives, machine, report
from glmjax.tools.doctor.comparison import Comparison
from tests.support.command import glmjax, refusal

SMALL_STEPS = ["--kernels", "triton", "--max-num-seqs", 1, "--max-num-batched-tokens", 8]
CRASH = "print('the last words', file=sys.stderr, flush=True); os.kill(os.getpid(), signal.SIGSEGV)"
SCRIPT = """
import json, os, resource, signal, sys
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
say = lambda finding: print("a library's noise\\nglmjax-probe", json.dumps(finding), flush=True)
probe, arguments = sys.argv[1], json.loads(sys.argv[2])
on = arguments["command_buffers"]
print(probe, on, file=open({runs!r}, "a"), flush=True)
if {when}:
    {action}
    sys.exit()
findings = dict(collective=[1e-5, 2e-5, 3e-5, 4e-5], kernels=[["linear", 8, 0.001, 0.01]], steps=["decode 1.00 ms"])
for finding in findings.get(probe, []):
    say(finding)
"""


@pytest.fixture
def probes_as(monkeypatch, tmp_path):
    """All pass, except that `action` runs where `when` holds. Returns a function that lists the runs so far."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("XLA_FLAGS", "")
    runs = tmp_path / "runs"
    runs.touch()

    def play(when="False", action="pass"):
        script = SCRIPT.format(runs=str(runs), when=when, action=action)
        monkeypatch.setattr(probing, "COMMAND", [sys.executable, "-S", "-c", script])
        return lambda: runs.read_text().splitlines()

    return play


@pytest.fixture
def start(monkeypatch, caplog):
    """As a new process would on an AMD GPU. Returns whether command buffers are on, and what was said of them."""
    declared = declare_one_rank(EngineOptions(), "gfx950")
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")

    def run():
        command_buffers._settle.cache_clear()
        caplog.clear()
        with caplog.at_level(logging.INFO, "glmjax"):
            platform.start(declared)
            on = command_buffers.FLAG not in compiling.compiler_options(declared.runtime)
        return on, "\n".join(message for message in caplog.messages if "command buffers" in message)

    yield run
    command_buffers._settle.cache_clear()


def test_a_first_start_probes_command_buffers_once_for_each_set_of_versions(probes_as, start, monkeypatch):
    runs = probes_as()
    on, said = start()
    assert on and "probing" in said and "are on" in said
    on, said = start()
    assert on and "probing" not in said and runs() == ["decode True"]
    monkeypatch.setitem(installation.versions(), "jaxlib", "99")
    assert start()[0] and len(runs()) == 2


@pytest.mark.parametrize(
    ("action", "account"),
    [(CRASH, "crashed (Segmentation fault)\n  | the last words"), ("say('answered 7')", "answered 7")],
    ids=["crash", "wrong"],
)
def test_a_failure_with_them_keeps_them_off_until_doctor_passes_them(probes_as, start, action, account):
    runs = probes_as("on", action)
    for _ in range(2):
        on, said = start()
        assert not on and f"with them, the demo model {account}" in said
    assert runs() == ["decode True", "decode False"]
    probes_as()
    assert command_buffers.probe(command_buffers.Setting("gfx950", "triton", 1)).passed and start()[0]


def test_two_runs_that_are_wrong_alike_do_not_pass_and_are_not_remembered(probes_as, start):
    probes_as("True", "say('answered 7')")
    on, said = start()
    assert not on and "even without them, the demo model answered 7" in said
    probes_as()
    assert start()[0]


def test_a_verdict_that_is_torn_or_cannot_be_kept_costs_only_another_probe(probes_as, start, monkeypatch, tmp_path):
    runs = probes_as()
    start()
    (record,) = tmp_path.glob("cache/glmjax/command-buffers/*")
    assert {"jax", "jaxlib", "triton", "runtime", "devices"} <= json.loads(record.read_text()).keys()
    os.truncate(record, 20)
    assert start()[0] and len(runs()) == 2
    monkeypatch.setenv("XDG_CACHE_HOME", str(record))
    on, said = start()
    assert on and "until XDG_CACHE_HOME can be written" in said and len(runs()) == 3


@pytest.mark.parametrize(("architecture", "vendors_library"), [("sm_90", True), ("gfx950", False)])
def test_only_doctor_leaves_products_untuned(monkeypatch, architecture, vendors_library):
    runtime = declare_one_rank(EngineOptions(), architecture).runtime
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(command_buffers, "forced", True)
    monkeypatch.setenv("XLA_FLAGS", "")
    serving, checking = (compiling.compiler_options(each) for each in (runtime, Comparison().listening(runtime)))
    assert checking == serving | (compiling.VENDOR_PRODUCTS if vendors_library else compiling.UNTUNED)
    assert "xla_gpu_autotune_level" not in serving


def test_xla_flags_come_first_and_need_no_probe(probes_as, start, monkeypatch):
    runs = probes_as()
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_enable_command_buffer= --xla_disable_hlo_passes=algsimp")
    assert start() == (True, "command buffers follow XLA_FLAGS") and not runs()
    assert "xla_disable_hlo_passes" not in compiling.compiler_options(
        declare_one_rank(EngineOptions(), "sm_90").runtime
    )


@pytest.mark.parametrize(
    ("action", "account"),
    [
        (f"say(1e-5); say(2e-5); {CRASH}", "the all-gather of 8 MiB crashed (Segmentation fault)"),
        ("say(1e-5); say(None); say(3e-5); say(None)", "the all-gather gives wrong results at 1 MiB, 64 MiB"),
    ],
    ids=["crash", "wrong"],
)
def test_a_failing_collective_is_named_with_its_size_and_the_other_checks_go_on(probes_as, action, account):
    probes_as("arguments.get('name') == 'all-gather'", action)
    status, out, _ = glmjax("doctor", *SMALL_STEPS)
    assert status == 1 and f"FAILED: {account}" in out and "NCCL_DEBUG" in out
    assert f"{'reduce-scatter':20}{10:10.1f}{20:10.1f}{30:10.1f}{40:10.1f}" in out
    assert out.endswith("linear\n\nFAILED: collectives.\n")


def test_a_probe_that_hangs_is_ended(probes_as):
    probes_as("True", "signal.pause()")
    assert probing.run("decode", {"command_buffers": True}, print, 0.1) == "did not end in 0.1 s"


def test_a_probe_ends_when_whoever_started_it_is_gone():
    hanging = "import signal; from glmjax.machine import probing; probing.end_with_parent(); signal.pause()"
    ended = subprocess.run([sys.executable, "-c", hanging], input=b"", capture_output=True, timeout=300)
    assert (ended.returncode, ended.stderr) == (1, b"")


def test_each_group_of_a_sharding_is_probed():
    pairs = Sharding("", {"dp": 2, "tp": 2}, {"sequences": ("dp",), "heads": ("tp",), "experts": ("tp", "dp")})
    everyone, *others = machine.device_groups(pairs, 4)
    assert everyone == [[0, 1, 2, 3]] and sorted(others) == [[[0, 1], [2, 3]], [[0, 2], [1, 3]]]
    assert machine.device_groups(Sharding.read("tp8-ep8"), 8) == [[list(range(8))]]
    assert machine.device_groups(Sharding.read("tp8"), 1) == []


@pytest.mark.parametrize("name", collectives.COLLECTIVES)
def test_a_collective_is_compared_with_its_known_result(name, monkeypatch):
    said, sound = [], collectives.COLLECTIVES[name]
    monkeypatch.setattr(probing, "say", said.append)
    monkeypatch.setattr(collectives, "SIZES", [2**10])
    monkeypatch.setattr(collectives, "wall_seconds", lambda run, budget: 16.0)
    collectives.check_and_time(name, [[0, 2, 4], [1, 3, 5]])
    monkeypatch.setitem(collectives.COLLECTIVES, name, sound._replace(run=lambda x: sound.run(x).at[-1].add(1)))
    collectives.check_and_time(name, [[0, 2, 4], [1, 3, 5]])
    assert said == [1.0, None]


def test_a_report_goes_on_past_failures_and_names_nobody(probes_as, monkeypatch, tmp_path):
    for name, value in {
        "HOME": "/home/ada",
        "LOGNAME": "ada",
        "HF_TOKEN": "hf_0123456789",
        "NCCL_ALGO": "Ring",
    }.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(socket, "gethostname", lambda: "node-17")
    for folder, text in {"0": "simd_count 0", "2": "simd_count 1024\nhive_id 5\nunique_id 777"}.items():
        (tmp_path / "nodes" / folder / "io_links/0").mkdir(parents=True)
        (tmp_path / "nodes" / folder / "properties").write_text(text)
        (tmp_path / "nodes" / folder / "io_links/0/properties").write_text("type 11\nnode_to 3")
    monkeypatch.setattr(report, "KFD_NODES", tmp_path / "nodes")
    words = "node-17:41 ada 10.1.2.3<4100> hf_0123456789 /home/ada/my env/site-packages/jax/api.py /data/grace/x.so"
    probes_as("probe == 'kernels' or on", f"print({words!r}, file=sys.stderr); {CRASH}")

    status, out, _ = glmjax("doctor", *SMALL_STEPS, "--report", tmp_path / "report.txt")
    text = (tmp_path / "report.txt").read_text()
    assert status == 1 and words in out and text.endswith("FAILED: command buffers, kernels, step times.\n")
    assert "<host>:41 <user> <address><4100> <secret> .../jax/api.py .../x.so" in text
    wanted = ["jaxlib", "NCCL_ALGO", "hive_id 5", "xGMI to 3", "all-to-all", "0 drafts\ndecode 1.00 ms"]
    assert [each for each in wanted if each not in text] == []
    assert [each for each in ("HF_TOKEN", "777", "KFD node 0", "grace", str(tmp_path)) if each in text] == []


def test_a_report_hides_whose_model_it_is_and_keeps_versions(monkeypatch):
    monkeypatch.setenv("LOGNAME", "rocm")
    options = replace(EngineOptions(), model="grace/glm-tuned")
    assert report.anonymous("grace/glm-tuned, /opt/rocm/lib/x.so", options) == "glm-tuned, /opt/rocm/lib/x.so"
    assert report.anonymous("rocm 7.0, RCCL 2.27.7.1", options) == "rocm 7.0, RCCL 2.27.7.1"
    assert report.anonymous("0.12.0.1 at 10.0.0.7.", replace(options, model=".")) == "0.12.0.1 at <address>."


def test_a_report_says_why_nothing_could_run_and_replaces_only_a_report(tmp_path):
    for _ in range(2):
        assert "JAX sees no GPU" in refusal("doctor", "--report", tmp_path / "report.txt")
    text = (tmp_path / "report.txt").read_text()
    assert text.count("FAILED: JAX sees no GPU") == 1 and "jaxlib" in text
    (tmp_path / "notes.txt").write_text("mine")
    assert "is not a report" in refusal("doctor", "--report", tmp_path / "notes.txt")
    assert (tmp_path / "notes.txt").read_text() == "mine"
