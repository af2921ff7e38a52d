"""The samples whose tokens the calibration set showed least."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from bitwright.data.decoding import some_samples
from bitwright.data.roles import token_input
from bitwright.records import Array, Batch, Signature

_SHARE, _LEAST = 1 / 8, 16  # set by hand: few enough to cost little, and enough for a bound


def rarest(signature: Signature, batches: Sequence[Batch], calibration: Sequence[Batch]) -> list[Batch]:
    """Of `batches`; none if the model reads no tokens, or they are too few to choose from."""
    tokens, count = token_input(signature), sum(batch.size for batch in batches)
    if tokens is None or count < 2 * _LEAST:
        return []

    def texts(batch: Batch) -> list[list[int]]:
        ids = batch.inputs[tokens.name]
        real = np.ones_like(ids, bool) if (mask := batch.mask_of(ids.shape)) is None else mask
        return [row[kept].tolist() for row, kept in zip(ids, real, strict=True)]

    seen = Counter(token for batch in calibration for text in texts(batch) for token in text)
    rarity: Array = np.array(
        [
            sum(1 / (1 + seen[x]) for x in text) / max(len(text), 1)
            for batch in batches
            for text in texts(batch)
        ]
    )
    if len(rarity) != count:
        return []
    if groups := [batch.group for batch in batches if batch.group is not None]:  # a query stays whole
        member = np.unique(np.concatenate(groups), return_inverse=True)[1]
        rarity = (np.bincount(member, rarity) / np.bincount(member))[member]
    chosen = rarity >= np.sort(rarity)[-max(int(_SHARE * count), _LEAST)]
    parts = np.split(chosen, np.cumsum([batch.size for batch in batches])[:-1])
    found = zip(batches, parts, strict=True)
    return (
        [] if chosen.all() else [some_samples(signature, batch, part) for batch, part in found if part.any()]
    )
