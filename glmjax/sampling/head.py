"""From hidden states to tokens, with each device at work on its own share of the logits.

A data-parallel rank takes its own sequences. Devices that split the vocabulary trade their columns for whole rows to
sample, and keep their columns to guess.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int32, UInt32

from glmjax.model.decoder import Decoder
from glmjax.model.parts.per_device import on_each_device
from glmjax.sampling.sampler import GENERATED, Sampler, draft_scores, sample_rows


class Histories(NamedTuple):
    """What the penalties go by. A row of logits gets a history only on the device that samples it."""

    table: Int32[Array, "states vocab"]  # each rank's in turn
    state_indices: Int32[Array, " sequences"]  # in the rank's part of the table
    drafts: Int32[Array, "sequences drafts"]

    def of_rows(self, sequences: Int32[Array, " rows"], offsets: Int32[Array, " rows"]) -> Int32[Array, "rows vocab"]:
        """With the first `offsets` drafts counted as generated."""
        histories, ids = self.table[self.state_indices[sequences]], jnp.arange(self.table.shape[1])
        for number, drafts in enumerate(self.drafts[sequences].T):
            histories += GENERATED * (jnp.where(number < offsets, drafts, -1)[:, None] == ids)
        return histories


class Steering(NamedTuple):
    """Like a history, a mask is unpacked only on the device that samples its row."""

    masks: UInt32[Array, "sequences 1+drafts words"]  # a bit for each allowed token, the lowest first
    biased_ids: Int32[Array, "sequences biased"]
    biases: Float[Array, "sequences biased"]

    def apply(
        self, logits: Float[Array, "rows vocab"], sequences: Int32[Array, " rows"], offsets: Int32[Array, " rows"]
    ) -> Float[Array, "rows vocab"]:
        rows, vocab = logits.shape
        bits = self.masks[sequences, offsets][:, :, None] >> jnp.arange(32, dtype=jnp.uint32) & 1
        biased = logits.at[jnp.arange(rows)[:, None], self.biased_ids[sequences]].add(
            self.biases[sequences], mode="drop"
        )
        return jnp.where(bits.reshape(rows, -1)[:, :vocab], biased, -jnp.inf)


def sample(
    model: Decoder,
    hidden: Float[Array, "sequences 1+drafts hidden"],
    sampler: Sampler,
    histories: Histories,
    first_positions: Int32[Array, " sequences"],
    steering: Steering | None = None,
) -> tuple[Int32[Array, "sequences 1+drafts"], Float[Array, "sequences 1+drafts"]]:
    """Tokens and log-probabilities: each row's as plain decoding would give it if the drafts before it were right."""
    packed, _ = on_each_device(model, _sample, None, hidden, sampler, histories, first_positions, steering)
    return packed[..., 0], packed[..., 1].view(jnp.float32)


def guess(
    model: Decoder, hidden: Float[Array, "sequences hidden"], sampler: Sampler, positions: Int32[Array, " sequences"]
) -> Int32[Array, " sequences"]:
    """A draft of what `sample` will give."""
    return on_each_device(model, _guess, None, hidden, sampler, positions)[0]


def _sample(
    model: Decoder,
    _cache: None,
    hidden: Float[Array, "sequences 1+drafts hidden"],
    sampler: Sampler,
    histories: Histories,
    first_positions: Int32[Array, " sequences"],
    steering: Steering | None,
) -> tuple[Int32[Array, "sequences 1+drafts 2"], None]:
    runtime, (_, run, width) = model.runtime, hidden.shape

    def whole_rows(logits: Float[Array, "rows vocab"], rows: Int32[Array, " rows"]) -> Int32[Array, "rows 2"]:
        sequences, offsets = rows // run, rows % run
        options, positions = jax.tree.map(lambda each: each[sequences], sampler), first_positions[sequences] + offsets
        steered = None if steering is None else steering.apply(logits, sequences, offsets)
        own_histories = histories.of_rows(sequences, offsets)
        tokens, logprobs = sample_rows(runtime, logits, options, own_histories, positions, steered)
        return jnp.stack([tokens, logprobs.view(jnp.int32)], axis=1)

    packed = runtime.layout.peers("vocab").on_whole_rows(whole_rows, model.own_logits(hidden.reshape(-1, width)))
    return packed.reshape(-1, run, 2), None


def _guess(
    model: Decoder,
    _cache: None,
    hidden: Float[Array, "sequences hidden"],
    sampler: Sampler,
    positions: Int32[Array, " sequences"],
) -> tuple[Int32[Array, " sequences"], None]:
    def scores(logits: Float[Array, "rows columns"], first_id: Int32[Array, ""] | int) -> Float[Array, "rows columns"]:
        return draft_scores(model.runtime, logits, first_id, sampler, positions, model.config.vocab_size)

    return model.runtime.layout.peers("vocab").argmax(scores, model.own_logits(hidden)), None
