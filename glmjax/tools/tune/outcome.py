"""Whether a block gave the same result under other tiles.

Another order of summing flips a few FP8 roundings, and with them a few of the indexer's choices. On random data,
swapping a share s of the keys can move attention by sqrt(2s): a tenth, for one key in 200. So swaps are counted apart.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int32

_MOST_ERROR = 0.1
_MOST_SWAPPED = 0.02


class Outcome(NamedTuple):
    output: Float[np.ndarray, "tokens hidden"]
    selected: Int32[np.ndarray, "tokens k"] | None = None  # of an attention block: slots, and then -1

    def fault(self, expected: "Outcome") -> str | None:
        """How it differs, if rounding does not explain that."""
        swapped = self._share_swapped(expected)
        if swapped > _MOST_SWAPPED:
            return f"{swapped:.0%} of the selected keys differ"
        error = np.linalg.norm(self.output - expected.output) / np.linalg.norm(expected.output)
        if not np.isfinite(error):
            return "the result is not finite"
        return f"the result is {error:.0%} off" if error**2 > _MOST_ERROR**2 + 2 * swapped else None

    def _share_swapped(self, expected: "Outcome") -> float:
        if self.selected is None or expected.selected is None:
            return 0
        rows = zip(expected.selected, self.selected, strict=True)
        lost = sum(np.isin(old[old >= 0], new, invert=True).sum() for old, new in rows if (old != new).any())
        return float(lost / np.count_nonzero(expected.selected >= 0))
