"""Reading, writing and quantising checkpoints in plain NumPy, independently of the code under test."""

import itertools
import json
import math
import os
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

DATA = Path(__file__).parents[1] / "data"
BLOCK = 128
FP8_MAX = 448.0
GROUP = 32
FP4_VALUES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
INDEX_FILE = "model.safetensors.index.json"
DTYPES = {
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F16": np.dtype(np.float16),
    "F32": np.dtype(np.float32),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "I32": np.dtype(np.int32),
    "U8": np.dtype(np.uint8),
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def published(name):
    """The folder with a published model's config and tensor listing. Skips the test where there is none."""
    root = os.environ.get("GLMJAX_TEST_DATA")
    if not root:
        pytest.skip("GLMJAX_TEST_DATA is not set to a folder that holds the published configs under glm/")
    return Path(root) / "glm" / name


def quantize_blocks(weight):
    """FP8 values, and an FP32 scale for each 128 x 128 block. The last block of a row or column may be smaller."""
    weight = np.asarray(weight, np.float32)
    peaks = np.abs(weight)
    for axis, size in enumerate(weight.shape):
        peaks = np.maximum.reduceat(peaks, np.arange(0, size, BLOCK), axis=axis)
    scales = np.maximum(peaks, 1e-12) / np.float32(FP8_MAX)
    return (weight / _scale_of_each_element(scales, weight.shape)).astype(DTYPES["F8_E4M3"]), scales


def dequantize_blocks(fp8, scales):
    return fp8.astype(np.float32) * _scale_of_each_element(scales, fp8.shape)


def _scale_of_each_element(scales, shape):
    return scales.repeat(BLOCK, axis=0).repeat(BLOCK, axis=1)[: shape[0], : shape[1]]


def quantize_mxfp4(weight):
    """Two FP4 codes a byte, the even one low, and a biased exponent for each 32 along the last axis."""
    weight = np.asarray(weight, np.float32)
    groups = weight.reshape(*weight.shape[:-1], -1, GROUP)
    peaks = np.maximum(np.abs(groups).max(axis=-1), np.finfo(np.float32).tiny)
    fractions, exponents = np.frexp(peaks)  # fractions are half the significand, so exponents are one too large
    exponents = np.maximum(exponents - 3 + (fractions >= 1.75 / 2), -126)
    scaled = np.ldexp(groups, -exponents[..., None]).clip(-6, 6).reshape(weight.shape)
    codes = scaled.astype(ml_dtypes.float4_e2m1fn).view(np.uint8)
    codes[codes == 8] = 0  # Quark drops the sign of what rounds to zero
    return codes[..., 0::2] | codes[..., 1::2] << 4, (exponents + 127).astype(np.uint8)


def dequantize_mxfp4(packed, scales):
    codes = np.stack([packed & 15, packed >> 4], axis=-1).reshape(*packed.shape[:-1], -1)
    return FP4_VALUES[codes] * scales.view(ml_dtypes.float8_e8m0fnu).astype(np.float32).repeat(GROUP, axis=-1)


def dequantize(weight, scales):
    """A weight in FP32, whichever of MXFP4, per-channel FP8 and block FP8 it is in."""
    if weight.dtype == np.uint8:
        return dequantize_mxfp4(weight, scales)
    if scales.ndim == 1:
        return weight.astype(np.float32) * scales[:, None]
    return dequantize_blocks(weight, scales)


def read_dequantized(folder):
    """The folder's tensors with each quantised weight multiplied out to FP32, and without the scales."""
    tensors = read_tensors(folder)
    for scale_name in [name for name in tensors if name.endswith((".weight_scale", ".weight_scale_inv"))]:
        name = scale_name.rpartition("_scale")[0]
        tensors[name] = dequantize(tensors[name], tensors.pop(scale_name))
    return tensors


def read_tensors(folder):
    """Writable copies of the tensors in all the folder's safetensors files."""
    tensors = {}
    for path in sorted(Path(folder).glob("*.safetensors")):
        content = path.read_bytes()
        data_start = 8 + int.from_bytes(content[:8], "little")
        header = json.loads(content[8:data_start])
        header.pop("__metadata__", None)
        for name, entry in header.items():
            start, end = (data_start + offset for offset in entry["data_offsets"])
            tensors[name] = np.frombuffer(content[start:end], DTYPES[entry["dtype"]]).reshape(entry["shape"]).copy()
    return tensors


def write_tensors(path, tensors):
    """Writes one safetensors file."""
    header, _ = _header({name: (DTYPE_NAMES[tensor.dtype], tensor.shape) for name, tensor in tensors.items()})
    with Path(path).open("wb") as file:
        file.write(header)
        for tensor in tensors.values():
            file.write(tensor.tobytes())


def write_shards(folder, tensors, count):
    """Writes `count` safetensors files and their index."""
    shards = _split(tensors, count)
    for file_name, shard in shards.items():
        write_tensors(Path(folder) / file_name, shard)
    _write_index(Path(folder), shards, sum(tensor.nbytes for tensor in tensors.values()))


def dequantized_copy(folder, destination):
    """Copies a checkpoint with its quantised weights multiplied out to FP32, which loses nothing."""
    destination = Path(destination)
    shutil.copytree(folder, destination, ignore=shutil.ignore_patterns("*.safetensors*"), dirs_exist_ok=True)
    write_tensors(destination / "model.safetensors", read_dequantized(folder))
    config = json.loads((destination / "config.json").read_text())
    config.pop("quantization_config", None)
    write_json(destination / "config.json", config)
    return destination


def write_sparse_listing(listing_folder, destination):
    """A full-size checkpoint that takes no disk space: true headers, and a hole that reads as zeros for the data."""
    listing_folder, destination = Path(listing_folder), Path(destination)
    destination.mkdir(parents=True, exist_ok=True)
    for source in listing_folder.glob("*config*.json"):
        shutil.copyfile(source, destination / source.name.replace(".reconstructed", ""))

    layouts = {}
    for row in (listing_folder / "tensors.reconstructed.tsv").read_text().splitlines()[1:]:
        pattern, dtype, shape, layers, experts, _ = row.split("\t")
        layout = (dtype, [int(size) for size in shape.split("x")])
        for layer, expert in itertools.product(_expand(layers), _expand(experts)):
            layouts[pattern.format(L=layer, E=expert)] = layout

    shards, total_size = _split(layouts, 140), 0
    for file_name, shard in shards.items():
        header, data_size = _header(shard)
        with (destination / file_name).open("wb") as file:
            file.write(header)
            file.truncate(len(header) + data_size)
        total_size += data_size
    _write_index(destination, shards, total_size)
    return destination


def write_json(path, content):
    Path(path).write_text(json.dumps(content, indent=2) + "\n")


def _expand(numbers):
    """`0..2,6` is 0, 1, 2 and 6; `-` marks a pattern that takes no number."""
    if numbers == "-":
        return [None]
    spans = [span.split("..") for span in numbers.split(",")]
    return [number for span in spans for number in range(int(span[0]), int(span[-1]) + 1)]


def _header(layouts):
    """The bytes that open a file of tensors with these dtypes and shapes, and the size of the data after them."""
    entries, offset = {"__metadata__": {"format": "pt"}}, 0
    for name, (dtype, shape) in layouts.items():
        end = offset + math.prod(shape) * DTYPES[dtype].itemsize
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text, offset


def _split(by_name, count):
    names = sorted(by_name)
    edges = [len(names) * shard // count for shard in range(count + 1)]
    return {
        f"model-{number:05}-of-{count:05}.safetensors": {name: by_name[name] for name in names[start:end]}
        for number, (start, end) in enumerate(itertools.pairwise(edges), start=1)
    }


def _write_index(folder, shards, total_size):
    weight_map = {name: file_name for file_name, shard in shards.items() for name in shard}
    write_json(folder / INDEX_FILE, {"metadata": {"total_size": total_size}, "weight_map": weight_map})
