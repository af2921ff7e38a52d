"""What a model's folder holds, and what its configs say about the data."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from bitwright.data.images import processor_config
from bitwright.data.roles import quoted
from bitwright.data.text import tokenizer_files
from bitwright.model.drivers.base import Driver
from bitwright.model.drivers.catalog import DRIVERS
from bitwright.records import DataOptions
from bitwright.records.generation import DECODER, ENCODER, FOLLOWED
from bitwright.sources import sentence_modules
from bitwright.support.errors import InputError
from bitwright.support.events import assume, warn
from bitwright.support.hub import read_config

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
_USUAL_GRAPHS = ("onnx/model.onnx", "model.onnx")
_HALF_A_PAIR = re.compile(r"(^|/)(en|de)coder_\w*model")
_QUANTIZED = re.compile(r"quant(?!ile)|(^|[/_.-])(q?u?int\d|q\d|bnb4|[iu]8\b)", re.IGNORECASE)
_ALTERED = re.compile(r"(^|[/_.-])(b?fp?16|O\d\b)", re.IGNORECASE)
_CONFIGS = (
    *("config.json", "generation_config.json", "modules.json", "config_sentence_transformers.json"),
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
    *("audio_tokenizer_config.json", "chat_template.json", "chat_template.jinja"),
)
_COMPANIONS = frozenset((*_CONFIGS, *tokenizer_files.FILES, *tokenizer_files.COMPANIONS, "README.md"))
_LICENCE = re.compile(r"(LICEN[CS]E|NOTICE)([-_.][A-Z][A-Z0-9.-]*)?(\.txt|\.md|\.rst)?")
_CHAT_TEMPLATE = re.compile(r"additional_chat_templates/[\w-]+\.jinja")
_RESIZING = ("resize", "crop", "letterbox")
_COLOUR = ("mean", "std", "pixel_scale", "channel_order", "resample", "longest_side")
_MISREAD = (KeyError, IndexError, TypeError, AttributeError, ArithmeticError, ValueError)


def folder_files(folder: Path) -> list[str]:
    """As the hub would list them: names two levels deep, and deeper graphs if no model is among those."""
    paths = [*folder.glob("*"), *folder.glob("*/*")]
    if not any(path.suffix.lower() in (".onnx", ".safetensors") for path in paths):
        paths += folder.glob("[!.]*/*/**/*.onnx")
    return sorted(path.relative_to(folder).as_posix() for path in paths if path.is_file())


def companions(files: Sequence[str]) -> list[str]:
    """Pick the configs and the tokenizer that a loader reads, and the card and the licence.

    They are known by name, since a result is made to be published and any other file may be private.
    """
    return [
        name
        for name in files
        if name in _COMPANIONS or _LICENCE.fullmatch(name) or _CHAT_TEMPLATE.fullmatch(name)
    ]


def incomplete(name: str) -> InputError:
    return InputError(
        f"{name} is an encoder-decoder model, and lacks its encoder or a decoder with a cache. It needs "
        f"{ENCODER}.onnx and {DECODER}.onnx, from `optimum-cli export onnx`; or name one file, to "
        "quantize it alone."
    )


def find_several(files: Sequence[str]) -> tuple[type[Driver], list[str]]:
    """Find a model of several graphs among a folder's files, and its driver. The list is empty if none is."""
    if set(files).isdisjoint(_USUAL_GRAPHS):
        for driver in DRIVERS:
            graphs = driver.find(files)
            if graphs:
                return driver, graphs
    return Driver, []


def find_graphs(name: str, files: Sequence[str]) -> list[str]:
    """None if the model must be exported."""
    return find_several(files)[1] or list(filter(None, [find_graph(name, files)]))


def _name_one(name: str, graphs: Sequence[str]) -> str:
    return f"Name one by its own path, as in {name.rstrip('/')}/{graphs[0]}"


def find_graph(name: str, files: Sequence[str]) -> str | None:
    """The float ONNX file, or None if the model must be exported."""
    graphs = [file for file in files if file.lower().endswith(".onnx") and file.count("/") <= 1]
    floats = [file for file in graphs if not _QUANTIZED.search(file)]
    floats = [file for file in floats if not _ALTERED.search(file)] or floats
    exportable = "config.json" in files and (WEIGHTS in files or INDEX in files)
    floats = floats or ([] if exportable else graphs)  # only its content can prove that a graph is quantized
    if usual := [file for file in _USUAL_GRAPHS if file in files] or (floats if len(floats) == 1 else []):
        return usual[0]
    merged = [file for file in floats if file.endswith("decoder_model_merged.onnx")]
    if merged and not any("encoder" in file for file in floats):
        return merged[0]
    if floats and all(_HALF_A_PAIR.search(file) for file in floats):
        if exportable:
            return None
        raise incomplete(name)
    if floats:
        raise InputError(f"{name} has several ONNX files ({quoted(floats, 4)}). {_name_one(name, floats)}")
    if exportable:
        return None
    if deep := [file for file in files if file.lower().endswith(".onnx")]:
        raise InputError(
            f"{name} has ONNX files only in sub-folders, {len(deep):,} in all. {_name_one(name, deep)}"
        )
    if any(file.endswith((".bin", ".pt", ".pth", ".ckpt")) for file in files):
        raise InputError(
            f"{name} has its weights only as a pickle, which is never loaded because it can run code. "
            "Convert them to safetensors, or load the model yourself and pass it to bitwright.quantize."
        )
    raise InputError(f"{name} has neither an ONNX file nor safetensors weights with a config.json.")


def weights(folder: Path, files: Sequence[str]) -> list[str]:
    """Those that transformers loads: the one file, or else the shards that the index names."""
    if WEIGHTS in files:
        return [WEIGHTS]
    places = read_config(folder / INDEX).get("weight_map")
    shards = sorted(set(map(str, places.values()))) if isinstance(places, dict) else []
    if not shards:
        raise InputError(f"{folder / INDEX} names no weights. Fetch or save the model again.")
    if absent := [shard for shard in shards if shard not in files or not shard.endswith(".safetensors")]:
        raise InputError(f"{folder} lacks the shard {absent[0]!r}. Fetch or save the model again.")
    return shards


def _class_names(config: Mapping[str, Any]) -> list[str] | None:
    names = {int(key): str(name) for key, name in (config.get("id2label") or {}).items()}
    return [names.get(place, "") for place in range(len(names))] or config.get("label_names") or None


def _with_images(data_options: DataOptions, config: Mapping[str, Any] | None) -> DataOptions:
    """The model's own processor; or if the user gave any option for images, its values for the others."""
    if config is None or data_options.image_processor is not None:
        return data_options
    resized, beyond = (
        any(getattr(data_options, key) for key in _RESIZING),
        processor_config.beyond_options(config),
    )
    overruled = resized or any(getattr(data_options, key) is not None for key in _COLOUR)
    if overruled and beyond and not (resized and data_options.mean):
        message = (
            f"The options for images replace {beyond}, which they may not reproduce. Leave all out to use it."
        )
        warn(message)
    try:
        resizing, colour = processor_config.options(config)
        data_options = data_options.filled(**colour, **({} if resized else resizing))
    except _MISREAD:
        if not beyond:
            raise
    return data_options if overruled else data_options.filled(image_processor=config)


def _with_texts(data_options: DataOptions, folder: Path) -> DataOptions:
    has_tokenizer = any((folder / name).is_file() for name in tokenizer_files.FILES)
    if (pooling := sentence_modules.pooling(folder)) and not data_options.pooling:
        assume("pooling", f"{pooling}, from the model's modules.json")
    limit = tokenizer_files.length_limit(folder)
    return data_options.filled(
        tokenizer=str(folder) if has_tokenizer else None, length_limit=limit, pooling=pooling
    )


def _audio_processor(folder: Path) -> dict[str, Any] | None:
    processor = read_config(folder / "processor_config.json")
    nested = processor.get("feature_extractor") or processor.get("audio_processor")
    found = nested or read_config(folder / "preprocessor_config.json")
    return found if "sampling_rate" in found else None


def with_generation(data_options: DataOptions, folder: Path) -> DataOptions:
    """Older models keep these settings in their config.json, or in its part for the decoder."""
    config = read_config(folder / "config.json")
    config = (config.get("decoder") or {}) | {key: x for key, x in config.items() if x is not None}
    older = {key: config[key] for key in (*FOLLOWED, "num_beams") if key in config}
    return data_options.filled(generation_config=read_config(folder / "generation_config.json") or older)


def fill_options(
    data_options: DataOptions, folder: Path | None, live: Mapping[str, Any] | None = None
) -> DataOptions:
    """The user's options, and the model's wherever they gave none. `live` is the config of a loaded model."""
    config = live or (read_config(folder / "config.json") if folder else {})
    try:
        data_options = _with_images(data_options, processor_config.find_config(folder, config))
        data_options = _with_texts(data_options, folder) if folder else data_options
        if (
            folder and live is None
        ):  # prompts are sentence-transformers' doing, which a loaded model is not in
            data_options = replace(data_options, prompt=sentence_modules.prompt(folder, data_options.prompt))
        return data_options.filled(
            model_config=config or None,
            audio_processor=_audio_processor(folder) if folder else None,
            class_names=_class_names(config),
            blank=config.get("pad_token_id") if "ForCTC" in str(config.get("architectures")) else None,
        )
    except _MISREAD as error:
        raise InputError(
            f"The configs in {folder or 'the model'} are not as expected ({error}). Fetch them again, "
            "or name the ONNX file itself from a folder without them."
        ) from error
