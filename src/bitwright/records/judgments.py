"""The label of a sample that is a query or a document of a search collection."""

import numpy as np

from bitwright.records.batch import Array

MOST_RELEVANT = 16  # documents kept for one query. By hand: more than the ten that are scored
NO_DOCUMENT = -1
JUDGMENT = np.dtype(
    [("is_query", bool), ("documents", np.int64, MOST_RELEVANT), ("gains", np.float32, MOST_RELEVANT)]
)
"""`documents` holds the places in the data of those that are relevant to a query, and `gains` how much."""


def is_judgment(label: Array) -> bool:
    return bool(label.dtype == JUDGMENT)
