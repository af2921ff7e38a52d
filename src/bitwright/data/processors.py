"""The one place where a model's processor configs and the user's options are merged.

The merged `DataOptions` then become steps: in `images.preprocessing.image_pipeline` for images, and in
`audio.features.extractor` for sound.
"""

from pathlib import Path

from bitwright.data.images import processor_config
from bitwright.data.processor_files import audio_config, image_config
from bitwright.records.data_options import Config, DataOptions
from bitwright.support.events import warn

MALFORMED_CONFIG_ERRORS = (KeyError, IndexError, TypeError, AttributeError, ArithmeticError, ValueError)
"""What reading a config raises if its values have unexpected types."""
_RESIZING_OPTIONS = ("resize", "crop", "letterbox")
_OTHER_IMAGE_OPTIONS = ("mean", "std", "pixel_scale", "channel_order", "resample", "longest_side")


def _with_image_config(data_options: DataOptions, config: Config) -> DataOptions:
    user_resizes = any(getattr(data_options, name) for name in _RESIZING_OPTIONS)
    user_sets_others = any(getattr(data_options, name) is not None for name in _OTHER_IMAGE_OPTIONS)
    is_overruled = user_resizes or user_sets_others
    is_replaced = user_resizes and data_options.mean
    unsupported = processor_config.unsupported_setting(config)
    if unsupported and is_overruled and not is_replaced:
        warn(
            f"The options for images replace {unsupported}, which they may not reproduce. "
            "Leave all out to use it."
        )
    try:
        resizing, colour = processor_config.options(config)
        defaults = colour if user_resizes else colour | resizing
        data_options = data_options.filled(**defaults)
    except MALFORMED_CONFIG_ERRORS:
        if not unsupported:  # otherwise its values are for its library to read
            raise
    if is_overruled:
        return data_options
    return data_options.filled(image_processor=config)


def with_processors(data_options: DataOptions, folder: Path | None, model_config: Config) -> DataOptions:
    """Fill in the options for images and sound from the model's processor configs.

    If the user gave no option for images, the model's processor prepares them. If they gave any, its config
    only supplies the others, and none of its resizing if they gave some of their own.

    Args:
        data_options: The user's.
        folder: Where the model's files lie, if it has any.
        model_config: The content of its `config.json`.

    Raises:
        Exception: One of `MALFORMED_CONFIG_ERRORS`, if a config is not as its library writes it.
    """
    config = image_config(folder, model_config)
    if config is not None and data_options.image_processor is None:
        data_options = _with_image_config(data_options, config)
    if folder is None:
        return data_options
    return data_options.filled(audio_processor=audio_config(folder))
