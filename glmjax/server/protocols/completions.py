"""`/v1/completions`: continues raw text or token ids."""

import contextlib
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from glmjax.chat import Prompter, Tokenizer
from glmjax.engine.completion import Delta
from glmjax.errors import located
from glmjax.io.validation import Natural
from glmjax.sampling.params import LogprobCount, SamplingParams
from glmjax.server.errors import ApiError
from glmjax.server.http.wire import Json
from glmjax.server.limits import MAX_ECHOED, MAX_TOKENS, check_count, check_sequences
from glmjax.server.protocols.choices import ChoicesWriter
from glmjax.server.protocols.fields import GenerationFields
from glmjax.server.protocols.logprobs import TextLogprobs
from glmjax.server.protocols.task import GenerationTask


class CompletionFields(GenerationFields):
    prompt: Any
    max_tokens: Natural = 16
    logprobs: LogprobCount | None = None
    echo: bool = False


def completion_task(
    fields: CompletionFields,
    prompter: Prompter,
    max_model_len: int,
    max_sequences: int,
    check: Callable[[list[int], SamplingParams], None],
) -> GenerationTask:
    """`check` sees each prompt before the next is tokenised."""
    echoed_logprobs = fields.logprobs if fields.echo else None
    if len(counts := {echoed_logprobs, fields.prompt_logprobs} - {None}) > 1:
        raise ApiError(400, "with echo, logprobs and prompt_logprobs must be the same", "prompt_logprobs")
    params = fields.sampling_params(
        max_tokens=fields.max_tokens, logprobs=fields.logprobs, prompt_logprobs=next(iter(counts), None)
    )
    is_batch = isinstance(fields.prompt, list) and fields.prompt and isinstance(fields.prompt[0], str | list)
    given = fields.prompt if is_batch else [fields.prompt]
    check_count("prompt", len(given), "prompts", max_sequences)
    check_sequences(len(given) * params.n, max_sequences)
    prompts, tokens, most = [], 0, max(MAX_TOKENS, max_model_len)
    for number, prompt in enumerate(given):
        with located(f"prompt {number}") if len(given) > 1 else contextlib.nullcontext():
            prompts.append(prompter.encode(prompt, max_model_len))
            check(prompts[-1], params)
        tokens += len(prompts[-1])
        check_count("prompt", tokens, f"tokens in its first {number + 1} prompts", most)
    if fields.echo:
        echoed = tokens * params.n * (1 + (params.logprobs or 0))
        check_count("echo", echoed, "entries (the prompts' tokens, times n, times 1 + logprobs)", MAX_ECHOED)
    fields.check_repeats(tokens)
    return GenerationTask(
        prompts=prompts,
        params=params,
        new_writer=lambda model: _TextWriter(fields, prompter.tokenizer, model, tokens),
        stream=fields.stream,
        user=fields.user,
        repeats_prompt=fields.echo or fields.repeats_prompt,
    )


class _TextWriter(ChoicesWriter):
    def __init__(self, fields: CompletionFields, tokenizer: Tokenizer | None, model: str, prompt_tokens: int) -> None:
        super().__init__(fields, "cmpl", "text_completion", model, prompt_tokens, tokenizer)
        self._fields: CompletionFields = fields
        self._logprobs: dict[int, TextLogprobs] = defaultdict(lambda: TextLogprobs(tokenizer))

    def choice(self, index: int, delta: Delta, *, is_first: bool) -> Json:
        echo, has_logprobs = self._fields.echo and is_first, self._fields.logprobs is not None
        prompt = self._tokenizer.spell(delta.completion.prompt_token_ids) if echo and self._tokenizer else ""
        return {
            "text": prompt + delta.text,
            "logprobs": self._logprobs[index].lists(delta, with_prompt=echo) if has_logprobs else None,
            "finish_reason": delta.finish_reason,
        } | (self.about_prompt(delta) if is_first else {})
