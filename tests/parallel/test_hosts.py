"""Two processes on loopback, with one CPU device each."""

import json
import os
import socket
import subprocess
import sys

import pytest

from glmjax import InputError
from glmjax.parallel.hosts import Hosts
from tests.support.checkpoints import DATA
from tests.support.models import cases


def run_hosts(*commands):
    """The exit code, stdout and stderr of each."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        meeting = ["--nnodes", len(commands), "--master-addr", "127.0.0.1", "--master-port", listener.getsockname()[1]]
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "glmjax", *map(str, [*command, *meeting, "--node-rank", rank])],
            env={**os.environ, "JAX_NUM_CPU_DEVICES": "1", "JAX_PLATFORMS": "cpu"},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank, command in enumerate(commands)
    ]
    try:
        outputs = [process.communicate(timeout=400) for process in processes]
    finally:
        for process in processes:
            process.kill()
    return [(process.returncode, *output) for process, output in zip(processes, outputs, strict=True)]


def prompts_file(path, prompts):
    path.write_text("".join(json.dumps({"prompt_token_ids": prompt}) + "\n" for prompt in prompts))
    return path


@pytest.mark.ci
def test_two_hosts_give_the_tokens_that_one_gives(tmp_path):
    (tmp_path / "dp2.yaml").write_text("format_version: 1\nmesh: {dp: 2}\naxes: {sequences: dp, experts: dp}")
    chosen = cases("tiny-mxfp4")[:3]
    command = ["generate", "--model", DATA / "tiny-mxfp4", "--sharding", tmp_path / "dp2.yaml", "--temperature", 0]
    command += ["--input", prompts_file(tmp_path / "in.jsonl", [case["prompt_token_ids"] for case in chosen])]
    first, second = run_hosts(*[[*command, "--max-tokens", 8, "--ignore-eos"]] * 2)
    assert (first[0], second[:2]) == (0, (0, "")), first[2] + second[2]
    results = [json.loads(line) for line in first[1].splitlines()]
    assert [result["token_ids"] for result in results] == [case["greedy_token_ids"] for case in chosen]


@pytest.mark.slow
def test_an_evaluation_resumes_from_the_first_hosts_files(tmp_path):
    commands = [
        ["eval", "arithmetic", "--limit", 3, "--max-tokens", 1, "-tp", 2, "--output", tmp_path / name]
        for name in ("run", "other")
    ]
    assert [code for code, _, _ in run_hosts(*commands)] == [0, 0]
    samples = tmp_path / "run" / "samples.jsonl"
    samples.write_text(samples.read_text().partition("\n")[2])
    for code, _, notices in run_hosts(*commands):
        assert (code, "resuming: 2 of 3" in notices) == (0, True), notices
    assert json.loads((tmp_path / "run" / "summary.json").read_text())["examples"] == 3
    assert len(samples.read_text().splitlines()) == 3
    assert not (tmp_path / "other").exists()


@pytest.mark.slow
def test_hosts_with_different_prompts_stop_and_say_so(tmp_path):
    files = [prompts_file(tmp_path / f"{token_id}.jsonl", [[token_id]]) for token_id in (1, 2)]
    results = run_hosts(*(["generate", "-tp", 2, "--input", path] for path in files))
    assert all(code for code, _, _ in results)
    assert "hosts 0 and 1 differ in their prompts" in results[0][2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"nnodes": 2}, "--master-addr"),
        ({"master_addr": "a"}, "--nnodes above 1"),
        ({"node_rank": 1}, "--node-rank is"),
    ],
)
def test_flags_that_do_not_fit_together_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        Hosts(**options)


@pytest.mark.slow
def test_each_host_masks_its_own_ranks_rows(tmp_path):
    (tmp_path / "dp2.yaml").write_text("format_version: 1\nmesh: {dp: 2}\naxes: {sequences: dp, experts: dp}")
    (tmp_path / "in.jsonl").write_text('{"prompt": "One"}\n{"prompt": "<think>"}\n')
    command = ["generate", "--sharding", tmp_path / "dp2.yaml", "--input", tmp_path / "in.jsonl", "--max-tokens", 20]
    command += ["--structured-outputs", '{"choice": ["blue sky"]}', "--thinking-token-budget", 0]
    first, second = run_hosts(*[[*command, "--max-num-batched-tokens", 64]] * 2)
    assert (first[0], second[:2]) == (0, (0, "")), first[2] + second[2]
    assert [json.loads(line)["text"] for line in first[1].splitlines()] == ["blue sky", "</think>blue sky"]
