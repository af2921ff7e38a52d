"""The steps that fit an image to a model's input, with Pillow and NumPy alone. Sizes are (height, width)."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from PIL import Image

from bitwright.records import MAX_SIDE, Array
from bitwright.support.errors import InputError

Size = tuple[int, int]
ImageStep = Callable[[Image.Image], Image.Image]
"""Changes the size of one image."""
PixelStep = Callable[[Array], Array]
"""Changes the values of a batch, which is [images, height, width, channels]."""

_LETTERBOX_GREY = 114  # what the YOLO family pads with
_ROUNDING_SLACK = 1e-6  # keeps a side that should be whole from being rounded down


def _resized(image: Image.Image, height: float, width: float, resample: Image.Resampling) -> Image.Image:
    rows = max(int(height + _ROUNDING_SLACK), 1)
    columns = max(int(width + _ROUNDING_SLACK), 1)
    if rows * columns > MAX_SIDE**2:
        raise InputError(f"An image would be resized to {rows} by {columns}, which is over the limit.")
    return image.resize((columns, rows), resample)


@dataclass(frozen=True)
class Stretch:
    """Resizes to one size, whatever the aspect."""

    size: Size
    resample: Image.Resampling

    def __call__(self, image: Image.Image) -> Image.Image:
        return _resized(image, *self.size, self.resample)


@dataclass(frozen=True)
class FitShorterSide:
    """Scales the shorter side to a length, and rounds as transformers and torchvision do."""

    length: int
    longest_side: int | None
    """The shorter side gets less than its length if the longer would pass this."""
    resample: Image.Resampling

    def __call__(self, image: Image.Image) -> Image.Image:
        short, long = sorted(image.size)
        length = min(self.length, (self.longest_side or math.inf) * short / long)
        new_short = round(length)
        new_long = long if new_short == short else int(length * long / short)
        if image.height <= image.width:
            return _resized(image, new_short, new_long, self.resample)
        return _resized(image, new_long, new_short, self.resample)


@dataclass(frozen=True)
class FitHeight:
    """Scales to a height, and keeps the aspect."""

    height: int
    resample: Image.Resampling

    def __call__(self, image: Image.Image) -> Image.Image:
        scale = self.height / image.height
        return _resized(image, image.height * scale, image.width * scale, self.resample)


@dataclass(frozen=True)
class FitWidth:
    """Scales to a width, and keeps the aspect."""

    width: int
    resample: Image.Resampling

    def __call__(self, image: Image.Image) -> Image.Image:
        scale = self.width / image.width
        return _resized(image, image.height * scale, image.width * scale, self.resample)


@dataclass(frozen=True)
class Letterbox:
    """Fits the whole image into the middle of a grey frame."""

    size: Size
    resample: Image.Resampling

    def __call__(self, image: Image.Image) -> Image.Image:
        height, width = self.size
        scale = min(height / image.height, width / image.width)
        inner = _resized(image, round(image.height * scale), round(image.width * scale), self.resample)
        grey = (_LETTERBOX_GREY,) * len(image.getbands())
        frame = Image.new(image.mode, (width, height), grey)
        frame.paste(inner, ((width - inner.width) // 2, (height - inner.height) // 2))
        return frame


@dataclass(frozen=True)
class CentreCrop:
    """Keeps the middle of an image, and pads it with black where it is too small."""

    size: Size
    round_margin: Callable[[float], int]
    """Decides which side loses the odd pixel."""

    def __call__(self, image: Image.Image) -> Image.Image:
        height, width = self.size
        left = self.round_margin((image.width - width) / 2)
        top = self.round_margin((image.height - height) / 2)
        return image.crop((left, top, left + width, top + height))


def reverse_channels(pixels: Array) -> Array:
    """Turn [images, height, width, channels] from RGB to BGR."""
    return pixels[..., ::-1]


@dataclass(frozen=True, eq=False)
class Normalize:
    """Computes `(pixels * scale - mean) / std` in float32. Grey images take the first channel's numbers."""

    scale: float
    mean: Array
    """[1] or [3], in float32."""
    std: Array
    """[1] or [3], in float32."""

    def __call__(self, pixels: Array) -> Array:
        channels = pixels.shape[-1]
        normalized: Array = (pixels * np.float32(self.scale) - self.mean[:channels]) / self.std[:channels]
        return normalized
