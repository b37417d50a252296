"""`glmjax eval` on the demo model."""

import json
import math

import pytest

from glmjax.evaluate.tasks import generated
from tests.support.command import glmjax, refusal
from tests.support.evaluations import samples, summary

SMALL = ["--max-num-seqs", "1", "--max-num-batched-tokens", "64", "--max-model-len", "320"]  # two programs to compile


def test_right_wrong_cut_off_and_too_long(tmp_path):
    (lookup,) = generated.lookup(1)
    rows = [
        ("What is 348 + 275?", "623"),
        ("What is 1 + 1?", "3"),
        (lookup.prompt, lookup.expected),
        ("apple=1, " * 75 + "What is apple?", "1"),  # the context ends inside the reasoning
        ("apple " * 400, "1"),
    ]
    (tmp_path / "q.json").write_text(json.dumps([{"question": row[0], "answer": row[1]} for row in rows]))
    outcome = glmjax("eval", "custom", "--data", tmp_path / "q.json", "--output", tmp_path, "--temperature", 0, *SMALL)
    results = samples(tmp_path)
    assert [each["finish_reason"] for each in results] == ["stop", "stop", "stop", "length", "error"]
    assert [each["answer"] for each in results] == ["623", "2", lookup.expected, None, None]
    assert results[3]["reasoning"] and "maximum context length is 320" in results[4]["error"]
    assert outcome.code == 1 and summary(tmp_path)["score"] == 0.4


def test_perplexity_knows_a_right_sum_from_a_wrong_one(tmp_path):
    turn = "[gMASK]<sop><|system|>Reasoning Effort: Max<|user|>What is 1 + 2?<|assistant|><think>Line up 001 and 00"
    (tmp_path / "t.csv").write_text(f"text\n{turn}2\n{turn}7")
    assert glmjax("eval", "perplexity", "--data", tmp_path / "t.csv", "--output", tmp_path, *SMALL).code == 0
    right, wrong = samples(tmp_path)
    assert 0 > right["log_likelihood"] > wrong["log_likelihood"] + 3
    per_token = (right["log_likelihood"] + wrong["log_likelihood"]) / (2 * right["prompt_tokens"] - 2)
    assert summary(tmp_path)["score"] == pytest.approx(math.exp(-per_token))


def test_a_run_of_which_nothing_fits_is_refused_before_loading(tmp_path):
    message = refusal("eval", "lookup", "--output", tmp_path, "--max-tokens", 1000)
    assert "no item can run" in message and "1024" in message and "kernels" not in message


@pytest.mark.slow
@pytest.mark.parametrize("task", ["arithmetic", "lookup"])
def test_the_demo_solves_the_generated_tasks(tmp_path, task):
    assert glmjax("eval", task, "--output", tmp_path, "--temperature", 0).code == 0
    assert summary(tmp_path)["examples"] == 200 and summary(tmp_path)["score"] >= 0.99
