"""Compiles grammars with llguidance, for one model's tokens. Any thread may do so."""

import functools
import json
import threading
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import llguidance
import numpy as np
from jaxtyping import UInt32

from glmjax.chat import Tokenizer
from glmjax.errors import InputError
from glmjax.sampling.params import ReplyParams, SamplingParams
from glmjax.sampling.structured import json_rule

Mask = UInt32[np.ndarray, " words"]  # a bit for each token, the lowest first

# The library's limits count work and not time, so every host meets them at the same token.
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)
_KEPT_GRAMMARS = 64
_LONGEST_CAUSE = 400
# The compiler recurses along references. A chain of thousands overflows a usual stack, which ends the process.
_STACK_BYTES = 2**29
_stack_size_lock = threading.Lock()


def mask_of(token_ids: Collection[int], vocab_size: int) -> Mask:
    bits = np.zeros(-(-vocab_size // 32) * 32, bool)
    bits[list(token_ids)] = True
    return np.packbits(bits, bitorder="little").view(np.uint32)


def has_grammar(params: SamplingParams) -> bool:
    return bool(params.structured_outputs or (isinstance(params, ReplyParams) and params.call_grammar))


def compiled(
    params: SamplingParams, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: Collection[int]
) -> llguidance.LLMatcher:
    """A matcher at its start, which requests share: advance only a copy."""
    if not eos_token_ids:
        raise InputError("a constrained reply needs a stop token, and the checkpoint names no eos_token_id")
    tokens = _tokens(tokenizer, vocab_size, tuple(sorted(eos_token_ids)))
    if isinstance(params, ReplyParams) and params.call_grammar:
        return _matcher(tokens, params.call_grammar, "a tool's schema or the response format")
    assert params.structured_outputs
    [kind] = params.structured_outputs
    return _matcher(tokens, _source(params.structured_outputs), f"the {'schema' if 'json' in kind else kind}")


def cause_of(matcher: llguidance.LLMatcher) -> str:
    """Without the lines of the grammar that the library quotes."""
    lines = [line.strip() for line in matcher.get_error().replace("<non-verbose/>", "").splitlines()]
    cause = " ".join(line for line in lines if line and not line.lstrip("0123456789 ").startswith(("|", "^")))
    return cause.replace("NoExtensionBias", "no token can continue the text")[:_LONGEST_CAUSE]


@functools.lru_cache(maxsize=8)
def tag_endings(tokenizer: Tokenizer, vocab_size: int, tags: tuple[str, ...]) -> dict[bytes, Mask]:
    """For each beginning of a tag, the tokens that would complete it as plain text."""
    spellings = {token_id: tokenizer.token_bytes(token_id) for token_id in tokenizer.ids_holding(">")}
    endings: dict[bytes, list[int]] = {}
    for tag in map(str.encode, tags):
        for cut in range(1, len(tag)):
            completing = [token_id for token_id, text in spellings.items() if text.startswith(tag[cut:])]
            endings.setdefault(tag[:cut], []).extend(completing)
    return {beginning: mask_of(token_ids, vocab_size) for beginning, token_ids in endings.items()}


def _source(structure: Mapping[str, Any]) -> str:
    [(kind, value)] = structure.items()
    if kind in ("json", "json_object"):
        return f"start: {json_rule(value if kind == 'json' else {'type': 'object'})}"
    if kind == "choice":
        return f"start: CHOICE\nCHOICE: {' | '.join(json.dumps(text, ensure_ascii=False) for text in value)}"
    try:
        return llguidance.grammar_from(kind, value)  # type: ignore[arg-type]
    except ValueError as error:
        raise InputError(f"the {kind} cannot be read: {str(error)[:_LONGEST_CAUSE]}") from error


@functools.lru_cache(maxsize=4)
def _tokens(tokenizer: Tokenizer, vocab_size: int, eos_token_ids: tuple[int, ...]) -> llguidance.LLTokenizer:
    try:
        return llguidance.LLTokenizer(tokenizer.definition(), n_vocab=vocab_size, eos_token=list(eos_token_ids))
    except ValueError as error:
        raise InputError(f"replies cannot be constrained with this tokenizer: {error}") from error


@functools.lru_cache(maxsize=_KEPT_GRAMMARS)
def _matcher(tokens: llguidance.LLTokenizer, source: str, what: str) -> llguidance.LLMatcher:
    def build() -> llguidance.LLMatcher:
        matcher = llguidance.LLMatcher(tokens, source, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # only this shows that a grammar has no text at all
        return matcher

    with ThreadPoolExecutor(1) as compiler:
        with _stack_size_lock:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                building = compiler.submit(build)
            finally:
                threading.stack_size(usual)
        matcher = building.result()
    if matcher.is_error():
        raise InputError(f"{what} cannot be enforced: {cause_of(matcher)}")
    return matcher
