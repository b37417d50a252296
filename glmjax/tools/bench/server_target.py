"""The serving benchmark's load, streamed from a server's /v1/completions."""

import functools
import logging
import random
import time
from typing import Any

from glmjax.clients.openai import ServerClient, ServerError, Session, expecting
from glmjax.io.progress import Advance
from glmjax.sampling.params import SamplingParams
from glmjax.tools.bench.figures import Trace
from glmjax.tools.bench.serving import DraftCounts
from glmjax.tools.bench.workload import Conversation, Workload

_log = logging.getLogger(__name__)
_BYTE_TOKENS = 256
_DRAFTS, _ACCEPTED = "vllm:spec_decode_num_drafts_total", "vllm:spec_decode_num_accepted_tokens_total"
# No route gives the vocabulary's size, and a probe past its end can crash a server. Rare words have high ids.
_RARE_WORDS = "Look up the value: zebra quartz rhubarb xylophone Zürich привет мир 人工智能 麒麟 こんにちは 2718"


class ServerTarget:
    def __init__(self, server: ServerClient, workload: Workload) -> None:
        workload.check_fits(server.max_model_len)
        self._server, self._tokenizes, self._warn_once = server, True, functools.cache(_log.warning)
        try:
            self.vocab_size = max([_BYTE_TOKENS, *server.tokenize(_RARE_WORDS)])
        except ServerError as error:
            self.vocab_size, self._tokenizes = _BYTE_TOKENS, False
            replies = ", and random ones stand in for the replies in them" * (workload.num_turns > 1)
            _log.warning("prompts use only the first %d token ids%s, since %s", _BYTE_TOKENS, replies, error)
        self.description: dict[str, Any] = {
            "model": server.model,
            "device": server.url,
            "versions": {},
            "options": {"max_model_len": server.max_model_len},
        }

    def run(
        self, conversations: list[Conversation], params: SamplingParams, concurrency: int, advance: Advance
    ) -> list[Trace]:
        traces: list[Trace] = []
        body = {
            "max_tokens": params.max_tokens,
            "ignore_eos": True,
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},
            **({} if params.temperature is None else {"temperature": params.temperature}),
        }

        async def converse(session: Session, conversation: Conversation) -> None:
            for _ in range(1 + len(conversation.later_inputs)):
                trace = Trace(time.perf_counter(), turn=conversation.turn, prompt_tokens=len(conversation.prompt))
                traces.append(trace)
                try:
                    text = await _follow(session, body | {"prompt": conversation.prompt}, trace)
                    if conversation.later_inputs:
                        conversation.continue_after(await self._reply_ids(session, text, trace.tokens))
                except ServerError as error:
                    trace.error = str(error)
                    return
                finally:
                    advance(1)

        self._server.run(conversations, concurrency, converse)
        return traces

    def draft_counts(self) -> DraftCounts | None:
        try:
            totals = self._server.metrics()
        except ServerError as error:
            self._warn_once(f"there is no acceptance length, since {error}")
            return None
        return DraftCounts(totals.get(_DRAFTS, 0), totals.get(_ACCEPTED, 0))

    async def _reply_ids(self, session: Session, text: str, count: int) -> list[int]:
        """Text need not give back the tokens that made it, so it is cut or filled up to keep the prompts' lengths."""
        token_ids = (await session.tokenize(text))[:count] if text and self._tokenizes else []
        return token_ids + random.choices(range(self.vocab_size), k=count - len(token_ids))


async def _follow(session: Session, body: dict[str, Any], trace: Trace) -> str:
    """Fills the trace, and returns the reply's text."""
    finish_reason, text = None, ""
    with expecting("a stream of completion chunks"):
        async for event in session.stream("completions", body):
            now, usage = time.perf_counter(), event.get("usage") or {}
            tokens = usage.get("completion_tokens") or 0
            for choice in event.get("choices") or []:
                # A token can have no text, and a closing chunk can have no token.
                if tokens > trace.tokens or choice.get("text"):
                    trace.arrivals.append(now)
                text += choice.get("text") or ""
                finish_reason = choice.get("finish_reason") or finish_reason
            trace.tokens = max(trace.tokens, tokens)
            if (cached := (usage.get("prompt_tokens_details") or {}).get("cached_tokens")) is not None:
                trace.cached_tokens = max(trace.cached_tokens or 0, cached)
    if finish_reason not in ("stop", "length"):
        raise ServerError(f"the stream ended with finish_reason {finish_reason}", 200)
    if not (trace.tokens and trace.arrivals):
        raise ServerError("the stream had no tokens, or no usage to count them by", 200)
    return text
