"""Reads an image processor's config as our own options, and says where those would give other pixels."""

import re
from collections.abc import Mapping

from bitwright.records.data_options import Config

Options = dict[str, object]
"""Values for fields of `DataOptions`, which checks them. None leaves a field unset."""

# Pillow's numbers for its filters, which transformers saves.
_BILINEAR = 2
_BICUBIC = 3
_FILTERS = {0: "nearest", 1: "lanczos", _BILINEAR: "bilinear", _BICUBIC: "bicubic"}
_CONVNEXT_UNCROPPED_SIDE = 384  # ConvNext crops only below this size
# timm's defaults.
_TIMM_INPUT_SIZE = (224, 224)
_TIMM_CROP_SHARE = 0.875

_HALF = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
_OPENAI = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
_CROPS = {"do_center_crop": True, "crop_size": 224}
_BY_SHORTER_SIDE = {"default_to_square": False}
_DETR = _IMAGENET | _BY_SHORTER_SIDE | {"size": 800, "max_size": 1333, "do_pad": True}
_CLIP = _OPENAI | _BY_SHORTER_SIDE | _CROPS | {"size": 224, "resample": _BICUBIC}
_MOBILENET = _HALF | _BY_SHORTER_SIDE | _CROPS | {"size": 256}
_MOBILEVIT = _BY_SHORTER_SIDE | _CROPS | {"do_normalize": False, "do_flip_channel_order": True}
TYPES: dict[str, Config] = {
    "Beit": _HALF | _CROPS | {"size": 224, "resample": _BICUBIC, "do_center_crop": False},
    "Bit": _CLIP,
    "Blip": _OPENAI | {"size": 384, "resample": _BICUBIC},
    "CLIP": _CLIP,
    "ConditionalDetr": _DETR,
    "ConvNext": _HALF | _BY_SHORTER_SIDE | {"size": 384, "resample": _BICUBIC, "crop_pct": 0.875},
    "DeformableDetr": _DETR,
    "DeiT": _HALF | _CROPS | {"size": 256, "resample": _BICUBIC},
    "Detr": _DETR,
    "MobileNetV1": _MOBILENET,
    "MobileNetV2": _MOBILENET,
    "MobileViT": _MOBILEVIT | {"size": 224, "crop_size": 256, "resample": _BICUBIC},
    "RTDetr": _IMAGENET | {"size": {"height": 640, "width": 640}, "do_normalize": False},
    "Segformer": _IMAGENET | {"size": 512},
    "Siglip": _HALF | {"size": 224, "resample": _BICUBIC},
    "ViT": _HALF | {"size": 224},
}
"""The processors of transformers that the tests compare ours with, and their defaults in its release 5."""

_KEYS_OF_ALL_TYPES = (
    *("do_resize", "size", "resample", "do_rescale", "rescale_factor", "do_normalize", "image_mean"),
    *("image_std", "default_to_square"),
)
_KEYS_OF_UNNAMED_TYPE = ("do_center_crop", "crop_pct", "max_size", "do_flip_channel_order")
_KEYS_WITHOUT_EFFECT = re.compile(
    r"_.*|.*_(type|class)|(do_)?reduce_labels|do_convert_(rgb|annotations)|(input_)?data_format|format|device"
    r"|crop_size|disable_grouping|return_tensors|image_seq_length|num_labels|transformers_version"
)


def is_timm(config: object) -> bool:
    """Tell whether this is the config of one of timm's transforms."""
    return isinstance(config, Mapping) and "pretrained_cfg" in config


def _type_name(config: Config) -> str:
    """`ViT` for transformers' ViTImageProcessor. Empty if nothing names it."""
    named = config.get("image_processor_type") or config.get("feature_extractor_type")
    named = named or config.get("model_type") or ""
    name = re.sub(r"(ImageProcessor|FeatureExtractor)(Fast|Pil)?$", "", str(named))
    for known in TYPES:
        if known.lower() == name.lower().replace("_", ""):
            return known
    return name


def _without_nulls(config: Config) -> Config:
    return {key: value for key, value in config.items() if value is not None}


def _as_size(size: object) -> object:
    """One side or (height, width), from any of the forms in which transformers has saved a size."""
    if isinstance(size, list):
        return tuple(size)
    if not isinstance(size, dict):
        return size
    if size.get("height"):
        return size["height"], size["width"]
    return size.get("shortest_edge")


def _resizing_options(config: Config) -> Options:
    name = _type_name(config)
    saved_size = config.get("size")
    resize = _as_size(saved_size) if config.get("do_resize", True) else None
    crops = config.get("do_center_crop", "crop_size" in config and name not in TYPES)
    crop = _as_size(config.get("crop_size")) if crops else None
    longest = saved_size.get("longest_edge") if isinstance(saved_size, dict) else config.get("max_size")
    is_square = config.get("default_to_square", name in TYPES or not (crop or longest))

    if isinstance(resize, int) and config.get("crop_pct"):
        if name == "ConvNext" and resize >= _CONVNEXT_UNCROPPED_SIDE:
            crop = None
            resize = (resize, resize)
        else:
            crop = crop or resize
            resize = int(resize / config["crop_pct"])
    elif isinstance(saved_size, int) and isinstance(resize, int) and is_square:
        resize = (resize, resize)
    return {"resize": resize, "crop": crop, "longest_side": longest}


def _colour_options(config: Config) -> Options:
    colour: Options = {"mean": 0, "std": 1, "pixel_scale": 1}
    if config.get("do_normalize", True):
        colour["mean"] = config.get("image_mean")
        colour["std"] = config.get("image_std")
    if config.get("do_rescale", True):
        colour["pixel_scale"] = config.get("rescale_factor")
    colour["resample"] = _FILTERS.get(config.get("resample", _BILINEAR))
    colour["channel_order"] = "bgr" if config.get("do_flip_channel_order") else None
    return colour


def _timm_options(config: Config) -> tuple[Options, Options]:
    sides = config.get("input_size", _TIMM_INPUT_SIZE)[-2:]
    crop_share = config.get("crop_pct") or _TIMM_CROP_SHARE
    uncropped = tuple(int(side / crop_share) for side in sides)
    resize = uncropped if config.get("crop_mode") == "squash" else min(uncropped)
    crop = sides[0] if sides[0] == sides[1] else tuple(sides)
    colour = {
        "mean": config.get("mean") or _IMAGENET["image_mean"],
        "std": config.get("std") or _IMAGENET["image_std"],
        "resample": config.get("interpolation") or "bicubic",
    }
    return {"resize": resize, "crop": crop}, colour


def options(config: Config) -> tuple[Options, Options]:
    """Translate a processor's config into the nearest that `DataOptions` comes to it.

    Returns:
        The options that set the size, and those that set the pixels' values.
    """
    if is_timm(config):
        return _timm_options(_without_nulls(config["pretrained_cfg"]))
    defaults = TYPES.get(_type_name(config), {})
    settings = {**defaults, **_without_nulls(config)}
    return _resizing_options(settings), _colour_options(settings)


def _beyond_timm_options(config: Config) -> str | None:
    mode = config.get("crop_mode", "center")
    sides = config.get("input_size", _TIMM_INPUT_SIZE)[-2:]
    is_square = len(set(sides)) == 1
    if mode == "squash" or (mode == "center" and is_square):
        return None
    return f"timm's crop_mode {mode!r}"


def _unsupported_keys(config: Config, name: str) -> list[str]:
    known = {*_KEYS_OF_ALL_TYPES, *TYPES.get(name, _KEYS_OF_UNNAMED_TYPE)}
    unsupported = []
    for key, value in config.items():
        if value and key not in known and not _KEYS_WITHOUT_EFFECT.fullmatch(key):
            unsupported.append(key)
    size_forms = [{"height", "width"}, {"shortest_edge"}]
    if "max_size" in known:
        size_forms.append({"shortest_edge", "longest_edge"})
    size = config.get("size")
    if isinstance(size, dict) and set(_without_nulls(size)) not in size_forms:
        unsupported.append("size")
    if config.get("resample", _BILINEAR) not in _FILTERS:
        unsupported.append("resample")
    return unsupported


def unsupported_setting(config: Config) -> str | None:
    """Name what keeps `options` from giving the processor's own pixels, or return None if nothing does."""
    if is_timm(config):
        return _beyond_timm_options(_without_nulls(config["pretrained_cfg"]))
    name = _type_name(config)
    if name and name not in TYPES:
        return f"the image processor of {name}"
    unsupported = _unsupported_keys(_without_nulls(config), name)
    if not unsupported:
        return None
    key = unsupported[0]
    return f"the image processor's {key} of {config[key]!r:.80}"
