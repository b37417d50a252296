"""`glmjax.LLM`: continuous batching in the caller's process."""

import contextlib
import os
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Integral
from typing import Any

import jax

from glmjax.api.updating import Tensors, update_weights
from glmjax.chat.constraints import read_tool_choice, with_tools
from glmjax.chat.reasoning import params_for_prompt, reply_params
from glmjax.engine.batching import run_requests
from glmjax.engine.completion import Completion
from glmjax.engine.options import EngineOptions
from glmjax.engine.setup import Setup
from glmjax.errors import InputError, located
from glmjax.io.progress import item_progress
from glmjax.loading.options import ModelOptions
from glmjax.model.decoder import Decoder
from glmjax.sampling.params import SamplingParams

Prompt = str | Sequence[int]
Conversation = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None


@dataclass(frozen=True)
class RequestOutput:
    prompt_token_ids: list[int]
    prompt_logprobs: list[float | None] | None
    outputs: list[Completion]  # `n` of them


class LLM:
    """A loaded model and its engine. Use it from one thread at a time.

    Args:
        model, revision, download_dir, sharding, dtype, kernels, kv_cache_dtype, kda_ptpc, fuse_shared_expert,
            tile_table, language_model_only: as for `glmjax.load`. `model` may also be what that returns, which then
            settles the others.
        tensor_parallel_size: in place of `sharding`, splits everything that can be split this many ways.
        data_parallel_size: that many ranks, each of `tensor_parallel_size` devices. The experts are split over all.
        decode_context_parallel_size: how many of a rank's devices share one copy of the latent cache.
        enable_expert_parallel: with TP or DP, each device holds whole experts and not a part of every one.
        gpu_memory_utilization: the share of each GPU to take; 0.9 unless JAX was told otherwise.
        max_model_len: the most tokens of a prompt and its output. By default, or as -1, the model's limit or what fits.
        max_num_seqs: the most sequences that run at once, on each data-parallel rank. So are the next two counts.
        max_num_batched_tokens: the most tokens of a step. Longer prompts run in chunks.
        num_gpu_blocks_override: the number of 64-token cache pages. By default, what free memory holds.
        enable_prefix_caching: whether prompts that start alike share pages.
        state_cache_memory_bytes: the memory of each GPU in which the prefix cache keeps snapshots of KDA's state.
        kv_offloading_size: the GiB of host memory, for all GPUs together, that keep what the prefix cache evicts.
        speculative_config: `{"method": "mtp", "num_speculative_tokens": 3}` drafts with the checkpoint's MTP layer.
        chat_template: a Jinja file, or a template itself, in place of the checkpoint's.
        default_chat_template_kwargs: the template's variables, where `chat` does not set them.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | Decoder = "demo",
        *,
        revision: str | None = None,
        download_dir: str | os.PathLike[str] | None = None,
        sharding: str | os.PathLike[str] | None = None,
        tensor_parallel_size: int | None = None,
        data_parallel_size: int | None = None,
        decode_context_parallel_size: int | None = None,
        enable_expert_parallel: bool = False,
        dtype: str = "auto",
        kernels: str = "auto",
        kv_cache_dtype: str = "auto",
        kda_ptpc: str | Sequence[str] | None = None,
        fuse_shared_expert: str = "auto",
        tile_table: str | os.PathLike[str] | None = None,
        language_model_only: bool = False,
        gpu_memory_utilization: float | None = None,
        max_model_len: int | None = None,
        max_num_seqs: int | None = None,
        max_num_batched_tokens: int | None = None,
        num_gpu_blocks_override: int | None = None,
        enable_prefix_caching: bool = True,
        state_cache_memory_bytes: int | None = None,
        kv_offloading_size: float | None = None,
        speculative_config: Mapping[str, Any] | None = None,
        chat_template: str | os.PathLike[str] | None = None,
        default_chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        given = {name: value for name, value in locals().items() if name != "self"}
        with jax.set_mesh(None):
            setup = (
                Setup(_with_loaded(model, given), model)
                if isinstance(model, Decoder)
                else Setup(EngineOptions(**given))
            )
            self._prompter, self._engine = setup.prompter, setup.start()
        self._one_caller, self._interrupted = threading.RLock(), False

    @contextlib.contextmanager
    def _driving(self) -> Iterator[None]:
        """Recovers at the next call, where a second Ctrl-C can do no more harm than the first."""
        with self._one_caller, jax.set_mesh(None):
            if self._interrupted:
                self._engine.start_over()
            self._interrupted = True
            yield
            self._interrupted = False

    @property
    def model(self) -> Decoder:
        """For `glmjax.score` and `glmjax.generate`. It shares the engine's weights."""
        return self._engine.model

    def update_weights(self, tensors: Tensors) -> None:
        """As `glmjax.update_weights`. It empties the prefix cache, and recompiles no step."""
        with self._one_caller:
            update_weights(self.model, tensors)
            with self._driving():
                self._follow_weights()

    def _follow_weights(self) -> None:
        """Whoever has changed them, the cached prefixes are those of the old ones."""
        if self._engine.runner.follow(self.model):
            self._engine.reset_prefix_cache()

    def generate(self, prompts: Prompt | Sequence[Prompt], sampling_params: Params = None) -> list[RequestOutput]:
        """Continues raw text or token ids. `sampling_params` is one for all prompts, or a list with one for each."""
        if isinstance(prompts, Mapping) or not isinstance(prompts, Collection):
            raise InputError(f"prompts must be text, token ids or a list of either, not {type(prompts).__name__}")
        is_one = isinstance(prompts, str) or isinstance(next(iter(prompts), None), Integral)
        prompt_list: Sequence[Any] = [prompts] if is_one else prompts
        params, requests = _one_each(sampling_params, len(prompt_list)), []
        for number, (prompt, options) in enumerate(zip(prompt_list, params, strict=True)):
            with located(f"prompt {number}"):
                options = params_for_prompt(options, prompt)
                token_ids = self._prompter.encode(prompt, self._engine.sizes.max_model_len, options.cache_salt)
                self._engine.check(token_ids, options)
                token_ids[:] = map(int, token_ids)  # a list may hold NumPy's integers
                requests.append((token_ids, options))

        outputs = {}
        with self._driving(), item_progress("Generating", len(requests)) as advance:
            self._follow_weights()
            for place, completions in run_requests(self._engine, requests):
                outputs[place] = RequestOutput(list(requests[place][0]), completions[0].prompt_logprobs, completions)
                advance(1)
        return [outputs[place] for place in range(len(requests))]

    def reset_prefix_cache(self) -> None:
        """Later prompts are computed in full, as if nothing had run before them."""
        with self._driving():
            self._engine.reset_prefix_cache()

    def chat(
        self,
        conversations: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] = "auto",
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Replies through the checkpoint's chat template. The text is the model's own, think and tool tags included.

        `tools` and `tool_choice` are as in OpenAI's chat route: a forced call, or a strict tool's, follows its schema.
        """
        if not isinstance(conversations, list | tuple):
            raise InputError("conversations must be a list of messages, or a list of such lists")
        conversation_list: Sequence[Any] = (
            [conversations] if conversations and isinstance(conversations[0], Mapping) else conversations
        )
        choice, params = read_tool_choice(tool_choice), _one_each(sampling_params, len(conversation_list))
        prompts, offered = [], None if choice == "none" else tools
        for number, messages in enumerate(conversation_list):
            with located(f"conversation {number}"):
                prompts.append(self._prompter.render(messages, offered, chat_template_kwargs))
                params[number] = with_tools(reply_params(params[number], prompts[-1]), offered, choice)
        return self.generate(prompts, params)


def _with_loaded(model: Decoder, given: dict[str, Any]) -> EngineOptions:
    settled = {field.name: field.default for field in fields(ModelOptions) if field.name != "model"}
    if named := [
        name for name in (*settled, "gpu_memory_utilization") if given.get(name, settled.get(name)) != settled.get(name)
    ]:
        raise InputError(f"{named[0]} cannot be given with a loaded model: it was settled by glmjax.load")
    options = EngineOptions(
        **given | {field.name: getattr(model.origin.options, field.name) for field in fields(ModelOptions)}
    )
    if options.drafts and not model.mtp:
        raise InputError("speculative_config needs the draft layer: load the model with mtp=True")
    return options


def _one_each(sampling_params: Params, prompts: int) -> list[SamplingParams]:
    params = sampling_params if isinstance(sampling_params, Sequence) else [sampling_params] * prompts
    if len(params) != prompts:
        raise InputError(f"there are {prompts} prompts but {len(params)} SamplingParams")
    for options in params:
        if not isinstance(options, SamplingParams | None):
            raise InputError(f"sampling_params must be glmjax.SamplingParams, not {type(options).__name__}")
    return [options or SamplingParams() for options in params]
