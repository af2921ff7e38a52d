"""One interface over the two things that tokenize: the `tokenizers` library, and transformers' Python."""

import json
from collections.abc import Mapping, Sequence
from typing import Protocol

import tokenizers

from bitwright.records.data_options import Config

TokenIds = tuple[list[int], list[int]]
"""A text's token ids, and the segment id of each."""
_USUAL_PAD_TOKENS = ("[PAD]", "<pad>", "<|pad|>")


class Engine(Protocol):
    """A loaded tokenizer. `Tokenizer` describes the attributes."""

    size: int
    pad: int | None
    usual_length: int | None
    cuts_left: bool
    pads_left: bool

    def token_id(self, word: object) -> int | None:
        """Return the id of a token, or None if the word is no token or no string."""

    def encode(self, parts: Sequence[str], most: int, special: bool) -> TokenIds:
        """Encode one text or a pair, cut to `most` tokens unless that is 0."""

    def decode(self, ids: list[int]) -> str:
        """Return the text of these ids, without special tokens."""


def _is_left(configured_side: object, stored: Config) -> bool:
    return str(configured_side or stored.get("direction")).lower() == "left"


class JsonEngine:
    """Runs a tokenizer.json. It hides the difference between `tokenizers` before and after 1.0."""

    def __init__(self, description: Config, settings: Config) -> None:
        """Load the content of a tokenizer.json. transformers' `settings` overrule its sides and its pad."""
        padding = description.get("padding") or {}
        truncation = description.get("truncation") or {}
        self.usual_length: int | None = truncation.get("max_length")
        self.cuts_left = _is_left(settings.get("truncation_side"), truncation)
        self.pads_left = _is_left(settings.get("padding_side"), padding)

        plain_description = {**description, "padding": None, "truncation": None}
        loaded = tokenizers.Tokenizer.from_str(json.dumps(plain_description))
        self._is_compiled = hasattr(loaded, "compile")  # from 1.0 on
        self._tokenizer = loaded.compile() if self._is_compiled else loaded
        self.size: int = self._tokenizer.get_vocab_size()
        pads = [
            self.token_id(settings.get("pad_token")),
            padding.get("pad_id"),
            *map(self.token_id, _USUAL_PAD_TOKENS),
        ]
        self.pad: int | None = next((pad for pad in pads if pad is not None), None)

    def token_id(self, word: object) -> int | None:
        if not isinstance(word, str):
            return None
        number: int | None = self._tokenizer.token_to_id(word)
        return number

    def encode(self, parts: Sequence[str], most: int, special: bool) -> TokenIds:
        side = "left" if self.cuts_left else "right"
        if self._is_compiled:
            truncation = tokenizers.Truncation(most, direction=side) if most else None
            text = parts if len(parts) > 1 else parts[0]
            encoding = self._tokenizer.encode(text, add_special_tokens=special, truncation=truncation)
        else:
            if most:
                self._tokenizer.enable_truncation(most, direction=side)
            else:
                self._tokenizer.no_truncation()
            encoding = self._tokenizer.encode(*parts, add_special_tokens=special)
        return list(encoding.ids), list(encoding.type_ids)

    def decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=True))


class PythonTokenizer(Protocol):
    """The part of transformers' `PreTrainedTokenizer` that is used here."""

    truncation_side: str
    padding_side: str
    pad_token_id: int | None
    unk_token: str | None
    unk_token_id: int | None

    def __len__(self) -> int: ...

    def __call__(self, *texts: str, **options: object) -> Mapping[str, Sequence[int]]: ...

    def convert_tokens_to_ids(self, token: str, /) -> int: ...

    def decode(self, ids: list[int], /, *, skip_special_tokens: bool) -> str: ...


class PythonEngine:
    """Runs one of transformers' tokenizers that are written in Python, such as Marian's."""

    def __init__(self, tokenizer: PythonTokenizer) -> None:
        self._tokenizer = tokenizer
        self.size = len(tokenizer)
        self.pad = tokenizer.pad_token_id
        self.usual_length: int | None = None
        self.cuts_left = tokenizer.truncation_side == "left"
        self.pads_left = tokenizer.padding_side == "left"

    def token_id(self, word: object) -> int | None:
        if not isinstance(word, str):
            return None
        number = self._tokenizer.convert_tokens_to_ids(word)
        is_unknown = number == self._tokenizer.unk_token_id and word != self._tokenizer.unk_token
        return None if is_unknown else number

    def encode(self, parts: Sequence[str], most: int, special: bool) -> TokenIds:
        encoding = self._tokenizer(
            *parts,
            add_special_tokens=special,
            truncation=bool(most),
            max_length=most or None,
            return_token_type_ids=True,
            verbose=False,
        )
        return list(encoding["input_ids"]), list(encoding["token_type_ids"])

    def decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=True))
