"""Rows of token ids that are padded on the right: their checks, and their prefill."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int32

from glmjax.chat.images.prompt import check_no_image_is_lost
from glmjax.errors import InputError
from glmjax.model.decoder import Decoder
from glmjax.model.parts.batch import Batch
from glmjax.model.parts.cache import Cache
from glmjax.sampling.token_ids import check_token_ids
from pallas_kernels.arrays.paging import PAGE_SIZE

PREFILL_CHUNK = 8192
T = TypeVar("T")


def as_array(name: str, value: Any) -> Any:
    try:
        return value if isinstance(value, jax.core.Tracer) else np.asarray(value)
    except ValueError as error:
        raise InputError(f"{name} must be a rectangular array: pad its rows to one width") from error


def checked_rows(
    model: Decoder, token_ids: Any, lengths: Any, new_tokens: int = 0
) -> tuple[Int32[Array, "batch width"], Int32[Array, " batch"]]:
    token_ids, lengths = as_array("token_ids", token_ids), as_array("lengths", lengths)
    integers = all(np.issubdtype(array.dtype, np.integer) for array in (token_ids, lengths))
    if not integers or token_ids.ndim != 2 or not token_ids.size or lengths.shape != token_ids.shape[:1]:
        raise InputError(
            "token_ids and lengths must be integer arrays of shapes [batch, width] and [batch], "
            f"not {token_ids.dtype}{list(token_ids.shape)} and {lengths.dtype}{list(lengths.shape)}"
        )
    longest = width = token_ids.shape[1]
    if isinstance(lengths, np.ndarray):
        longest = lengths.max()
        if lengths.min() < 1 or longest > width:
            raise InputError(f"lengths must lie between 1 and the width of token_ids, {width}, not {lengths.tolist()}")
        if isinstance(token_ids, np.ndarray):
            used = token_ids[np.arange(width) < lengths[:, None]]
            check_token_ids("token_ids", [int(used.min()), int(used.max())], model.config.vocab_size)
            check_no_image_is_lost(used.tolist(), model.config.vision)
    if longest + new_tokens > (limit := model.config.max_position_embeddings):
        more = f" and {new_tokens} new ones exceed" if new_tokens else " exceeds"
        raise InputError(f"a prompt of {longest} tokens{more} the model's limit of {limit}")
    return token_ids.astype(np.int32), lengths.astype(np.int32)


def page_table_for(model: Decoder, batch: int, tokens: int) -> Int32[Array, "batch pages"]:
    """`batch` is a multiple of the ranks, and each rank numbers its own pages."""
    pages = -(-tokens // PAGE_SIZE)
    return jnp.arange(batch * pages, dtype=jnp.int32).reshape(batch, pages) % (batch // model.ranks * pages)


def prefill(
    model: Decoder,
    token_ids: Int32[Array, "batch width"],
    lengths: Int32[Array, " batch"],
    page_table: Int32[Array, "batch pages"],
    collect: Callable[[T, Batch, Float[Array, "tokens hidden"]], T],
    collected: T,
) -> tuple[T, Cache]:
    """Runs each rank's rows packed end to end, a chunk at a time, and collects from each chunk's hidden states."""
    ranks, ends = model.ranks, lengths.reshape(model.ranks, -1).cumsum(axis=1).reshape(-1)
    chunk, starts = min(token_ids.size // ranks, PREFILL_CHUNK), ends - lengths

    def run_chunk(index: Int32[Array, ""], carry: tuple[T, Cache]) -> tuple[T, Cache]:
        collected, cache = carry
        past, upto = (jnp.clip(edge * chunk - starts, 0, lengths) for edge in (index, index + 1))
        batch = Batch(jnp.zeros(ranks * chunk, jnp.int32), upto - past, past, page_table, ranks=ranks)
        rows = batch.rows()
        hidden, cache = model(batch.with_tokens(token_ids[rows.sequences, rows.lengths - 1]), cache)
        return collect(collected, batch, hidden), cache

    cache = model.new_cache(page_table.size // ranks, len(lengths) // ranks)
    return jax.lax.fori_loop(0, -(-ends.max() // chunk), run_chunk, (collected, cache))
