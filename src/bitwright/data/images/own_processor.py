"""A model's own image processor, run by the library that it comes from."""

import json
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from bitwright.data.images.processor_config import beyond_options, is_timm
from bitwright.data.libraries import INSTALL, installed, quietly
from bitwright.records import Array
from bitwright.support.errors import InputError
from bitwright.support.scratch import open_scratch

_BY_HAND = "Say how to prepare the images with --resize, --crop, --mean and --std, or give arrays in a .npz"


@dataclass(frozen=True)
class OwnProcessor:
    name: str
    run: Callable[[Image.Image], Mapping[str, Any]]  # gives a batch of one

    def __call__(self, image: Image.Image) -> dict[str, Array]:
        """`pixel_values` as [channels, height, width], and any `pixel_mask` as [height, width]."""
        try:
            made = self.run(image)
            found = {key: np.asarray(made[key][0]) for key in ("pixel_values", "pixel_mask") if key in made}
            if found["pixel_values"].ndim != 3:
                raise ValueError("it gives several pictures, or patches, for each")
        except Exception as error:  # the libraries raise nearly anything
            raise InputError(f"{self.name} fails on an image ({error}). {_BY_HAND}.") from error
        return found


def _from_timm(config: Mapping[str, Any]) -> OwnProcessor:
    from timm.data import create_transform, resolve_data_config

    transform = create_transform(**resolve_data_config(pretrained_cfg=config["pretrained_cfg"]))
    return OwnProcessor("timm's transform", lambda image: {"pixel_values": [transform(image)]})


def _from_transformers(config: Mapping[str, Any]) -> OwnProcessor:
    """Loaded from a folder with only the config, so that no code of the model's is in reach."""
    from transformers import AutoImageProcessor

    with open_scratch() as scratch:
        settings = {key: value for key, value in config.items() if key != "model_type"}
        (scratch.folder / "preprocessor_config.json").write_text(json.dumps(settings))
        (scratch.folder / "config.json").write_text(json.dumps({"model_type": config.get("model_type")}))
        loaded = AutoImageProcessor.from_pretrained(scratch.folder, trust_remote_code=False)
    return OwnProcessor(f"transformers' {type(loaded).__name__}", loaded)


def own_processor(given: Any) -> OwnProcessor | None:
    """For a `Reading.image_processor`. None if our own options must serve, and give the same pixels."""
    if not isinstance(given, Mapping):
        return None if given is None else OwnProcessor(type(given).__name__, given)
    if "AutoImageProcessor" in str(given.get("auto_map")):
        raise InputError(f"The model's image processor needs its own code, which is never run. {_BY_HAND}.")
    library, load = ("timm", _from_timm) if is_timm(given) else ("transformers", _from_transformers)
    beyond = beyond_options(given)
    try:
        if not installed(library):
            raise InputError(f"Only {library} can reproduce {beyond}. {_BY_HAND}, or install it: {INSTALL}.")
        with quietly(f"{library} cannot load {beyond or 'the image processor'}", f"{_BY_HAND}."):
            return load(given)
    except InputError as error:
        if beyond:
            raise
        logging.getLogger(__name__).info("Using our own image processor: %s", error.__cause__ or "no library")
    return None
