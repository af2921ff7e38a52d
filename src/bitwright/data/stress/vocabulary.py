"""Stress samples that read rows of a table which the user's samples never do."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from bitwright import tuning
from bitwright.data.stress.base import Stressor, Use
from bitwright.records import Array, Batch

# A table gets no stress samples unless this share of its rows is never read. By hand.
_LEAST_UNREAD_SHARE = 0.05
# A token in this share of the samples marks their structure, as [CLS] and [SEP] do, and is kept. By hand.
_STRUCTURAL_SHARE = 0.95


def real_ids(batch: Batch, name: str) -> tuple[Array, Array]:
    """Return an input of ids, and flags of the same shape that are False for padding."""
    ids = batch.inputs[name]
    mask = batch.mask_of(ids.shape) if ids.ndim == 2 else None
    if mask is None:
        mask = np.ones(ids.shape, bool)
    return ids, mask


@dataclass
class _Usage:
    """Which ids one input has held."""

    samples: int = 0
    samples_with_id: Counter[int] = field(default_factory=Counter)

    def add(self, ids: Array, real: Array) -> None:
        for sample_ids, sample_real in zip(np.atleast_1d(ids), np.atleast_1d(real), strict=True):
            self.samples_with_id.update(np.unique(sample_ids[sample_real]).tolist())
            self.samples += 1
        # The pad id is listed with a count of 0, since it is neither a word nor an unread row.
        pad_ids = np.unique(ids[~real]).tolist()
        self.samples_with_id.update(dict.fromkeys(pad_ids, 0))

    def unread(self, rows: int) -> Array:
        return np.setdiff1d(np.arange(rows), list(self.samples_with_id))

    def structural(self) -> Array:
        least = _STRUCTURAL_SHARE * self.samples
        return np.array([token for token, count in self.samples_with_id.items() if count >= least])


@dataclass(frozen=True, eq=False)
class UnreadRows(Stressor):
    """The user's samples, with a sixth of their ids swapped for ones that they never have."""

    unread: Mapping[str, Array]
    """For each input, [ids] that no sample has."""
    kept: Mapping[str, Array]
    """For each input, [ids] that mark a sample's structure, and are never swapped."""
    name = "unread tokens"

    @classmethod
    def of(cls, batches: Sequence[Batch], rows: Mapping[str, int]) -> Self | None:
        """Find the rows that the batches never read.

        Args:
            batches: The user's.
            rows: For each input of ids, the size of the table that it reads.

        Returns:
            The stressor, or None if nearly all rows of every table are read.
        """
        if not rows:
            return None
        usages = {name: _Usage() for name in rows}
        for batch in batches:
            for name, usage in usages.items():
                usage.add(*real_ids(batch, name))
        unread = {}
        kept = {}
        for name, usage in usages.items():
            unread_ids = usage.unread(rows[name])
            if len(unread_ids) >= _LEAST_UNREAD_SHARE * rows[name]:
                unread[name] = unread_ids
                kept[name] = usage.structural()
        return cls(unread, kept) if unread else None

    def _swapped(self, batch: Batch, name: str, rng: np.random.Generator) -> Array:
        ids, real = real_ids(batch, name)
        is_word = real & ~np.isin(ids, self.kept[name])
        is_drawn = rng.random(ids.shape) < tuning.SWAPPED_SHARE
        replacements = rng.choice(self.unread[name], ids.shape)
        return np.where(is_word & is_drawn, replacements, ids).astype(ids.dtype)

    def derive(self, batches: Sequence[Batch], use: Use, most: float, seed: int) -> Sequence[Batch]:
        rng = np.random.default_rng([seed, use])
        derived: list[Batch] = []
        sample_count = 0
        for batch in batches:
            if len(derived) >= most and sample_count >= use.least:
                break
            inputs = dict(batch.inputs)
            for name in self.unread:
                inputs[name] = self._swapped(batch, name, rng)
            ids = self.ids(use, sample_count, batch.size)
            derived.append(replace(batch, inputs=inputs, ids=ids, label=None, stress=True))
            sample_count += batch.size
        return derived
