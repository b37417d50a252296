"""Ragged steps for the kernels that keep state for each sequence."""

from typing import NamedTuple

import jax
import numpy as np

from glmjax.model.parts.batch import Batch
from pallas_kernels.arrays.history import Ring, Spans
from pallas_kernels.arrays.paging import PAGE_SIZE, Rows
from pallas_kernels.backend import BFLOAT16
from pallas_kernels.formats.stacks import storage_dtype


class Step(NamedTuple):
    rows: Rows
    spans: Spans

    @classmethod
    def of(cls, counts, past, tokens=None, per_sequence=None, context=None):
        """Pages and state slots run backwards, and page 0 and slot 0 belong to no sequence."""
        sequences, pages = len(counts), -(-(context or int(np.add(counts, past).max())) // PAGE_SIZE)
        tokens = sequences * per_sequence if per_sequence else tokens or sum(counts) + 3
        table, slots = np.arange(sequences * pages, 0, -1).reshape(sequences, pages), np.arange(sequences, 0, -1)
        *arrays, slots = (np.array(each, np.int32) for each in (np.zeros(tokens), counts, past, table, slots))
        return jax.device_get(_step(Batch(*arrays, per_sequence, slots)))

    def rows_of(self, sequence):
        start = self.spans.starts[sequence]
        return slice(start, start + self.spans.counts[sequence])

    def padded(self, x):
        """With NaN in the rows of padding."""
        x = x.copy()
        x[self.rows.lengths == 0] = np.nan
        return x

    def taken_from(self, whole):
        """This step's rows of [sequences, positions, ...]."""
        return self.padded(whole[self.rows.sequences, self.rows.lengths - 1])

    def ring(self, random, parts, size, width, behind):
        """Random in layer 1 for the positions just `behind` each span, and NaN everywhere else."""
        data = np.full((2, len(self.spans.state_indices) + 1, parts, size, width), np.nan, BFLOAT16)
        for past, slot in zip(self.spans.past, self.spans.state_indices, strict=True):
            for position in range(max(past - behind, 0), past):
                data[1, slot, :, position % size] = random.normal(parts, width)
        return Ring(data.view(storage_dtype(BFLOAT16)), BFLOAT16)


@jax.jit
def _step(batch):
    return Step(batch.rows(), batch.spans())
