"""Engines that several tests share, since each takes a while to compile."""

import functools

from glmjax.engine.batching import run_requests
from glmjax.engine.options import EngineOptions
from glmjax.engine.setup import Setup


def demo_engine(drafts, model="demo"):
    return _demo_engine(drafts, model)


@functools.cache
def _demo_engine(drafts, model):
    """Twelve sequences at once, and pages for only a few long sequences."""
    speculation = {"method": "mtp", "num_speculative_tokens": drafts} if drafts else None
    sizes = {"max_model_len": 380, "max_num_seqs": 12, "max_num_batched_tokens": 64, "num_gpu_blocks_override": 16}
    setup = Setup(EngineOptions(model=model, **sizes, speculative_config=speculation, dtype="float32"))
    return setup.start(), setup.prompter


def complete(engine, requests):
    """Each request's first completion."""
    return [completions[0] for _, completions in sorted(run_requests(engine, requests), key=lambda pair: pair[0])]


def scratch_share_of_copies(engine):
    """The scratch memory for moving pages to or from the host, over the latents' bytes. A copy would make it 1."""
    offload, cache = engine.runner._offload, engine.runner.cache
    programs, places = offload._programs["pages"], offload._places("pages", [])
    lowered = programs.take.lower(cache, places), programs.put.lower(cache, places, programs.take(cache, places))
    most = max(each.compile().memory_analysis().temp_size_in_bytes for each in lowered)
    return most / cache.latent.data.addressable_data(0).nbytes
