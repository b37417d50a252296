"""The engine: requests in, tokens out. A step is: schedule, queue it on the device, then collect the one before it."""

import logging
import random
import secrets
import time
from collections import abc
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Int32

from glmjax.chat import Tokenizer
from glmjax.chat.images.prompt import check_no_image_is_lost, images_in
from glmjax.engine.completion import Completion, CompletionWriter, Delta, TopLogprobs
from glmjax.engine.device.runner import Offsets, Queued, Runner
from glmjax.engine.device.step import Sampled, Scores
from glmjax.engine.scheduling.host_tier import HostTier
from glmjax.engine.scheduling.pages import PagePool, Snapshots
from glmjax.engine.scheduling.ranks import Ranks
from glmjax.engine.scheduling.scheduler import Scheduler, Sequence, Work
from glmjax.engine.sizing import Sizes
from glmjax.engine.steering.guide import Guide, Rules, is_steered
from glmjax.errors import ContextOverflow, InputError
from glmjax.model.decoder import Decoder
from glmjax.parallel import hosts
from glmjax.sampling.params import SamplingParams
from glmjax.sampling.sampler import Sampler, with_defaults
from glmjax.sampling.token_ids import check_token_ids
from pallas_kernels.arrays.paging import PAGE_SIZE

_log = logging.getLogger(__name__)


@dataclass
class Totals:
    """Counted since the engine started."""

    prompt_tokens: int = 0
    cached_prompt_tokens: int = 0
    restored_prompt_tokens: int = 0  # those of the cached that came from host memory
    generated_tokens: int = 0
    decode_steps: int = 0  # one for each sequence of each step
    accepted_drafts: int = 0


@dataclass(frozen=True)
class Prepared:
    """One of a request's `n` choices."""

    sequence: Sequence
    params: SamplingParams
    sampler: Sampler
    writer: CompletionWriter
    prompt: Int32[np.ndarray, " tokens"]  # empty unless the repetition penalty needs it; made here, so no step waits
    guide: Guide | None


class _StepInFlight(NamedTuple):
    work: list[Work]
    offsets: list[Offsets]
    sampled: Int32[Array, "sequences columns"]
    scores: list[Scores]
    scored: list[range]  # which of the scores' rows are each work's


class Engine:
    """One thread drives it. Any may call `check` and `prepare`, and read `sizes`, `totals` and the queues' counts."""

    def __init__(self, model: Decoder, sizes: Sizes, tokenizer: Tokenizer | None, prefix_caching: bool = True) -> None:
        self.model, self.sizes, self.tokenizer = model, sizes, tokenizer
        assert bool(sizes.snapshots) == bool(model.config.kda and prefix_caching)
        self.runner = Runner(model, sizes)
        self.totals, self._prefix_caching = Totals(), prefix_caching
        self._seeds = random.Random(hosts.from_each(secrets.randbits(128))[0])
        self._forget_all()
        _log.info(
            "%s%d cache tokens, max_num_seqs %d, max_model_len %d, max_num_batched_tokens %d, %d drafts, "
            "prefix cache %s",
            f"each of {sizes.ranks} ranks has " if sizes.ranks > 1 else "",
            *(sizes.pages * PAGE_SIZE, sizes.max_sequences, sizes.max_model_len, sizes.token_budget, sizes.drafts),
            f"on, with {sizes.snapshots} state snapshots" if sizes.snapshots else "on" if prefix_caching else "off",
        )
        if host := sizes.host:
            states = f" and {host.snapshots} state snapshots" * bool(host.snapshots)
            _log.info("%d more tokens%s in host memory", host.blocks * host.block_pages * PAGE_SIZE, states)

    @property
    def busy(self) -> bool:
        return bool(self._requests)

    def check(self, prompt: abc.Sequence[int], params: SamplingParams) -> None:
        """Raises InputError for a request that cannot run."""
        self._checked(prompt, params)

    def _checked(self, prompt: abc.Sequence[int], params: SamplingParams) -> Rules | None:
        vocab_size, eos_token_ids = self.model.config.vocab_size, self.model.runtime.defaults.stop_token_ids
        rules = check_request(prompt, params, vocab_size, self.sizes.max_model_len, self.tokenizer, eos_token_ids)
        check_no_image_is_lost(prompt, self.model.config.vision)
        return rules

    def submit(self, prompt: abc.Sequence[int], params: SamplingParams) -> list[Completion]:
        """Queues the request's `n` completions. They fill as `step` is called."""
        return self.enqueue(self.prepare(prompt, params))

    def prepare(self, prompt: abc.Sequence[int], params: SamplingParams) -> list[Prepared]:
        """The part of `submit` that takes time: checking and hashing the prompt, and compiling a grammar."""
        rules, images = self._checked(prompt, params), images_in(prompt)
        prompt, defaults = list(prompt), self.model.runtime.defaults
        max_tokens = self.sizes.max_model_len - len(prompt) if params.max_tokens is None else params.max_tokens
        seed = self._seeds.getrandbits(64) if params.seed is None else int(params.seed) % 2**64
        options = with_defaults(vars(params), defaults)
        options["top_k"] = min(options["top_k"], self.model.config.vocab_size)
        penalized = np.array(prompt if options["repetition_penalty"] != 1 else [], np.int32)
        salt = params.cache_salt
        digests, choices = self.scheduler.digests(prompt, salt, images), []
        for index in range(params.n):
            completion = Completion(index, prompt)
            if params.logprobs is not None:
                completion.top_logprobs = []
            if params.prompt_logprobs is not None:
                completion.prompt_logprobs, completion.prompt_top_logprobs = [None], [None]
            sequence = Sequence(
                prompt,
                len(prompt) + max_tokens,
                params.prompt_logprobs is None,
                salt=salt,
                images=images,
                digests=digests,
            )
            sampler = Sampler(np.random.SeedSequence([seed, index]).generate_state(2), **options)
            writer = CompletionWriter(completion, params, max_tokens, defaults.stop_token_ids, self.tokenizer)
            guide = Guide(rules, rules.begins_in_reasoning(prompt, params)) if rules else None
            choices.append(Prepared(sequence, params, sampler, writer, penalized, guide))
        return choices

    def enqueue(self, choices: abc.Sequence[Prepared], request: int = 0) -> list[Completion]:
        """Room to run is shared fairly between the numbers given as `request`."""
        for choice in choices:
            choice.sequence.request = request
            self._requests[choice.sequence] = choice
            self._sequences[choice.writer.completion] = choice.sequence
            self.scheduler.add(choice.sequence)
        return [choice.writer.completion for choice in choices]

    def cancel(self, completion: Completion) -> None:
        """Does nothing to one that has ended."""
        if completion in self._sequences:
            completion.finish_reason = "abort"
            self._retire(completion)

    def reset_prefix_cache(self) -> None:
        self.scheduler.reset_prefix_cache()
        if self.runner.images:
            self.runner.images.forget()

    def start_over(self) -> None:
        """Drops every request and cached prefix. An exception, such as Ctrl-C, can have left them in any state."""
        self._forget_all()
        self.runner.recover()

    def _forget_all(self) -> None:
        self.scheduler = Ranks([_scheduler(self.sizes, self._prefix_caching) for _ in range(self.sizes.ranks)])
        self._requests: dict[Sequence, Prepared] = {}
        self._sequences: dict[Completion, Sequence] = {}
        self._in_flight: _StepInFlight | None = None

    def step(self) -> list[Delta]:
        """If it raises, only `start_over` may follow."""
        previous, work, deltas = self._in_flight, self.scheduler.schedule(), []
        self.runner.copy(self.scheduler.take_copies())
        self._in_flight = None
        if work:
            guides = self._guides(work)
            queued = self._queue(work)
            scores = self._queue_scores(work, queued)
            if guides and previous:  # the masks follow from its tokens, and the layers run meanwhile
                deltas, previous = self._collect(previous), None
            running = {place: guide for place, guide in guides.items() if work[place].current}
            sampled = self.runner.finish(queued, running if guides else None)
            self._in_flight = _StepInFlight(work, queued.offsets, sampled, *scores)
        return self._collect(previous) if previous else deltas

    def _guides(self, step: list[Work]) -> dict[int, Guide]:
        """Those that may steer this step, by their work's place. They have not seen the step in flight."""
        ahead = 2 * (1 + self.sizes.drafts)
        guides = ((place, self._requests[work.sequence].guide) for place, work in enumerate(step) if work.samples)
        return {place: guide for place, guide in guides if guide and guide.may_steer(ahead)}

    def _queue(self, step: list[Work]) -> Queued:
        for work in step:
            if work.first:
                sequence, request = work.sequence, self._requests[work.sequence]
                output = request.writer.completion
                output.scheduled_at = output.scheduled_at or time.monotonic()
                self.runner.reset_state(sequence, request.prompt, output.token_ids, request.sampler)
        return self.runner.run(step)

    def _queue_scores(self, step: list[Work], queued: Queued) -> tuple[list[Scores], list[range]]:
        """Each work's scored rows are those that predict a prompt token, then those that are sampled."""
        rows: list[int] = []
        targets: list[int] = []
        scored, with_top = [], False
        for work, (_, first_row) in zip(step, queued.offsets, strict=True):
            params, before = self._requests[work.sequence].params, len(rows)
            prompt_targets = self._prompt_targets(work)
            rows += range(first_row, first_row + len(prompt_targets))
            targets += prompt_targets
            if params.logprobs and work.samples:
                sampled_rows = range(first_row + (0 if work.start is None else work.count - 1), first_row + work.count)
                rows += sampled_rows
                targets += [0] * len(sampled_rows)
            with_top |= len(rows) > before and bool(params.logprobs or params.prompt_logprobs)
            scored.append(range(before, len(rows)))
        return self.runner.score(queued.hidden, rows, targets, with_top) if rows else [], scored

    def _prompt_targets(self, work: Work) -> list[int]:
        request = self._requests[work.sequence]
        if work.start is None or work.sequence.reuses_prefix:
            return []
        return request.writer.completion.prompt_token_ids[work.start + 1 : work.start + 1 + work.count]

    def _collect(self, step: _StepInFlight) -> list[Delta]:
        packed = np.asarray(step.sampled)  # waits for the device
        token_ids, logprobs, pending, counts = (array.tolist() for array in Sampled.unpack(packed))
        scores = _score_rows(step.scores)
        deltas = []
        for work, (index, _), scored in zip(step.work, step.offsets, step.scored, strict=True):
            if not work.current:
                continue
            request, own_scores = self._requests[work.sequence], [scores[row] for row in scored]
            in_prompt = len(self._prompt_targets(work))
            if in_prompt:
                _record_prompt_scores(request, work, own_scores[:in_prompt])
            if work.samples:
                tops = [top[: request.params.logprobs] for _, top in own_scores[in_prompt:]]
                sampled = token_ids[index][: counts[index]], logprobs[index][: counts[index]]
                deltas.append(delta := self._record_tokens(request, work, *sampled, tops))
                if request.guide and not delta.finish_reason:
                    request.guide.advance(delta.token_ids, pending[index][1:])
        return deltas

    def _record_tokens(
        self, request: Prepared, work: Work, token_ids: list[int], logprobs: list[float], tops: list[TopLogprobs]
    ) -> Delta:
        sequence, completion, totals = request.sequence, request.writer.completion, self.totals
        if not completion.token_ids:
            completion.cached_tokens = sequence.reused_tokens
            totals.prompt_tokens += len(completion.prompt_token_ids)
            totals.cached_prompt_tokens += completion.cached_tokens
            totals.restored_prompt_tokens += sequence.restored_tokens
        if request.guide and request.guide.error:
            completion.finish_reason, completion.error = "error", request.guide.error
        delta = request.writer.extend(token_ids, logprobs, tops)
        totals.generated_tokens += len(delta.token_ids)
        if work.start is None:
            totals.decode_steps += 1
            totals.accepted_drafts += len(token_ids) - 1
        sequence.reuses_prefix = True  # its prompt is scored by now
        self.scheduler.record(sequence, delta.token_ids)
        if delta.finish_reason:
            self._retire(completion)
        return delta

    def _retire(self, completion: Completion) -> None:
        sequence = self._sequences.pop(completion)
        del self._requests[sequence]
        self.scheduler.remove(sequence, spoiled=completion.finish_reason == "error")


def _scheduler(sizes: Sizes, prefix_caching: bool) -> Scheduler:
    pool = PagePool(sizes.pages)
    return Scheduler(
        pool,
        page_size=PAGE_SIZE,
        max_sequences=sizes.max_sequences,
        token_budget=sizes.token_budget,
        drafts=sizes.drafts,
        prefix_caching=prefix_caching,
        snapshots=Snapshots(sizes.snapshot_indices) if sizes.snapshots else None,
        host=HostTier(pool, *sizes.host) if sizes.host else None,
    )


def check_request(
    prompt: abc.Sequence[int],
    params: SamplingParams,
    vocab_size: int,
    max_model_len: int,
    tokenizer: Tokenizer | None,
    eos_token_ids: abc.Collection[int],
) -> Rules | None:
    """Returns the rules of a request that is steered."""
    if len(prompt) == 0:
        raise InputError("the prompt is empty")
    wanted = 1 if params.max_tokens is None else params.max_tokens
    if len(prompt) + wanted > max_model_len:
        needs = f"{len(prompt)} and the output needs {wanted} more"
        raise ContextOverflow(max_model_len, len(prompt) + wanted, needs)
    check_token_ids("the prompt", prompt, vocab_size)
    check_token_ids("stop_token_ids", params.stop_token_ids or (), vocab_size)
    if params.stop and tokenizer is None:
        raise InputError("stop strings need a tokenizer, and the checkpoint has no tokenizer.json")
    check_token_ids("logit_bias", params.logit_bias or (), tokenizer.size if tokenizer else vocab_size)
    return Rules(params, tokenizer, vocab_size, eos_token_ids) if is_steered(params) else None


def _score_rows(blocks: list[Scores]) -> list[tuple[float, TopLogprobs]]:
    return [
        (logprob, list(zip(top_ids, top_logprobs, strict=True)))
        for block in jax.device_get(blocks)
        for logprob, top_ids, top_logprobs in zip(*(array.tolist() for array in block), strict=True)
    ]


def _record_prompt_scores(request: Prepared, work: Work, scores: list[tuple[float, TopLogprobs]]) -> None:
    completion = request.writer.completion
    assert completion.prompt_logprobs and completion.prompt_top_logprobs and work.start is not None
    span = slice(work.start + 1, work.start + 1 + len(scores))  # a preempted prompt is scored again from its start
    completion.prompt_logprobs[span] = [logprob for logprob, _ in scores]
    completion.prompt_top_logprobs[span] = [top[: request.params.prompt_logprobs] for _, top in scores]
