import json
import subprocess
import sys
import threading
from unittest import mock

import pytest

from glmjax.engine.engine import Engine
from glmjax.engine.setup import Setup
from glmjax.tools.bench.figures import Trace, figures_of
from glmjax.tools.bench.results import Results
from tests.support.checkpoints import DATA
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
        served = len(server.bodies("/v1/completions"))
        return (
            "# TYPE vllm:spec_decode_num_drafts_total counter\n"
            f'vllm:spec_decode_num_drafts_total{{model_name="a b",engine="0"}} {100 + served}\n'
            f'vllm:spec_decode_num_drafts_total{{model_name="a b",engine="1"}} {served}\n'
            f"vllm:spec_decode_num_accepted_tokens_total {3.0 * served}\n"
            f"vllm:spec_decode_num_accepted_tokens_total_created {served}e9\n"
        )

    with MockServer() as server:
        server.routes |= {"/v1/completions": chunks, "/metrics": metrics}
        yield server


@pytest.fixture
def command(server, tmp_path):
    flags = f"--base-url {server.url} --input-len 32 --output-len 20 --concurrency 2 --repeats 1 --num-warmups 0"
    return ["bench", "serve", *flags.split(), "--output", tmp_path / "result.json"]


@pytest.fixture
def agent(command):
    return [*command, "--dataset-name", "agent", "--prefix-len", 100, "--num-turns", 3]


def caching(text="ab", reports_hits=True):
    """A route with a prefix cache of whole prompts. Each chunk has two tokens and this text."""
    seen = []

    def serve(body):
        prompt, events = body["prompt"], chunks(body)
        cached = max((len(earlier) for earlier in list(seen) if prompt[: len(earlier)] == earlier), default=0)
        seen.append(prompt)
        for event in events[:-2]:
            event["choices"][0]["text"] = text
        events[-1]["usage"]["prompt_tokens_details"] = {"cached_tokens": cached} if cached and reports_hits else None
        return events

    return serve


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
        "median_step_ms": (1500 + 4000) / 2,
        "user_throughput": 1000 / 2250,
        "assumed_tpot_ms": None,
        "cache_hit_rate": None,
    }
    assert {name: figures_of(traces)[name] for name in expected} == pytest.approx(expected)
    assert figures_of([Trace(0, [1], tokens=1)])["median_itl_ms"] is None


def test_figures_of_turns_and_of_an_assumed_acceptance():
    first = Trace(0, [5, 6, 7], tokens=3, prompt_tokens=100)
    later = Trace(7, [8, 9, 10], tokens=5, turn=1, prompt_tokens=120, cached_tokens=96)
    expected = {
        "cache_hit_rate": 96 / 220,
        "later_cache_hit_rate": 96 / 120,
        "median_first_ttft_ms": 5000,
        "median_later_ttft_ms": 1000,
        "total_token_throughput": 228 / 10,
        "median_step_ms": 1000,
        "assumed_tpot_ms": 400,
        "assumed_user_throughput": 2.5,
    }
    assert {name: figures_of([first, later], 2.5)[name] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize(("text", "kept"), [("ab", 20), ("abc", 20), ("a", 10), ("", 0)])
def test_each_turn_is_the_last_prompt_its_reply_and_new_input(server, agent, text, kept):
    server.routes["/v1/completions"] = caching(text)
    assert glmjax(*agent, "--concurrency", 1).code == 0
    first, second, third = (body["prompt"] for body in server.bodies("/v1/completions"))
    assert [len(first), len(second), len(third)] == [132, 184, 236]
    assert third[:184] == second and second[: 132 + kept] == first + list((text * 10).encode()[:kept])


def test_only_a_conversation_hits_its_own_prefix(server, agent, tmp_path):
    server.routes["/v1/completions"] = caching()
    outcome = glmjax(*agent, "--concurrency", "1,3", "--repeats", 2, "--num-warmups", 1)
    runs = Results.read(tmp_path / "result.json").runs
    assert [(run["completed"], run["cached_prompt_tokens"]) for run in runs] == [(3, 316)] * 2 + [(9, 3 * 316)] * 2
    assert {(run["cache_hit_rate"], run["later_cache_hit_rate"]) for run in runs} == {(316 / 552, 316 / 420)}
    assert outcome.out.splitlines()[2].split()[4:6] == ["57.2%", "75.2%"] and "no hit rate" not in outcome.err
    assert (tmp_path / "result.png").read_bytes().startswith(b"\x89PNG")
    comparison = glmjax("bench", "compare", *[tmp_path / "result.json"] * 2).out
    assert "later hits 75.2% 75.2% +0.0%" in " ".join(comparison.split())


def test_what_a_server_does_not_give_is_said_once(server, agent, tmp_path):
    del server.routes["/tokenize"]
    server.routes |= {"/v1/completions": caching(reports_hits=False), "/metrics": lambda _: "<html>Sign in</html>"}
    outcome = glmjax(*agent, "--repeats", 2)
    run = Results.read(tmp_path / "result.json").runs[0]
    assert outcome.code == 0 and [run["cache_hit_rate"], run["acceptance_length"]] == [None, None]
    messages = "no hit rate", "no acceptance length", "not valid Prometheus text", "stand in for the replies"
    assert [outcome.err.count(message) for message in messages] == [1] * 4


def test_a_failed_turn_ends_its_conversation(server, agent, tmp_path):
    server.routes["/v1/completions"] = lambda body: failure(500) if len(body["prompt"]) > 132 else chunks(body)
    outcome = glmjax(*agent)
    assert outcome.code == 1 and "2 of 4 requests failed" in outcome.err and (tmp_path / "result.png").exists()


def test_what_is_assumed_is_labelled(server, command, tmp_path):
    outcome = glmjax(*command, "--assumed-acceptance-length", 2.99)
    (run,) = Results.read(tmp_path / "result.json").runs
    assert run["assumed_tpot_ms"] == pytest.approx(run["median_step_ms"] / 2.99) and "may be false" not in outcome.err
    for output in (outcome.out, glmjax("bench", "compare", *[tmp_path / "result.json"] * 2).out):
        assert "assumed TPOT*" in output and "* Not measured" in output and "yielded 2.99 tokens" in output
    server.routes |= {"/v1/completions": lambda body: chunks(body, tokens_each=1), "/metrics": lambda _: ""}
    assert "nothing shows that the server drafts" in glmjax(*command, "--assumed-acceptance-length", 2.99).err


def test_a_sweep_of_a_server(server, command, tmp_path):
    outcome = glmjax(*command[:-4], *command[-2:], "--concurrency", "1,3", "--repeats", 2, "--temperature", 0)
    runs, bodies = Results.read(tmp_path / "result.json").runs, server.bodies("/v1/completions")
    assert outcome.code == 0 and [line.split()[0] for line in outcome.out.splitlines()[2:-1]] == ["1", "3"]
    assert outcome.out.splitlines()[-1].startswith("Acceptance with random prompts says little")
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
        ("--dataset-name agent", "--prefix-len 90000 and 8 turns of --input-len 32 and --output-len 20 need 90416"),
        ("--dataset-name sharegpt", "the choices are random, agent"),
        ("--num-turns 3", "--num-turns cannot be used without --dataset-name agent"),
        ("--assumed-acceptance-length 0.7", "1 or more, not 0.7"),
        ("--assumed-acceptance-length nan", "1 or more, not nan"),
        ("--concurrency 0", "positive integers"),
        ("--num-prompts 1", "cannot keep 2 requests in flight"),
        ("--temperature -1", "temperature must be"),
        ("--output result.png", "a .json file"),
    ],
)
def test_refusals_come_before_any_load(server, command, flags, message):
    assert message in refusal(*command, *flags.split()) and not server.bodies("/v1/completions")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "try --input-len 512 --output-len 128"),
        ("--dataset-name agent", "need 109584 tokens, but the maximum context length is 1024: try --prefix-len 512"),
        ("--assumed-acceptance-length 3", "a step with 0 drafts yields at most 1"),
    ],
)
def test_the_demo_refuses_before_it_loads(tmp_path, monkeypatch, flags, message):
    monkeypatch.delattr(Setup, "load_model")
    assert message in refusal("bench", "serve", *flags.split(), "--output", tmp_path / "result.json")


@pytest.mark.ci
def test_conversations_in_process(tmp_path):
    flags = "--dataset-name agent --prefix-len 100 --num-turns 3 --input-len 20 --output-len 10 --concurrency 1"
    flags += " --num-prompts 2 --repeats 2 --max-num-batched-tokens 64"
    with mock.patch.object(Engine, "submit", autospec=True, side_effect=Engine.submit) as submit:
        outcome = glmjax(
            "bench", "serve", *flags.split(), "--model", DATA / "tiny-bf16", "--output", tmp_path / "a.json"
        )
    assert outcome.code == 0 and [len(call.args[1]) for call in submit.call_args_list[-3:]] == [120, 150, 180]
    # The second page of 64 ends in the first reply, so the second turn finds it only if it holds that reply.
    runs = Results.read(tmp_path / "a.json").runs
    assert [(run["completed"], run["cached_prompt_tokens"]) for run in runs] == [(6, 4 * 128)] * 2


@pytest.mark.parametrize("drafts", [0, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.ci
def test_a_sweep_in_process(tmp_path, drafts):
    flags = ["--input-len", 70, "--output-len", 6, "--concurrency", "1,2", "--repeats", 1, "--max-num-seqs", 1]
    flags += ["--max-num-batched-tokens", 64, "--model", DATA / "tiny-bf16"]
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


def test_a_result_of_format_1_compares_with_a_new_one(server, command, tmp_path):
    assert glmjax(*command, "--input-len", 128, "--output-len", 32, "--assumed-acceptance-length", 3).code == 0
    outcome = glmjax("bench", "compare", DATA / "serving-format-1.json", tmp_path / "result.json")
    text = " ".join(outcome.out.split())
    assert outcome.code == 0 and "A: demo; 1 x cpu; 128 in, 32 out" in text
    assert all(row in text for row in ("output tok/s 22.21", "step ms -", "accepted 1.63 2.50", "assumed TPOT* -"))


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
        ({"format": 3}, "has format 3"),
        ({"format": 2}, "is damaged"),
        ({"workload": {"input_len": 8, "output_len": 2, "dataset_name": "agent"}}, "dataset_name is random and agent"),
        ({"kind": None}, "is not a result"),
        ({"runs": [{"concurrency": 4, "median_itl_ms": "9"}]}, "is damaged"),
    ],
)
def test_compare_refuses(tmp_path, changes, message):
    a, b = stored(tmp_path / "a.json", [1], [1]), stored(tmp_path / "b.json", [1], [1], **changes)
    assert message in refusal("bench", "compare", a, b)
