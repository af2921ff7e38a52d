"""Loads a tokenizer from a file, a folder, the hub or a live object."""

import json
import os
import unicodedata
from pathlib import Path
from typing import Any

import tokenizers

from bitwright.data.text import tokenizer_files as files
from bitwright.support.errors import InputError
from bitwright.support.events import assume
from bitwright.support.hub import download, is_hub_id, read_config

_PADS = ("[PAD]", "<pad>", "<|pad|>")
_MASKS = ("[MASK]", "<mask>")
_LIVE_SETTINGS = ("pad_token", "padding_side", "truncation_side", "model_max_length")

Text = str | tuple[str, str]


def _path(source: str | os.PathLike[str]) -> Path:
    path, wanted = Path(source), files.FILES + files.COMPANIONS
    if not path.exists() and is_hub_id(str(source)):
        return download(str(source), lambda names, _: [name for name in names if name in wanted])
    if not path.exists():
        raise InputError(f"There is no tokenizer {path}. Name a tokenizer.json, its folder, or a hub id.")
    return path


def _refuse_other_conventions(folder: Path) -> None:
    """Fail if the model's own loader tokenizes in a way that is not reproduced here."""
    module_file = files.module_config(folder)
    module = read_config(module_file)
    way_out = "Give the token ids that its `preprocess` makes, in a .npz."
    if "message" in str(module.get("modality_config")):
        raise InputError(
            f"sentence-transformers puts the texts of {folder} through a chat template, which is code "
            f"and is never run. {way_out}"
        )
    for key in ("processing_kwargs", "processor_kwargs", "tokenizer_args"):
        if module.get(key):
            raise InputError(
                f"sentence-transformers tokenizes with the {key} in {module_file}, which bitwright does "
                f"not follow. {way_out}"
            )
    mapped = read_config(folder / "tokenizer_config.json").get("auto_map")
    if mapped and (not isinstance(mapped, dict) or "AutoTokenizer" in mapped):
        raise InputError(
            f"The tokenizer of {folder} needs its own code (`auto_map` in tokenizer_config.json), which is "
            "never run. Load it yourself and pass it as `tokenizer`, or give token ids in a .npz."
        )


class Tokenizer:
    """Encodes without padding.

    It hides the difference between `tokenizers` before and after 1.0, and transformers' tokenizers that
    are written in Python, such as Marian's.
    """

    def __init__(self, source: Any) -> None:
        self._lower = False
        self._in_python: Any = None
        self.model_config: dict[str, Any] = {}  # of the model that it lies beside
        if isinstance(source, str | os.PathLike):
            self._from_files(_path(source))
            return
        settings = {key: getattr(source, key, None) for key in _LIVE_SETTINGS}
        limit = settings["model_max_length"]
        self.limit: int | None = limit if limit and limit < 1 << 30 else None
        self._from_live(source, settings, "The tokenizer")

    def _from_files(self, path: Path) -> None:
        folder = path if path.is_dir() else path.parent
        _refuse_other_conventions(folder)
        settings = files.settings(folder)
        self.limit = files.length_limit(folder)
        self.model_config = read_config(folder / "config.json")
        why = files.needs_transformers(path)
        if why is None:
            self._load(files.describe(path), settings, str(path))
            if key := self._contradicted(settings):
                why = f"a tokenizer.json that contradicts the {key} of its config"
        if why is not None:
            self._from_live(files.by_transformers(folder, why), settings, str(path))
        self._lower = bool(read_config(files.module_config(folder)).get("do_lower_case"))

    def _from_live(self, live: Any, settings: dict[str, Any], name: str) -> None:
        backend = getattr(live, "backend_tokenizer", live)
        if hasattr(backend, "to_str"):
            self._load(json.loads(backend.to_str()), settings, name)
        elif hasattr(live, "convert_tokens_to_ids"):
            self._load_python(live)
        else:
            raise InputError(f"The tokenizer is a {type(live).__name__}. Give a path, or a loaded tokenizer.")

    def _load_python(self, live: Any) -> None:
        self._in_python = live
        self.usual_length: int | None = None
        self.cuts_left = live.truncation_side == "left"
        self.pads_left = live.padding_side == "left"
        self.pad: int | None = live.pad_token_id
        self.size: int = len(live)
        self.has_mask_token = any(self._id(word) is not None for word in _MASKS)

    def _load(self, described: dict[str, Any], settings: dict[str, Any], name: str) -> None:
        try:
            padding, truncation = described.get("padding") or {}, described.get("truncation") or {}
            self.usual_length = truncation.get("max_length")
            self.cuts_left, self.pads_left = (
                str(settings.get(f"{step}_side") or stored.get("direction")).lower() == "left"
                for step, stored in (("truncation", truncation), ("padding", padding))
            )
            plain = json.dumps(described | {"padding": None, "truncation": None})
            self._loaded = tokenizers.Tokenizer.from_str(plain)
            self._compiled = self._loaded.compile() if hasattr(self._loaded, "compile") else self._loaded
            pads = [self._id(settings.get("pad_token")), padding.get("pad_id"), *map(self._id, _PADS)]
        except Exception as error:  # the library raises a bare Exception
            raise InputError(f"{name} is not a tokenizer.json ({error}). {files.WAY_OUT}") from error
        self.pad = next((pad for pad in pads if pad is not None), None)
        self.size = self._compiled.get_vocab_size()
        self.has_mask_token = any(self._id(word) is not None for word in _MASKS)

    def _id(self, word: Any) -> int | None:
        if not isinstance(word, str):
            return None
        if self._in_python is not None:
            number: int = self._in_python.convert_tokens_to_ids(word)
            is_unknown = number == self._in_python.unk_token_id and word != self._in_python.unk_token
            return None if is_unknown else number
        found: int | None = self._compiled.token_to_id(word)
        return found

    def _contradicted(self, settings: dict[str, Any]) -> str | None:
        """A setting that the loaded tokenizer does not follow. Which wins depends on transformers' class."""
        for end, side in (("bos", slice(1)), ("eos", slice(-1, None))):
            asked, mark = settings.get(key := f"add_{end}_token"), self._id(settings.get(f"{end}_token"))
            if asked is not None and mark is not None and asked != (self.encode("a")[0][side] == [mark]):
                return key
        listed = settings.get("added_tokens_decoder")
        added = listed.values() if isinstance(listed, dict) else ()
        lost = any(isinstance(token, dict) and self._id(token.get("content")) is None for token in added)
        return "added_tokens_decoder" if lost else None

    def encode(self, text: Text, most: int = 0, special: bool = True) -> tuple[list[int], list[int]]:
        """Token ids and segment ids, cut to `most` unless that is 0."""
        given = [
            part.lower() if self._lower else part for part in ([text] if isinstance(text, str) else text)
        ]
        # Some systems save accents as separate marks, which few vocabularies know.
        if (parts := [unicodedata.normalize("NFC", part) for part in given]) != given:
            assume("accents", "joined to their letters (NFC) before tokenizing")
        side = "left" if self.cuts_left else "right"
        try:
            if self._in_python is not None:
                return self._encode_in_python(parts, most, special)
            if self._compiled is not self._loaded:
                cut = tokenizers.Truncation(most, direction=side) if most else None
                whole = parts if parts[1:] else parts[0]
                found = self._compiled.encode(whole, add_special_tokens=special, truncation=cut)
            else:
                self._loaded.enable_truncation(most, direction=side) if most else self._loaded.no_truncation()
                found = self._loaded.encode(*parts, add_special_tokens=special)
        except Exception as error:
            raise InputError(f"The tokenizer fails on {str(text)[:60]!r}: {error}.") from error
        return list(found.ids), list(found.type_ids)

    def _encode_in_python(self, parts: list[str], most: int, special: bool) -> tuple[list[int], list[int]]:
        found = self._in_python(
            *parts,
            add_special_tokens=special,
            truncation=bool(most),
            max_length=most or None,
            return_token_type_ids=True,
            verbose=False,
        )
        return list(found["input_ids"]), list(found["token_type_ids"])

    def decode(self, ids: list[int]) -> str:
        if self._in_python is not None:
            return str(self._in_python.decode(ids, skip_special_tokens=True))
        return str(self._compiled.decode(ids, skip_special_tokens=True))

    def opening(self) -> list[int]:
        """The tokens put before every text, such as a beginning-of-sequence mark."""
        marked, bare = self.encode("a")[0], self.encode("a", special=False)[0]
        return marked[: marked.index(bare[0])] if bare and bare[0] in marked else []
