"""Images of more than 8 bits. Their files do not say which value is white, and Pillow clips them at 255."""

import re
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from PIL import Image, ImageOps

from bitwright.data.images.files import ImageSource, UnreadableImageError, opened
from bitwright.data.media import spread_out
from bitwright.records import Array
from bitwright.support.errors import InputError
from bitwright.support.events import assume

_FLOATS = "floats"
_INTEGERS = "integers"
_COLOUR = "16-bit colour"
"""Pillow keeps only the high byte of each value."""
_USUAL_WHITES = {_FLOATS: (1, 255), _INTEGERS: (255, 65535), _COLOUR: (65535,)}
# A usual white is assumed only if the images pass this share of it. 14 bits in a file of 16 stay just under.
_LEAST_PEAK = 0.25
# The share of white by which values may leave their range. By hand: resampling takes floats a little out.
_OVERSHOOT = 0.1
_BYTE_TO_16_BITS = 257  # 255 * 257 is 65535
_AS_ARRAYS = "give the model's inputs as arrays, in a .npz"


def _kind(image: Image.Image) -> str | None:
    """What a deep image holds, or None for one of 8 bits. A file must not have been decoded yet."""
    if image.mode == "F":
        return _FLOATS
    if image.mode.startswith("I"):
        return _INTEGERS
    tiles = getattr(image, "tile", None) or ()
    decoder_arguments = str([tile[3] for tile in tiles])  # they name the raw mode, such as RGB;16B
    return _COLOUR if re.search(r";16[BLN]", decoder_arguments) else None


def _values(image: Image.Image, kind: str) -> Array:
    """[height, width], or [height, width, 3] for colour."""
    if kind == _COLOUR:
        return np.asarray(image.convert("RGB"), np.float32) * _BYTE_TO_16_BITS
    values = np.asarray(image, np.float32)
    if not np.isfinite(values).all():
        raise ValueError("it has values that are not finite")
    return values


class DeepImages:
    """Brings a collection's images to 8 bits, all by one scale, so that a dark one stays dark."""

    def __init__(self, images: Sequence[ImageSource], white_level: float | None) -> None:
        self._images = images
        self._white_level = white_level
        self._whites: dict[str, float] = {}

    def _peak(self, kind: str) -> float:
        """The largest value in a sample of the images of this kind."""
        peak = 0.0
        for source in spread_out(self._images):
            with suppress(UnreadableImageError), opened(source) as image:
                if _kind(image) == kind:
                    peak = max(peak, float(_values(image, kind).max()))
        return peak

    def _find_white(self, kind: str, image_peak: float) -> float:
        """Find a usual white that the images come near, since any other would be a guess."""
        peak = max(image_peak, self._peak(kind))
        for white in _USUAL_WHITES[kind]:
            if _LEAST_PEAK * white < peak <= (1 + _OVERSHOOT) * white:
                assume(f"images of {kind}", f"{white:,} is white, as they reach {peak:,g}")
                return white
        if kind == _COLOUR:
            raise InputError(
                "The images have 16 bits a colour and use only the lowest 14 or fewer, most of which Pillow "
                f"drops. Save them with 8 bits a colour, or {_AS_ARRAYS}."
            )
        raise InputError(
            f"The images hold {kind} up to {peak:,g}, and nothing says which value is white. "
            f"Give --white-level, such as 1023 for 10 bits or 4095 for 12; or {_AS_ARRAYS}."
        )

    def _white(self, kind: str, image_peak: float) -> float:
        if self._white_level and kind != _COLOUR:
            return self._white_level
        if kind not in self._whites:
            self._whites[kind] = self._find_white(kind, image_peak)
        return self._whites[kind]

    def as_bytes(self, image: Image.Image, source: ImageSource) -> Image.Image:
        """Return the image with 8 bits a value.

        Args:
            image: One of the collection, opened but not yet decoded.
            source: What messages call it.

        Raises:
            InputError: If its white is not known, or it has values outside the range from 0 to white.
        """
        kind = _kind(image)
        if kind is None:
            return image
        values = _values(ImageOps.exif_transpose(image) or image, kind)
        least = float(values.min())
        most = float(values.max())
        white = self._white(kind, most)
        if least < -_OVERSHOOT * white or most > (1 + _OVERSHOOT) * white:
            raise InputError(
                f"{source} has values from {least:,g} to {most:,g}, where 0 is black and {white:,g} is "
                f"white. Give a larger --white-level if none is negative; or {_AS_ARRAYS}."
            )
        if kind == _COLOUR:
            return image
        scaled = np.rint(values * (255 / white)).clip(0, 255)
        return Image.fromarray(scaled.astype(np.uint8))
