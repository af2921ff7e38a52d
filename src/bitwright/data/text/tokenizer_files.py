"""From a folder's tokenizer files to the tokenizer.json that transformers would run, and its limit."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bitwright.data.libraries import INSTALL, installed, quietly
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
_WITHOUT_JSON = {"MarianTokenizer": "source.spm", "M2M100Tokenizer": "sentencepiece.bpe.model"}
_PLAIN_BERT = re.compile(r"(|bert|distilbert|electra|mobilebert|squeezebert|convbert)(tokenizer(fast)?)?")
_BERT_TOKENS = {f"{role}_token": f"[{role.upper()}]" for role in ("pad", "unk", "cls", "sep", "mask")}
_NORMALIZER_KEYS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
# These number their positions from after the pad id, so the first rows of their table are never used.
_AFTER_PAD = re.compile(
    r".*roberta.*|camembert|mpnet|longformer|luke|ibert|data2vec-text|xmod|markuplm|lilt|layoutlmv3|esm"
    r"|(clap|altclip|bridgetower)_text_model"
)


def settings(folder: Path) -> dict[str, Any]:
    """The tokenizer's config, with special tokens as plain text."""
    found = read_config(folder / "special_tokens_map.json") | read_config(folder / "tokenizer_config.json")
    return {key: x.get("content", x) if isinstance(x, dict) else x for key, x in found.items()}


def module_config(folder: Path) -> Path:
    """The file with the settings of sentence-transformers' first module. It need not exist."""
    paths = [folder / name for name in _MODULE_CONFIGS]
    return next((path for path in paths if path.is_file()), paths[0])


def _least(*limits: Any) -> int | None:
    return min((x for x in limits if isinstance(x, int) and 2 <= x < 1 << 30), default=None)


def position_limit(config: Mapping[str, Any]) -> int | None:
    """The most tokens that a model's table of positions allows."""
    rows, pad = _least(config.get("max_position_embeddings"), config.get("n_positions")), 1
    if not rows or not _AFTER_PAD.fullmatch(str(config.get("model_type"))):
        return rows
    if config["model_type"] != "mpnet" and isinstance(config.get("pad_token_id"), int):
        pad = config["pad_token_id"]
    return _least(rows - pad - 1)


def length_limit(folder: Path) -> int | None:
    """sentence-transformers' limit replaces the tokenizer's, and neither goes past the positions."""
    own = _least(read_config(module_config(folder)).get("max_seq_length"))
    positions = position_limit(read_config(folder / "config.json"))
    return _least(own or settings(folder).get("model_max_length"), positions)


def _beyond_bert(folder: Path) -> str | None:
    """What makes a vocab.txt other than BERT's plain tokenizer."""
    config = settings(folder)
    model = read_config(folder / "config.json")
    kind = config.get("tokenizer_class") or model.get("tokenizer_class") or model.get("model_type") or ""
    if not _PLAIN_BERT.fullmatch(str(kind).lower()):
        return f"the tokenizer of {kind}"
    listed = config.get("added_tokens_decoder")
    added = (
        [x.get("content") for x in listed.values() if isinstance(x, dict)] if isinstance(listed, dict) else []
    )
    if any(x not in _BERT_TOKENS.values() for x in (*added, *read_config(folder / "added_tokens.json"))):
        return "added tokens"
    usual = _BERT_TOKENS | {"do_basic_tokenize": True}
    unused = ("never_split", "additional_special_tokens", "extra_special_tokens", "bos_token", "eos_token")
    odd = [key for key in usual if config.get(key, usual[key]) != usual[key]] + list(
        filter(config.get, unused)
    )
    return f"its own {odd[0]}" if odd else None


def _word_pieces(path: Path) -> dict[str, Any]:
    """BERT's tokenizer. It is described by hand, since `tokenizers` 1.0 writes a format of its own."""
    words = read_text(path).removesuffix("\n").split("\n")
    vocabulary = {word: place for place, word in enumerate(words)}
    if not {"[CLS]", "[SEP]", "[UNK]"} <= set(vocabulary):
        raise InputError(f"{path} is not a BERT vocabulary. Give a tokenizer.json.")
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    special = [word for word in _BERT_TOKENS.values() if word in vocabulary]
    ends = {"sep": ["[SEP]", vocabulary["[SEP]"]], "cls": ["[CLS]", vocabulary["[CLS]"]]}
    pieces = {"unk_token": "[UNK]", "continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    cleaning = {"clean_text": True, "handle_chinese_chars": True, "strip_accents": None, "lowercase": True}
    return {
        "version": "1.0",
        "added_tokens": [{"id": vocabulary[x], "content": x, "special": True, **flags} for x in special],
        "normalizer": {"type": "BertNormalizer", **cleaning},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", **ends},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {"type": "WordPiece", **pieces, "vocab": vocabulary},
    }


def _configured(described: dict[str, Any], folder: Path) -> dict[str, Any]:
    """transformers lets the config overrule these parts of a tokenizer.json."""
    config, normalizer, splitter = settings(folder), *map(described.get, ("normalizer", "pre_tokenizer"))
    if isinstance(normalizer, dict) and normalizer.get("type") == "BertNormalizer":
        normalizer |= {ours: config[key] for key, ours in _NORMALIZER_KEYS.items() if key in config}
    if isinstance(splitter, dict) and splitter.get("type") == "ByteLevel" and "add_prefix_space" in config:
        splitter["add_prefix_space"] = bool(config["add_prefix_space"])
    return described


def by_transformers(folder: Path, why: str) -> Any:
    """The tokenizer that transformers loads from a folder. `why` says what makes that necessary."""
    failure = f"{folder} has {why}, which only transformers can read"
    if not installed("transformers"):
        raise InputError(f"{failure}. Install it: {INSTALL}. Or give token ids in a .npz.")
    from transformers import AutoTokenizer

    with quietly(f"{failure}, and it did not", "Point --tokenizer at another, or give token ids in a .npz."):
        loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        if len(loaded) <= len(loaded.get_added_vocab()):
            raise ValueError(f"a {type(loaded).__name__} finds no words in these files")
    return loaded


def needs_transformers(path: Path) -> str | None:
    """Why only transformers can read a tokenizer's file or folder, or None if `describe` can."""
    folder = path if path.is_dir() else path.parent
    file = _main_file(path)
    kind = str(settings(folder).get("tokenizer_class"))
    # A tokenizer.json beside these was converted for another library, and transformers does not read it.
    has_original = path.is_dir() and kind in _WITHOUT_JSON and (folder / _WITHOUT_JSON[kind]).is_file()
    if has_original:
        return f"a {kind}"
    if file.name == "vocab.txt":
        beyond = _beyond_bert(folder)
        return f"a vocab.txt with {beyond}" if beyond else None
    return f"only a {file.name}" if path.is_dir() and file.name != "tokenizer.json" else None


def _main_file(path: Path) -> Path:
    if not path.is_dir():
        return path
    for name in FILES:
        if (path / name).is_file():
            return path / name
    raise InputError(f"{path} has no tokenizer.json. {WAY_OUT}")


def describe(path: Path) -> dict[str, Any]:
    """The content of a tokenizer.json, for such a file, a vocab.txt, or a folder with any tokenizer."""
    folder = path if path.is_dir() else path.parent
    if why := needs_transformers(path):
        loaded = by_transformers(folder, why)
        if not hasattr(loaded, "backend_tokenizer"):
            raise InputError(f"{folder} has a {type(loaded).__name__}, which no tokenizer.json can describe.")
        return dict(json.loads(loaded.backend_tokenizer.to_str()))
    file = _main_file(path)
    described = _word_pieces(file) if file.name == "vocab.txt" else read_config(file)
    return _configured(described, folder)
