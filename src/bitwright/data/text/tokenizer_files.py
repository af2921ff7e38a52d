"""From a folder's tokenizer files to the tokenizer.json that transformers would run, and its limit."""

import json
import re
from pathlib import Path
from typing import Protocol

from bitwright.data.libraries import INSTALL, installed, quietly
from bitwright.records.data_options import Config
from bitwright.support.errors import InputError
from bitwright.support.hub import read_config, read_text

_SENTENCEPIECE = (
    *("spiece.model", "sentencepiece.bpe.model", "sentencepiece.model", "tokenizer.model"),
    *("spm.model", "spm_char.model"),
)
FILES = ("tokenizer.json", "vocab.txt", "vocab.json", *_SENTENCEPIECE)  # any of these makes a tokenizer
_MODULE_CONFIGS = tuple(  # sentence-transformers takes the first that is there
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
COMPANIONS = (  # every other file that one of transformers' tokenizers reads
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "config.json"),
    *("merges.txt", "bpe.codes", "dict.txt", "normalizer.json", "entity_vocab.json", "emoji.json"),
    *("source.spm", "target.spm", "target_vocab.json", "vocab-src.json", "vocab-tgt.json"),
    *("byte_maps.json", "word_pronunciation.json", "word_shape.json", "prophetnet.tokenizer"),
    *("tekken.json", "tiktoken.model"),
    *_MODULE_CONFIGS,
)
WAY_OUT = "Point --tokenizer at one."
NO_LIMIT = 1 << 30
"""A limit of this many tokens or more stands for none: transformers writes 1e30."""
# Tokenizers that transformers loads from these files, even where a tokenizer.json lies beside them.
_ORIGINAL_FILES = {"MarianTokenizer": "source.spm", "M2M100Tokenizer": "sentencepiece.bpe.model"}
_PLAIN_BERT = re.compile(r"(|bert|distilbert|electra|mobilebert|squeezebert|convbert)(tokenizer(fast)?)?")
_BERT_TOKENS = {f"{role}_token": f"[{role.upper()}]" for role in ("pad", "unk", "cls", "sep", "mask")}
_KEYS_THAT_BERT_LACKS = (
    "never_split",
    "additional_special_tokens",
    "extra_special_tokens",
    "bos_token",
    "eos_token",
)
_NORMALIZER_KEYS = {  # transformers' name for a setting, and that in a tokenizer.json
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
# These number their positions from after the pad id, so the first rows of their table are never used.
_POSITIONS_AFTER_PAD = re.compile(
    r".*roberta.*|camembert|mpnet|longformer|luke|ibert|data2vec-text|xmod|markuplm|lilt|layoutlmv3|esm"
    r"|(clap|altclip|bridgetower)_text_model"
)
_USUAL_PAD_ID = 1  # of those models. MPNet's code fixes it, whatever its config says


class TransformersTokenizer(Protocol):
    """Any of transformers' tokenizers. Only those that `tokenizers` runs have a `backend_tokenizer`."""

    def __len__(self) -> int: ...

    def get_added_vocab(self) -> dict[str, int]: ...


def folder_of(path: Path) -> Path:
    """Return the folder with a tokenizer's files, given that folder or one of the files."""
    return path if path.is_dir() else path.parent


def settings(folder: Path) -> Config:
    """Read the tokenizer's config, with its special tokens as plain text."""
    config = read_config(folder / "special_tokens_map.json") | read_config(folder / "tokenizer_config.json")
    for key, value in config.items():
        if isinstance(value, dict):
            config[key] = value.get("content", value)
    return config


def added_tokens(config: Config) -> list[object]:
    """List the text of each token that a tokenizer's config adds to its vocabulary."""
    by_id = config.get("added_tokens_decoder")
    if not isinstance(by_id, dict):
        return []
    return [token.get("content") for token in by_id.values() if isinstance(token, dict)]


def module_config(folder: Path) -> Path:
    """Find the file with the settings of sentence-transformers' first module. It need not exist."""
    paths = [folder / name for name in _MODULE_CONFIGS]
    return next((path for path in paths if path.is_file()), paths[0])


def _least_limit(*limits: object) -> int | None:
    """The least of those values that can be a number of tokens."""
    return min((limit for limit in limits if isinstance(limit, int) and 2 <= limit < NO_LIMIT), default=None)


def position_limit(config: Config) -> int | None:
    """Return the most tokens that a model's table of positions allows, if its config.json says."""
    rows = _least_limit(config.get("max_position_embeddings"), config.get("n_positions"))
    model_type = str(config.get("model_type"))
    if not rows or not _POSITIONS_AFTER_PAD.fullmatch(model_type):
        return rows
    pad = config.get("pad_token_id")
    if model_type == "mpnet" or not isinstance(pad, int):
        pad = _USUAL_PAD_ID
    return _least_limit(rows - pad - 1)


def length_limit(folder: Path) -> int | None:
    """Return the most tokens that the model in a folder takes, if its files say.

    sentence-transformers' limit replaces the tokenizer's, and neither goes past the positions.
    """
    sentence_limit = _least_limit(read_config(module_config(folder)).get("max_seq_length"))
    positions = position_limit(read_config(folder / "config.json"))
    return _least_limit(sentence_limit or settings(folder).get("model_max_length"), positions)


def _beyond_bert(folder: Path) -> str | None:
    """What makes a vocab.txt other than BERT's plain tokenizer, if anything does."""
    config = settings(folder)
    model = read_config(folder / "config.json")
    kind = config.get("tokenizer_class") or model.get("tokenizer_class") or model.get("model_type") or ""
    if not _PLAIN_BERT.fullmatch(str(kind).lower()):
        return f"the tokenizer of {kind}"
    added = [*added_tokens(config), *read_config(folder / "added_tokens.json")]
    if any(token not in _BERT_TOKENS.values() for token in added):
        return "added tokens"
    usual_settings = _BERT_TOKENS | {"do_basic_tokenize": True}
    for key, usual in usual_settings.items():
        if config.get(key, usual) != usual:
            return f"its own {key}"
    for key in _KEYS_THAT_BERT_LACKS:
        if config.get(key):
            return f"its own {key}"
    return None


def _describe_vocabulary(path: Path) -> Config:
    """BERT's tokenizer. It is described by hand, since `tokenizers` 1.0 writes a format of its own."""
    words = read_text(path).removesuffix("\n").split("\n")
    vocabulary = {word: number for number, word in enumerate(words)}
    if not {"[CLS]", "[SEP]", "[UNK]"} <= set(vocabulary):
        raise InputError(f"{path} is not a BERT vocabulary. Give a tokenizer.json.")
    matching = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    special_tokens = [
        {"id": vocabulary[word], "content": word, "special": True, **matching}
        for word in _BERT_TOKENS.values()
        if word in vocabulary
    ]
    return {
        "version": "1.0",
        "added_tokens": special_tokens,
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": True,
            "strip_accents": None,
            "lowercase": True,
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {
            "type": "BertProcessing",
            "sep": ["[SEP]", vocabulary["[SEP]"]],
            "cls": ["[CLS]", vocabulary["[CLS]"]],
        },
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {
            "type": "WordPiece",
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": vocabulary,
        },
    }


def _apply_settings(description: Config, config: Config) -> None:
    """Change the parts of a tokenizer.json that transformers lets its config overrule."""
    normalizer = description.get("normalizer")
    if isinstance(normalizer, dict) and normalizer.get("type") == "BertNormalizer":
        for config_key, json_key in _NORMALIZER_KEYS.items():
            if config_key in config:
                normalizer[json_key] = config[config_key]
    splitter = description.get("pre_tokenizer")
    if isinstance(splitter, dict) and splitter.get("type") == "ByteLevel" and "add_prefix_space" in config:
        splitter["add_prefix_space"] = bool(config["add_prefix_space"])


def by_transformers(folder: Path, reason: str) -> TransformersTokenizer:
    """Load a folder's tokenizer with transformers, running none of the model's own code.

    Args:
        folder: Where its files lie.
        reason: What it has that makes this necessary, for error messages.

    Raises:
        InputError: If transformers is not installed, or cannot load it.
    """
    failure = f"{folder} has {reason}, which only transformers can read"
    if not installed("transformers"):
        raise InputError(f"{failure}. Install it: {INSTALL}. Or give token ids in a .npz.")
    from transformers import AutoTokenizer

    with quietly(f"{failure}, and it did not", "Point --tokenizer at another, or give token ids in a .npz."):
        loaded: TransformersTokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        if len(loaded) <= len(loaded.get_added_vocab()):
            raise ValueError(f"a {type(loaded).__name__} finds no words in these files")
    return loaded


def _main_file(path: Path) -> Path:
    if not path.is_dir():
        return path
    for name in FILES:
        if (path / name).is_file():
            return path / name
    raise InputError(f"{path} has no tokenizer.json. {WAY_OUT}")


def needs_transformers(path: Path) -> str | None:
    """Say why only transformers can read a tokenizer's file or folder, or return None if it is not needed.

    Raises:
        InputError: If a folder has no tokenizer.
    """
    folder = folder_of(path)
    file = _main_file(path)
    kind = str(settings(folder).get("tokenizer_class"))
    # A tokenizer.json beside these was converted for another library, and transformers does not read it.
    if path.is_dir() and kind in _ORIGINAL_FILES and (folder / _ORIGINAL_FILES[kind]).is_file():
        return f"a {kind}"
    if file.name == "vocab.txt":
        difference = _beyond_bert(folder)
        return f"a vocab.txt with {difference}" if difference else None
    if path.is_dir() and file.name != "tokenizer.json":
        return f"only a {file.name}"
    return None


def describe(path: Path) -> Config:
    """Return the content of the tokenizer.json that transformers would run.

    Args:
        path: A tokenizer.json, a vocab.txt, or a folder with any tokenizer.

    Raises:
        InputError: If the files cannot be read, or no tokenizer.json can describe their tokenizer.
    """
    folder = folder_of(path)
    reason = needs_transformers(path)
    if reason:
        loaded = by_transformers(folder, reason)
        if not hasattr(loaded, "backend_tokenizer"):
            raise InputError(f"{folder} has a {type(loaded).__name__}, which no tokenizer.json can describe.")
        return dict(json.loads(loaded.backend_tokenizer.to_str()))
    file = _main_file(path)
    description = _describe_vocabulary(file) if file.name == "vocab.txt" else read_config(file)
    _apply_settings(description, settings(folder))
    return description
