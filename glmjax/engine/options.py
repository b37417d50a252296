"""What to load and how to run it, under vLLM's names where it has them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from glmjax.errors import InputError
from glmjax.io.validation import Count, Must, OnlyKeys, checked, flag, integer, positive
from glmjax.loading.options import Location, ModelOptions

MAX_DRAFTS = 15
_Share = Annotated[float, positive(1)]


@dataclass(frozen=True)
class _Speculation:
    method: Annotated[str, Must('"mtp"', lambda method: method == "mtp")]
    num_speculative_tokens: Annotated[int, integer(1, MAX_DRAFTS)]


@dataclass(frozen=True, kw_only=True)
class EngineOptions(ModelOptions):
    """The arguments of `glmjax.LLM`, where they are described."""

    gpu_memory_utilization: _Share | None = flag(None, "The share of each GPU to take.  [default: 0.9]")
    max_model_len: Count | None = flag(None, "The most tokens of a prompt and its output, such as 128K; or auto.")
    max_num_seqs: Count | None = flag(None, "The most sequences that run at once.")
    max_num_batched_tokens: Count | None = flag(None, "The most tokens of a step; longer prompts run in chunks.")
    num_gpu_blocks_override: Count | None = flag(None, "The number of 64-token cache pages.")
    enable_prefix_caching: bool = flag(True, "Share the pages of prompts that start alike.")
    state_cache_memory_bytes: Count | None = flag(None, "Memory on each GPU for Flash's state snapshots.")
    kv_offloading_size: Annotated[float, positive(10**6)] | None = flag(
        None, "GiB of host memory, for all GPUs together, that keeps what the prefix cache evicts."
    )
    speculative_config: Mapping[str, Any] | None = flag(
        None, 'For example {"method":"mtp","num_speculative_tokens":3}.', short="-sc"
    )
    chat_template: Location | None = flag(None, "A Jinja file, or a template itself, in place of the checkpoint's.")
    default_chat_template_kwargs: Mapping[str, Any] | None = flag(
        None, 'For conversations that do not set them, such as {"enable_thinking":false}.'
    )

    def __post_init__(self) -> None:
        if isinstance(self.max_model_len, int | str) and self.max_model_len in (-1, "auto"):
            object.__setattr__(self, "max_model_len", None)
        checked(dict[str, Any] | None, self.default_chat_template_kwargs, "default_chat_template_kwargs")
        super().__post_init__()
        for name in ("state_cache_memory_bytes", "kv_offloading_size"):
            if getattr(self, name) and not self.enable_prefix_caching:
                raise InputError(f"{name} is memory for the prefix cache, which is off")
        if self.speculative_config is not None:
            config = checked(Annotated[_Speculation, OnlyKeys()], self.speculative_config, "speculative_config")
            object.__setattr__(self, "speculative_config", vars(config))

    @property
    def drafts(self) -> int:
        return self.speculative_config["num_speculative_tokens"] if self.speculative_config else 0
