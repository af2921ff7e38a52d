"""Text as the inputs of Kokoro: the phonemes that kokoro-onnx makes, and a speaker's style."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from bitwright.data.libraries import installed
from bitwright.data.roles import quoted, token_input
from bitwright.data.voice.phonemes import Phonemes, Speak
from bitwright.data.voice.styles import FOLDER, read_styles
from bitwright.records import Array, DataOptions, Signature, Tensors
from bitwright.support.errors import InputError

MODEL_TYPE = "style_text_to_speech_2"
"""In its config.json."""
_STYLE = "style"
_SPEED = "speed"
_FRAMING_IDS = 2  # a 0 at each end
_ENGLISH = "en-us"
# A speaker's name begins with a letter for the language and one for the sex, as in af_heart.
_NAMED_BY_LANGUAGE = re.compile(r"([a-z])[fm](_|$)")
_LANGUAGES = {
    "a": _ENGLISH,
    "b": "en-gb",
    "e": "es",
    "f": "fr-fr",
    "h": "hi",
    "i": "it",
    "j": "ja",
    "p": "pt-br",
    "z": "cmn",
}


def is_kokoro(signature: Signature) -> bool:
    """Tell whether a model takes token ids, a style and a speed, and nothing else."""
    tokens = token_input(signature)
    return tokens is not None and {spec.name for spec in signature.inputs} == {tokens.name, _STYLE, _SPEED}


def kokoro_phonemes(signature: Signature, data_options: DataOptions, most_ids: int) -> Phonemes:
    """Share lines out among the speakers: the English ones, if there are any.

    Raises:
        InputError: If there are no speakers, their files cannot be read, or kokoro-onnx is not installed.
    """
    if data_options.voices is None:
        raise InputError(
            f"Kokoro speaks in a speaker's style, and no {FOLDER}/ lies beside this model. Give --voices: a "
            "speaker's .bin file, a folder of them, or kokoro-onnx's file of all."
        )
    styles = read_styles(Path(data_options.voices))
    if not installed("kokoro_onnx"):
        raise InputError("Text for Kokoro needs its phonemes. Run pip install 'bitwright[kokoro]'.")
    in_english = {name: style for name, style in styles.items() if _language_of(name).startswith("en")}
    speakers = in_english or styles

    @contextmanager
    def opened() -> Iterator[Speak]:
        yield _Phonemizer(signature, speakers, most_ids).inputs

    description = f"up to {most_ids} ids of each line, spoken by {quoted(list(speakers))}"
    return Phonemes("kokoro-onnx", description, opened)


def _language_of(speaker: str) -> str:
    """As eSpeak names it."""
    letters = _NAMED_BY_LANGUAGE.match(speaker)
    return _LANGUAGES.get(letters[1], _ENGLISH) if letters else _ENGLISH


class _Phonemizer:
    def __init__(self, signature: Signature, speakers: Mapping[str, Array], most_ids: int) -> None:
        from kokoro_onnx.tokenizer import Tokenizer

        self._tokenizer = Tokenizer()
        self._signature = signature
        self._speakers = list(speakers.items())
        self._most_phonemes = max(most_ids - _FRAMING_IDS, 1)

    def inputs(self, line: str, key: int) -> Tensors | None:
        speaker, styles = self._speakers[key % len(self._speakers)]
        phonemes = self._tokenizer.phonemize(line, _language_of(speaker))
        ids = self._tokenizer.tokenize(phonemes[: min(self._most_phonemes, len(styles))])
        if not ids:
            return None
        by_name = {_STYLE: styles[len(ids) - 1], _SPEED: [1]}
        return {
            spec.name: np.asarray(by_name.get(spec.name, [[0, *ids, 0]]), spec.dtype)
            for spec in self._signature.inputs
        }
