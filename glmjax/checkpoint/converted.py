"""What `glmjax convert` writes: an Orbax checkpoint of stacked tensors, and a manifest that says which is where.

Orbax restores whole arrays. Loading goes a layer at a time, so it reads them with TensorStore, as Orbax itself does.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np

from glmjax.checkpoint.fields import Fields
from glmjax.checkpoint.tensors import NUMPY_DTYPES, TensorEntry, Tensors
from glmjax.errors import InputError
from glmjax.io.textfiles import reading
from glmjax.io.validation import Count, Must, Natural, Text

FORMAT_VERSION = 1
MANIFEST, UNFINISHED, WEIGHTS = "glmjax.json", "glmjax.unfinished", "weights"


@dataclass(frozen=True)
class Stack:
    """One array, as the manifest describes it: [layers, *shape] or [layers, experts, *shape]."""

    dtype: Annotated[str, Must("a safetensors dtype", lambda name: str(name) in NUMPY_DTYPES)]
    pattern: Text
    shape: list[Natural]
    layers: list[Natural | None]  # [None] for a tensor outside the layers
    experts: list[Natural] | None = None

    @property
    def names(self) -> np.ndarray:
        rows = [self.pattern.replace("{layer}", str(layer)) for layer in self.layers]
        if self.experts is None:
            return np.array(rows, object)
        return np.array([[row.replace("{expert}", str(expert)) for expert in self.experts] for row in rows], object)


def is_converted(folder: Path) -> bool:
    return (folder / MANIFEST).exists() or (folder / UNFINISHED).exists()


def open_array(path: Path, **options: Any) -> Any:
    import tensorstore  # slow to import, and safetensors do without it

    spec = {
        "driver": "zarr3",
        "kvstore": {"driver": "file", "path": str(path.resolve())},
        "fill_missing_data_reads": False,  # a lost chunk is an error, not zeros
        "store_data_equal_to_fill_value": True,
    }
    return tensorstore.open(spec, **options).result()


def without_internals(error: Exception) -> str:
    """TensorStore ends its messages with its own source lines and specs."""
    return str(error).partition(" [source locations")[0].partition(" [tensorstore_spec")[0]


class ConvertedTensors(Tensors):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        if not (folder / MANIFEST).exists():
            raise InputError(f"{folder} is an unfinished conversion: let `glmjax convert` finish, or run it again")
        manifest = Fields.read(folder / MANIFEST)
        if (version := manifest.get("format_version", Count)) > FORMAT_VERSION:
            raise manifest.error(
                "format_version", f"is {version}, and this glmjax reads up to {FORMAT_VERSION}: upgrade glmjax"
            )
        self._places: dict[str, tuple[str, tuple[int, ...]]] = {}
        self._array = functools.cache(lambda key: open_array(folder / WEIGHTS / key, read=True))
        arrays, sizes = manifest.section("arrays"), manifest.section("file_bytes")
        for key in arrays.values:
            stack = arrays.section(key).build(Stack)
            entry = TensorEntry(stack.dtype, tuple(stack.shape), folder / WEIGHTS / key)
            for at, name in np.ndenumerate(stack.names):
                self.entries[name], self._places[name] = entry, (key, at)
        for file in sizes.values:
            self._check_file(folder / WEIGHTS / file, sizes.get(file, Count))

    def copy(self, names: Sequence[str], index: tuple[slice, ...], out: np.ndarray) -> None:
        import tensorstore

        def run_of(row: int) -> tuple[str, tuple[int, ...], int]:
            key, at = self._places[names[row]]
            return key, at[:-1], at[-1] - row

        for (key, outer, offset), run in itertools.groupby(range(len(names)), run_of):
            rows = list(run)
            start, stop, entry = rows[0], rows[-1] + 1, self.entries[names[rows[0]]]
            part = out[start:stop].view(NUMPY_DTYPES[entry.dtype] if out.dtype.kind == "u" else out.dtype)
            try:
                stored = self._array(key)[(*outer, slice(start + offset, stop + offset), *index)]
                tensorstore.array(part, copy=False, write=True).write(stored).result()
            except (ValueError, IndexError) as error:
                raise InputError(f"{entry.path} cannot be read: {without_internals(error)}") from error

    def _check_file(self, path: Path, expected: int) -> None:
        with reading(path):
            if not path.exists():
                self.gaps.append(f"{path} is missing")
            elif (size := path.stat().st_size) != expected:
                raise InputError(f"{path} is damaged: it has {size:,} bytes, and {MANIFEST} says {expected:,}")
