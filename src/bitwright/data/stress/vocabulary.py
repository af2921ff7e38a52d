"""Stress samples that read rows of a table which the user's samples never do."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from bitwright.data.stress.base import Stressor, Use
from bitwright.records import Array, Batch

# Tokens drawn at random unsettle a model far more than real words do. With this share of them in English
# sentences, a multilingual model loses about twice what it does on German or Chinese ones.
_SWAPPED = 1 / 6
_LEAST_UNREAD = 0.05  # of a table's rows
_STRUCTURAL = 0.95  # a token in this share of the samples marks their structure, as [CLS] and [SEP] do


def real_ids(batch: Batch, name: str) -> tuple[Array, Array]:
    """An input of ids, and which of them are not padding. Both have its shape."""
    ids = batch.inputs[name]
    mask = batch.mask_of(ids.shape) if ids.ndim == 2 else None
    return ids, np.ones(ids.shape, bool) if mask is None else mask


@dataclass(frozen=True, eq=False)
class UnreadRows(Stressor):
    """The user's samples, with a sixth of their ids swapped for ones that they never have."""

    unread: Mapping[str, Array]
    """By input, as is the next."""
    kept: Mapping[str, Array]
    name = "unread tokens"

    @classmethod
    def of(cls, batches: Sequence[Batch], rows: Mapping[str, int]) -> Self | None:
        """`rows` has the size of the table that each input of ids reads. None if nearly all are read."""
        samples_with = {name: Counter[int]() for name in rows}
        samples = Counter[str]()
        for batch in batches if rows else ():
            for name, counter in samples_with.items():
                ids, real = real_ids(batch, name)
                for own, counted in zip(np.atleast_1d(ids), np.atleast_1d(real), strict=True):
                    counter.update(np.unique(own[counted]).tolist())
                    samples[name] += 1
                counter.update(dict.fromkeys(np.unique(ids[~real]).tolist(), 0))  # the pad id is no word
        unread = {}
        kept = {}
        for name, counter in samples_with.items():
            never = np.setdiff1d(np.arange(rows[name]), list(counter))
            if len(never) >= _LEAST_UNREAD * rows[name]:
                unread[name] = never
                kept[name] = np.array([x for x, n in counter.items() if n >= _STRUCTURAL * samples[name]])
        return cls(unread, kept) if unread else None

    def derive(self, batches: Sequence[Batch], use: Use, most: float, seed: int) -> Sequence[Batch]:
        rng = np.random.default_rng([seed, use])
        made: list[Batch] = []
        count = 0
        for batch in batches:
            if len(made) >= most and count >= use.least:
                break
            inputs = dict(batch.inputs)
            for name, unread in self.unread.items():
                ids, real = real_ids(batch, name)
                swapped = real & ~np.isin(ids, self.kept[name]) & (rng.random(ids.shape) < _SWAPPED)
                inputs[name] = np.where(swapped, rng.choice(unread, ids.shape), ids).astype(ids.dtype)
            ids = self.ids(use, count, batch.size)
            made.append(replace(batch, inputs=inputs, ids=ids, label=None, stress=True))
            count += batch.size
        return made
