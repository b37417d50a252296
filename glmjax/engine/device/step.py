"""A step's two device programs. `forward` runs the layers. `finish` samples, checks the drafts, and drafts again.

Each running sequence has a state that stays on the device, so a step can be queued before the host has seen
what the one before it sampled. A grammar's masks do depend on that, and the host makes them while `forward` runs.

Both programs overwrite the last step's results, because XLA rewrites a command buffer when any array in it moves.
"""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int32, UInt32

from glmjax.engine.device.speculation import count_accepted, draft_tokens
from glmjax.engine.sizing import Sizes, StepShape
from glmjax.model.decoder import Decoder
from glmjax.model.parts.batch import Batch, ImageRows
from glmjax.model.parts.cache import Cache
from glmjax.model.parts.per_device import take_own_rows
from glmjax.sampling.head import Histories, Steering, sample
from glmjax.sampling.params import MAX_TOP_LOGPROBS
from glmjax.sampling.sampler import GENERATED, OPTIONS, Sampler

FROM_DEVICE = -1
IMAGE_ROW = -1  # in place of a token id: the row's embedding is in `StepResults.hidden` when `forward` begins


class SequenceStates(NamedTuple):
    """Each rank's rows in turn. A rank's last row belongs to no sequence. Padding uses it."""

    page_table: Int32[Array, "states pages"]
    lengths: Int32[Array, " states"]  # tokens in the cache
    pending: Int32[Array, "states 1+drafts"]  # the last sampled token, then the drafts that follow it
    history: Int32[Array, "states vocab"]
    sampler: Sampler

    @classmethod
    def empty(cls, sizes: Sizes, vocab_size: int) -> "SequenceStates":
        rows = sizes.ranks * (sizes.max_sequences + 1)

        def zeros(*shape: int) -> Int32[Array, "states ..."]:
            return jnp.zeros((rows, *shape), jnp.int32)

        sampler = Sampler(zeros(2).astype(jnp.uint32), *(jnp.ones(rows, jnp.float32) for _ in OPTIONS))
        return cls(zeros(sizes.pages_per_sequence), zeros(), zeros(1 + sizes.drafts), zeros(vocab_size), sampler)


class SequenceInputs(NamedTuple):
    """What the host says about each sequence of a step. It travels as the rows of one array."""

    state_row: Int32[Array, " sequences"]
    new_tokens: Int32[Array, " sequences"]
    past: Int32[Array, " sequences"]  # FROM_DEVICE when decoding: then the tokens come from there too
    next_token: Int32[Array, " sequences"]  # after a prompt chunk; FROM_DEVICE if it is to be sampled
    last_page_index: Int32[Array, " sequences"]
    last_page: Int32[Array, " sequences"]


class Sampled(NamedTuple):
    """The first `counts` entries of a row are real."""

    token_ids: Int32[Array, "sequences 1+drafts"]
    logprobs: Float[Array, "sequences 1+drafts"]
    pending: Int32[Array, "sequences 1+drafts"]  # as in `SequenceStates`
    counts: Int32[Array, " sequences"]

    def pack(self) -> Int32[Array, "sequences columns"]:
        columns = [self.token_ids, self.logprobs.view(jnp.int32), self.pending, self.counts[:, None]]
        return jnp.concatenate(columns, axis=1)  # one array, so one copy to the host

    @classmethod
    def unpack(cls, packed: Int32[np.ndarray, "sequences columns"]) -> "Sampled":
        token_ids, logprobs, pending = np.split(packed[:, :-1], 3, axis=1)
        return cls._make([token_ids, logprobs.view(np.float32), pending, packed[:, -1]])


class StepResults(NamedTuple):
    inputs: Int32[Array, " inputs"]  # the token ids, then the rows of `SequenceInputs`
    hidden: Float[Array, "tokens hidden"]
    sampled: Int32[Array, "sequences columns"]

    @classmethod
    def empty(cls, model: Decoder, sizes: Sizes, shape: StepShape) -> "StepResults":
        tokens, sequences = sizes.ranks * shape.tokens, sizes.ranks * shape.sequences
        return cls(
            jnp.zeros(tokens + len(SequenceInputs._fields) * sequences, jnp.int32),
            jnp.zeros((tokens, model.config.hidden_size), model.runtime.backend.dtype),
            jnp.zeros((sequences, 3 * (1 + sizes.drafts) + 1), jnp.int32),
        )


class Scores(NamedTuple):
    logprobs: Float[Array, " rows"]
    top_token_ids: Int32[Array, "rows top"]
    top_logprobs: Float[Array, "rows top"]


def empty_state(model: Decoder, sizes: Sizes) -> tuple[Cache, SequenceStates]:
    cache = model.new_cache(sizes.pages, sizes.snapshot_indices.stop, sizes.drafts)
    return cache, SequenceStates.empty(sizes, model.config.vocab_size)


def reset_state(
    states: SequenceStates,
    state_row: Int32[Array, ""],
    pages: Int32[Array, " pages"],
    history: Int32[Array, " vocab"] | None,
    key: UInt32[Array, "2"],
    options: Float[Array, " options"],
) -> SequenceStates:
    sampler = Sampler(key, *options)
    return states._replace(
        page_table=states.page_table.at[state_row].set(pages),
        history=states.history.at[state_row].set(0 if history is None else history),
        sampler=jax.tree.map(lambda rows, value: rows.at[state_row].set(value), states.sampler, sampler),
    )


def forward(
    model: Decoder,
    shape: StepShape,
    cache: Cache,
    states: SequenceStates,
    results: StepResults,
    inputs: Int32[Array, " inputs"],
) -> tuple[Cache, SequenceStates, StepResults]:
    token_ids, given = _unpack(model, shape, inputs)
    states = states._replace(
        page_table=states.page_table.at[given.state_row, given.last_page_index].set(given.last_page)
    )
    batch = _batch(model, shape, states, token_ids, given)
    if model.config.vision and not shape.per_sequence:
        batch = replace(batch, images=ImageRows(token_ids == IMAGE_ROW, results.hidden))
    hidden, cache = model(batch, cache)
    return cache, states, results._replace(inputs=inputs, hidden=hidden)


def finish(
    model: Decoder,
    shape: StepShape,
    cache: Cache,
    states: SequenceStates,
    results: StepResults,
    steering: Steering | None,
) -> tuple[Cache, SequenceStates, StepResults]:
    (token_ids, given), hidden = _unpack(model, shape, results.inputs), results.hidden
    batch = _batch(model, shape, states, token_ids, given)
    own_rows, past, drafts = given.state_row, batch.past, states.pending.shape[1] - 1
    decoding, samples = given.past == FROM_DEVICE, given.next_token == FROM_DEVICE
    pending, sampler = states.pending[own_rows], jax.tree.map(lambda rows: rows[own_rows], states.sampler)

    # A decoding sequence is sampled after its last token and after each draft; a prompt chunk, after its last token.
    first_row = jnp.where(decoding, batch.starts, batch.last_rows)
    first_position = past + jnp.where(decoding, 1, given.new_tokens)
    to_sample = take_own_rows(model, hidden, first_row[:, None] + jnp.arange(1 + drafts))
    assert batch.state_indices is not None
    histories = Histories(states.history, batch.state_indices, pending[:, 1:])
    tokens, logprobs = sample(model, to_sample, sampler, histories, first_position, steering)
    accepted = jnp.where(decoding, count_accepted(pending[:, 1:], tokens), 0)
    lengths = first_position + accepted
    last_token = jnp.take_along_axis(tokens, accepted[:, None], axis=1)

    pending = last_token
    if drafts:
        cache = model.keep(batch, lengths - past, cache)
        following = jnp.roll(batch.token_ids, -1)
        following = _place(following, batch.starts, tokens, decoding)
        after_chunk = jnp.where(samples, tokens[:, 0], given.next_token)[:, None]
        following = _place(following, batch.last_rows, after_chunk, ~decoding & (given.new_tokens > 0))
        drafted, cache = draft_tokens(
            model, batch.with_tokens(following), hidden, cache, first_row + accepted, lengths, sampler, drafts
        )
        pending = jnp.concatenate([last_token, drafted], axis=1)

    emitted = samples[:, None] & (jnp.arange(1 + drafts) <= accepted[:, None])
    # Every device records every sequence. Left to share that out, XLA would all-reduce the whole table of histories.
    whole = model.runtime.layout.sharding()
    record = jax.shard_map(_record, mesh=whole.mesh, in_specs=whole.spec, out_specs=whole.spec)
    states = record(states, own_rows, lengths, pending, tokens, emitted)
    return cache, states, results._replace(sampled=Sampled(tokens, logprobs, pending, accepted + 1).pack())


def score(
    model: Decoder, hidden: Float[Array, "rows hidden"], targets: Int32[Array, " rows"], with_top: bool
) -> Scores:
    """The log-probability of each row's target and, if asked for, the likeliest tokens that have text."""
    logprobs = jax.nn.log_softmax(model.logits(hidden))
    with_text = logprobs[:, : model.runtime.text_vocab_size]
    top_logprobs, top_token_ids = jax.lax.top_k(with_text, min(MAX_TOP_LOGPROBS * with_top, with_text.shape[1]))
    return Scores(jnp.take_along_axis(logprobs, targets[:, None], axis=1)[:, 0], top_token_ids, top_logprobs)


def _unpack(
    model: Decoder, shape: StepShape, inputs: Int32[Array, " inputs"]
) -> tuple[Int32[Array, " tokens"], SequenceInputs]:
    token_ids, rows = jnp.split(inputs, [model.ranks * shape.tokens])
    return token_ids, SequenceInputs(*rows.reshape(len(SequenceInputs._fields), -1))


def _batch(
    model: Decoder, shape: StepShape, states: SequenceStates, token_ids: Int32[Array, " tokens"], given: SequenceInputs
) -> Batch:
    own_rows, decoding = given.state_row, given.past == FROM_DEVICE
    past, pages = jnp.where(decoding, states.lengths[own_rows], given.past), states.page_table[own_rows]
    state_indices = own_rows % (len(states.lengths) // model.ranks)
    if model.config.vision and not shape.per_sequence:
        token_ids = jnp.where(token_ids == IMAGE_ROW, model.config.vision.image_token_id, token_ids)
    batch = Batch(token_ids, given.new_tokens, past, pages, shape.per_sequence, state_indices, model.ranks)
    batch = batch.with_tokens(_place(token_ids, batch.starts, states.pending[own_rows], decoding))
    return batch if shape.per_sequence else batch.with_decoding(decoding, states.pending.shape[1])


def _record(
    states: SequenceStates,
    own_rows: Int32[Array, " sequences"],
    lengths: Int32[Array, " sequences"],
    pending: Int32[Array, "sequences 1+drafts"],
    tokens: Int32[Array, "sequences 1+drafts"],
    emitted: Bool[Array, "sequences 1+drafts"],
) -> SequenceStates:
    return states._replace(
        lengths=states.lengths.at[own_rows].set(lengths),
        pending=states.pending.at[own_rows].set(pending),
        history=states.history.at[own_rows[:, None], tokens].add(GENERATED * emitted),
    )


def _place(
    token_ids: Int32[Array, " tokens"],
    starts: Int32[Array, " sequences"],
    runs: Int32[Array, "sequences run"],
    chosen: Bool[Array, " sequences"],
) -> Int32[Array, " tokens"]:
    """Writes the chosen sequences' runs into a batch's tokens."""
    rows = jnp.where(chosen[:, None], starts[:, None] + jnp.arange(runs.shape[1]), token_ids.size)
    return token_ids.at[rows].set(runs, mode="drop")
