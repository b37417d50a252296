"""Turns the options into sizes, given the model and the memory that its weights leave."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from glmjax.engine.image_sizes import ring_bytes, tower_scratch_bytes
from glmjax.engine.options import EngineOptions
from glmjax.engine.scheduling.scheduler import LOADS_A_STEP, overshoot
from glmjax.errors import InputError
from glmjax.loading.host_memory import host_bytes
from glmjax.loading.platform import LARGEST_GAP_BYTES
from glmjax.model.decoder import Decoder
from glmjax.model.parts.cache import Cache
from glmjax.model.parts.copies import advice_on_copies
from pallas_kernels.arrays.paging import PAGE_SIZE
from pallas_kernels.attention.dense_prompts import key_room
from pallas_kernels.indexer.select_keys import SCORE_BYTES

AMPLE_BYTES = 128 * 10**9  # as the free memory, where only the steps' shapes are wanted
_CPU_CACHE_BYTES = 2**30
_REFERENCE_SCRATCH_BYTES = 12 * 2**30  # the xla kernels gather keys and widen weights
_SPARE_INDEX_BYTES = 3 * 2**30  # see `addressable_layers`
_PAGE_QUANTUM = 256  # free memory varies a little between starts, and the pool's size is part of every program
_SNAPSHOT_SHARE = 0.25  # of the cache's memory, by default
_RETAINED = 4  # a pool of more than this many times what can run at once is not worth its memory
_BLOCK_PAGES = 64  # that travel to and from the host together
SAVES_IN_FLIGHT = 2  # calls, each of up to LOADS_A_STEP blocks


class StepShape(NamedTuple):
    """Of each rank's part of a step."""

    tokens: int
    sequences: int
    per_sequence: int | None  # set for a step that only decodes


class HostSizes(NamedTuple):
    blocks: int
    block_pages: int
    snapshots: int


@dataclass(frozen=True)
class Sizes:
    """The counts are those of each data-parallel rank."""

    max_model_len: int
    max_sequences: int
    token_budget: int
    drafts: int
    pages: int
    snapshots: int = 0
    ranks: int = 1
    host: HostSizes | None = None

    @property
    def concurrency(self) -> int:
        return self.ranks * self.max_sequences

    @property
    def cache_tokens(self) -> int:
        return self.ranks * self.pages * PAGE_SIZE

    def step_shapes(self, growth: int = 2) -> list[StepShape]:
        """What steps are padded to."""
        rows = 1 + self.drafts
        decode = [StepShape(n * rows, n, rows) for n in _ladder(1, self.max_sequences, growth)]
        return decode + [StepShape(n, min(n, self.max_sequences), None) for n in _ladder(64, self.token_budget, growth)]

    def state_row(self, rank: int, state_index: int) -> int:
        return rank * (self.max_sequences + 1) + state_index

    @property
    def snapshot_indices(self) -> range:
        """They follow the sequences' state indices and the one that padding uses."""
        return range(self.max_sequences + 1, self.max_sequences + 1 + self.snapshots)

    @property
    def pages_per_sequence(self) -> int:
        return _pages_for(self.max_model_len, self.drafts)


def choose_sizes(model: Decoder, options: EngineOptions, free_bytes: int | None) -> Sizes:
    """`model` need not have its weights yet. `free_bytes` is what they leave on a device, if that is known."""
    on_cpu = model.runtime.backend.architecture.name == "cpu"
    drafts, limit = options.drafts, model.config.max_position_embeddings
    token_budget = options.max_num_batched_tokens or max(
        256 if on_cpu else 8192, (options.max_num_seqs or 0) * (1 + drafts)
    )
    max_sequences = options.max_num_seqs or max(min(16 if on_cpu else 64, token_budget // (1 + drafts)), 1)
    if token_budget < max_sequences * (1 + drafts):
        raise InputError(
            f"max_num_batched_tokens is {token_budget}, but {max_sequences} sequences with {drafts} drafts each "
            f"take {max_sequences * (1 + drafts)} tokens a step"
        )
    length = options.max_model_len or limit
    if length > limit:
        raise InputError(f"max_model_len is {length}, but the model's limit is {limit} (max_position_embeddings)")

    _check_ptpc_windows(model, token_budget)

    page_bytes, state_bytes, needed = bytes_per_page(model), bytes_per_state(model, drafts), _pages_for(length, drafts)
    if free_bytes is None:
        if not on_cpu and not options.num_gpu_blocks_override:
            raise InputError(
                "JAX does not report this device's free memory: unset XLA_PYTHON_CLIENT_ALLOCATOR, "
                "or size the cache with --num-gpu-blocks-override in the commands that take it"
            )
        snapshots = _snapshot_count(model, options, _CPU_CACHE_BYTES, max_sequences)
        asked = options.num_gpu_blocks_override or needed * bool(options.max_model_len)
        room = max(_CPU_CACHE_BYTES // page_bytes, min(asked, host_bytes() // page_bytes) if on_cpu else asked)
    else:
        scratch = scratch_bytes(model, token_budget, max_sequences * (1 + drafts))
        scratch += _staging_bytes(model, drafts) if options.kv_offloading_size else 0
        memory = free_bytes - scratch - (max_sequences + 1) * state_bytes
        snapshots = _snapshot_count(model, options, memory, max_sequences)
        room = max(memory - snapshots * state_bytes, 0) // page_bytes
        room = min(room - room % _PAGE_QUANTUM if room > 8 * _PAGE_QUANTUM else room, 2**31 // PAGE_SIZE - 1)
    pages = options.num_gpu_blocks_override or min(room, _RETAINED * max_sequences * needed)
    if pages > room:
        raise InputError(f"num_gpu_blocks_override is {pages}, but memory has room for {room} pages")

    fitting = pages * PAGE_SIZE - overshoot(drafts)
    if fitting < (options.max_model_len or 2):
        raise InputError(
            f"the cache has room for {max(fitting, 0)} tokens, fewer than max_model_len ({length}): lower that, "
            "raise --gpu-memory-utilization, lower --max-num-batched-tokens or use --kv-cache-dtype fp8"
            + "; recurrent states take memory too, by --max-num-seqs and --state-cache-memory-bytes" * bool(snapshots)
            + advice_on_copies(model)
        )
    host = _host_sizes(model, options, pages, bool(snapshots))
    return Sizes(min(length, fitting), max_sequences, token_budget, drafts, pages, snapshots, model.ranks, host)


def bytes_per_page(model: Decoder) -> int:
    """On each device."""
    return sum(page_parts(model))


def page_parts(model: Decoder) -> tuple[int, int]:
    """The bytes of a page's latents on each device, and of its index keys."""
    page = jax.eval_shape(lambda: model.new_cache(1, 0))
    return _bytes_of(page.latent) // model.runtime.layout.shards("latents"), _bytes_of(page.index_keys) // model.ranks


def bytes_per_state(model: Decoder, drafts: int = 0) -> int:
    """What a sequence holds on each device whatever its length."""
    return sum(_state_parts(model, drafts))


def _state_parts(model: Decoder, drafts: int) -> tuple[int, int]:
    """Its open pools' bytes on each device, and those of KDA's state, which alone goes to the host."""
    cache = jax.eval_shape(lambda: model.new_cache(0, 1, drafts))
    recurrent = _bytes_of(cache.recurrent) // model.runtime.layout.shards("heads")
    return _bytes_of(cache.open_pools) // model.ranks, recurrent // model.ranks


def scratch_bytes(model: Decoder, tokens: int, sampled_rows: int) -> int:
    """A bound on what a step needs on each device besides weights and cache, with room for two steps in flight."""
    config, backend, layout = model.config, model.runtime.backend, model.runtime.layout
    heads = config.num_attention_heads // layout.ways("heads")
    # Over a split cache: all devices' queries, and their results before and after packing. Gathered pages take less.
    sent_heads = heads * layout.ways("positions") * (layout.ways("positions") > 1)
    assignment = config.hidden_size + config.moe_intermediate_size // layout.ways("expert_mlp")
    values_per_token = (
        9 * config.hidden_size
        + layout.ways("moe_tokens") * (config.num_experts_per_tok + 3) * assignment
        + 3 * heads * (config.kv_lora_rank + config.qk_rope_head_dim)
        + 3 * sent_heads * (config.kv_lora_rank + config.qk_rope_head_dim)
        + 2 * config.index_n_heads * config.index_head_dim
        + config.intermediate_size // layout.ways("mlp")
        + (5 * config.hyper.streams * config.hidden_size if config.hyper else 0)
        + (24 * config.kda.heads * config.kda.head_width // layout.ways("heads") if config.kda else 0)
    )
    per_token = values_per_token * backend.dtype.itemsize + 6 * 4 * config.index_topk
    sampling = 4 * config.vocab_size * max(4 * sampled_rows, 10 * 64)  # or scoring, which sorts 64 rows at a time
    reference = _REFERENCE_SCRATCH_BYTES if backend.kernels != "triton" else 0
    reference += _SPARE_INDEX_BYTES * (backend.kernels == "pallas")
    reach, keys = key_room(backend, tokens, heads)
    expanded = heads * (config.qk_nope_head_dim + config.v_head_dim) + config.qk_rope_head_dim
    dense = keys * expanded * backend.dtype.itemsize + 2 * tokens * reach // 8  # and two masks
    images = ring_bytes(model) + tower_scratch_bytes(model)
    return math.ceil(1.25 * (tokens * per_token + dense + SCORE_BYTES + sampling)) + reference + images


def _snapshot_count(model: Decoder, options: EngineOptions, memory: int, max_sequences: int) -> int:
    budget = options.state_cache_memory_bytes
    if budget and not model.config.kda:
        raise InputError("state_cache_memory_bytes needs a model with KDA layers: this one has no recurrent state")
    if not model.config.kda or not options.enable_prefix_caching:
        return 0
    each = bytes_per_state(model, options.drafts)
    if budget is None:  # a power of two, since the count is part of every program
        return min(1 << (max(int(_SNAPSHOT_SHARE * memory / each), 1).bit_length() - 1), 2 * _RETAINED * max_sequences)
    if budget < each:
        raise InputError(f"state_cache_memory_bytes is {budget}, but one snapshot takes {each} on each device")
    if budget > (limit := host_bytes() if model.runtime.backend.architecture.name == "cpu" else memory):
        raise InputError(f"state_cache_memory_bytes is {budget}, but only {max(limit, 0)} are free")
    return budget // each


def _host_sizes(model: Decoder, options: EngineOptions, pages: int, with_snapshots: bool) -> HostSizes | None:
    """A block divides among a rank's devices, and is a small part of the cache."""
    if not options.kv_offloading_size:
        return None
    layout = model.runtime.layout
    devices, each_device = layout.peers("mesh", without="sequences").count, 2**30 / layout.ways("mesh")
    block_pages = max(min(_BLOCK_PAGES, pages // 8) // devices, 1) * devices
    block, (_, state) = block_pages * _host_bytes_per_page(model), _state_parts(model, options.drafts)
    memory = options.kv_offloading_size * each_device
    snapshots = max(int(_SNAPSHOT_SHARE * memory / state), 1) if with_snapshots else 0
    if (blocks := int((memory - snapshots * state) // block)) < 1:
        least = (block + state * with_snapshots) / (1 - _SNAPSHOT_SHARE * with_snapshots) / each_device
        raise InputError(f"kv_offloading_size is {options.kv_offloading_size:g} GiB, and must be over {least:.3g}")
    return HostSizes(blocks, block_pages, snapshots)


def _host_bytes_per_page(model: Decoder) -> float:
    """Each device's share."""
    (latents, index_keys), copies = page_parts(model), Cache.copies(model.runtime.layout)
    return float(latents / copies.latent.count + index_keys / copies.index_keys.count)


def _staging_bytes(model: Decoder, drafts: int) -> int:
    """For the blocks on their way to and from the host, a blank one and a gap. Gathered ones fit a step's scratch."""
    block = max(_BLOCK_PAGES * _host_bytes_per_page(model), bytes_per_state(model, drafts))
    in_flight = (SAVES_IN_FLIGHT + 1 + 2) * LOADS_A_STEP
    return math.ceil((in_flight + 1) * block) + 2 * LARGEST_GAP_BYTES


def _check_ptpc_windows(model: Decoder, token_budget: int) -> None:
    for part, window in model.runtime.ptpc._asdict().items():
        if window and window.start > token_budget:
            raise InputError(
                f"kda_ptpc would never run for KDA's {part}: its window starts at {window.start} tokens a step, "
                f"and max_num_batched_tokens is {token_budget}"
            )


def _ladder(smallest: int, largest: int, growth: int) -> list[int]:
    sizes = [smallest]
    while sizes[-1] < largest:
        sizes.append(sizes[-1] * growth)
    return [*sizes[:-1], largest]


def _bytes_of(arrays: Any) -> int:
    return sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(arrays))


def _pages_for(length: int, drafts: int) -> int:
    return -(-(length + overshoot(drafts)) // PAGE_SIZE)
