"""Thousands of mixed requests on loopback, against the real engine under page pressure. `-s` prints the figures."""

import contextlib
import ctypes
import gc
import json
import random
import re
import shutil
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest

from glmjax.engine.options import EngineOptions
from glmjax.engine.setup import Setup
from tests.support.checkpoints import read_tensors, write_tensors
from tests.support.compiles import no_compilation
from tests.support.servers import ADD, CHAT, DEMO, POISON, TEXT, asking, serving, wait_until

ROUNDS, REQUESTS_A_ROUND, CLIENTS = 10, 500, 24
ALLOWED_GROWTH = {"resident MiB": 20, "Python objects": 2000, "JAX arrays": 20}  # over the last 4,000 requests
MTP = {"method": "mtp", "num_speculative_tokens": 2}


def repeatable(rng):
    """A seeded request, whose reply is the same in any company."""
    shared = list(range(100, 100 + rng.choice([0, 0, 70, 130])))
    ids = shared + [rng.randrange(700) for _ in range(rng.choice([1, 5, 30, 58]))]
    path, body = rng.choice(
        [
            (CHAT, asking(f"What is {rng.randrange(999)} + {rng.randrange(999)}?", logprobs=rng.random() < 0.3)),
            (CHAT, asking(f"Add {rng.randrange(99)} and 天 7.", tools=[ADD], reasoning_effort="low")),
            (TEXT, {"prompt": ids, "ignore_eos": True}),
            (TEXT, {"prompt": ["apple=4, pear=", "What is"], "stop": [" ", "7"], "logprobs": 3}),
            (TEXT, {"prompt": ids[-20:], "echo": True, "logprobs": 1}),
        ]
    )
    options = rng.choice([{"temperature": 0}, {"top_k": 5, "min_p": 0.05}, {"temperature": 2, "frequency_penalty": 1}])
    shape = {"max_tokens": rng.choice([1, 3, 6, 14]), "n": rng.choice([1, 1, 1, 2]), "stream": rng.random() < 0.5}
    return path, body | options | shape | {"seed": rng.randrange(2**40)}


def reply_to(client, path, body):
    """Each choice's text and finish reason."""
    reply, choices = client.ask(path, body), {}
    for choice in (choice for chunk in (reply if body["stream"] else [reply]) for choice in chunk["choices"]):
        part = choice.get("delta") or choice.get("message") or choice
        text = "".join(part.get(name) or "" for name in ("reasoning", "content", "text"))
        choices[choice["index"]] = choices.get(choice["index"], [""])[0] + text, choice["finish_reason"]
    return choices


@pytest.fixture
def shrinking_heaps():
    """glibc lets each thread's heap keep up to 64 MiB of freed pages at its top, out of `malloc_trim`'s reach."""
    mallopt, trim_threshold, mmap_threshold = ctypes.CDLL(None).mallopt, -1, -3
    assert mallopt(trim_threshold, 1 << 20) and mallopt(mmap_threshold, 32 << 20)
    yield
    mallopt(trim_threshold, 64 << 20)


def memory_in_use():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # glibc keeps freed pages, which moves the resident size by tens of MiB
    kibibytes = int(re.search(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    return {
        "resident MiB": kibibytes >> 10,
        "Python objects": len(gc.get_objects()),
        "JAX arrays": len(jax.live_arrays()),
    }


@pytest.mark.slow
def test_no_request_is_lost_no_page_leaks_nothing_compiles_and_memory_stays_flat(tmp_path, shrinking_heaps):
    shutil.copytree(DEMO, tmp_path, dirs_exist_ok=True)
    tensors = read_tensors(tmp_path)
    tensors["model.embed_tokens.weight"][POISON] = np.nan
    write_tensors(tmp_path / "poisoned", tensors)
    (tmp_path / "poisoned").replace(tmp_path / "model.safetensors")
    sizes = {"max_model_len": 256, "max_num_seqs": 12, "max_num_batched_tokens": 64, "num_gpu_blocks_override": 12}
    setup, rng = (
        Setup(EngineOptions(model=tmp_path, dtype="float32", speculative_config=MTP, **sizes)),
        random.Random(0),
    )
    known = [repeatable(rng) for _ in range(150)]

    with serving(setup) as client, no_compilation(), ThreadPoolExecutor(CLIENTS) as clients:
        alone = [reply_to(client, *request) for request in known]

        def send(seed):
            rng = random.Random(seed)
            kind = rng.choices(["known", "fresh", "dropped", "nan", "refused"], [60, 25, 6, 4, 5])[0]
            if kind == "known":
                assert reply_to(client, *known[number := rng.randrange(len(known))]) == alone[number]
            elif kind == "fresh":
                assert all(reason in ("stop", "length") for _, reason in reply_to(client, *repeatable(rng)).values())
            elif kind == "dropped":
                body = {"prompt": [rng.randrange(700)] * 60, "max_tokens": 190, "ignore_eos": True, "stream": True}
                with (
                    client.stream("POST", TEXT, json=body) as response,
                    contextlib.closing(response.iter_lines()) as lines,
                ):
                    assert json.loads(next(lines).removeprefix("data: "))["choices"]
            elif kind == "nan":
                assert client.post(TEXT, json={"prompt": [*range(100, 170), POISON]}).status_code == 500
            else:
                assert client.post(CHAT, json=asking("a " * rng.choice([300, 30_000]))).status_code == 400
            return kind

        kinds, memory, started = Counter(), [], time.monotonic()
        for first in range(0, ROUNDS * REQUESTS_A_ROUND, REQUESTS_A_ROUND):
            kinds.update(clients.map(send, range(first, first + REQUESTS_A_ROUND)))
            wait_until(lambda: client.metric("num_requests_running") == client.metric("num_requests_waiting") == 0)
            assert client.metric("kv_cache_usage_perc") == 0
            memory.append(memory_in_use())
        counts = {name: client.metric(f"{name}_total") for name in ("num_preemptions", "prefix_cache_hits")}
        errors, aborts = (client.metric("request_success_total", finished_reason=each) for each in ("error", "abort"))

    print(f"\n{dict(kinds)} in {time.monotonic() - started:.0f} s; {counts}", *memory, sep="\n")
    assert client.outcome.result() is True and all(counts.values())
    assert (errors, aborts) == (kinds["nan"], kinds["dropped"])
    for name, allowed in ALLOWED_GROWTH.items():
        assert max(each[name] for each in memory[2:]) - memory[1][name] < allowed, name
