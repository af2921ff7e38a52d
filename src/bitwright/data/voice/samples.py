"""Lines of text as a voice's samples."""

from collections.abc import Iterator, Sequence

import numpy as np

from bitwright.data.libraries import quietly
from bitwright.data.samples import SampleSet, Unit, alone
from bitwright.data.text.documents import Corpus
from bitwright.data.text.survey import survey_texts
from bitwright.data.voice.kokoro import is_kokoro, kokoro_phonemes
from bitwright.data.voice.phonemes import Speak
from bitwright.data.voice.piper import piper_phonemes
from bitwright.records import DataOptions, Signature, Tensors
from bitwright.records.voice import MOST_PHONEME_IDS
from bitwright.support.errors import InputError
from bitwright.support.events import assume

# More than a phoneme spans on average, so that a huge line can be cut before it is read.
_CHARACTERS_PER_ID = 16
_NOT_FOR_VOICES = {"tokenizer": "--tokenizer", "prompt": "--prompt", "label_column": "--label-column"}


def reads_phonemes(signature: Signature, data_options: DataOptions) -> bool:
    """Tell whether a model is a voice whose library turns text into its inputs."""
    return data_options.voice_config is not None or is_kokoro(signature)


def _check_options(data_options: DataOptions) -> None:
    for option, flag in _NOT_FOR_VOICES.items():
        if getattr(data_options, option):
            raise InputError(f"A voice reads plain text by its own library. Leave out {flag}.")
    if len(data_options.text_column) > 1:
        raise InputError("A voice speaks one text at a time. Name one --text-column.")


def _check_inputs(inputs: Tensors, signature: Signature) -> None:
    names = sorted(spec.name for spec in signature.inputs)
    if sorted(inputs) != names:
        raise InputError(
            f"By its config, Piper feeds this voice {sorted(inputs)}, but the model takes {names}. "
            "Put the config that came with the model beside it, or give arrays in a .npz."
        )


def voice_samples(name: str, corpus: Corpus, signature: Signature, data_options: DataOptions) -> SampleSet:
    """Survey lines of text, which messages call `name`. Each gives one sample, which runs alone.

    Raises:
        InputError: If the library is not installed, the voice's files do not fit the model, or an option does
            not apply.
    """
    _check_options(data_options)
    most_ids = data_options.max_length or data_options.length_limit or MOST_PHONEME_IDS
    if data_options.voice_config is None:
        phonemes = kokoro_phonemes(signature, data_options, most_ids)
    else:
        phonemes = piper_phonemes(data_options.voice_config, most_ids)
    assume("phonemes", f"{phonemes.library}'s, {phonemes.description}")
    survey = survey_texts((text for text, _ in corpus.documents()), most_ids)

    def inputs_by_line(wanted: set[int], speak: Speak) -> Iterator[tuple[int, Tensors | None]]:
        for number, (text, _) in enumerate(corpus.documents()):
            if number in wanted:
                line = text if isinstance(text, str) else " ".join(text)
                yield number, speak(line[: _CHARACTERS_PER_ID * most_ids], int(survey.keys[number]))

    def fetch(numbers: Sequence[int]) -> Iterator[tuple[int, Unit]]:
        failure = f"{phonemes.library} cannot turn {name} into phonemes"
        way_out = f"Check that {phonemes.library} itself speaks with this voice."
        with quietly(failure, way_out), phonemes.open() as speak:
            read = list(inputs_by_line(set(numbers), speak))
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
