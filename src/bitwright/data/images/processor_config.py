"""Reads an image processor's config as our own options, and says where those would give other pixels."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bitwright.support.hub import read_config

Config = Mapping[str, Any]

_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}
_HALF = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
_OPENAI = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
_CROPS = {"do_center_crop": True, "crop_size": 224}
_SHORTER = {"default_to_square": False}
_DETR = _IMAGENET | _SHORTER | {"size": 800, "max_size": 1333, "do_pad": True}
_CLIP = _OPENAI | _SHORTER | _CROPS | {"size": 224, "resample": 3}
_MOBILENET = _HALF | _SHORTER | _CROPS | {"size": 256}
_BGR_FRACTIONS = {"do_normalize": False, "do_flip_channel_order": True}
TYPES: dict[str, dict[str, Any]] = {
    "Beit": _HALF | _CROPS | {"size": 224, "resample": 3, "do_center_crop": False},
    "Bit": _CLIP,
    "Blip": _OPENAI | {"size": 384, "resample": 3},
    "CLIP": _CLIP,
    "ConditionalDetr": _DETR,
    "ConvNext": _HALF | _SHORTER | {"size": 384, "resample": 3, "crop_pct": 0.875},
    "DeformableDetr": _DETR,
    "DeiT": _HALF | _CROPS | {"size": 256, "resample": 3},
    "Detr": _DETR,
    "MobileNetV1": _MOBILENET,
    "MobileNetV2": _MOBILENET,
    "MobileViT": _SHORTER | _CROPS | _BGR_FRACTIONS | {"size": 224, "crop_size": 256, "resample": 3},
    "RTDetr": _IMAGENET | {"size": {"height": 640, "width": 640}, "do_normalize": False},
    "Segformer": _IMAGENET | {"size": 512},
    "Siglip": _HALF | {"size": 224, "resample": 3},
    "ViT": _HALF | {"size": 224},
}
"""The processors of transformers that the tests compare ours with, and their defaults in its release 5."""
_OF_ALL = (
    *("do_resize", "size", "resample", "do_rescale", "rescale_factor", "do_normalize", "image_mean"),
    *("image_std", "default_to_square"),
)
_IF_UNNAMED = ("do_center_crop", "crop_pct", "max_size", "do_flip_channel_order")
_NO_EFFECT = re.compile(
    r"_.*|.*_(type|class)|(do_)?reduce_labels|do_convert_(rgb|annotations)|(input_)?data_format|format|device"
    r"|crop_size|disable_grouping|return_tensors|image_seq_length|num_labels|transformers_version"
)


def find_config(folder: Path | None, model: Config) -> dict[str, Any] | None:
    """timm's, or transformers' from either of its files, given the model's config."""
    if timm := model.get("pretrained_cfg"):
        return {"pretrained_cfg": timm}
    if folder is None:
        return None
    nested = read_config(folder / "processor_config.json").get("image_processor")
    found = nested or read_config(folder / "preprocessor_config.json")
    if not nested and not {"size", "image_mean", "image_processor_type"} & set(found):
        return None
    return {key: model[key] for key in ("model_type", "image_processor_type") if key in model} | found


def is_timm(config: Any) -> bool:
    return isinstance(config, Mapping) and "pretrained_cfg" in config


def kind(config: Config) -> str:
    """`ViT` for a ViTImageProcessor. Empty if nothing names it."""
    if is_timm(config):
        return "timm"
    named = (config.get(key) for key in ("image_processor_type", "feature_extractor_type", "model_type"))
    name = re.sub(r"(ImageProcessor|FeatureExtractor)(Fast|Pil)?$", "", str(next(filter(None, named), "")))
    return next((known for known in TYPES if known.lower() == name.lower().replace("_", "")), name)


def _given(config: Config) -> dict[str, Any]:
    return {key: value for key, value in config.items() if value is not None}


def _sides(size: Any) -> Any:
    if isinstance(size, dict):
        return (size["height"], size["width"]) if size.get("height") else size.get("shortest_edge")
    return tuple(size) if isinstance(size, list) else size


def _resizing(config: Config) -> dict[str, Any]:
    name, given = kind(config), config.get("size")
    size = _sides(given) if config.get("do_resize", True) else None
    crops = config.get("do_center_crop", "crop_size" in config and name not in TYPES)
    crop = _sides(config.get("crop_size")) if crops else None
    longest = given.get("longest_edge") if isinstance(given, dict) else config.get("max_size")
    square = config.get("default_to_square", name in TYPES or not (crop or longest))
    if isinstance(size, int) and config.get("crop_pct"):
        whole = size >= 384 and name == "ConvNext"  # which crops only below this size
        size, crop = ((size, size), None) if whole else (int(size / config["crop_pct"]), crop or size)
    elif isinstance(given, int) and isinstance(size, int) and square:
        size = (size, size)
    return {"resize": size, "crop": crop, "longest_side": longest}


def _timm_options(config: Config) -> tuple[dict[str, Any], dict[str, Any]]:
    sides, share = config.get("input_size", (224, 224))[-2:], config.get("crop_pct") or 0.875
    scaled, square = tuple(int(side / share) for side in sides), sides[0] == sides[1]
    resize = scaled if config.get("crop_mode") == "squash" else min(scaled)
    colour = {key: config.get(key) or _IMAGENET[f"image_{key}"] for key in ("mean", "std")}
    resample = config.get("interpolation") or "bicubic"
    return {"resize": resize, "crop": sides[0] if square else tuple(sides)}, colour | {"resample": resample}


def options(config: Config) -> tuple[dict[str, Any], dict[str, Any]]:
    """The nearest that `Reading` comes to the processor: its resizing, and its colours."""
    if is_timm(config):
        return _timm_options(_given(config["pretrained_cfg"]))
    config = TYPES.get(kind(config), {}) | _given(config)
    normalized = config.get("do_normalize", True)
    return _resizing(config), {
        "mean": config.get("image_mean") if normalized else 0,
        "std": config.get("image_std") if normalized else 1,
        "pixel_scale": config.get("rescale_factor") if config.get("do_rescale", True) else 1,
        "resample": _FILTERS.get(config.get("resample", 2)),
        "channel_order": "bgr" if config.get("do_flip_channel_order") else None,
    }


def beyond_options(config: Config) -> str | None:
    """What keeps `options` from giving the processor's own pixels."""
    if is_timm(config):
        timm = _given(config["pretrained_cfg"])
        mode, square = timm.get("crop_mode", "center"), len(set(timm.get("input_size", (1,))[-2:])) == 1
        return None if mode == "squash" or (mode == "center" and square) else f"timm's crop_mode {mode!r}"
    name, config = kind(config), _given(config)
    if name and name not in TYPES:
        return f"the image processor of {name}"
    known, size = {*_OF_ALL, *TYPES.get(name, _IF_UNNAMED)}, config.get("size")
    odd = [key for key, x in config.items() if key not in known and x and not _NO_EFFECT.fullmatch(key)]
    forms = [{"height", "width"}, {"shortest_edge"}] + [{"shortest_edge", "longest_edge"}] * (
        "max_size" in known
    )
    if isinstance(size, dict) and set(_given(size)) not in forms:
        odd.append("size")
    if config.get("resample", 2) not in _FILTERS:
        odd.append("resample")
    return f"the image processor's {odd[0]} of {config[odd[0]]!r:.80}" if odd else None
