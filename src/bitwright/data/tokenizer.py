"""Loads a tokenizer from a file, a folder, the hub or a live object."""

import json
import os
import unicodedata
from pathlib import Path
from typing import Any

import tokenizers

from bitwright.errors import InputError
from bitwright.hub import download, is_hub_id, length_limit, read_config, read_text

_SENTENCEPIECE = ("spiece.model", "sentencepiece.bpe.model", "tokenizer.model")
FILES = ("tokenizer.json", "vocab.txt", "vocab.json", *_SENTENCEPIECE)  # any of these makes a tokenizer
_COMPANIONS = ("merges.txt", "tokenizer_config.json", "config.json", "sentence_bert_config.json")
_PADS = ("[PAD]", "<pad>", "<|pad|>")
_MASKS = ("[MASK]", "<mask>")
_WAY_OUT = "Point --tokenizer at one."

Text = str | tuple[str, str]


def _word_pieces(folder: Path) -> str:
    """BERT's tokenizer, which older repositories give only as a list of words.

    It is described by hand, since it is shipped, and `tokenizers` 1.0 writes a format of its own.
    """
    config = read_config(folder / "tokenizer_config.json")
    words = read_text(folder / "vocab.txt").removesuffix("\n").split("\n")
    vocabulary = {word: place for place, word in enumerate(words)}
    if not {"[CLS]", "[SEP]", "[UNK]"} <= set(vocabulary):
        raise InputError(f"{folder / 'vocab.txt'} is not a BERT vocabulary. Give a tokenizer.json.")
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    special = [word for word in ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]") if word in vocabulary]
    ends = {"sep": ["[SEP]", vocabulary["[SEP]"]], "cls": ["[CLS]", vocabulary["[CLS]"]]}
    pieces = {"unk_token": "[UNK]", "continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    described = {
        "version": "1.0",
        "added_tokens": [{"id": vocabulary[x], "content": x, "special": True, **flags} for x in special],
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": config.get("tokenize_chinese_chars", True),
            "strip_accents": config.get("strip_accents"),
            "lowercase": config.get("do_lower_case", True),
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", **ends},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {"type": "WordPiece", **pieces, "vocab": vocabulary},
    }
    return json.dumps(described)


def folder_tokenizer(folder: Path) -> str:
    """The text of the folder's tokenizer.json, made from the older files if it has none."""
    if (folder / "tokenizer.json").is_file():
        return read_text(folder / "tokenizer.json")
    if (folder / "vocab.txt").is_file():
        return _word_pieces(folder)
    if not any((folder / name).is_file() for name in FILES):
        raise InputError(f"{folder} has no tokenizer.json. {_WAY_OUT}")
    try:
        from transformers import AutoTokenizer

        return str(AutoTokenizer.from_pretrained(folder, trust_remote_code=False).backend_tokenizer.to_str())
    except Exception as error:
        raise InputError(
            f"{folder} has no tokenizer.json, and its older files were not converted ({error}). "
            "Point --tokenizer at one, or install the converter: pip install 'bitwright[torch]'."
        ) from error


def _locate(source: Any) -> tuple[str, int | None]:
    if not isinstance(source, str | os.PathLike):
        live = getattr(source, "backend_tokenizer", source)
        if not hasattr(live, "to_str"):
            raise InputError(f"The tokenizer is a {type(source).__name__}. Give a path, or a fast tokenizer.")
        limit = getattr(source, "model_max_length", None)
        return live.to_str(), limit if limit and limit < 1 << 30 else None
    path = Path(source)
    if not path.exists() and is_hub_id(str(source)):
        path = download(str(source), lambda files: [name for name in files if name in FILES + _COMPANIONS])
    if path.is_dir():
        return folder_tokenizer(path), length_limit(path)
    if not path.exists():
        raise InputError(f"There is no tokenizer {path}. Name a tokenizer.json, its folder, or a hub id.")
    text = _word_pieces(path.parent) if path.name == "vocab.txt" else read_text(path)
    return text, length_limit(path.parent)


class Tokenizer:
    """Encodes without padding. Hides the difference between `tokenizers` before and after 1.0."""

    def __init__(self, source: Any) -> None:
        text, self.limit = _locate(source)
        try:
            described = json.loads(text)
            padding = described.get("padding") or {}
            self.usual_length: int | None = (described.get("truncation") or {}).get("max_length")
            described.update(padding=None, truncation=None)
            self._loaded = tokenizers.Tokenizer.from_str(json.dumps(described))
            self._compiled = self._loaded.compile() if hasattr(self._loaded, "compile") else self._loaded
            pads = [padding.get("pad_id"), *map(self._compiled.token_to_id, _PADS)]
        except Exception as error:  # the library raises a bare Exception
            raise InputError(f"{source} is not a tokenizer.json ({error}). {_WAY_OUT}") from error
        self.pad: int = next((pad for pad in pads if pad is not None), 0)
        self.size: int = self._compiled.get_vocab_size()
        self.has_mask_token = any(self._compiled.token_to_id(word) is not None for word in _MASKS)

    def encode(self, text: Text, most: int = 0, special: bool = True) -> tuple[list[int], list[int]]:
        """Token ids and segment ids, cut to `most` unless that is 0."""
        # Some systems save accents as separate marks, which few vocabularies know.
        parts = [unicodedata.normalize("NFC", part) for part in ([text] if isinstance(text, str) else text)]
        try:
            if self._compiled is not self._loaded:
                given, cut = parts if parts[1:] else parts[0], tokenizers.Truncation(most) if most else None
                found = self._compiled.encode(given, add_special_tokens=special, truncation=cut)
            else:
                self._loaded.enable_truncation(most) if most else self._loaded.no_truncation()
                found = self._loaded.encode(*parts, add_special_tokens=special)
        except Exception as error:
            raise InputError(f"The tokenizer fails on {str(text)[:60]!r}: {error}.") from error
        return list(found.ids), list(found.type_ids)

    def opening(self) -> list[int]:
        """The tokens put before every text, such as a beginning-of-sequence mark."""
        marked, bare = self.encode("a")[0], self.encode("a", special=False)[0]
        return marked[: marked.index(bare[0])] if bare and bare[0] in marked else []
