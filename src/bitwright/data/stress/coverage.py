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
    """The largest."""
    lengths: tuple[int, int] | None
    """Of the shortest sequence and the longest."""
    unit: str
    """Of those lengths."""
    vocabulary: float | None
    """The share of the largest table's rows that are read."""


@dataclass(frozen=True, eq=False)
class Coverage:
    layout: Layout | None = None
    """None unless the samples are sequences."""
    tables: Mapping[str, int] = field(default_factory=dict)
    """For each input of ids, the rows of the table that it reads."""
    stressors: tuple[Stressor, ...] = ()
    lengthening: float = 1.0
    """How many times as long as the user's usual sample the longest stress sample is."""

    def extent(self, batches: Sequence[Batch], stream: bool) -> Extent:
        sizes = []
        lengths = []
        read = set[int]()
        table = max(self.tables, key=self.tables.__getitem__, default=None)
        for batch in batches:
            sizes.append(batch.size)
            if self.layout:
                lengths += self.layout.real(batch).sum(axis=1).tolist()
            if table:
                ids, real = real_ids(batch, table)
                read.update(np.unique(ids[real]).tolist())
        if stream:
            lengths = [len(batches)]
        return Extent(
            sum(sizes),
            max(sizes),
            (min(lengths), max(lengths)) if lengths else None,
            "tokens" if self.layout and self.layout.tokens else "steps",
            len(read) / self.tables[table] if table else None,
        )
