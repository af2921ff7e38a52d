"""The labels of a detector's samples: [images, objects, 5].

A row is an object's class, and then its left, top, right and bottom as shares of the model's input. Rows of
NaN fill each image up to the same count.
"""

from bitwright.records.batch import Array

COLUMNS = 5
UNLABELLED = -1
"""The class in the first row of an image of which nothing is known, not even that it is empty."""


def holds_objects(label: Array) -> bool:
    """Tell whether a batch's label has this form."""
    return label.ndim == 3 and label.shape[-1] == COLUMNS and label.dtype.kind == "f"
