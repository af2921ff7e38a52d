"""Text as the inputs of a Piper voice. Piper's own library makes them, as it does in use."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from bitwright.data.libraries import installed
from bitwright.data.voice.phonemes import Phonemes, Speak
from bitwright.records import Array, Tensors
from bitwright.records.data_options import Config
from bitwright.support.errors import InputError

_IDS_PER_PHONEME = 2  # Piper puts a blank after each
_FRAMING_IDS = 3  # the start, its blank, and the end


def piper_phonemes(config: Config, most_ids: int) -> Phonemes:
    """Read text by a voice's config.

    Raises:
        InputError: If Piper is not installed.
    """
    if not installed("piper"):
        raise InputError("Text for a voice needs Piper's phonemes. Run pip install 'bitwright[voice]'.")

    @contextmanager
    def opened() -> Iterator[Speak]:
        with tempfile.TemporaryDirectory() as downloads:
            yield _Phonemizer(config, most_ids, Path(downloads)).inputs

    return Phonemes("Piper", f"up to {most_ids} ids of one sentence from each line", opened)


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
        sentences = [phonemes for phonemes in self._voice.phonemize(line) if phonemes]
        if not sentences:
            return None
        rest_of_key, sentence = divmod(key, len(sentences))
        most_phonemes = max((self._most_ids - _FRAMING_IDS) // _IDS_PER_PHONEME, 1)
        ids = self._voice.phonemes_to_ids(sentences[sentence][:most_phonemes])
        speaker = rest_of_key % max(self._voice.config.num_speakers, 1)
        self._voice.phoneme_ids_to_audio(ids, self._settings(speaker_id=speaker))
        return self._recorder.feeds
