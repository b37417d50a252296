"""Times loading from safetensors and from Orbax, and converting: `python -m benchmarks.loading SCRATCH_FOLDER`.

The checkpoint is made up, at GLM-5.3's width in block FP8, unless `--model` names a folder. Each row runs in a process
of its own. Host memory is the peak resident size, mapped file pages included, less the process's size beforehand and,
on a CPU, less the weights that have arrived. What is written under SCRATCH_FOLDER is removed at the end.
"""

import argparse
import collections
import functools
import json
import logging
import math
import multiprocessing
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np

import glmjax
from glmjax.checkpoint.config import read_config
from glmjax.checkpoint.formats import published_format
from glmjax.checkpoint.locate import locate
from glmjax.checkpoint.tensors import NUMPY_DTYPES
from glmjax.loading import checkpoints, platform, synthetic
from glmjax.loading.choices import choose_runtime
from glmjax.loading.options import ModelOptions
from glmjax.model.config import GenerationDefaults
from glmjax.model.decoder import Decoder
from glmjax.parallel.sharding import Sharding
from glmjax.tools.convert import converting

Measured = tuple[float, float, float]  # wall seconds, CPU seconds, host bytes


def write_checkpoint(folder: Path, layers: int, experts: int) -> None:
    """MoE layers only, with a small vocabulary. The weights are random bytes."""
    settings = json.loads((locate("demo") / "config.json").read_text())
    settings |= {name: value for name, value in vars(synthetic.SHAPES["glm-5.3"]).items() if type(value) is int}
    settings |= {"num_hidden_layers": layers, "n_routed_experts": experts, "vocab_size": 4096}
    settings |= {"num_nextn_predict_layers": 0, "mlp_layer_types": ["sparse"] * layers, "layer_types": None}
    settings["indexer_types"] = ["shared" if layer % 4 else "full" for layer in range(layers)]
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(settings))
    config, layout = read_config(folder), Sharding.read("single").one_rank()
    runtime = choose_runtime(ModelOptions(), config, layout, GenerationDefaults(), config.vocab_size, "cpu")
    model = Decoder(config, runtime, functools.partial(published_format, config, runtime.backend.fp8))

    specs = {name: spec for spec in jax.tree.leaves(model) for name in spec.names.flat}
    header, end = {}, 0
    for name, spec in sorted(specs.items()):
        dtype = {1: "F8_E4M3", 2: "BF16", 4: "F32"}[spec.dtype.itemsize]
        start, end = end, end + math.prod(spec.tensor_shape) * NUMPY_DTYPES[dtype].itemsize
        header[name] = {"dtype": dtype, "shape": spec.tensor_shape, "data_offsets": [start, end]}
    text, noise = json.dumps(header).encode(), np.random.default_rng(0).bytes(2**24)
    text += b" " * (-len(text) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for start in range(0, end, len(noise)):
            file.write(noise[: end - start])


def read(folder: Path) -> Measured:
    """What the machine can do: one thread reads the files into fresh memory, 4 GB at most before it lets go."""
    wall, cpu, held = time.perf_counter(), time.process_time(), collections.deque(maxlen=30)
    for path in folder.glob("*.safetensors"):
        held.extend(np.fromfile(path, np.uint8, 2**27, offset=at) for at in range(0, path.stat().st_size, 2**27))
    return time.perf_counter() - wall, time.process_time() - cpu, math.nan


def convert(source: Path, output: Path) -> Measured:
    import orbax.checkpoint  # noqa: F401  (not part of the time)

    logging.getLogger("absl").setLevel(logging.ERROR)
    before, wall, cpu = _restart_peak(), time.perf_counter(), time.process_time()
    converting.convert(source, output)
    return time.perf_counter() - wall, time.process_time() - cpu, _status("VmHWM") - before


def load(folder: Path, sharding: str) -> Measured:
    import tensorstore  # noqa: F401  (not part of the time)

    platform.start_jax(None)
    read_stack, accounted, peaks = checkpoints.read_stack, _restart_peak(), []

    def watched(*arguments: Any) -> jax.Array:
        nonlocal accounted
        _restart_peak()
        stack = read_stack(*arguments).block_until_ready()
        if jax.default_backend() == "cpu":
            buffers = {each.data.unsafe_buffer_pointer(): each.data.nbytes for each in stack.addressable_shards}
            accounted += sum(buffers.values())
        peaks.append(_status("VmHWM") - accounted)
        return stack

    checkpoints.read_stack = watched
    wall, cpu = time.perf_counter(), time.process_time()
    glmjax.load(folder, sharding=sharding)
    return time.perf_counter() - wall, time.process_time() - cpu, max(peaks)


def _status(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _restart_peak() -> int:
    Path("/proc/self/clear_refs").write_text("5")
    return _status("VmRSS")


def _alone(function: Any, *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch", type=Path, help="a folder with room for twice the checkpoint")
    parser.add_argument("--model", type=Path, help="a safetensors folder, in place of the made-up checkpoint")
    parser.add_argument("--sharding", default="single")
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--experts", type=int, default=8, help="GLM-5.3 has 256, which make a layer 9.9 GB")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
        source, output = options.model or Path(scratch, "safetensors"), Path(scratch, "orbax")
        if not options.model:
            _alone(write_checkpoint, source, options.layers, options.experts)
        size = sum(path.stat().st_size for path in source.glob("*.safetensors")) / 1e9
        print(f"{size:.2f} GB in {len(read_config(source).layers)} layers, onto {options.sharding}")
        print(f"{'':20}{'wall, s':>9}{'GB/s':>7}{'CPU, s':>9}{'GB/CPU s':>10}{'host, GB':>10}")
        rows = {
            "plain read": (read, source),
            "load safetensors": (load, source, options.sharding),
            "convert": (convert, source, output),
            "load Orbax": (load, output, options.sharding),
        }
        for name, job in rows.items():
            wall, cpu, host = _alone(*job)
            memory = "" if math.isnan(host) else f"{host / 1e9:10.2f}"
            print(f"{name:20}{wall:9.1f}{size / wall:7.2f}{cpu:9.1f}{size / cpu:10.2f}{memory}", flush=True)


if __name__ == "__main__":
    main()
