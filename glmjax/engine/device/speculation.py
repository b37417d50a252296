"""Drafting with the checkpoint's MTP layer.

Every token that a request receives is the main model's own sample, with the noise of its position. A draft that equals
that sample only makes the next row's sample valid too. So drafts change the speed and never the distribution.
Rejected drafts leave rows in the caches, past the sequence's length, where the next step overwrites them.
Only KDA's matrices cannot be overwritten so, and `Decoder.keep` settles them.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int32

from glmjax.model.decoder import Decoder
from glmjax.model.mtp import Reused
from glmjax.model.parts.batch import Batch
from glmjax.model.parts.cache import Cache
from glmjax.model.parts.per_device import take_own_rows
from glmjax.sampling.head import guess
from glmjax.sampling.sampler import Sampler

_Drafting = tuple[Int32[Array, " sequences"], Float[Array, "sequences hidden"], Cache]


def count_accepted(
    drafts: Int32[Array, "sequences drafts"], sampled: Int32[Array, "sequences 1+drafts"]
) -> Int32[Array, " sequences"]:
    return jnp.cumprod(drafts == sampled[:, :-1], axis=1, dtype=jnp.int32).sum(axis=1)


def draft_tokens(
    model: Decoder,
    following: Batch,
    hidden: Float[Array, "tokens hidden"],
    cache: Cache,
    last_rows: Int32[Array, " sequences"],
    lengths: Int32[Array, " sequences"],
    sampler: Sampler,
    count: int,
) -> tuple[Int32[Array, "sequences count"], Cache]:
    """Fills the draft layer's caches for a step's rows, then drafts on from each sequence's last accepted row.

    `following` is the step's batch with each token replaced by the next. `lengths` count up to that last row.
    """
    hidden, cache, selected = model.draft(following, hidden, cache)
    hidden, selected = take_own_rows(model, (hidden, selected), last_rows)
    first = guess(model, hidden, sampler, lengths + 1)
    if count == 1:
        return first[:, None], cache

    def draft_next(carry: _Drafting, ahead: Int32[Array, ""]) -> tuple[_Drafting, Int32[Array, " sequences"]]:
        token_ids, hidden, cache = carry
        shares_index = model.config.index_share_for_mtp_iteration
        past = lengths - 1 + (0 if shares_index else ahead)
        counts = jnp.minimum(following.counts, 1)
        batch = replace(following, token_ids=token_ids, counts=counts, past=past, per_sequence=1, decoding_rows=None)
        hidden, cache, _ = model.draft(batch, hidden, cache, Reused(selected, ahead) if shares_index else None)
        token_ids = guess(model, hidden, sampler, lengths + 1 + ahead)
        return (token_ids, hidden, cache), token_ids

    (_, _, cache), rest = jax.lax.scan(draft_next, (first, hidden, cache), jnp.arange(1, count))
    return jnp.concatenate([first[:, None], rest.T], axis=1), cache
