"""Large batches, for plans whose result for one sample depends on the others in its batch."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from bitwright.data.arrays.layout import batch_axis
from bitwright.data.roles import find_mask, fixed, is_cache
from bitwright.data.stress.base import Stressor, Use
from bitwright.records import Array, Batch, Signature

LARGEST_BATCH = 1024


def takes_one_sample(signature: Signature) -> bool:
    """Whether the model fixes its batch at one."""
    shaped = [spec for spec in signature.inputs if spec.shape]
    return bool(shaped) and all(fixed(spec, batch_axis(signature, spec) or 0) == 1 for spec in shaped)


def takes_any_batch(signature: Signature, batch: Batch) -> bool:
    """Whether every input holds the samples along a free axis 0."""
    return all(
        batch.inputs[spec.name].shape[:1] == (batch.size,)
        and not batch_axis(signature, spec)
        and not fixed(spec, 0)
        for spec in signature.inputs
    )


def _padded(batch: Batch, name: str, width: int) -> Array:
    """An input of a batch of texts, with its last position repeated up to this width."""
    array = batch.inputs[name]
    if batch.mask is None or array.shape != batch.mask.shape or is_cache(name):
        return array
    edge = np.pad(array, ((0, 0), (0, width - array.shape[1])), "edge")
    if name == "attention_mask":
        edge[:, array.shape[1] :] = 0
    return edge


@dataclass(frozen=True, eq=False)
class LargeBatches(Stressor):
    """The user's samples, as many at once as can be."""

    size: int
    name = "large batches"

    def derive(self, batches: Sequence[Batch], use: Use, most: float, seed: int) -> Sequence[Batch]:
        alike: defaultdict[Hashable, list[Batch]] = defaultdict(list)
        for batch in batches[: max(int(most), 2)]:
            can_pad = batch.mask is not None and "attention_mask" in batch.inputs
            alike["texts" if can_pad else tuple(x.shape[1:] for x in batch.inputs.values())].append(batch)
        made: list[Batch] = []
        for members in alike.values():
            together = max(self.size // members[0].size, 1)
            for start in range(0, len(members), together):
                made.append(self._merged(members[start : start + together], use, sum(x.size for x in made)))
        return made

    def _merged(self, batches: Sequence[Batch], use: Use, start: int) -> Batch:
        width = max(0 if batch.mask is None else batch.mask.shape[1] for batch in batches)
        inputs = {
            name: np.concatenate([_padded(x, name, width) for x in batches]) for name in batches[0].inputs
        }
        groups = [batch.group for batch in batches if batch.group is not None]
        ids = self.ids(use, start, sum(batch.size for batch in batches))
        return Batch(
            inputs, ids, None, find_mask(inputs), np.concatenate(groups) if groups else None, stress=True
        )
