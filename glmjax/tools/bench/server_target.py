"""The serving benchmark's load, streamed from a server's /v1/completions."""

import logging
import time
from typing import Any

from glmjax.clients.openai import ServerClient, ServerError, Session, expecting
from glmjax.io.progress import Advance
from glmjax.sampling.params import SamplingParams
from glmjax.tools.bench.serving import Trace, Workload

_log = logging.getLogger(__name__)
_BYTE_TOKENS = 256
_DRAFTS, _ACCEPTED = "vllm:spec_decode_num_drafts_total", "vllm:spec_decode_num_accepted_tokens_total"
# No route gives the vocabulary's size, and a probe past its end can crash a server. Rare words have high ids.
_RARE_WORDS = "Look up the value: zebra quartz rhubarb xylophone Zürich привет мир 人工智能 麒麟 こんにちは 2718"


class ServerTarget:
    def __init__(self, server: ServerClient, workload: Workload) -> None:
        workload.check_fits(server.max_model_len)
        self._server = server
        try:
            self.vocab_size = max([_BYTE_TOKENS, *server.tokenize(_RARE_WORDS)])
        except ServerError as error:
            self.vocab_size = _BYTE_TOKENS
            _log.warning("prompts use only the first %d token ids, since %s", _BYTE_TOKENS, error)
        self.description: dict[str, Any] = {
            "model": server.model,
            "device": server.url,
            "versions": {},
            "options": {"max_model_len": server.max_model_len},
        }

    def run(self, prompts: list[list[int]], params: SamplingParams, concurrency: int, advance: Advance) -> list[Trace]:
        traces: list[Trace] = []
        body = {
            "max_tokens": params.max_tokens,
            "ignore_eos": True,
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},
            **({} if params.temperature is None else {"temperature": params.temperature}),
        }

        async def send(session: Session, prompt: list[int]) -> None:
            traces.append(trace := Trace(time.perf_counter()))
            try:
                await _follow(session, body | {"prompt": prompt}, trace)
            except ServerError as error:
                trace.error = str(error)
            advance(1)

        self._server.run(prompts, concurrency, send)
        return traces

    def draft_counts(self) -> tuple[float, float]:
        totals = self._server.metrics()
        return totals.get(_DRAFTS, 0), totals.get(_ACCEPTED, 0)


async def _follow(session: Session, body: dict[str, Any], trace: Trace) -> None:
    finish_reason = None
    with expecting("a stream of completion chunks"):
        async for event in session.stream("completions", body):
            now, usage = time.perf_counter(), event.get("usage") or {}
            tokens = usage.get("completion_tokens") or 0
            for choice in event.get("choices") or []:
                # A token can have no text, and a closing chunk can have no token.
                if tokens > trace.tokens or choice.get("text"):
                    trace.arrivals.append(now)
                finish_reason = choice.get("finish_reason") or finish_reason
            trace.tokens = max(trace.tokens, tokens)
            trace.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or trace.cached_tokens
    if finish_reason not in ("stop", "length"):
        trace.error = f"the stream ended with finish_reason {finish_reason}"
    elif not (trace.tokens and trace.arrivals):
        trace.error = "the stream had no tokens, or no usage to count them by"
