"""What a request has produced so far: its tokens, their text, and whether and why it has ended."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from glmjax.chat import TextStream, Tokenizer
from glmjax.chat.reasoning import Reasoning
from glmjax.errors import NOT_FINITE
from glmjax.sampling.params import ReplyParams, SamplingParams

FinishReason = Literal["stop", "length", "abort", "error"]
TopLogprobs = list[tuple[int, float]]  # (token id, log-probability), the likeliest first


@dataclass(eq=False)
class Completion:
    """Log-probabilities are the model's own, before penalties, temperature and filters."""

    index: int  # among the request's `n`
    prompt_token_ids: list[int]
    text: str = ""  # without the stop token or stop string; empty if the checkpoint has no tokenizer
    token_ids: list[int] = field(default_factory=list)  # with the stop token
    logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[TopLogprobs] | None = None  # set if `logprobs` was
    prompt_logprobs: list[float | None] | None = None  # set if `prompt_logprobs` was; None for the first token
    prompt_top_logprobs: list[TopLogprobs | None] | None = None
    finish_reason: FinishReason | None = None
    error: str | None = None  # why, if that is "error": the model's output was not finite, or its grammar failed
    stop_string: str | None = None  # the one that ended it, if any did
    cached_tokens: int = 0  # of the prompt, found in the prefix cache
    scheduled_at: float | None = None  # when it first left the queue, by `time.monotonic`


@dataclass(frozen=True)
class Delta:
    """What one step added. Another thread may read it, and the completion's prompt fields, which are final by then."""

    completion: Completion
    text: str
    token_ids: list[int]
    logprobs: list[float]
    top_logprobs: list[TopLogprobs] | None
    finish_reason: FinishReason | None


class CompletionWriter:
    """Adds sampled tokens to a completion until one of its stop conditions holds."""

    def __init__(
        self,
        completion: Completion,
        params: SamplingParams,
        max_tokens: int,
        eos_token_ids: Sequence[int],
        tokenizer: Tokenizer | None,
    ) -> None:
        self.completion = completion
        self._max_tokens, self._min_tokens = max_tokens, params.min_tokens or 0
        self._stop_token_ids = {*(params.stop_token_ids or ()), *(() if params.ignore_eos else eos_token_ids)}
        self._stop_strings = params.stop or ()
        self._stream = TextStream(tokenizer) if tokenizer else None
        self._reasoning = None
        if isinstance(params, ReplyParams) and params.stop:
            self._reasoning = Reasoning(params.begins_in_reasoning)
        self._held = ""  # text that may yet turn out to begin a stop string

    def extend(self, token_ids: Sequence[int], logprobs: Sequence[float], tops: Sequence[TopLogprobs]) -> Delta:
        completion, before, text = self.completion, len(self.completion.token_ids), ""
        if not self._max_tokens:
            completion.finish_reason = "length"
        for index, (token_id, logprob) in enumerate(zip(token_ids, logprobs, strict=True)):
            if not math.isfinite(logprob) and not completion.finish_reason:
                completion.finish_reason, completion.error = "error", NOT_FINITE
            if completion.finish_reason:
                break
            completion.token_ids.append(token_id)
            completion.logprobs.append(logprob)
            if completion.top_logprobs is not None:
                completion.top_logprobs.append(tops[index] if tops else [])
            if token_id in self._stop_token_ids:
                completion.finish_reason = "stop"
            elif self._stream:
                new_text = self._stream.push(token_id)
                reasoning, answer = self._reasoning.split(new_text) if self._reasoning else ("", new_text)
                text += reasoning + self._release(answer)
            if len(completion.token_ids) == self._max_tokens:
                completion.finish_reason = completion.finish_reason or "length"
        if completion.finish_reason and self._stream:
            text += self._release(self._reasoning.finish()) if self._reasoning else ""
            text += self._held + self._stream.finish() if self._stream else ""
        completion.text += text
        top = None if completion.top_logprobs is None else completion.top_logprobs[before:]
        new = completion.token_ids[before:], completion.logprobs[before:]
        return Delta(completion, text, *new, top, completion.finish_reason)

    def _release(self, new_text: str) -> str:
        """The text that is now sure to stay."""
        if len(self.completion.token_ids) <= self._min_tokens:
            return new_text
        text = self._held + new_text
        # Of several matches the one that ends first wins, so the result does not depend on how text falls into tokens.
        if matches := [(at + len(stop), at) for stop in self._stop_strings if (at := text.find(stop)) >= 0]:
            self.completion.finish_reason, self._stream = "stop", None
            end, start = min(matches)
            self.completion.stop_string = text[start:end]
            return text[:start]
        starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stop_strings))
        sure = next(starts, len(text))
        self._held = text[sure:]
        return text[:sure]
