"""`glmjax serve`: the OpenAI-compatible server."""

from typing import Annotated, Any

from typer import Argument, Exit, Option

from glmjax.cli.options import ENGINE_FLAGS, MODEL_FLAGS, SHAPE_FLAGS, engine_options, flags_of, with_flags
from glmjax.errors import InputError
from glmjax.server.http.listener import listen
from glmjax.server.options import ServerOptions

_PARSERS = ("glm45", "glm47")
_FOR_VLLM = "For vLLM launch lines: "


@with_flags("engine_flags", {**MODEL_FLAGS, **ENGINE_FLAGS, **SHAPE_FLAGS})
@with_flags("server_flags", flags_of(ServerOptions))
def serve(
    engine_flags: dict[str, Any],
    server_flags: dict[str, Any],
    named_model: Annotated[str | None, Argument(metavar="[MODEL]", help="The same as --model.")] = None,
    api_key: Annotated[
        str | None, Option(envvar=["GLMJAX_API_KEY", "VLLM_API_KEY"], help="Require this bearer token.")
    ] = None,
    served_model_name: Annotated[str | None, Option(help="What requests call the model.  [default: MODEL]")] = None,
    tool_call_parser: Annotated[str | None, Option(help=_FOR_VLLM + "glm45 or glm47.")] = None,
    reasoning_parser: Annotated[str | None, Option(help=_FOR_VLLM + "glm45 or glm47.")] = None,
    _auto_tools: Annotated[bool, Option("--enable-auto-tool-choice", help=_FOR_VLLM + "always on.")] = False,
    _trust: Annotated[bool, Option("--trust-remote-code", help=_FOR_VLLM + "no checkpoint code ever runs.")] = False,
) -> None:
    """Serve a model through OpenAI's API."""
    for flag, parser in (("--tool-call-parser", tool_call_parser), ("--reasoning-parser", reasoning_parser)):
        if parser not in (None, *_PARSERS):
            raise InputError(f"{flag} cannot be {parser!r}: replies are always parsed as GLM's (glm45 or glm47)")
    if named_model is not None:
        if engine_flags["model"] is not None:
            raise InputError("give the model either as an argument or with --model, not both")
        engine_flags["model"] = named_model
    options = engine_options(**engine_flags)
    name = options.shape or str(options.model) if served_model_name is None else served_model_name
    server_options = ServerOptions(served_model_name=name, api_key=api_key, **server_flags)
    with listen(server_options.host, server_options.port) as listener:
        from glmjax.engine.setup import Setup
        from glmjax.server.lifecycle import Server

        if not Server(Setup(options), server_options, listener).run():
            raise Exit(1)
