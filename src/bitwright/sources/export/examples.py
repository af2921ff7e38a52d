"""Made-up inputs, to trace a model on. They are the same on every run.

An example has two samples, since torch's exporter fixes any axis of size 1.
"""

import logging

import numpy as np
from PIL import Image

from bitwright.data.audio.features import extractor
from bitwright.data.images.library_processor import library_processor
from bitwright.data.images.preprocessing import both_sides, fixed_size
from bitwright.records import Array, DataOptions
from bitwright.sources.export.torch_types import TorchObject
from bitwright.support.errors import InputError

Shape = tuple[int, ...]

FIRST_WORD = 3
"""Lower token ids are most often padding and the marks of a text's ends."""
_MOST_WORDS = 1000  # that an example draws its tokens from
_PROBE_SIZES = ((480, 640), (600, 400))  # two aspects, to see whether a processor's size follows them
_FREE_SIZES: tuple[Shape, ...] = ((256, 320), (352, 288))  # multiples of 32, the usual overall stride
_USUAL_SIZE = (224, 224)


def noise(*shape: int) -> Array:
    """Draw float32 values from the standard normal distribution."""
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def padded_mask(samples: int, length: int) -> Array:
    """Make an attention mask, [samples, length], in which all samples but the first end in padding.

    A model that is traced without any padding may drop its mask.
    """
    mask = np.ones((samples, length), np.int64)
    mask[1:, -1] = 0
    return mask


def some_tokens(model: TorchObject, samples: int, length: int, past: int = 0) -> dict[str, Array]:
    """Make `input_ids`, [samples, length], and an `attention_mask`, [samples, past + length]."""
    words = min(model.config.vocab_size, _MOST_WORDS)
    ids = np.random.default_rng(0).integers(FIRST_WORD, words, (samples, length))
    return {"input_ids": ids, "attention_mask": padded_mask(samples, past + length)}


def position_ids(samples: int, length: int, past: int) -> Array:
    """Number new tokens, [samples, length], that follow `past` cached ones."""
    return np.tile(np.arange(past, past + length), (samples, 1))


def image_shapes(data_options: DataOptions, config: TorchObject) -> list[Shape]:
    """Give two shapes, (channels, height, width), that images may come in. They are equal if all are."""
    channels = getattr(config, "num_channels", 3)
    return [(channels, *size) for size in _image_sizes(data_options, config)]


def _image_sizes(data_options: DataOptions, config: TorchObject) -> list[Shape]:
    try:
        processor = library_processor(data_options.image_processor)
        if processor:
            return [processor(Image.new("RGB", size))["pixel_values"].shape[1:] for size in _PROBE_SIZES]
    except InputError as error:  # raised again if the data turns out to be images
        logging.getLogger(__name__).info("The image processor does not show the size: %s", error)

    size: Shape | None = fixed_size(data_options)
    if size is None and data_options.resize:
        return list(_FREE_SIZES)
    if size is None:
        stated = getattr(config, "image_size", None)
        size = both_sides(stated) if isinstance(stated, int) else tuple(stated or _USUAL_SIZE)
    return [size, size]


def feature_shapes(data_options: DataOptions, *durations: float) -> list[Shape]:
    """Give the shape of the features that the model's extractor makes of a clip of each length in seconds."""
    features = extractor(data_options)
    return [features(noise(int(seconds * features.rate))).shape for seconds in durations]


def varying_axes(first: Shape, second: Shape) -> list[int]:
    """Find where two samples' shapes differ, counting the batch's axis as 0."""
    sizes = zip(first, second, strict=True)
    return [position for position, (one, other) in enumerate(sizes, 1) if one != other]
