"""The pipeline from a decoded image to a model's inputs, and how the options become its steps.

The model's library does the work if it is installed and the model has a processor's config, since it owns
that convention. Otherwise the built-in `steps` do, so that a base install needs neither torch nor
transformers. Sizes are (height, width).
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from PIL import Image

from bitwright.data.images import steps
from bitwright.data.images.library_processor import MASK, PIXELS, LibraryProcessor, library_processor
from bitwright.data.images.processor_config import is_timm, unsupported_setting
from bitwright.data.images.steps import ImageStep, PixelStep, Size
from bitwright.data.roles import fixed
from bitwright.records import Array, DataOptions, Signature, Tensors, TensorSpec
from bitwright.support.errors import InputError

# A larger mean or deviation is taken to be meant for pixels up to 255. By hand: none for 0 to 1 is larger.
_LARGEST_FRACTION = 2
_DEFAULT_SCALE = 1 / 255
_DEFAULT_RESAMPLE = "bilinear"
_CHANNEL_COUNTS = (1, 3)


def image_input(signature: Signature) -> TensorSpec | None:
    """Find the input that takes images: one of four axes with 1 or 3 channels, or else a free number."""
    candidates = [spec for spec in signature.inputs if spec.shape is not None and len(spec.shape) == 4]
    for spec in candidates:
        if fixed(spec, 1) in _CHANNEL_COUNTS or fixed(spec, 3) in _CHANNEL_COUNTS:
            return spec
    return next((spec for spec in candidates if fixed(spec, 1) is None), None)


def both_sides(size: int | Size) -> Size:
    """Return a size as (height, width). One number is the side of a square."""
    return (size, size) if isinstance(size, int) else size


def fixed_size(data_options: DataOptions) -> Size | None:
    """Return the size that the options give every image, or None if it depends on the image or the model."""
    if data_options.crop:
        return both_sides(data_options.crop)
    resize = data_options.resize
    if resize and (data_options.letterbox or isinstance(resize, tuple)):
        return both_sides(resize)
    return None


@dataclass(frozen=True)
class ImageInput:
    """What a model's input asks of an image."""

    spec: TensorSpec
    channels_first: bool
    mode: str
    """Pillow's name for its colours: `L` or `RGB`."""
    height: int | None
    """None if the model takes any, as for the width."""
    width: int | None

    @classmethod
    def of(cls, spec: TensorSpec) -> "ImageInput":
        channels_first = fixed(spec, 1) in _CHANNEL_COUNTS or fixed(spec, 3) not in _CHANNEL_COUNTS
        if channels_first:
            channels, height, width = (fixed(spec, axis) for axis in (1, 2, 3))
        else:
            height, width, channels = (fixed(spec, axis) for axis in (1, 2, 3))
        mode = "L" if channels == 1 else "RGB"
        return cls(spec, channels_first, mode, height, width)

    @property
    def size(self) -> Size | None:
        """The size, if the model fixes both sides."""
        if self.height and self.width:
            return self.height, self.width
        return None

    @property
    def takes_floats(self) -> bool:
        return self.spec.dtype.kind == "f"

    def check_size(self, height: int, width: int) -> None:
        if self.height not in (None, height) or self.width not in (None, width):
            raise InputError(
                f"The images come out {height} by {width}, and the model takes {self.height or 'any'} by "
                f"{self.width or 'any'}. Change --resize or --crop."
            )


@dataclass(frozen=True, eq=False)
class ImagePipeline:
    """Prepares images in two halves, so that the built-in steps can keep them on disk as bytes between."""

    target: ImageInput
    masks: Sequence[TensorSpec]
    """The model's `pixel_mask`, if it takes one."""
    description: str
    fit: Callable[[Image.Image], tuple[Array, Array | None]]
    """Gives one image's pixels, [height, width, channels], and any mask of its padding, [height, width]."""
    pixel_steps: Sequence[PixelStep]
    """What is left to do to a batch."""

    def prepare(self, image: Image.Image) -> dict[str, Array]:
        """Fit one image in the target's mode, and return what `fit` gives by the model's names for it.

        Raises:
            InputError: If it comes out in a size that the model does not take.
        """
        pixels, padding_mask = self.fit(image)
        height, width, _ = pixels.shape
        self.target.check_size(height, width)
        inputs = {self.target.spec.name: pixels}
        for mask in self.masks:
            if padding_mask is not None and fixed(mask, 1) in (None, height):
                inputs[mask.name] = padding_mask.astype(mask.dtype)
        return inputs

    def collate(self, prepared: Sequence[Tensors]) -> Tensors:
        """Join prepared images of one size into a batch, in the model's own axes and types."""
        spec = self.target.spec
        inputs = {name: np.stack([image[name] for image in prepared]) for name in prepared[0]}
        pixels = inputs[spec.name]
        for mask in self.masks:
            shape = [fixed(mask, axis) or pixels.shape[axis] for axis in range(3)]
            inputs.setdefault(mask.name, np.ones(shape, mask.dtype))
        for step in self.pixel_steps:
            pixels = step(pixels)
        if self.target.channels_first:
            pixels = pixels.transpose(0, 3, 1, 2)
        inputs[spec.name] = np.ascontiguousarray(pixels, spec.dtype)
        return inputs


def image_pipeline(name: str, signature: Signature, data_options: DataOptions) -> ImagePipeline:
    """Build the pipeline that prepares images for a model.

    Args:
        name: What messages call the data.
        signature: The inputs to fill.
        data_options: The user's options, merged with the model's config by `with_processors`.

    Raises:
        InputError: If images cannot fill the inputs, or the options do not say how to prepare them.
    """
    spec = image_input(signature)
    if spec is None:
        raise InputError(
            f"{name} holds images, but no input of the model has four axes with 1 or 3 channels. "
            "Give its inputs as arrays, in a .npz."
        )
    masks = [other for other in signature.inputs if other is not spec]
    for mask in masks:
        if mask.name != MASK:
            raise InputError(
                f"Images cannot fill the model's input {mask.name!r}. Give all its inputs in a .npz."
            )
    target = ImageInput.of(spec)
    library = _library_processor(target, data_options)
    if library:
        return ImagePipeline(target, masks, library.name, partial(_fit_by_library, library), ())
    pixel_steps = _pixel_steps(target, data_options)
    fit = partial(_fit_by_steps, _image_steps(target, data_options))
    return ImagePipeline(target, masks, _describe(target, data_options), fit, pixel_steps)


def _library_processor(target: ImageInput, data_options: DataOptions) -> LibraryProcessor | None:
    """The library's processor, or None where the built-in steps are to prepare the images."""
    config = data_options.image_processor
    if target.takes_floats:
        return library_processor(config)
    # A model that takes bytes scales them itself, which a library's processor would have done already.
    unsupported = unsupported_setting(config) if isinstance(config, Mapping) else None
    if unsupported:
        raise InputError(
            f"The model takes bytes, which cannot be prepared with {unsupported}. "
            "Say how to fit the images with --resize and --crop, or give arrays in a .npz."
        )
    return None


def _fit_by_library(processor: LibraryProcessor, image: Image.Image) -> tuple[Array, Array | None]:
    outputs = processor(image)
    return outputs[PIXELS].transpose(1, 2, 0), outputs.get(MASK)


def _fit_by_steps(image_steps: Sequence[ImageStep], image: Image.Image) -> tuple[Array, None]:
    for step in image_steps:
        image = step(image)
    return np.asarray(image).reshape(image.height, image.width, -1), None


def _resize_step(target: ImageInput, data_options: DataOptions) -> ImageStep | None:
    """As the options ask; or if they set no size at all, to the sides that the model fixes."""
    resize = data_options.resize
    resample = Image.Resampling[(data_options.resample or _DEFAULT_RESAMPLE).upper()]
    if data_options.letterbox:
        frame = resize or target.size
        if frame is None:
            raise InputError("--letterbox needs a size, since the model takes any. Add --resize.")
        return steps.Letterbox(both_sides(frame), resample)
    if isinstance(resize, int):
        return steps.FitShorterSide(resize, data_options.longest_side, resample)
    if resize:
        return steps.Stretch(resize, resample)
    if data_options.crop:
        return None
    if target.size:
        return steps.Stretch(target.size, resample)
    if target.height:
        return steps.FitHeight(target.height, resample)
    if target.width:
        return steps.FitWidth(target.width, resample)
    return None


def _image_steps(target: ImageInput, data_options: DataOptions) -> list[ImageStep]:
    resize = _resize_step(target, data_options)
    image_steps = [resize] if resize else []
    crop = data_options.crop
    if not crop and isinstance(resize, steps.FitShorterSide):
        crop = target.size  # the longer side would not fit otherwise
    if crop and is_timm(data_options.image_processor):
        image_steps.append(steps.CentreCrop(both_sides(crop), round))  # as torchvision does
    elif crop:
        image_steps.append(steps.CentreCrop(both_sides(crop), math.floor))  # as transformers does
    return image_steps


def _check_scaling(data_options: DataOptions) -> None:
    """Refuse to guess: on pixels of the wrong scale, the check says nothing of the model in use."""
    if data_options.pixel_scale is not None:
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


def _pixel_steps(target: ImageInput, data_options: DataOptions) -> list[PixelStep]:
    pixel_steps: list[PixelStep] = []
    if data_options.channel_order == "bgr":
        pixel_steps.append(steps.reverse_channels)
    if target.takes_floats:
        _check_scaling(data_options)
        mean = np.array(data_options.mean or 0, np.float32, ndmin=1)
        std = np.array(data_options.std or 1, np.float32, ndmin=1)
        pixel_steps.append(steps.Normalize(data_options.pixel_scale or _DEFAULT_SCALE, mean, std))
    return pixel_steps


def _size_text(size: int | Size) -> str:
    return "x".join(str(side) for side in np.ravel(size))


def _numbers_text(numbers: float | Sequence[float]) -> str:
    return " ".join(f"{number:.3g}" for number in np.ravel(numbers))


def _describe(target: ImageInput, data_options: DataOptions) -> str:
    """The built-in steps in the words of the options, for the job's list of assumptions."""
    phrases = []
    if data_options.resize:
        verb = "letterbox" if data_options.letterbox else "resize"
        phrases.append(f"{verb} {_size_text(data_options.resize)}")
    if data_options.crop:
        phrases.append(f"crop {_size_text(data_options.crop)}")
    if not phrases:
        phrases.append("letterbox" if data_options.letterbox else "resize to what the model fixes")
    phrases.append(data_options.resample or _DEFAULT_RESAMPLE)
    if target.mode == "L":
        phrases.append("grey")
    else:
        phrases.append(data_options.channel_order or "rgb")
    if target.takes_floats:
        phrases.append(f"scale {_numbers_text(data_options.pixel_scale or _DEFAULT_SCALE)}")
        phrases.append(f"mean {_numbers_text(data_options.mean or 0)}")
        phrases.append(f"std {_numbers_text(data_options.std or 1)}")
    return ", ".join(phrases)
