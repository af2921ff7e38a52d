"""Running text as the samples of a language model: windows of equal length, one after another."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

import numpy as np

from bitwright.data.samples import SampleSet, Unit, content_key
from bitwright.data.text.documents import Corpus
from bitwright.data.text.inputs import TokenInputs
from bitwright.data.text.survey import survey_texts
from bitwright.data.text.tokenizer import Tokenizer
from bitwright.records import Array, DataOptions
from bitwright.support.errors import InputError
from bitwright.support.events import assume

# The tokens in a window, by default. By hand: context against the size of a decoder's logits.
_WINDOW_TOKENS = 128
# Running text is tokenized in blocks of this size. By hand: it bounds the time of one call.
_BLOCK_CHARACTERS = 1 << 15
# Of a longer text, only evenly spaced blocks are tokenized. By hand: it bounds the time.
_MOST_CHARACTERS = 4 << 20
# Long windows raise that limit to this many characters for each token of a window. By hand.
_CHARACTERS_PER_WINDOW_TOKEN = 1024
# Fewer windows are refused, since a quarter of them must be held out.
_LEAST_WINDOWS = 4


def _blocks(texts: Iterable[str]) -> Iterator[str]:
    pending = ""
    for text in texts:
        pending += text
        while len(pending) >= _BLOCK_CHARACTERS:
            # Cutting before a space leaves the words on both sides as the tokenizer would find them.
            end = pending.rfind(" ", 1, _BLOCK_CHARACTERS)
            if end < 0:
                end = _BLOCK_CHARACTERS
            yield pending[:end]
            pending = pending[end:]
    yield pending


def _tokenize(corpus: Corpus, tokenizer: Tokenizer, stride: int) -> Array:
    """[tokens]: those of one block in every `stride`, without special tokens."""
    ids_by_block = []
    for block in islice(_blocks(corpus.running_text()), 0, None, stride):
        ids, _ = tokenizer.encode(block, special=False)
        ids_by_block.append(np.array(ids, np.int32))
    return np.concatenate(ids_by_block)


def window_samples(name: str, corpus: Corpus, inputs: TokenInputs, data_options: DataOptions) -> SampleSet:
    """Cut a corpus, which messages call `name`, into windows that each begin as the model's texts do.

    Raises:
        InputError: If there is a prompt, or too little text.
    """
    if data_options.prompt:
        raise InputError("A language model reads running text, which takes no --prompt. Leave it out.")
    default_length = min(_WINDOW_TOKENS, inputs.limit or _WINDOW_TOKENS)
    length = data_options.max_length or inputs.fixed_length or default_length
    survey = survey_texts(corpus.running_text(), length)
    most_characters = max(_MOST_CHARACTERS, _CHARACTERS_PER_WINDOW_TOKEN * length)
    stride = survey.characters // most_characters + 1
    description = f"running text in windows of {length:,}"
    if stride > 1:
        description += f", 1 part in {stride}"
    assume("tokens", description)

    ids = _tokenize(corpus, inputs.tokenizer, stride)
    opening = np.array(inputs.tokenizer.opening()[:1], np.int32)
    text_tokens = length - len(opening)
    if 0 < len(ids) < _LEAST_WINDOWS * text_tokens:
        raise InputError(
            f"{name} is too short: its {len(ids):,} tokens make under four windows of {length}. "
            "Give some tens of pages of text, or a smaller --max-length."
        )
    count = len(ids) // text_tokens
    # The byte order is stated so that the keys are the same on every machine.
    windows = ids[: count * text_tokens].astype("<i4").reshape(count, text_tokens)

    def fetch(numbers: Sequence[int]) -> Iterator[tuple[int, Unit]]:
        for number in numbers:
            yield number, inputs.unit(np.append(opening, windows[number]), None, None)

    return SampleSet(
        sizes=np.ones(count, np.int64),
        fingerprint=survey.fingerprint,
        fetch=fetch,
        collate=inputs.collate,
        notes=list(corpus.notes),
        fixed_batch=inputs.fixed_batch,
        keys=np.array([content_key(window.tobytes()) for window in windows], np.uint64),
        length_limit=inputs.limit,
    )
