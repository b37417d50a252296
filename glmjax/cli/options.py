"""Flags that several commands share. Each group reaches its command as one object."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Annotated, Any

from typer import Context, Option

from glmjax.engine.options import EngineOptions
from glmjax.errors import InputError
from glmjax.textfiles import parse_json_object

if TYPE_CHECKING:
    from glmjax.client import ServerClient

Flags = Mapping[str, tuple[Any, Any]]  # for each name: its annotated type, and its default
Command = Callable[..., None]


def _flag(kind: Any, default: Any, text: str, *names: str) -> tuple[Any, Any]:
    return Annotated[kind, Option(*names, help=text)], default


MODEL_FLAGS: Flags = {
    "model": _flag(str | None, None, "A folder, a Hugging Face name, or a toy: demo (the default), demo-flash."),
    "sharding": _flag(str | None, None, "single, tp4, tp8, tp8-ep8, dp8-ep8, or a sharding file."),
    "tensor_parallel_size": _flag(int | None, None, "In place of --sharding.", "--tensor-parallel-size", "-tp"),
    "dtype": _flag(str, "auto", "bfloat16, or float32 for exact mode (the default on a CPU)."),
    "kernels": _flag(str, "auto", "triton (the default on a GPU), pallas, or xla for the plain JAX reference."),
    "kv_cache_dtype": _flag(str, "auto", "bfloat16 or fp8. By default it follows --dtype."),
    "kda_ptpc": _flag(str | None, None, "Flash's projections to run in FP8: qkv_proj,f_a_proj,g_a_proj and/or o_proj."),
    "fuse_shared_expert": _flag(str, "auto", "Run it as one more routed expert: on, off, or auto (where it gains)."),
    "tile_table": _flag(str | None, None, "A file of tile rules, which come before the bundled ones."),
    "gpu_memory_utilization": _flag(float | None, None, "The share of each GPU to take.  [default: 0.9]"),
}
ENGINE_FLAGS: Flags = {
    "max_model_len": _flag(int | None, None, "The most tokens of a prompt and its output."),
    "max_num_seqs": _flag(int | None, None, "The most sequences that run at once."),
    "max_num_batched_tokens": _flag(int | None, None, "The most tokens of a step; longer prompts run in chunks."),
    "num_gpu_blocks_override": _flag(int | None, None, "The number of 64-token cache pages."),
    "enable_prefix_caching": _flag(bool, True, "Share the pages of prompts that start alike."),
    "state_cache_memory_bytes": _flag(int | None, None, "Memory on each GPU for Flash's state snapshots."),
    "speculative_config": _flag(str | None, None, 'For example {"method":"mtp","num_speculative_tokens":3}.'),
}
SHAPE_FLAGS: Flags = {
    "shape": _flag(
        str | None, None, "In place of --model: one GPU's share of glm-5.3, glm-5.3-mxfp4 or glm-5.3-flash."
    ),
    "layers": _flag(int | None, None, "Only the first layers of --shape, for a smaller GPU."),
}
HOST_FLAGS: Flags = {
    "nnodes": _flag(int, 1, "The number of hosts. Run the same command on each, but for --node-rank."),
    "node_rank": _flag(int, 0, "This host's number. Host 0 writes the results."),
    "master_addr": _flag(str | None, None, "The address of host 0."),
    "master_port": _flag(int, 29501, "A free port there."),
}
SERVER_FLAGS: Flags = {
    "base_url": _flag(str | None, None, "Use this OpenAI-compatible server. --model then names one of its models."),
    "api_key": _flag(str | None, None, "The server's key.  [default: $OPENAI_API_KEY]"),
}
SAMPLING_FLAGS: Flags = {
    "max_tokens": _flag(int | None, None, "The most new tokens."),
    "temperature": _flag(float | None, None, "0 is greedy. This and the next three default to the checkpoint's."),
    "top_p": _flag(float | None, None, "Sample from the likeliest tokens that make up this probability."),
    "top_k": _flag(int | None, None, "Sample from this many of the likeliest tokens."),
    "min_p": _flag(float | None, None, "Drop tokens less likely than this share of the likeliest."),
    "presence_penalty": _flag(float, 0.0, "Subtracted from the logit of a token that was generated."),
    "frequency_penalty": _flag(float, 0.0, "Subtracted once for each time that it was."),
    "repetition_penalty": _flag(float | None, None, "Scales the logits of tokens in the prompt or the output."),
    "seed": _flag(int | None, None, "Makes sampling repeatable."),
}


def with_flags(parameter: str, flags: Flags, build: Callable[..., Any] = dict) -> Callable[[Command], Command]:
    """Replaces a command's `parameter` with these flags. The command receives `build(**their values)`."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(**values: Any) -> None:
            built = build(**{name: values.pop(name) for name in flags})
            command(**values, **{parameter: built})

        kept = [each for each in inspect.signature(command).parameters.values() if each.name != parameter]
        added = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
            for name, (annotation, default) in flags.items()
        ]
        run.__signature__ = inspect.Signature([*kept, *added])  # type: ignore[attr-defined]
        run.__annotations__ = {each.name: each.annotation for each in (*kept, *added)}
        return run

    return decorate


def engine_options(model: str | None, speculative_config: str | None = None, **values: Any) -> EngineOptions:
    config = None if speculative_config is None else parse_json_object("--speculative-config", speculative_config)
    return EngineOptions(model="demo" if model is None else model, speculative_config=config, **values)


def integer_list(name: str, text: str) -> list[int]:
    parts = [part.strip() for part in text.split(",")]
    if not all(part.isdecimal() and int(part) > 0 for part in parts):
        raise InputError(f"{name} must be positive integers with commas between them, not {text!r}")
    return [int(part) for part in parts]


def engine_or_server(context: Context, flags: dict[str, Any]) -> "EngineOptions | ServerClient":
    """What a command's model, engine and server flags stand for."""
    local = {name: value for name, value in flags.items() if name not in SERVER_FLAGS}
    if flags["base_url"] is None:
        refuse_flags(context, ["api_key"], "without --base-url")
        return engine_options(**local)
    refuse_flags(context, local.keys() - {"model"}, "with --base-url, since the server has its own engine")

    from glmjax.client import ServerClient

    return ServerClient(flags["base_url"], flags["api_key"], flags["model"])


def refuse_flags(context: Context, names: Iterable[str], reason: str) -> None:
    """Refuses those of the flags that were typed, even with their default values."""
    typed = [name for name in names if (source := context.get_parameter_source(name)) and source.name != "DEFAULT"]
    spellings = [
        "/".join([*flag.opts[:1], *flag.secondary_opts]) for flag in context.command.params if flag.name in typed
    ]
    if spellings:
        raise InputError(f"{', '.join(spellings)} cannot be used {reason}")
