"""The sizes at which the kernels of GLM-5.3-Flash are tested."""

from dataclasses import asdict, dataclass, replace

from pallas_kernels.tiles import Rule, TileTable
from tests.support.kernels.inputs import REAL, SMALL, Size

# Relative error in norm where both sides work in FP32. A GPU's exponential and division are approximate.
FP32_ERROR = 2e-5


@dataclass(frozen=True)
class FlashSize(Size):
    kda_width: int


SMALL_FLASH = FlashSize(**asdict(SMALL) | {"heads": 2, "rope": 0, "kda_width": 24})
REAL_FLASH = FlashSize(
    **asdict(REAL) | {"hidden": 4096, "q_rank": 1536, "nope": 256, "rope": 0, "experts": 288, "kda_width": 128}
)
# Odd little sizes for the interpreter, and one GPU's share of the model.


def with_tiles(pair, operation, **changes):
    """The same pair, with these tiles in every rule of the operation."""
    rules = [
        Rule(operation, rule.up_to, tuple((dict(rule.tiles) | changes).items()))
        if rule.operation == operation
        else rule
        for rule in pair.triton.tile_table.rules
    ]
    return pair._replace(triton=replace(pair.triton, tile_table=TileTable(tuple(rules))))
