"""Data sets with a length and an index, as PyTorch's are."""

import numpy as np
from data.samples import PLAIN

from bitwright.data.sources import open_samples
from bitwright.records import DataOptions
from bitwright.support.scratch import open_scratch


class Sorted:
    """Ten classes, one after another."""

    def __len__(self):
        return 10_000

    def __getitem__(self, place):
        return np.full(4, place, np.float32), place // 1000


def test_a_large_one_is_drawn_from_throughout():
    with open_scratch() as scratch:
        samples = open_samples(Sorted(), PLAIN, DataOptions(), 100, scratch)
        labels = [unit.label.item() for _, unit in samples.fetch(range(len(samples.sizes)))]
    assert len(labels) == 100
    assert set(labels) == set(range(10))
    assert not samples.notes
