"""What a model's folder holds, and what its configs say about the data."""

import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from bitwright.data.roles import quoted
from bitwright.data.tokenizer import FILES as TOKENIZER_FILES
from bitwright.errors import InputError
from bitwright.hub import length_limit, read_config, read_json
from bitwright.records import Reading

_USUAL_GRAPHS = ("onnx/model.onnx", "model.onnx")
_REDUCED = re.compile(r"quant|[_.-](q?u?int\d|q\d|fp16|bnb4|O\d)", re.IGNORECASE)
_COMPANION = re.compile(
    r"\w*config\w*\.json|(tokenizer|vocab|modules|special_tokens_map|added_tokens|normalizer|chat_template)\.json"
    r"|(vocab|merges)\.txt|[\w.]+\.(model|jinja)|(README|LICEN[CS]E|NOTICE)[\w.]*"
    r"|\d+_\w+/(config\.json|model\.safetensors)"
)
_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}
POOLING_KEYS = {"mean_tokens": "mean", "cls_token": "cls", "lasttoken": "last"}


def folder_files(folder: Path) -> list[str]:
    """Names two levels deep, as the hub would list them."""
    paths = [*folder.glob("*"), *folder.glob("*/*")]
    return sorted(path.relative_to(folder).as_posix() for path in paths if path.is_file())


def companions(files: Sequence[str]) -> list[str]:
    """The configs, tokenizer and licence: all but the weights."""
    return [name for name in files if _COMPANION.fullmatch(name)]


def find_graph(name: str, files: Sequence[str]) -> str | None:
    """The float ONNX file, or None if the model must be exported."""
    graphs = [file for file in files if file.lower().endswith(".onnx")]
    floats = [file for file in graphs if not _REDUCED.search(PurePosixPath(file).name)] or graphs
    if usual := [file for file in _USUAL_GRAPHS if file in files] or (floats if len(floats) == 1 else []):
        return usual[0]
    merged = [file for file in floats if file.endswith("decoder_model_merged.onnx")]
    if merged and not any("encoder" in file for file in floats):
        return merged[0]
    if floats:
        raise InputError(f"{name} has several ONNX files ({quoted(floats)}). Quantize each by its own path.")
    if weights(files) and "config.json" in files:
        return None
    if any(file.endswith((".bin", ".pt", ".pth", ".ckpt")) for file in files):
        raise InputError(
            f"{name} has its weights only as a pickle, which is never loaded because it can run code. "
            "Convert them to safetensors, or load the model yourself and pass it to bitwright.quantize."
        )
    raise InputError(f"{name} has neither an ONNX file nor safetensors weights with a config.json.")


def weights(files: Sequence[str]) -> list[str]:
    return [file for file in files if re.fullmatch(r"model[\w-]*\.safetensors(\.index\.json)?", file)]


def _sides(size: Any) -> int | tuple[int, int] | None:
    if isinstance(size, dict):
        return (size["height"], size["width"]) if "height" in size else size.get("shortest_edge")
    return tuple(size) if isinstance(size, list) else size


def _resizing(config: dict[str, Any]) -> dict[str, Any]:
    """The resizing that a transformers image processor would do."""
    kind = str(config.get("image_processor_type") or config.get("feature_extractor_type")).lower()
    given = config.get("size")
    size = _sides(given) if config.get("do_resize", True) else None
    crop = _sides(config.get("crop_size")) if config.get("do_center_crop", "crop_size" in config) else None
    longest = given.get("longest_edge") if isinstance(given, dict) else config.get("max_size")
    if isinstance(size, int) and config.get("crop_pct"):
        # ConvNeXt's processor, which ResNets use too, crops only below this size.
        whole = size >= 384 and "convnext" in kind
        size, crop = ((size, size), None) if whole else (int(size / config["crop_pct"]), crop or size)
    elif isinstance(given, int) and isinstance(size, int) and not crop and not longest:
        size = (size, size)
    return {"resize": size, "crop": crop, "longest_side": longest}


def _image_options(folder: Path, config: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The resizing, and the colours."""
    if timm := config.get("pretrained_cfg"):
        side = timm["input_size"][-1]
        colour = {"mean": timm.get("mean"), "std": timm.get("std"), "resample": timm.get("interpolation")}
        return {"resize": int(side / timm.get("crop_pct", 1)), "crop": side}, colour
    found = read_config(folder / "preprocessor_config.json")
    if not {"size", "image_mean"} & set(found):
        return {}, {}
    normalized = found.get("do_normalize", True)
    return _resizing(found), {
        "mean": found.get("image_mean") if normalized else 0,
        "std": found.get("image_std") if normalized else 1,
        "pixel_scale": found.get("rescale_factor") if found.get("do_rescale", True) else 1,
        "resample": _FILTERS.get(found.get("resample", 2)),
        "channel_order": "bgr" if found.get("do_flip_channel_order") else None,
    }


def _pooling(folder: Path) -> str | None:
    for module in read_json(folder / "modules.json") or ():
        if module["type"].endswith("Pooling") and re.fullmatch(r"\w+", module["path"]):
            config = read_config(folder / module["path"] / "config.json")
            named = {"mean": "mean", "cls": "cls", "lasttoken": "last"}.get(str(config.get("pooling_mode")))
            return next(
                (how for key, how in POOLING_KEYS.items() if config.get(f"pooling_mode_{key}")), named
            )
    return None


def _class_names(config: dict[str, Any]) -> list[str] | None:
    names = {int(key): str(name) for key, name in (config.get("id2label") or {}).items()}
    return [names.get(place, "") for place in range(len(names))] or None


def fill_reading(reading: Reading, folder: Path) -> Reading:
    """The user's options, and the folder's wherever they gave none."""
    config = read_config(folder / "config.json")
    try:
        resizing, colour = _image_options(folder, config)
        resized = reading.resize or reading.crop or reading.letterbox
        return reading.filled(
            tokenizer=str(folder) if any((folder / name).is_file() for name in TOKENIZER_FILES) else None,
            length_limit=length_limit(folder),
            pooling=_pooling(folder),
            model_config=config or None,
            class_names=_class_names(config),
            blank=config.get("pad_token_id") if "ForCTC" in str(config.get("architectures")) else None,
            **colour,
            **({} if resized else resizing),
        )
    except (KeyError, IndexError, TypeError, AttributeError, ArithmeticError, ValueError) as error:
        raise InputError(
            f"The configs in {folder} are not as expected ({error}). Fetch them again, "
            "or name the ONNX file itself from a folder without them."
        ) from error
