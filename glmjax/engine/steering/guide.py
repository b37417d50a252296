"""Follows one sequence on the host, and says which tokens may come next: by its grammar, minimum and budget."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import UInt32

from glmjax.chat import Tokenizer
from glmjax.chat.reasoning import opens_reasoning
from glmjax.chat.tags import CALL, CALL_TAGS, END_THINK, THINK
from glmjax.engine.steering.grammars import Mask, cause_of, compiled, has_grammar, mask_of, tag_endings
from glmjax.errors import InputError
from glmjax.sampling.params import ReplyParams, SamplingParams

ALL_TOKENS = np.uint32(2**32 - 1)
_PROMPT_END = 8  # tokens; enough for a tag and the blanks after it


def is_steered(params: SamplingParams) -> bool:
    return (
        has_grammar(params) or bool(params.logit_bias or params.min_tokens) or params.thinking_token_budget is not None
    )


class Rules:
    """What a request's choices share. Making it compiles the grammar, and raises InputError if that cannot be done."""

    def __init__(
        self, params: SamplingParams, tokenizer: Tokenizer | None, vocab_size: int, eos_token_ids: Collection[int]
    ) -> None:
        self.tokenizer, self.min_tokens, self.budget = tokenizer, params.min_tokens or 0, params.thinking_token_budget
        self.bias = params.logit_bias or {}
        self.stop_ids = {*(params.stop_token_ids or ()), *(() if params.ignore_eos else eos_token_ids)}
        self.stops = mask_of(self.stop_ids, vocab_size)
        control_ids = [tokenizer.control_id(tag) if tokenizer else None for tag in (THINK, END_THINK, CALL)]
        self.think, self.end_think, call = control_ids
        if self.budget is not None and self.end_think is None:
            raise InputError(f"thinking_token_budget needs a tokenizer that has the token {END_THINK}")
        self.closing = mask_of([] if self.end_think is None else [self.end_think], vocab_size)
        self.not_in_reasoning = mask_of([], vocab_size)
        # The parser reads text, so it would take a tag that is spelled out in plain tokens for a real one.
        self.tags_in_reasoning: dict[bytes, Mask] = {}
        self.tags_in_answer: dict[bytes, Mask] = {}
        self.matcher = None
        if has_grammar(params):
            if tokenizer is None:
                raise InputError("structured outputs need a tokenizer, and the checkpoint has no tokenizer.json")
            self.matcher = compiled(params, tokenizer, vocab_size, eos_token_ids)
            self.tags_in_reasoning = tag_endings(tokenizer, vocab_size, (END_THINK, CALL))
            self.not_in_reasoning = self.stops | mask_of([] if call is None else [call], vocab_size)
            if isinstance(params, ReplyParams) and params.call_grammar:
                self.tags_in_answer = tag_endings(tokenizer, vocab_size, CALL_TAGS)

    def begins_in_reasoning(self, prompt: Sequence[int], params: SamplingParams) -> bool:
        if self.tokenizer is None or self.end_think is None:
            return False
        if isinstance(params, ReplyParams):
            return params.begins_in_reasoning
        return opens_reasoning(self.tokenizer.spell(prompt[-_PROMPT_END:]))


class _Place(NamedTuple):
    tokens: int
    in_reasoning: bool
    tag: bytes = b""  # the text's end, if it may begin one


class Guide:
    """It sees only tokens that the host has recorded, so preemption does not concern it."""

    def __init__(self, rules: Rules, in_reasoning: bool) -> None:
        self.rules = rules
        self.error: str | None = None
        self._matcher = rules.matcher and rules.matcher.deep_copy()
        self._place = _Place(0, in_reasoning)
        self._drafts: Sequence[int] = ()

    def may_steer(self, ahead: int) -> bool:
        """Whether any of that many next tokens may need a mask or a bias."""
        rules, place = self.rules, self._place
        nears_budget = rules.budget is not None and place.tokens + ahead > rules.budget
        may_reason = place.in_reasoning or not place.tokens
        return bool(self._matcher or rules.bias or place.tokens < rules.min_tokens or (nears_budget and may_reason))

    def advance(self, token_ids: Sequence[int], drafts: Sequence[int]) -> None:
        """Takes a step's tokens, and the drafts that the next step will check."""
        for token_id in token_ids:
            self._place = self._after(self._place, token_id)
        self._drafts = drafts

    def fill(self, masks: UInt32[np.ndarray, "rows words"]) -> None:
        """Narrows the masks of the next token and of those after each draft, as far as the drafts are allowed."""
        place, matched = self._place, 0
        for row, mask in enumerate(masks):
            if row:
                draft = self._drafts[row - 1]
                if draft in self.rules.stop_ids or not int(masks[row - 1, draft // 32]) >> draft % 32 & 1:
                    break
                matched += not place.in_reasoning
                place = self._after(place, draft)
            mask[:] = self._allowed(place)
            if self._matcher and self._matcher.is_error():
                self.error = f"the grammar failed: {cause_of(self._matcher)}"
            elif not mask.any():
                self.error = "no token is allowed: the grammar needs a stop token or a tag as text"
            if self.error:
                masks[:] = ALL_TOKENS  # the step's tokens are dropped
                return
        if self._matcher and matched:
            self._matcher.rollback(matched)

    def _after(self, place: _Place, token_id: int) -> _Place:
        rules = self.rules
        if place.in_reasoning and token_id == rules.end_think:
            return _Place(place.tokens + 1, in_reasoning=False)
        if not self._matcher:
            return _Place(place.tokens + 1, place.in_reasoning or (not place.tokens and token_id == rules.think))
        if not place.in_reasoning:
            self._matcher.consume_token(token_id)
        assert rules.tokenizer
        _, bracket, rest = (place.tag + rules.tokenizer.token_bytes(token_id)).rpartition(b"<")
        tags = rules.tags_in_reasoning if place.in_reasoning else rules.tags_in_answer
        return _Place(place.tokens + 1, place.in_reasoning, bracket + rest if bracket + rest in tags else b"")

    def _allowed(self, place: _Place) -> Mask:
        rules, is_early = self.rules, place.tokens < self.rules.min_tokens
        if place.in_reasoning and rules.budget is not None and place.tokens >= rules.budget:
            return rules.closing
        if place.in_reasoning or not self._matcher:
            return ~(rules.not_in_reasoning | rules.stops * is_early | rules.tags_in_reasoning.get(place.tag, 0))
        text = np.frombuffer(self._matcher.compute_bitmask(), np.uint32)[: len(rules.stops)]
        text = text & ~(rules.stops | rules.tags_in_answer.get(place.tag, 0))
        may_end = self._matcher.is_accepting() and not (is_early and text.any())
        return text | rules.stops if may_end else text
