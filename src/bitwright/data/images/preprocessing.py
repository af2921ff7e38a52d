"""One image as the pixels that a model takes."""

import math

import numpy as np
from PIL import Image

from bitwright.data.images.files import IMAGE_SUFFIXES as IMAGE_SUFFIXES
from bitwright.data.images.processor_config import is_timm
from bitwright.data.roles import fixed
from bitwright.records import MAX_SIDE, Array, DataOptions, Signature, TensorSpec
from bitwright.support.errors import InputError

_LARGEST_FRACTION = 2  # by hand: no mean or deviation of pixels from 0 to 1 is larger
_LETTERBOX_GREY = 114  # what the YOLO family pads with


def image_input(signature: Signature) -> TensorSpec | None:
    shaped = [spec for spec in signature.inputs if spec.shape is not None and len(spec.shape) == 4]
    known = [spec for spec in shaped if {fixed(spec, 1), fixed(spec, 3)} & {1, 3}]
    return next(iter(known or [spec for spec in shaped if fixed(spec, 1) is None]), None)


def both_sides(size: int | tuple[int, int]) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else size


class Preprocessor:
    """Fits images to one input. Sizes are (height, width)."""

    def __init__(self, spec: TensorSpec, data_options: DataOptions) -> None:
        self.spec, self.data_options = spec, data_options
        self.channels_first = fixed(spec, 1) in (1, 3) or fixed(spec, 3) not in (1, 3)
        channels, height, width = (1, 2, 3) if self.channels_first else (3, 1, 2)
        self.mode = "L" if fixed(spec, channels) == 1 else "RGB"
        self.sides = fixed(spec, height), fixed(spec, width)

    def _scaled(self, image: Image.Image, height: float, width: float) -> Image.Image:
        size = max(int(width + 1e-6), 1), max(int(height + 1e-6), 1)
        if size[0] * size[1] > MAX_SIDE**2:
            raise InputError(f"An image would be resized to {size[1]} by {size[0]}, which is over the limit.")
        return image.resize(size, Image.Resampling[(self.data_options.resample or "bilinear").upper()])

    def _by_shorter_side(self, image: Image.Image, side: float) -> tuple[int, int]:
        """Rounded as transformers and torchvision do."""
        short, long = sorted(image.size)
        side = min(side, (self.data_options.longest_side or np.inf) * short / long)
        sides = round(side), long if round(side) == short else int(side * long / short)
        return sides if image.height <= image.width else sides[::-1]

    def check_size(self, found: tuple[int, ...]) -> None:
        if any(side not in (None, size) for side, size in zip(self.sides, found, strict=True)):
            height, width = (side or "any" for side in self.sides)
            raise InputError(
                f"The images come out {found[0]} by {found[1]}, and the model takes {height} by {width}. "
                "Change --resize or --crop."
            )

    def check_scaling(self) -> None:
        """Refuse to guess: on pixels of the wrong scale, the check says nothing of the model in use."""
        data_options = self.data_options
        if self.spec.dtype.kind != "f" or data_options.pixel_scale is not None:
            return
        if data_options.mean is None and data_options.std is None:
            raise InputError(
                "Nothing says how the model wants its pixels. The usual choices are "
                "--mean 0.485,0.456,0.406 --std 0.229,0.224,0.225 (ImageNet's, as in torchvision and timm); "
                "--mean 0.5 --std 0.5 (from -1 to 1); --mean 0 (from 0 to 1, as in YOLO); and "
                "--pixel-scale 1 (from 0 to 255). Add --channel-order bgr for a model that OpenCV feeds."
            )
        numbers = np.concatenate([np.ravel(data_options.mean or 0), np.ravel(data_options.std or 1)])
        if np.abs(numbers).max() > _LARGEST_FRACTION and data_options.image_processor is None:
            raise InputError(
                "--mean or --std is for pixels from 0 to 255, and by default they run from 0 to 1. "
                "Add --pixel-scale 1; or --pixel-scale 0.00392157 if the default is right."
            )

    def describe(self) -> str:
        data_options = self.data_options
        sizes = {
            "letterbox" if data_options.letterbox else "resize": data_options.resize,
            "crop": data_options.crop,
        }
        steps = [f"{k} {'x'.join(map(str, np.ravel(size)))}" for k, size in sizes.items() if size]
        steps = steps or ["letterbox" if data_options.letterbox else "resize to what the model fixes"]
        steps += [
            data_options.resample or "bilinear",
            "grey" if self.mode == "L" else data_options.channel_order or "rgb",
        ]
        if self.spec.dtype.kind == "f":
            numbers = {
                "scale": data_options.pixel_scale or 1 / 255,
                "mean": data_options.mean or 0,
                "std": data_options.std or 1,
            }
            steps += [
                f"{k} {' '.join(f'{x:.3g}' for x in np.ravel(values))}" for k, values in numbers.items()
            ]
        return ", ".join(steps)

    def fit(self, image: Image.Image) -> Array:
        """[height, width, channels], as bytes."""
        (height, width), resize, crop = self.sides, self.data_options.resize, self.data_options.crop
        frame = (height, width) if height and width else None
        if self.data_options.letterbox:
            if (target := resize or frame) is None:
                raise InputError("--letterbox needs a size, since the model takes any. Add --resize.")
            tall, wide = both_sides(target)
            scale = min(tall / image.height, wide / image.width)
            inner = self._scaled(image, round(image.height * scale), round(image.width * scale))
            image = Image.new(self.mode, (wide, tall), (_LETTERBOX_GREY,) * len(self.mode))
            image.paste(inner, ((wide - inner.width) // 2, (tall - inner.height) // 2))
        elif isinstance(resize, int):
            image, crop = self._scaled(image, *self._by_shorter_side(image, resize)), crop or frame
        elif target := resize or (None if crop else frame):
            image = self._scaled(image, *both_sides(target))
        elif not crop and (height or width):
            scale = height / image.height if height else (width or 1) / image.width
            image = self._scaled(image, image.height * scale, image.width * scale)
        if crop:
            tall, wide = both_sides(crop)
            half = round if is_timm(self.data_options.image_processor) else math.floor  # torchvision rounds
            left, top = half((image.width - wide) / 2), half((image.height - tall) / 2)
            image = image.crop((left, top, left + wide, top + tall))
        self.check_size((image.height, image.width))
        return np.asarray(image).reshape(image.height, image.width, -1)

    def normalize(self, pixels: Array) -> Array:
        """From [images, height, width, channels] to the model's order, scale and type."""
        data_options = self.data_options
        pixels = pixels[..., ::-1] if data_options.channel_order == "bgr" else pixels
        if self.spec.dtype.kind == "f":
            given = (data_options.mean or 0, data_options.std or 1)
            mean, std = (np.array(values, np.float32, ndmin=1)[: pixels.shape[-1]] for values in given)
            pixels = (pixels * np.float32(data_options.pixel_scale or 1 / 255) - mean) / std
        return self.arrange(pixels)

    def arrange(self, pixels: Array) -> Array:
        """From [images, height, width, channels] to the model's axes and type."""
        pixels = pixels.transpose(0, 3, 1, 2) if self.channels_first else pixels
        return np.ascontiguousarray(pixels, self.spec.dtype)
