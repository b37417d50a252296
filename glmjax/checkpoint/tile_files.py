"""The tile tables that come before the bundled one: the user's own, then the one that `glmjax tune` left."""

import hashlib
import os
import re
from pathlib import Path

import jax

from glmjax import installation
from glmjax.errors import InputError
from glmjax.model.axes import Layout
from glmjax.model.config import ModelConfig
from glmjax.yamlfiles import read_yaml
from pallas_kernels.tiles import TileTable


def tuned_table_path(config: ModelConfig, layout: Layout) -> Path:
    """One for each kind of GPU and each set of sizes that the rules themselves do not name."""
    widths = config.hidden_size, config.moe_intermediate_size, config.n_routed_experts, config.num_attention_heads
    splits = [layout.ways(axis) for axis in ("heads", "experts", "expert_mlp", "moe_tokens")]
    digest = hashlib.sha256(repr((widths, splits, config.quantization.scale_suffix)).encode()).hexdigest()[:12]
    card = re.sub(r"\W+", "-", jax.local_devices()[0].device_kind.lower())
    return installation.cache_folder() / "tiles" / f"{card}-{digest}.yaml"


def under_file(table: TileTable, path: str | os.PathLike[str]) -> TileTable:
    try:
        return table.under(TileTable.parse(read_yaml(Path(path)), str(path)))
    except ValueError as error:
        raise InputError(str(error)) from error
