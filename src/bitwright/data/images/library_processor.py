"""A model's own image processor, run by the library that it comes from."""

import json
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from bitwright.data.images.processor_config import is_timm, unsupported_setting
from bitwright.data.libraries import INSTALL, installed, quietly
from bitwright.data.processor_files import needs_own_code
from bitwright.records import Array
from bitwright.records.data_options import Config, LoadedImageProcessor
from bitwright.support.errors import InputError
from bitwright.support.scratch import open_scratch

PIXELS = "pixel_values"
MASK = "pixel_mask"
_WAY_OUT = "Say how to prepare the images with --resize, --crop, --mean and --std, or give arrays in a .npz"


@dataclass(frozen=True)
class LibraryProcessor:
    """A processor of transformers, or a transform of timm."""

    name: str
    run: Callable[[Image.Image], Mapping[str, Sequence[ArrayLike]]]
    """The library's own call, which gives a batch of one."""

    def __call__(self, image: Image.Image) -> dict[str, Array]:
        """Prepare one image.

        Returns:
            `pixel_values` as [channels, height, width], and any `pixel_mask` as [height, width].

        Raises:
            InputError: If the library fails, or gives anything but one picture.
        """
        try:
            batch = self.run(image)
            outputs = {name: np.asarray(batch[name][0]) for name in (PIXELS, MASK) if name in batch}
            if outputs[PIXELS].ndim != 3:
                raise ValueError("it gives several pictures, or patches, for each")
        except Exception as error:  # the libraries raise nearly anything
            raise InputError(f"{self.name} fails on an image ({error}). {_WAY_OUT}.") from error
        return outputs


def _from_timm(config: Config) -> LibraryProcessor:
    from timm.data import create_transform, resolve_data_config

    transform = create_transform(**resolve_data_config(pretrained_cfg=config["pretrained_cfg"]))
    return LibraryProcessor("timm's transform", lambda image: {PIXELS: [transform(image)]})


def _from_transformers(config: Config) -> LibraryProcessor:
    """Load it from a folder with only the config, so that no code of the model's is in reach."""
    from transformers import AutoImageProcessor

    with open_scratch() as scratch:
        settings = {key: value for key, value in config.items() if key != "model_type"}
        (scratch.folder / "preprocessor_config.json").write_text(json.dumps(settings))
        (scratch.folder / "config.json").write_text(json.dumps({"model_type": config.get("model_type")}))
        loaded = AutoImageProcessor.from_pretrained(scratch.folder, trust_remote_code=False)
    return LibraryProcessor(f"transformers' {type(loaded).__name__}", loaded)


def _load(config: Config, unsupported: str | None) -> LibraryProcessor:
    library = "timm" if is_timm(config) else "transformers"
    if not installed(library):
        raise InputError(f"Only {library} can reproduce {unsupported}. {_WAY_OUT}, or install it: {INSTALL}.")
    with quietly(f"{library} cannot load {unsupported or 'the image processor'}", f"{_WAY_OUT}."):
        if is_timm(config):
            return _from_timm(config)
        return _from_transformers(config)


def library_processor(given: Config | LoadedImageProcessor | None) -> LibraryProcessor | None:
    """Load the processor that `DataOptions.image_processor` describes.

    Returns:
        The processor; or None if there is none, or if its library cannot load it and the built-in steps
        give the same pixels.

    Raises:
        InputError: If it needs the model's own code, or only its library can reproduce it and that fails.
    """
    if given is None:
        return None
    if not isinstance(given, Mapping):
        return LibraryProcessor(type(given).__name__, given)
    if needs_own_code(given, "AutoImageProcessor"):
        raise InputError(
            f"The model's image processor needs its own code (`auto_map` is {given['auto_map']!r:.120}), "
            f"which is never run. {_WAY_OUT}."
        )
    unsupported = unsupported_setting(given)
    try:
        return _load(given, unsupported)
    except InputError as error:
        if unsupported:
            raise
        logging.getLogger(__name__).info("Using our own image processor: %s", error.__cause__ or "no library")
    return None
