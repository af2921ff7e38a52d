"""Sentences as the inputs of a Piper voice. Piper's own library makes them, as it does in use."""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from bitwright.data.libraries import installed, quietly
from bitwright.data.samples import SampleSet, Unit, alone
from bitwright.data.text.documents import Corpus
from bitwright.data.text.survey import survey_texts
from bitwright.records import Array, DataOptions, Signature, Tensors
from bitwright.records.data_options import Config
from bitwright.records.voice import MOST_PHONEME_IDS
from bitwright.support.errors import InputError
from bitwright.support.events import assume

_IDS_PER_PHONEME = 2  # Piper puts a blank after each
_FRAMING_IDS = 3  # the start, its blank, and the end
# More than a phoneme spans on average, so that a huge line can be cut before it is read.
_CHARACTERS_PER_ID = 16
_NOT_FOR_VOICES = {"tokenizer": "--tokenizer", "prompt": "--prompt", "label_column": "--label-column"}


class _Recorder:
    """Stands in for Piper's session, and keeps what it is fed."""

    feeds: Tensors

    def run(self, outputs: None, feeds: Tensors) -> list[Array]:
        self.feeds = feeds
        return [np.zeros(1, np.float32)]


class _Phonemizer:
    """Turns a line of text into what Piper would feed the voice."""

    def __init__(self, config: Config, most_ids: int, downloads: Path) -> None:
        import piper

        self._recorder = _Recorder()
        self._voice = piper.PiperVoice(
            self._recorder, piper.PiperConfig.from_dict(config), download_dir=downloads
        )
        self._settings = piper.SynthesisConfig
        self._most_ids = most_ids

    def inputs(self, line: str, key: int) -> Tensors | None:
        """Those of one of the line's sentences, by one of the speakers. The line's `key` picks both."""
        line = line[: _CHARACTERS_PER_ID * self._most_ids]
        sentences = [phonemes for phonemes in self._voice.phonemize(line) if phonemes]
        if not sentences:
            return None
        rest_of_key, sentence = divmod(key, len(sentences))
        most_phonemes = max((self._most_ids - _FRAMING_IDS) // _IDS_PER_PHONEME, 1)
        ids = self._voice.phonemes_to_ids(sentences[sentence][:most_phonemes])
        speaker = rest_of_key % max(self._voice.config.num_speakers, 1)
        self._voice.phoneme_ids_to_audio(ids, self._settings(speaker_id=speaker))
        return self._recorder.feeds


def _check_options(data_options: DataOptions) -> None:
    for option, flag in _NOT_FOR_VOICES.items():
        if getattr(data_options, option):
            raise InputError(f"A Piper voice reads plain text by its own config. Leave out {flag}.")
    if len(data_options.text_column) > 1:
        raise InputError("A voice speaks one text at a time. Name one --text-column.")
    if not installed("piper"):
        raise InputError("Text for a voice needs Piper's phonemes. Run pip install 'bitwright[voice]'.")


def _check_inputs(inputs: Tensors, signature: Signature) -> None:
    names = sorted(spec.name for spec in signature.inputs)
    if sorted(inputs) != names:
        raise InputError(
            f"By its config, Piper feeds this voice {sorted(inputs)}, but the model takes {names}. "
            "Put the config that came with the model beside it, or give arrays in a .npz."
        )


def voice_samples(name: str, corpus: Corpus, signature: Signature, data_options: DataOptions) -> SampleSet:
    """Survey lines of text, which messages call `name`. Each gives one sentence, which runs alone.

    Raises:
        InputError: If Piper is not installed, the config does not fit the model, or an option does not apply.
    """
    _check_options(data_options)
    config = data_options.voice_config or {}
    most_ids = data_options.max_length or data_options.length_limit or MOST_PHONEME_IDS
    assume("phonemes", f"Piper's, up to {most_ids} ids of one sentence from each line")
    survey = survey_texts((text for text, _ in corpus.documents()), most_ids)

    def inputs_by_line(wanted: set[int], downloads: Path) -> Iterator[tuple[int, Tensors | None]]:
        phonemizer = _Phonemizer(config, most_ids, downloads)
        for number, (text, _) in enumerate(corpus.documents()):
            if number in wanted:
                line = text if isinstance(text, str) else " ".join(text)
                yield number, phonemizer.inputs(line, int(survey.keys[number]))

    def fetch(numbers: Sequence[int]) -> Iterator[tuple[int, Unit]]:
        failure = f"Piper cannot turn {name} into phonemes"
        way_out = "Check that Piper itself speaks with this voice and its config."
        with tempfile.TemporaryDirectory() as downloads, quietly(failure, way_out):
            read = list(inputs_by_line(set(numbers), Path(downloads)))
        for number, inputs in read:
            if inputs is not None:
                _check_inputs(inputs, signature)
                yield number, Unit(inputs)

    return SampleSet(
        sizes=np.ones(len(survey.keys), np.int64),
        fingerprint=survey.fingerprint,
        fetch=fetch,
        collate=alone,
        notes=list(corpus.notes),
        keys=survey.keys,
    )
