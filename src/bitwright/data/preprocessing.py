"""One image file as the pixels that a model takes."""

import math
import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from bitwright.data.processor_config import is_timm
from bitwright.data.roles import fixed
from bitwright.errors import InputError
from bitwright.records import MAX_SIDE, Array, Reading, Signature, TensorSpec

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
MAX_PIXELS = 150_000_000  # a little under where Pillow refuses an image as a decompression bomb
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")  # not EPS, which Pillow hands to a program
_LETTERBOX_GREY = 114  # what the YOLO family pads with


def image_input(signature: Signature) -> TensorSpec | None:
    shaped = [spec for spec in signature.inputs if spec.shape is not None and len(spec.shape) == 4]
    known = [spec for spec in shaped if {fixed(spec, 1), fixed(spec, 3)} & {1, 3}]
    return next(iter(known or [spec for spec in shaped if fixed(spec, 1) is None]), None)


def _upright(image: Image.Image, mode: str) -> Image.Image:
    image = ImageOps.exif_transpose(image) or image
    if image.mode.startswith("I"):  # 16 bits, which Pillow would clip rather than scale
        image = Image.fromarray(np.rint(np.asarray(image).clip(0, 65535) / 257).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert(mode)


def load_image(source: Path | Image.Image, mode: str) -> Image.Image:
    try:
        with warnings.catch_warnings(action="ignore"):
            if isinstance(source, Image.Image):
                return _upright(source, mode)
            with Image.open(source, formats=_FORMATS) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise ValueError(f"it has over {MAX_PIXELS:,} pixels")
                return _upright(image, mode)
    except Exception as error:  # Pillow's decoders raise nearly anything on a damaged file
        raise InputError(f"{source} is not a readable image ({error}).") from error


def both_sides(size: int | tuple[int, int]) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else size


class Preprocessor:
    """Fits images to one input. Sizes are (height, width)."""

    def __init__(self, spec: TensorSpec, reading: Reading) -> None:
        self.spec, self.reading = spec, reading
        self.channels_first = fixed(spec, 1) in (1, 3) or fixed(spec, 3) not in (1, 3)
        channels, height, width = (1, 2, 3) if self.channels_first else (3, 1, 2)
        self.mode = "L" if fixed(spec, channels) == 1 else "RGB"
        self.sides = fixed(spec, height), fixed(spec, width)

    def _scaled(self, image: Image.Image, height: float, width: float) -> Image.Image:
        size = max(int(width + 1e-6), 1), max(int(height + 1e-6), 1)
        if size[0] * size[1] > MAX_SIDE**2:
            raise InputError(f"An image would be resized to {size[1]} by {size[0]}, which is over the limit.")
        return image.resize(size, Image.Resampling[(self.reading.resample or "bilinear").upper()])

    def _by_shorter_side(self, image: Image.Image, side: float) -> tuple[int, int]:
        """Rounded as transformers and torchvision do."""
        short, long = sorted(image.size)
        side = min(side, (self.reading.longest_side or np.inf) * short / long)
        sides = round(side), long if round(side) == short else int(side * long / short)
        return sides if image.height <= image.width else sides[::-1]

    def check_size(self, found: tuple[int, ...]) -> None:
        if any(side not in (None, size) for side, size in zip(self.sides, found, strict=True)):
            height, width = (side or "any" for side in self.sides)
            raise InputError(
                f"The images come out {found[0]} by {found[1]}, and the model takes {height} by {width}. "
                "Change --resize or --crop."
            )

    def describe(self) -> str:
        reading = self.reading
        sizes = {"letterbox" if reading.letterbox else "resize": reading.resize, "crop": reading.crop}
        steps = [f"{k} {'x'.join(map(str, np.ravel(size)))}" for k, size in sizes.items() if size]
        steps = steps or ["letterbox" if reading.letterbox else "resize to what the model fixes"]
        steps += [
            reading.resample or "bilinear",
            "grey" if self.mode == "L" else reading.channel_order or "rgb",
        ]
        if self.spec.dtype.kind == "f":
            numbers = {
                "scale": reading.pixel_scale or 1 / 255,
                "mean": reading.mean or 0,
                "std": reading.std or 1,
            }
            steps += [
                f"{k} {' '.join(f'{x:.3g}' for x in np.ravel(values))}" for k, values in numbers.items()
            ]
        return ", ".join(steps)

    def fit(self, image: Image.Image) -> Array:
        """[height, width, channels], as bytes."""
        (height, width), resize, crop = self.sides, self.reading.resize, self.reading.crop
        frame = (height, width) if height and width else None
        if self.reading.letterbox:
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
            half = round if is_timm(self.reading.image_processor) else math.floor  # torchvision rounds
            left, top = half((image.width - wide) / 2), half((image.height - tall) / 2)
            image = image.crop((left, top, left + wide, top + tall))
        self.check_size((image.height, image.width))
        return np.asarray(image).reshape(image.height, image.width, -1)

    def normalize(self, pixels: Array) -> Array:
        """From [images, height, width, channels] to the model's order, scale and type."""
        reading = self.reading
        pixels = pixels[..., ::-1] if reading.channel_order == "bgr" else pixels
        if self.spec.dtype.kind == "f":
            given = (reading.mean or 0, reading.std or 1)
            mean, std = (np.array(values, np.float32, ndmin=1)[: pixels.shape[-1]] for values in given)
            pixels = (pixels * np.float32(reading.pixel_scale or 1 / 255) - mean) / std
        return self.arrange(pixels)

    def arrange(self, pixels: Array) -> Array:
        """From [images, height, width, channels] to the model's axes and type."""
        pixels = pixels.transpose(0, 3, 1, 2) if self.channels_first else pixels
        return np.ascontiguousarray(pixels, self.spec.dtype)
