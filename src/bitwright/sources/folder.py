"""What a model's folder holds beside its graphs. Files are named as the hub lists them: `onnx/model.onnx`."""

import re
from collections.abc import Sequence
from pathlib import Path

from bitwright.data.text import tokenizer_files
from bitwright.support.errors import InputError
from bitwright.support.hub import read_config

WEIGHTS = "model.safetensors"
SHARD_INDEX = "model.safetensors.index.json"
_CONFIGS = (
    "config.json",
    "generation_config.json",
    "modules.json",
    "config_sentence_transformers.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
    "chat_template.json",
    "chat_template.jinja",
)
_COMPANIONS = frozenset((*_CONFIGS, *tokenizer_files.FILES, *tokenizer_files.COMPANIONS, "README.md"))
_LICENCE = re.compile(r"(LICEN[CS]E|NOTICE)([-_.][A-Z][A-Z0-9.-]*)?(\.txt|\.md|\.rst)?")
_CHAT_TEMPLATE = re.compile(r"additional_chat_templates/[\w-]+\.jinja")


def folder_files(folder: Path) -> list[str]:
    """List a folder's files two levels deep, and its deeper graphs if no model is among those."""
    paths = [*folder.glob("*"), *folder.glob("*/*")]
    has_model = any(path.suffix.lower() in (".onnx", ".safetensors") for path in paths)
    if not has_model:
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


def has_checkpoint(files: Sequence[str]) -> bool:
    """Tell whether transformers can load a model from these files without running a pickle."""
    return "config.json" in files and (WEIGHTS in files or SHARD_INDEX in files)


def weight_files(folder: Path, files: Sequence[str]) -> list[str]:
    """Pick the weights that transformers loads: the one file, or else the shards that the index names.

    Args:
        folder: Holds the index, if there is one.
        files: All of the model's, which need not be in the folder yet.

    Raises:
        InputError: If the index names nothing, or anything but the model's own safetensors files.
    """
    if WEIGHTS in files:
        return [WEIGHTS]
    shard_by_weight = read_config(folder / SHARD_INDEX).get("weight_map")
    if not isinstance(shard_by_weight, dict) or not shard_by_weight:
        raise InputError(f"{folder / SHARD_INDEX} names no weights. Fetch or save the model again.")
    shards = sorted({str(shard) for shard in shard_by_weight.values()})
    for shard in shards:
        if shard not in files or not shard.endswith(".safetensors"):
            raise InputError(f"{folder} lacks the shard {shard!r}. Fetch or save the model again.")
    return shards
