"""Finds the configs of a model's image processor and of its feature extractor for sound.

transformers saves either one as `preprocessor_config.json`, or nested in `processor_config.json`. Where a
folder has both, the nested config is the one that it loads.
"""

from pathlib import Path

from bitwright.records.data_options import Config
from bitwright.support.hub import read_config

_IMAGE_KEYS = {"size", "image_mean", "image_processor_type"}
"""Any of these shows that a config which stands alone is for images."""


def _nested_config(folder: Path, *keys: str) -> Config | None:
    processor = read_config(folder / "processor_config.json")
    return next((processor[key] for key in keys if processor.get(key)), None)


def _standalone_config(folder: Path) -> Config:
    return read_config(folder / "preprocessor_config.json")


def image_config(folder: Path | None, model_config: Config) -> Config | None:
    """Find the config of the model's image processor.

    Args:
        folder: Where the model's files lie, if it has any.
        model_config: The content of its `config.json`, which is where timm keeps these settings.

    Returns:
        timm's settings under the key `pretrained_cfg`; or transformers', with the model's type; or None.
    """
    if model_config.get("pretrained_cfg"):
        return {"pretrained_cfg": model_config["pretrained_cfg"]}
    if folder is None:
        return None
    config = _nested_config(folder, "image_processor")
    if config is None:
        config = _standalone_config(folder)
        if _IMAGE_KEYS.isdisjoint(config):
            return None
    types = {key: model_config[key] for key in ("model_type", "image_processor_type") if key in model_config}
    return {**types, **config}


def audio_config(folder: Path) -> Config | None:
    """Find the config of the model's feature extractor, which is known by its sampling rate."""
    config = _nested_config(folder, "feature_extractor", "audio_processor") or _standalone_config(folder)
    return config if "sampling_rate" in config else None


def needs_own_code(config: Config, auto_class: str) -> bool:
    """Tell whether a config maps one of transformers' `Auto` classes to code that comes with the model."""
    return auto_class in str(config.get("auto_map"))
