"""Finds where an image's boxes lie once it has been resized, cropped or padded for a model.

A library may do that work, so it is measured: a white square on black goes through the same steps.
"""

from functools import lru_cache

import numpy as np
from PIL import Image

from bitwright.data.images.preprocessing import ImagePipeline
from bitwright.records import Array
from bitwright.records.objects import COLUMNS

_MARK_SHARE = 0.5  # of the shorter side. A crop leaves more than that
_REMEMBERED_SIZES = 1024


def fitted_objects(objects: Array, size: tuple[int, int], pipeline: ImagePipeline, count: int) -> Array:
    """Move an image's labels into the model's input, and leave out those that a crop takes away.

    Args:
        objects: [objects, 5], with corners as shares of the image.
        size: The image's width and height.
        pipeline: What prepares it.
        count: The rows to fill the result up to.

    Returns:
        [1, count, 5], as `records.objects` describes it.
    """
    scale, shift = _movement(size, pipeline)
    corners = (objects[:, 1:] * np.tile(scale, 2) + np.tile(shift, 2)).clip(0, 1)
    is_kept = (corners[:, 2:] > corners[:, :2]).all(axis=1) | (objects[:, 0] < 0)
    kept = np.column_stack([objects[:, 0], corners])[is_kept]
    label = np.full((1, count, COLUMNS), np.nan, np.float32)
    label[0, : len(kept)] = kept
    return label


@lru_cache(_REMEMBERED_SIZES)
def _movement(size: tuple[int, int], pipeline: ImagePipeline) -> tuple[Array, Array]:
    """The scale and the shift, each for x and y, that take a share of the image to a share of the input."""
    sides = np.array(size)
    mark_side = max(round(_MARK_SHARE * min(size)), 1)
    corner = (sides - mark_side) // 2
    black = Image.new(pipeline.target.mode, size)
    marked = black.copy()
    marked.paste("white", (*corner.tolist(), *(corner + mark_side).tolist()))
    without_mark, _ = pipeline.fit(black)
    with_mark, _ = pipeline.fit(marked)
    mark = (with_mark.astype(np.float64) - without_mark).sum(axis=-1)

    centres, lengths = np.transpose([_centre_and_length(mark.sum(axis=axis)) for axis in (0, 1)])
    scale = lengths * sides / mark_side
    return scale, centres - scale * (corner + mark_side / 2) / sides


def _centre_and_length(profile: Array) -> tuple[float, float]:
    """Of a step up and down with soft edges, as shares of the profile."""
    places = np.arange(len(profile)) + 0.5
    centre = places @ profile / profile.sum()
    length = profile.sum() / profile[int(centre)]
    return centre / len(profile), length / len(profile)
