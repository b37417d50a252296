import json
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from glmjax.tools.bench.results import Results
from glmjax.tools.bench.serving import Trace, figures_of
from tests.support.command import glmjax, refusal
from tests.support.mock_server import MockServer, failure


def chunks(body, tokens_each=2, finish_reason="length"):
    counts = range(tokens_each, body["max_tokens"] + 1, tokens_each)
    events = [{"choices": [{"text": ""}], "usage": {"completion_tokens": count}} for count in counts]
    usage = {"completion_tokens": counts[-1], "prompt_tokens_details": {"cached_tokens": 1}}
    return [*events, {"choices": [{"text": "", "finish_reason": finish_reason}]}, {"choices": [], "usage": usage}]


@pytest.fixture
def server():
    def metrics(_):
        served = len(mock.bodies("/v1/completions"))
        return (
            "# TYPE vllm:spec_decode_num_drafts_total counter\n"
            f'vllm:spec_decode_num_drafts_total{{model_name="a b",engine="0"}} {100 + served}\n'
            f'vllm:spec_decode_num_drafts_total{{model_name="a b",engine="1"}} {served}\n'
            f"vllm:spec_decode_num_accepted_tokens_total {3.0 * served}\n"
            f"vllm:spec_decode_num_accepted_tokens_total_created {served}e9\n"
        )

    with MockServer() as mock:
        mock.routes |= {"/v1/completions": chunks, "/metrics": metrics}
        yield mock


@pytest.fixture
def command(server, tmp_path):
    flags = f"--base-url {server.url} --input-len 32 --output-len 20 --concurrency 2 --repeats 1 --num-warmups 0"
    return ["bench", "serve", *flags.split(), "--output", tmp_path / "result.json"]


def test_figures_follow_their_definitions():
    traces = [Trace(0, [1, 2, 4], tokens=7), Trace(1, [4, 8], tokens=2), Trace(0, [], error="refused")]
    expected = {
        "completed": 2,
        "failed": 1,
        "output_throughput": 9 / 8,
        "median_ttft_ms": 2000,
        "median_itl_ms": 2000,
        "p99_itl_ms": 3960,
        "mean_tpot_ms": (500 + 4000) / 2,
        "median_e2el_ms": 5500,
    }
    assert {name: figures_of(traces)[name] for name in expected} == pytest.approx(expected)
    assert figures_of([Trace(0, [1], tokens=1)])["median_itl_ms"] is None


def test_a_sweep_of_a_server(server, command, tmp_path):
    outcome = glmjax(*command[:-4], *command[-2:], "--concurrency", "1,3", "--repeats", 2, "--temperature", 0)
    runs, bodies = Results.read(tmp_path / "result.json").runs, server.bodies("/v1/completions")
    assert outcome.code == 0 and [line.split()[0] for line in outcome.out.splitlines()[2:]] == ["1", "3"]
    assert [(run["completed"], run["output_tokens"]) for run in runs] == [(4, 80)] * 2 + [(12, 240)] * 2
    assert [(run["acceptance_length"], run["cached_prompt_tokens"]) for run in runs[:2]] == [(2.5, 4)] * 2
    assert [body["max_tokens"] for body in bodies] == [16] + [20] * 8 + [16] * 3 + [20] * 24
    assert all(len(body["prompt"]) == 32 and body["ignore_eos"] and body["temperature"] == 0 for body in bodies)
    assert (tmp_path / "result.png").read_bytes().startswith(b"\x89PNG")


def test_no_prompt_repeats_even_between_commands(server, command):
    assert [glmjax(*command).code for _ in range(2)] == [0, 0]
    assert len({tuple(body["prompt"][:16]) for body in server.bodies("/v1/completions")}) == 16


def test_the_loop_keeps_exactly_that_many_in_flight(server, command):
    together, room = threading.Barrier(3, timeout=60), threading.Semaphore(3)

    def serve(body):
        if not room.acquire(blocking=False):
            return failure(429)
        together.wait()
        room.release()
        return chunks(body)

    server.routes["/v1/completions"] = serve
    assert glmjax(*command, "--concurrency", 3).code == 0 and len(server.bodies("/v1/completions")) == 12


def test_failures_are_counted_and_left_out(server, command, tmp_path):
    body = {"max_tokens": 20}
    faults = [failure(500), None, chunks(body)[:2], [{"error": {"message": "died"}}], chunks(body, 2, "abort")]
    server.routes["/v1/completions"] = lambda body: faults.pop() if faults else chunks(body, tokens_each=15)
    outcome = glmjax(*command, "--concurrency", 1, "--num-prompts", 8)
    (run,) = Results.read(tmp_path / "result.json").runs
    assert outcome.code == 1 and "5 of 8 requests failed" in outcome.err and "3 of 8 replies ended early" in outcome.err
    assert (run["failed"], run["output_tokens"]) == (5, 45)
    server.routes["/v1/completions"] = lambda _: failure(400, "ignore_eos is unknown")
    assert "ignore_eos is unknown" in refusal(*command)


def test_a_bare_server_needs_no_jax_tokenize_or_metrics(server, command, tmp_path):
    del server.routes["/tokenize"], server.routes["/metrics"]
    script = "import sys; sys.modules['jax'] = sys.modules['fastapi'] = None; from glmjax.cli import main; main()"
    subprocess.run([sys.executable, "-c", script, *map(str, command)], check=True, capture_output=True)
    assert Results.read(tmp_path / "result.json").runs[0]["acceptance_length"] is None
    assert max(max(body["prompt"]) for body in server.bodies("/v1/completions")) < 256


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--input-len 8192", "try --input-len 2048 --output-len 512"),
        ("--max-num-seqs 4 --shape glm-5.3", "--shape, --max-num-seqs cannot be used with --base-url"),
        ("--enable-prefix-caching", "--enable-prefix-caching/--no-enable-prefix-caching cannot be used"),
        ("--concurrency 0", "positive integers"),
        ("--num-prompts 1", "cannot keep 2 requests in flight"),
        ("--temperature -1", "temperature must be"),
        ("--output result.png", "a .json file"),
    ],
)
def test_refusals_come_before_any_load(server, command, flags, message):
    assert message in refusal(*command, *flags.split()) and not server.bodies("/v1/completions")


def test_the_default_lengths_are_refused_for_the_demo(tmp_path):
    assert "try --input-len 512 --output-len 128" in refusal("bench", "serve", "--output", tmp_path / "result.json")


@pytest.mark.parametrize("drafts", [0, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.ci
def test_a_sweep_in_process(tmp_path, drafts):
    flags = ["--input-len", 70, "--output-len", 6, "--concurrency", "1,2", "--repeats", 1, "--max-num-seqs", 1]
    flags += ["--max-num-batched-tokens", 64, "--model", Path(__file__).parents[1] / "data" / "tiny-bf16"]
    if drafts:
        flags += ["--model", "demo", "--speculative-config", f'{{"method":"mtp","num_speculative_tokens":{drafts}}}']
    outcome = glmjax("bench", "serve", *flags, "--output", tmp_path / "result.json")
    results = Results.read(tmp_path / "result.json")
    assert outcome.code == 0 and "so any more will wait" in outcome.err
    assert [(run["output_tokens"], run["cached_prompt_tokens"]) for run in results.runs] == [(24, 0), (48, 0)]
    assert all(1 <= run["acceptance_length"] <= 3 if drafts else not run["acceptance_length"] for run in results.runs)
    assert results.device and results.versions["jax"] and results.options["max_num_seqs"] == 1


def stored(path, throughputs, itls, concurrency=4, **changes):
    """A file of format 1, spelled out: every release must read it."""
    runs = [
        {"concurrency": concurrency, "failed": 0, "output_throughput": throughput, "median_itl_ms": itl}
        for throughput, itl in zip(throughputs, itls, strict=True)
    ]
    content = {"kind": "glmjax bench serve", "format": 1, "model": "demo", "device": "1 x cpu", "started": "2026-01-01"}
    content |= {"versions": {}, "options": {"kernels": "xla"}, "workload": {"input_len": 8, "output_len": 2}}
    path.write_text(json.dumps(content | {"runs": runs} | changes))
    return path


def test_compare_sets_changes_beside_the_spread(tmp_path):
    a = stored(tmp_path / "a.json", [99, 101], [9, 11])
    b = stored(tmp_path / "b.json", [150, 150], [10, 11], options={"kernels": "triton"})
    lines = [" ".join(line.split()) for line in glmjax("bench", "compare", a, b).out.splitlines()]
    assert "kernels: xla in A, triton in B" in lines
    assert lines[-2:] == [
        "output tok/s 100.00 150.00 +50.0% 2.0% 0.0%",
        "ITL ms 10.00 10.50 +5.0% 20.0% 9.5% within the spread",
    ]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"workload": {"input_len": 9, "output_len": 2}}, "input_len is 8 and 9"),
        ({"concurrency": 8}, "no concurrency in common"),
        ({"format": 2}, "has format 2"),
        ({"kind": None}, "is not a result"),
        ({"runs": [{"concurrency": 4, "median_itl_ms": "9"}]}, "is damaged"),
    ],
)
def test_compare_refuses(tmp_path, changes, message):
    a, b = stored(tmp_path / "a.json", [1], [1]), stored(tmp_path / "b.json", [1], [1], **changes)
    assert message in refusal("bench", "compare", a, b)
