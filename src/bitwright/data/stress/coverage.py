"""How a model's inputs may vary, and how much of that some batches show."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from bitwright.data.stress.base import Stressor
from bitwright.data.stress.sequences import Layout
from bitwright.data.stress.vocabulary import real_ids
from bitwright.records import Batch


@dataclass(frozen=True)
class Extent:
    """What one set of inputs holds."""

    samples: int
    batch_size: int
    """The samples in the largest batch."""
    lengths: tuple[int, int] | None
    """The lengths of the shortest sequence and of the longest, if the samples are sequences."""
    unit: str
    """What those lengths count: `tokens` or `steps`."""
    vocabulary: float | None
    """The share of the largest table's rows that are read."""


@dataclass(frozen=True, eq=False)
class Coverage:
    """The ways in which a model's inputs may vary, and the stress samples that cover them."""

    layout: Layout | None = None
    """None unless the samples are sequences."""
    tables: Mapping[str, int] = field(default_factory=dict)
    """For each input of ids, the rows of the table that it reads."""
    stressors: tuple[Stressor, ...] = ()
    lengthening: float = 1.0
    """How many times as long as the user's usual sample the longest stress sample is."""

    def extent(self, batches: Sequence[Batch], stream: bool) -> Extent:
        """Measure what some batches hold. If they are the steps of a `stream`, they make one sequence."""
        sizes = []
        lengths = []
        rows_read: set[int] = set()
        largest_table = max(self.tables, key=lambda name: self.tables[name], default=None)
        for batch in batches:
            sizes.append(batch.size)
            if self.layout:
                lengths += self.layout.real(batch).sum(axis=1).tolist()
            if largest_table:
                ids, real = real_ids(batch, largest_table)
                rows_read.update(np.unique(ids[real]).tolist())
        if stream:
            lengths = [len(batches)]
        length_range = (min(lengths), max(lengths)) if lengths else None
        unit = "tokens" if self.layout and self.layout.tokens else "steps"
        share_read = len(rows_read) / self.tables[largest_table] if largest_table else None
        return Extent(sum(sizes), max(sizes), length_range, unit, share_read)
