"""What a model's configs say about its data."""

from dataclasses import replace
from pathlib import Path

from bitwright.data.processors import MALFORMED_CONFIG_ERRORS, with_processors
from bitwright.data.text import tokenizer_files
from bitwright.data.voice import kokoro, styles
from bitwright.records.data_options import Config, DataOptions
from bitwright.records.generation_settings import SETTINGS
from bitwright.sources.sentence import modules as sentence_modules
from bitwright.support.errors import InputError
from bitwright.support.events import assume
from bitwright.support.hub import read_config

_ONLY_A_MODELS = (
    "tokenizer.json",
    "tokenizer_config.json",
    "preprocessor_config.json",
    "processor_config.json",
)
"""Files that mark a model's folder by their names. A config.json may be anybody's."""
_MODEL_CONFIG_KEYS = {"model_type", "pretrained_cfg"}  # transformers' and timm's


def config_folder(graph: Path) -> Path | None:
    """Find the folder with the configs of an ONNX file, if the file lies where the hub would put it."""
    folder = graph.parent
    if folder.name == "onnx":
        folder = folder.parent
    if any((folder / name).is_file() for name in _ONLY_A_MODELS):
        return folder
    try:
        config = read_config(folder / "config.json")
    except InputError:
        return None
    return None if _MODEL_CONFIG_KEYS.isdisjoint(config) else folder


def fill_options(
    data_options: DataOptions, folder: Path | None, loaded_config: Config | None = None
) -> DataOptions:
    """Take from the model's configs each option that the user left out.

    Args:
        data_options: The user's.
        folder: Where the model's files lie, if it has any.
        loaded_config: That of a model which the user loaded. It takes the place of the config.json.

    Raises:
        InputError: If a config cannot be read, or is not as its library writes it.
    """
    config = loaded_config or {}
    if folder and not config:
        config = read_config(folder / "config.json")
    try:
        data_options = with_processors(data_options, folder, config)
        if folder and config.get("model_type") == kokoro.MODEL_TYPE:  # its tokenizer takes phonemes, not text
            data_options = _with_voices(data_options, folder / styles.FOLDER)
        elif folder:
            data_options = _with_text_options(data_options, folder)
        if folder and loaded_config is None:  # a loaded model does not run through sentence-transformers
            prompt = sentence_modules.prompt(folder, data_options.prompt)
            data_options = replace(data_options, prompt=prompt)
        return data_options.filled(
            model_config=config or None, class_names=_class_names(config), blank=_ctc_blank(config)
        )
    except MALFORMED_CONFIG_ERRORS as error:
        raise InputError(
            f"The configs in {folder or 'the model'} are not as expected ({error}). Fetch them again, "
            "or name the ONNX file itself from a folder without them."
        ) from error


def with_generation_config(data_options: DataOptions, folder: Path) -> DataOptions:
    """Fill in the settings for generating text from the folder's generation_config.json.

    Older models keep them in their config.json, or in its part for the decoder. Every setting is taken from
    there, even one that is not followed, so that the result loses none.
    """
    config = read_config(folder / "config.json")
    stated = {key: value for key, value in config.items() if value is not None}
    merged = (config.get("decoder") or {}) | stated
    older = {key: merged[key] for key in (*SETTINGS, "num_beams") if key in merged}
    return data_options.filled(generation_config=read_config(folder / "generation_config.json") or older)


def _with_text_options(data_options: DataOptions, folder: Path) -> DataOptions:
    has_tokenizer = any((folder / name).is_file() for name in tokenizer_files.FILES)
    tokenizer = str(folder) if has_tokenizer else None
    pooling = sentence_modules.pooling(folder)
    if pooling and not data_options.pooling:
        assume("pooling", f"{pooling}, from the model's modules.json")
    length_limit = tokenizer_files.length_limit(folder)
    return data_options.filled(tokenizer=tokenizer, length_limit=length_limit, pooling=pooling)


def _with_voices(data_options: DataOptions, voices: Path) -> DataOptions:
    return data_options.filled(voices=str(voices) if voices.is_dir() else None)


def _class_names(config: Config) -> list[str] | None:
    labels = config.get("id2label") or {}
    name_by_number = {int(number): str(name) for number, name in labels.items()}
    if name_by_number:
        return [name_by_number.get(number, "") for number in range(len(name_by_number))]
    return config.get("label_names") or None  # timm's


def _ctc_blank(config: Config) -> int | None:
    """transformers' CTC models use their padding token as the blank."""
    if "ForCTC" in str(config.get("architectures")):
        return config.get("pad_token_id")
    return None
