"""What the units of the data hold, as keys: which samples are copies, and which belong to one query."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from bitwright.data.samples import Flags, Keys, Numbers, SampleSet, scramble


def repeats(keys: Keys) -> Numbers:
    """Count, for each of [entries] keys, how often it occurs among them."""
    _, inverse, counts = np.unique(keys, return_inverse=True, return_counts=True)
    return counts[inverse]


def distinct_keys(count: int) -> Keys:
    """Make [count] keys that all differ, for samples that only their places can tell apart."""
    return scramble(np.arange(count, dtype=np.uint64))


@dataclass(frozen=True, eq=False)
class Content:
    """The keys of all samples, in the order of their units."""

    sizes: Numbers
    """[units]: the number of samples in each."""
    keys: Keys
    """[samples]: equal for copies."""
    groups: Keys | None
    """[samples]: equal for the samples of one query. None if each sample stands alone."""

    @classmethod
    def of(cls, samples: SampleSet) -> "Content":
        """Take the keys from a reader's samples. Queries are ignored in a stream, which keeps its order."""
        keys = samples.keys
        if keys is None:
            keys = distinct_keys(int(samples.sizes.sum()))
        if samples.groups is None or samples.state or repeats(samples.groups).max() == 1:
            return cls(samples.sizes, keys, None)
        return cls(samples.sizes, keys, samples.groups)

    @cached_property
    def starts(self) -> Numbers:
        """[units]: the place of each unit's first sample."""
        return np.cumsum(self.sizes) - self.sizes

    def subset(self, units: Flags) -> "Content":
        """Keep the units that are flagged in [units]."""
        kept = np.repeat(units, self.sizes)
        groups = None if self.groups is None else self.groups[kept]
        return Content(self.sizes[units], self.keys[kept], groups)

    def units_holding(self, samples: Flags) -> Flags:
        """Flag the [units] that hold any of the flagged [samples]."""
        return np.logical_or.reduceat(samples, self.starts)

    def unit_keys(self) -> Keys:
        """Give each of the [samples] the key of its whole unit, which depends on the order within it."""
        places_in_unit = np.arange(len(self.keys)) - np.repeat(self.starts, self.sizes)
        combined = np.add.reduceat(scramble(self.keys + places_in_unit.astype(np.uint64)), self.starts)
        by_unit = np.where(self.sizes == 1, self.keys[self.starts], combined)
        return np.repeat(by_unit, self.sizes)

    def clusters(self, links: Sequence[Keys]) -> Numbers:
        """Find the units that must stay together.

        Args:
            links: Arrays of [samples]. Two units are joined if they have an equal value in any one array.

        Returns:
            [units]: a number that is equal for the units that any chain of such links joins.
        """
        count = len(self.sizes)
        unit_of_sample = np.repeat(np.arange(count), self.sizes)
        graph = coo_array((count, count), dtype=bool)
        for link in links:
            _, first_places, inverse = np.unique(link, return_index=True, return_inverse=True)
            first_unit_with_value = unit_of_sample[first_places[inverse]]
            edges = np.ones(len(unit_of_sample), bool)
            graph += coo_array((edges, (unit_of_sample, first_unit_with_value)), graph.shape)
        _, components = connected_components(graph, directed=False)
        return np.asarray(components, np.int64)

    def untangled(self) -> "Content":
        """Key the samples by their whole units, if equal rows join most of the data.

        Such a unit is really one sample, such as a sequence whose rows are tokens.
        """
        if self.sizes.max() == 1:
            return self
        largest_cluster = np.bincount(self.clusters([self.keys]), self.sizes).max()
        if 2 * largest_cluster > len(self.keys):
            return replace(self, keys=self.unit_keys())
        return self

    def shares_samples(self, other: "Content") -> bool:
        """Tell whether any sample here has a copy there."""
        return bool(np.isin(other.keys, self.keys).any())

    def shares_queries(self, other: "Content") -> bool:
        """Tell whether any query has samples both here and there."""
        if self.groups is None or other.groups is None:
            return False
        return bool(np.isin(other.groups, self.groups).any())
