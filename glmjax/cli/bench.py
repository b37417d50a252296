"""`glmjax bench`."""

from typing import Annotated, Any

from typer import Option, Typer

from glmjax.cli.options import ENGINE_FLAGS, MODEL_FLAGS, SHAPE_FLAGS, engine_options, integer_list, with_flags
from glmjax.cli.spellings import Command

app = Typer(help="Measure speed.", no_args_is_help=True, rich_markup_mode=None)


@app.command(cls=Command)
@with_flags("flags", {**MODEL_FLAGS, **SHAPE_FLAGS, "max_num_batched_tokens": ENGINE_FLAGS["max_num_batched_tokens"]})
def step(
    flags: dict[str, Any],
    context: Annotated[int, Option(help="Tokens in the prompt, and behind each decoding sequence.")] = 8192,
    batch: Annotated[str, Option(help="The decode batch sizes.")] = "1,32",
    compare: Annotated[bool, Option(help="Also time --kernels xla.")] = True,
    profile: Annotated[
        bool, Option("--profile", help="List the GPU's time and launches by kernel; time command buffers off.")
    ] = False,
) -> None:
    """Time prefill and decode steps. By default, of one TP8 rank of GLM-5.3 with random weights."""
    batch_sizes = integer_list("--batch", batch)
    if flags["model"] is None:
        flags["shape"] = flags["shape"] or "glm-5.3"
    options = engine_options(**flags)

    import jax

    from glmjax.engine.setup import Setup
    from glmjax.tools.bench.step import prepare_steps
    from glmjax.tools.bench.step_report import step_report

    setup = Setup(options)
    measure = prepare_steps(setup, context, batch_sizes, compare=compare, profile=profile, unbuffered=profile)
    bandwidth, timings = measure()
    layers = len(setup.declared.config.layers)
    print(f"{options.subject}; {layers} layers; context {context}")
    print(f"{jax.devices()[0].device_kind}; copy bandwidth {bandwidth / 1e12:.2f} TB/s")
    print("\n".join(step_report(timings, layers)))
