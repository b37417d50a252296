import json
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import safetensors

from glmjax.checkpoint.files import TensorFiles
from glmjax.checkpoint.tensors import NUMPY_DTYPES
from glmjax.errors import InputError
from tests.support.checkpoints import (
    DATA,
    INDEX_FILE,
    dequantize_blocks,
    published,
    quantize_blocks,
    write_json,
    write_shards,
    write_sparse_listing,
    write_tensors,
)

FIRST, SECOND = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
TENSORS = {"a": np.arange(6, dtype=np.float32).reshape(2, 3), "b": np.ones(4, ml_dtypes.bfloat16)}


@pytest.fixture
def folder(tmp_path):
    """Tensor a in the first shard and b in the second."""
    write_shards(tmp_path, TENSORS, count=2)
    return tmp_path


def assert_refused(folder, cause):
    with pytest.raises(InputError, match=re.escape(cause)):
        TensorFiles(folder)


def with_header(header, data_size=8):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + bytes(data_size)


def described(**changes):
    return {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]} | changes


@pytest.mark.parametrize("name", ["tiny-bf16", "tiny-fp8"])
def test_tensors_equal_those_that_safetensors_reads(name):
    files = TensorFiles(DATA / name)
    expected = {
        tensor_name: (path, tensor["dtype"], tuple(tensor["shape"]), bytes(tensor["data"]))
        for path in (DATA / name).glob("*.safetensors")
        for tensor_name, tensor in safetensors.deserialize(path.read_bytes())
    }
    assert expected == {
        tensor_name: (entry.path, entry.dtype, files.read(tensor_name).shape, files.read(tensor_name).tobytes())
        for tensor_name, entry in files.entries.items()
    }


def test_dtypes_scalars_and_empty_tensors(tmp_path):
    tensors = {
        "fp8": np.array([448, -0.5, 2**-9], ml_dtypes.float8_e4m3fn),
        "unaligned": np.array([1.5, -3], ml_dtypes.bfloat16),
        "scalar": np.array(6.93, np.float32),
        "empty": np.zeros((0, 4), np.uint8),
    }
    write_tensors(tmp_path / "model.safetensors", tensors)
    files = TensorFiles(tmp_path)
    for name, tensor in tensors.items():
        np.testing.assert_array_equal(files.read(name), tensor, strict=True)


def test_reads_from_many_threads_are_read_only_views_of_one_map(folder):
    files = TensorFiles(folder)
    with ThreadPoolExecutor(8) as pool:
        views = list(pool.map(files.read, ["a"] * 64))
    assert len({view.ctypes.data for view in views}) == 1
    assert not views[0].flags.writeable
    del files
    np.testing.assert_array_equal(views[0], TENSORS["a"])


@pytest.mark.parametrize(
    ("name", "count", "size"), [("GLM-5.3", 118_629, 755_617_140_416), ("GLM-5.2", 59_585, 1_506_659_919_872)]
)
def test_full_size_checkpoints(tmp_path, name, count, size):
    files = TensorFiles(write_sparse_listing(published(name), tmp_path))
    assert len(files.entries) == count
    assert sum(entry.end - entry.start for entry in files.entries.values()) == size
    farthest = max(files.entries, key=lambda tensor: files.entries[tensor].start)
    assert files.entries[farthest].start > 2**32
    assert files.read(farthest).dtype == NUMPY_DTYPES[files.entries[farthest].dtype]
    assert files.read(farthest).flat[-1] == 0
    shutil.rmtree(tmp_path)


def test_the_index_decides_which_files_count(folder):
    write_tensors(folder / "old.safetensors", TENSORS)
    assert TensorFiles(folder).entries.keys() == TENSORS.keys()
    (folder / INDEX_FILE).unlink()
    assert_refused(folder, f"tensor a is in both {folder / FIRST} and {folder / 'old.safetensors'}")


@pytest.mark.parametrize("indexed", [True, False])
def test_missing_shard(folder, indexed):
    (folder / SECOND).unlink()
    if not indexed:
        (folder / INDEX_FILE).unlink()
    assert_refused(folder, f"{SECOND} is missing")


def test_no_weights(tmp_path):
    (tmp_path / "pytorch_model.bin").touch()
    assert_refused(tmp_path, f"{tmp_path} has no weights")


def test_tensor_in_the_index_but_not_in_its_shard(folder):
    write_json(folder / INDEX_FILE, {"weight_map": {"a": FIRST, "b": SECOND, "c": SECOND}})
    assert_refused(folder, f"{SECOND} lacks tensor c")


@pytest.mark.parametrize("index", [{}, {"weight_map": ["a"]}, {"weight_map": {"a": 1}}])
def test_malformed_index(folder, index):
    write_json(folder / INDEX_FILE, index)
    assert_refused(folder, f"{INDEX_FILE}: weight_map must map tensor names to file names")


def test_reading_a_tensor_that_is_not_there(folder):
    with pytest.raises(InputError, match="lacks tensor c"):
        TensorFiles(folder).read("c")


def test_a_shard_cut_at_any_length_is_truncated(folder):
    for length in reversed(range((folder / SECOND).stat().st_size)):
        os.truncate(folder / SECOND, length)
        assert_refused(folder, f"{SECOND} is truncated")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n", " is a Git LFS pointer"),
        (b"<!DOCTYPE html><title>Not found</title>", " is not a safetensors file"),
        (with_header(b"{nonsense"), " is not valid JSON"),
        (with_header(b'{"\xff": 1}'), " is not valid JSON"),
        (with_header([]), " must hold a JSON object"),
        (with_header({"b": 1}), " has a malformed header: tensor b needs"),
        (with_header({"b": {"dtype": "F32"}}), " has a malformed header: tensor b needs"),
        (with_header({"b": described(shape=[-1, -2])}), " has a malformed header: tensor b needs"),
        (with_header({"b": described(data_offsets=[0])}), " has a malformed header: tensor b needs"),
        (with_header({"b": described(dtype="F4")}), ": tensor b has the unsupported dtype F4"),
        (with_header({"b": described(shape=[3])}), ": tensor b is F32 [3], or 12 bytes, but its offsets span 8"),
        (with_header({"b": described(), "c": described()}), " has a malformed header: tensor c overlaps another"),
        (with_header({"b": described(data_offsets=[4, 12])}, 12), " has a malformed header: tensor b follows a gap"),
        (with_header({"b": described()}, 9), " is too long"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damaged_shard(folder, content, cause):
    (folder / SECOND).write_bytes(content)
    assert_refused(folder, SECOND + cause)


def test_the_reference_quantiser_scales_ragged_blocks_on_their_own():
    weight = np.ones((130, 200), np.float32)
    weight[128:] *= 3
    weight[:, 128:] *= -1000
    fp8, scales = quantize_blocks(weight)
    np.testing.assert_allclose(scales * 448, [[1, 1000], [3, 3000]], rtol=1e-6)
    np.testing.assert_allclose(dequantize_blocks(fp8, scales), weight, rtol=1e-6)
