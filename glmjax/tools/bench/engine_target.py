"""The serving benchmark's load, sent straight to an engine in this process."""

import contextlib
import importlib.metadata
import logging
import time
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from glmjax.engine.completion import Completion
from glmjax.engine.options import EngineOptions
from glmjax.engine.setup import Setup
from glmjax.io.progress import Advance
from glmjax.sampling.params import SamplingParams
from glmjax.tools.bench.figures import Trace
from glmjax.tools.bench.serving import DraftCounts
from glmjax.tools.bench.workload import Conversation, Workload

_log = logging.getLogger(__name__)


class EngineTarget:
    def __init__(self, options: EngineOptions, workload: Workload) -> None:
        workload.check_drafts(options.drafts)
        setup, most = Setup(options), max(workload.concurrency)
        workload.check_fits(setup.sizes.max_model_len)
        setup.fit_to([(range(workload.final_len - workload.output_len), workload.params)] * most)
        if most > setup.sizes.concurrency:
            _log.warning("--max-num-seqs lets %d requests run, so any more will wait", setup.sizes.concurrency)
        if most > (room := setup.sizes.cache_tokens // workload.final_len):
            _log.warning("the cache holds %d whole conversations, so more will wait, be preempted or miss it", room)
        self.vocab_size = setup.declared.runtime.text_vocab_size
        self.description = _describe(setup)
        self._engine = setup.start()
        self._engine.runner.warm_up(steered=False)

    def run(
        self, conversations: list[Conversation], params: SamplingParams, concurrency: int, advance: Advance
    ) -> list[Trace]:
        engine, pending, traces = self._engine, iter(conversations), list[Trace]()
        running: dict[Completion, tuple[Conversation, Trace]] = {}

        def send(conversation: Conversation | None) -> None:
            if conversation:
                trace = Trace(time.perf_counter(), turn=conversation.turn, prompt_tokens=len(conversation.prompt))
                running[engine.submit(conversation.prompt, params)[0]] = conversation, trace
                traces.append(trace)

        def finish(completion: Completion) -> None:
            conversation, trace = running.pop(completion)
            trace.tokens, trace.cached_tokens = len(completion.token_ids), completion.cached_tokens
            trace.error = completion.error
            if conversation.later_inputs and not trace.error:
                conversation.continue_after(completion.token_ids)
                send(conversation)
            else:
                send(next(pending, None))
            advance(1)

        for _ in range(concurrency):
            send(next(pending, None))
        while engine.busy:
            deltas = engine.step()
            now = time.perf_counter()
            for delta in deltas:
                running[delta.completion][1].arrivals.append(now)
                if delta.finish_reason:
                    finish(delta.completion)
        engine.step()  # with MTP a step may still be in flight, which the next run must not pay for
        return traces

    def draft_counts(self) -> DraftCounts | None:
        totals = self._engine.totals
        return DraftCounts(totals.decode_steps, totals.accepted_drafts) if self._engine.sizes.drafts else None


def _describe(setup: Setup) -> dict[str, Any]:
    options, runtime, sizes = setup.options, setup.declared.runtime, setup.sizes
    in_force = {
        "dtype": str(runtime.backend.dtype),
        "kernels": runtime.backend.kernels,
        "kv_cache_dtype": str(runtime.cache_dtype),
        "max_model_len": sizes.max_model_len,
        "max_num_seqs": sizes.max_sequences,
        "max_num_batched_tokens": sizes.token_budget,
        "cache_tokens": sizes.cache_tokens,
    }
    mesh = runtime.layout.mesh
    return {
        "model": options.subject,
        "device": f"{mesh.size} x {mesh.local_devices[0].device_kind}",
        "versions": dict(_versions()),
        "options": {name: value for name, value in asdict(options).items() if name != "model"} | in_force,
    }


def _versions() -> Iterator[tuple[str, str]]:
    for package in ("glmjax", "jax", "jaxlib", "flax", "triton"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):  # a checkout runs without being installed
            yield package, importlib.metadata.version(package)
