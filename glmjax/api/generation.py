"""`glmjax.generate`: prefill, the decode loop, sampling and stop tokens in one XLA program."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int, Int32, PRNGKeyArray

from glmjax.api.calling import call, check_model
from glmjax.api.rows import as_array, checked_rows, page_table_for, prefill
from glmjax.errors import InputError
from glmjax.io.validation import checked, marked_fields
from glmjax.model.decoder import Decoder
from glmjax.model.parts.batch import Batch
from glmjax.model.parts.cache import Cache
from glmjax.sampling.head import Histories, sample
from glmjax.sampling.params import SamplingParams
from glmjax.sampling.sampler import GENERATED, IN_PROMPT, Sampler, with_defaults
from glmjax.sampling.token_ids import check_token_ids
from pallas_kernels.arrays.padding import pad_rows


class Generation(NamedTuple):
    """Entries from a row's length on are 0."""

    token_ids: Int32[Array, "batch max_new_tokens"]
    lengths: Int32[Array, " batch"]  # a stop token counts
    logprobs: Float[Array, "batch max_new_tokens"]  # before penalties, temperature and filters


def generate(
    model: Decoder,
    token_ids: Int[ArrayLike, "batch width"],
    lengths: Int[ArrayLike, " batch"],
    key: PRNGKeyArray,
    *,
    max_new_tokens: int,
    temperature: ArrayLike | None = None,
    top_p: ArrayLike | None = None,
    top_k: ArrayLike | None = None,
    min_p: ArrayLike | None = None,
    presence_penalty: ArrayLike | None = None,
    frequency_penalty: ArrayLike | None = None,
    repetition_penalty: ArrayLike | None = None,
    stop_token_ids: Sequence[int] | None = None,
) -> Generation:
    """Continues each row of `token_ids` after its first `lengths` tokens. What follows those in a row is not read.

    `key` is one PRNG key, or one for each row. A sampling option is a number or has one for each row, and None takes
    the checkpoint's default; so does `stop_token_ids`, where `()` never stops. Only a new shape compiles anew.

    This works inside `jax.jit` too, with `model` as an argument. Traced values cannot be checked.
    """
    given = dict(locals())
    check_model(model)
    defaults = model.runtime.defaults
    if not isinstance(max_new_tokens, int | np.integer) or max_new_tokens < 1:
        raise InputError(f"max_new_tokens must be a Python integer of at least 1, not {max_new_tokens!r}")
    token_ids, lengths = checked_rows(model, token_ids, lengths, max_new_tokens)
    options = {name: _per_row(name, value, len(lengths)) for name, value in with_defaults(given, defaults).items()}
    if not isinstance(key, jax.Array) or _key_shape(key) not in ((), lengths.shape):
        raise InputError(f"key must be a PRNG key such as jax.random.key(0), or an array of {len(lengths)} of them")
    stop_token_ids = defaults.stop_token_ids if stop_token_ids is None else stop_token_ids
    check_token_ids("stop_token_ids", stop_token_ids, model.config.vocab_size)
    stops = np.isin(np.arange(model.config.vocab_size), stop_token_ids)

    return call(_generate, model, (token_ids, lengths, key, options, stops), max_new_tokens=int(max_new_tokens))


class _Decoding(NamedTuple):
    done: Int32[Array, ""]  # tokens, in the rows that have not stopped
    running: Bool[Array, " batch"]
    history: Int32[Array, "batch vocab"]
    output: Generation


def _generate(
    model: Decoder,
    token_ids: Int32[Array, "batch width"],
    lengths: Int32[Array, " batch"],
    key: PRNGKeyArray,
    options: dict[str, Float[Array, " batch"]],
    stops: Bool[Array, " vocab"],
    max_new_tokens: int,
) -> Generation:
    keys = key if _key_shape(key) else jax.random.split(key, len(lengths))
    sampler = Sampler(jax.vmap(lambda key: jax.random.bits(key, (2,), jnp.uint32))(keys), **options)
    # Every rank takes as many rows. The added ones have no prompt.
    given, ranks = len(lengths), model.ranks
    token_ids, lengths, sampler = jax.tree.map(lambda rows: pad_rows(rows, ranks), (token_ids, lengths, sampler))
    batch, width = token_ids.shape
    rows, page_table = jnp.arange(batch), page_table_for(model, batch, width + max_new_tokens)

    def emit(state: _Decoding, hidden: Float[Array, "batch hidden"]) -> _Decoding:
        done, running, history, output = state
        histories = Histories(history, rows % (batch // ranks), drafts=jnp.zeros((batch, 0), jnp.int32))
        tokens, logprobs = (each[:, 0] for each in sample(model, hidden[:, None], sampler, histories, lengths + done))
        output = Generation(
            output.token_ids.at[:, done].set(jnp.where(running, tokens, 0)),
            output.lengths + running,
            output.logprobs.at[:, done].set(jnp.where(running, logprobs, 0)),
        )
        return _Decoding(done + 1, running & ~stops[tokens], history.at[rows, tokens].add(GENERATED), output)

    def decode(carry: tuple[_Decoding, Cache]) -> tuple[_Decoding, Cache]:
        state, cache = carry
        last = state.done - 1
        counts = state.running.astype(jnp.int32)  # a row that has stopped is padding, and costs little
        batch = Batch(state.output.token_ids[:, last], counts, lengths + last, page_table, 1, ranks=ranks)
        hidden, cache = model(batch, cache)
        return emit(state, hidden), cache

    def keep_last(last: Float[Array, "batch hidden"], chunk: Batch, hidden: Float[Array, "tokens hidden"]) -> Array:
        return jnp.where(chunk.counts[:, None] > 0, hidden[chunk.last_rows], last)

    nothing = jnp.zeros((batch, model.config.hidden_size), model.runtime.backend.dtype)
    hidden, cache = prefill(model, token_ids, lengths, page_table, keep_last, nothing)
    in_prompt = jnp.where(jnp.arange(width) < lengths[:, None], token_ids, stops.size)
    history = jnp.zeros((batch, stops.size), jnp.int32).at[rows[:, None], in_prompt].set(IN_PROMPT, mode="drop")
    shape = (batch, max_new_tokens)
    empty = Generation(jnp.zeros(shape, jnp.int32), jnp.zeros(batch, jnp.int32), jnp.zeros(shape, jnp.float32))
    first = emit(_Decoding(jnp.int32(0), lengths > 0, history, empty), hidden)
    last, _ = jax.lax.while_loop(
        lambda carry: (carry[0].done < max_new_tokens) & carry[0].running.any(), decode, (first, cache)
    )
    return jax.tree.map(lambda rows: rows[:given], last.output)


def _key_shape(key: PRNGKeyArray) -> tuple[int, ...] | None:
    if jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key):
        return key.shape
    return key.shape[:-1] if key.dtype == jnp.uint32 and key.ndim else None


def _per_row(name: str, value: ArrayLike, batch: int) -> Float[ArrayLike, " batch"]:
    values = as_array(name, value)
    if values.shape not in ((), (batch,)):
        raise InputError(f"{name} must be one number, or one for each of the {batch} rows, not of shape {values.shape}")
    if isinstance(values, np.ndarray):
        for each in values.reshape(-1).tolist():
            checked(marked_fields(SamplingParams)[name], each, name)
    return values.astype(np.float32) + np.zeros(batch, np.float32)
