"""Flags that several commands share. Each group reaches its command as one object."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Annotated, Any, get_args, get_type_hints

from typer import Context, Option

from glmjax.engine.options import EngineOptions
from glmjax.errors import InputError
from glmjax.io.textfiles import parse_json_object
from glmjax.io.validation import as_flag
from glmjax.loading.options import ModelOptions
from glmjax.parallel.hosts import Hosts
from glmjax.sampling.params import SamplingParams

if TYPE_CHECKING:
    from glmjax.clients.openai import ServerClient

Flags = Mapping[str, tuple[Any, Any]]  # for each name: its annotated type, and its default
Command = Callable[..., None]


def _flag(kind: Any, default: Any, text: str, *names: str) -> tuple[Any, Any]:
    return Annotated[kind, Option(*names, help=text)], default


def flags_of(options: Any) -> dict[str, tuple[Any, Any]]:
    """For a dataclass's fields that were declared with `flag`. What is no number or switch is typed as text."""
    flags, hints = {}, get_type_hints(options)
    for field in (field for field in dataclasses.fields(options) if "help" in field.metadata):
        hint = hints[field.name]
        kind = hint if {hint, *get_args(hint)} & {int, float, bool} else str | None
        long = as_flag(field.name) + f"/{as_flag(f'no_{field.name}')}" * (hint is bool)
        names = (long, field.metadata["short"]) if "short" in field.metadata else ()
        flags[field.name] = _flag(kind, field.default, field.metadata["help"], *names)
    return flags


SAMPLING_FLAGS, HOST_FLAGS, _ALL = flags_of(SamplingParams), flags_of(Hosts), flags_of(EngineOptions)
SHAPE_FLAGS = {name: _ALL[name] for name in ("shape", "layers")}
MODEL_FLAGS = {
    "model": _flag(str | None, None, "A folder, a Hugging Face name, or a toy: demo (the default), demo-flash."),
    **{name: _ALL[name] for name in (*flags_of(ModelOptions), "gpu_memory_utilization") if name not in SHAPE_FLAGS},
}
ENGINE_FLAGS = {name: flag for name, flag in _ALL.items() if name not in MODEL_FLAGS | SHAPE_FLAGS}
JSON_FLAGS = ("speculative_config", "default_chat_template_kwargs")
SERVER_FLAGS: Flags = {
    "base_url": _flag(str | None, None, "Use this OpenAI-compatible server. --model then names one of its models."),
    "api_key": _flag(str | None, None, "The server's key.  [default: $OPENAI_API_KEY]"),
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


def engine_options(model: str | None, **values: Any) -> EngineOptions:
    values |= {
        name: parse_json_object(as_flag(name), values[name]) for name in JSON_FLAGS if values.get(name) is not None
    }
    return EngineOptions(model="demo" if model is None else model, **values)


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

    from glmjax.clients.openai import ServerClient

    return ServerClient(flags["base_url"], flags["api_key"], flags["model"])


def refuse_flags(context: Context, names: Iterable[str], reason: str) -> None:
    """Refuses those of the flags that were typed, even with their default values."""
    typed = [name for name in names if (source := context.get_parameter_source(name)) and source.name != "DEFAULT"]
    spellings = [
        "/".join([*flag.opts[:1], *flag.secondary_opts]) for flag in context.command.params if flag.name in typed
    ]
    if spellings:
        raise InputError(f"{', '.join(spellings)} cannot be used {reason}")
