"""Runs a known list of requests through an engine."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from glmjax.chat.images.prompt import images_in
from glmjax.chat.reasoning import params_for_prompt
from glmjax.engine.completion import Completion
from glmjax.engine.engine import Engine
from glmjax.engine.setup import Setup
from glmjax.sampling.params import SamplingParams


class Request(NamedTuple):
    token_ids: Sequence[int]
    params: SamplingParams


def checked_request(setup: Setup, prompt: str | Sequence[int], params: SamplingParams) -> Request:
    """From raw text, a rendered conversation or token ids. Raises InputError for one that cannot run."""
    params = params_for_prompt(params, prompt)
    token_ids = setup.prompter.encode(prompt, setup.sizes.max_model_len, params.cache_salt)
    setup.check(token_ids, params)
    return Request(token_ids if images_in(token_ids) else array("i", token_ids), params)  # a ninth of a list's memory


def run_requests(
    engine: Engine, requests: Iterable[tuple[Sequence[int], SamplingParams]]
) -> Iterator[tuple[int, list[Completion]]]:
    """Yields each request's place in the list and its completions, as it ends."""
    pending, unfinished = enumerate(requests), dict[Completion, tuple[int, list[Completion]]]()
    while True:
        # Only enough are queued to keep the engine full, so a long file takes no more memory than a short one.
        while len(engine.scheduler.waiting) < engine.sizes.concurrency and (request := next(pending, None)):
            completions = engine.submit(*request[1])
            unfinished |= dict.fromkeys(completions, (request[0], completions))
        if not unfinished:
            return
        for delta in engine.step():
            if delta.finish_reason:
                place, completions = unfinished.pop(delta.completion)
                if not any(completion in unfinished for completion in completions):
                    yield place, completions
