"""Relevance judgments: the label of a sample that is a query or a document of a search collection."""

import numpy as np

from bitwright.records.batch import Array

MOST_RELEVANT = 16  # documents kept for one query. By hand: more than the ten that are scored
NO_DOCUMENT = -1  # fills the places that a query does not use
JUDGMENT = np.dtype(
    [
        ("is_query", bool),
        ("documents", np.int64, MOST_RELEVANT),  # the ids of the samples that are relevant to a query
        ("gains", np.float32, MOST_RELEVANT),  # how relevant each of them is
    ]
)


def is_judgment(label: Array) -> bool:
    """Tell whether a batch's label, [samples], holds relevance judgments."""
    return bool(label.dtype == JUDGMENT)
