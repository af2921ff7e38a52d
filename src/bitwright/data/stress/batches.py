"""Large batches, for plans whose result for one sample depends on the others in its batch."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from bitwright.data.arrays.layout import batch_axis
from bitwright.data.roles import find_mask, fixed, is_cache
from bitwright.data.stress.base import Stressor, Use
from bitwright.records import Array, Batch, Signature

# The most samples that are run at once. By hand.
LARGEST_BATCH = 1024


def takes_one_sample(signature: Signature) -> bool:
    """Tell whether the model fixes its batch at one."""
    shaped = [spec for spec in signature.inputs if spec.shape]
    return bool(shaped) and all(fixed(spec, batch_axis(signature, spec) or 0) == 1 for spec in shaped)


def takes_any_batch(signature: Signature, batch: Batch) -> bool:
    """Tell whether every input of this batch holds the samples along an axis 0 that the model leaves free."""
    for spec in signature.inputs:
        samples_come_first = batch.inputs[spec.name].shape[:1] == (batch.size,)
        if not samples_come_first or batch_axis(signature, spec) not in (None, 0) or fixed(spec, 0):
            return False
    return True


def _padded(batch: Batch, name: str, width: int) -> Array:
    """An input of a batch of texts, with its last position repeated up to this width."""
    array = batch.inputs[name]
    if batch.mask is None or array.shape != batch.mask.shape or is_cache(name):
        return array
    padded = np.pad(array, ((0, 0), (0, width - array.shape[1])), "edge")
    if name == "attention_mask":
        padded[:, array.shape[1] :] = 0
    return padded


def _shape_key(batch: Batch) -> Hashable:
    """Equal for batches that can be merged."""
    can_be_padded = batch.mask is not None and "attention_mask" in batch.inputs
    if can_be_padded:
        return "texts"
    return tuple(array.shape[1:] for array in batch.inputs.values())


@dataclass(frozen=True, eq=False)
class LargeBatches(Stressor):
    """The user's samples, as many at once as can be."""

    size: int
    """The most samples in a batch."""
    name = "large batches"

    def derive(self, batches: Sequence[Batch], use: Use, most: float, seed: int) -> Sequence[Batch]:
        by_shape: defaultdict[Hashable, list[Batch]] = defaultdict(list)
        for batch in batches[: max(int(most), 2)]:  # it takes two to merge
            by_shape[_shape_key(batch)].append(batch)
        derived: list[Batch] = []
        sample_count = 0
        for alike in by_shape.values():
            merged_at_once = max(self.size // alike[0].size, 1)
            for start in range(0, len(alike), merged_at_once):
                merged = self._merged(alike[start : start + merged_at_once], use, sample_count)
                derived.append(merged)
                sample_count += merged.size
        return derived

    def _merged(self, batches: Sequence[Batch], use: Use, first_sample: int) -> Batch:
        width = max((batch.mask.shape[1] for batch in batches if batch.mask is not None), default=0)
        inputs = {}
        for name in batches[0].inputs:
            inputs[name] = np.concatenate([_padded(batch, name, width) for batch in batches])
        groups = [batch.group for batch in batches if batch.group is not None]
        group = np.concatenate(groups) if groups else None
        ids = self.ids(use, first_sample, sum(batch.size for batch in batches))
        return Batch(inputs, ids, mask=find_mask(inputs), group=group, stress=True)
