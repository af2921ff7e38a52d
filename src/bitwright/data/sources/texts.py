"""Chooses the reader for text: by a voice's phonemes, or by a tokenizer."""

from bitwright.data.samples import SampleSet
from bitwright.data.text.documents import Corpus
from bitwright.data.text.samples import text_samples
from bitwright.data.voice.samples import reads_phonemes, voice_samples
from bitwright.records import DataOptions, Signature


def corpus_samples(name: str, corpus: Corpus, signature: Signature, data_options: DataOptions) -> SampleSet:
    """Survey a corpus, which messages call `name`.

    Raises:
        InputError: If text cannot fill the model's inputs, or the options do not suit the model.
    """
    reader = voice_samples if reads_phonemes(signature, data_options) else text_samples
    return reader(name, corpus, signature, data_options)
