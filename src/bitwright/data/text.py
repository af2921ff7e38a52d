"""Text as a model's inputs: one sample a text for encoders, windows of the running text for decoders."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from bitwright.data.casts import cast
from bitwright.data.documents import Documents
from bitwright.data.labels import encode_labels
from bitwright.data.pool import Pool, Unit
from bitwright.data.roles import fixed, is_cache, is_derived, is_segments, token_input, vocabulary
from bitwright.data.tokenizer import Tokenizer
from bitwright.errors import InputError
from bitwright.records.batch import Array, Tensors
from bitwright.records.reading import Reading
from bitwright.records.signature import Signature, TensorSpec

WINDOW = 128
_USUAL_LIMIT = 512
_BLOCK_CHARACTERS = 1 << 15
_MOST_CHARACTERS = 4 << 20
"""Of running text that is tokenized. A longer one is read in evenly spaced blocks."""
_CHARACTERS_A_TOKEN = 64
"""More than any token spans on average, so that a huge line can be cut before it is tokenized."""


@dataclass(frozen=True)
class _Feeder:
    tokens: TensorSpec
    mask: TensorSpec | None
    segments: TensorSpec | None
    pad: int

    def unit(self, ids: Sequence[int] | Array, segments: Sequence[int] | None, label: Array | None) -> Unit:
        inputs = {self.tokens.name: cast(np.array([ids], np.int64), self.tokens, "the text")}
        if self.mask:
            inputs[self.mask.name] = np.ones((1, len(ids)), self.mask.dtype)
        if self.segments and segments is not None:
            inputs[self.segments.name] = np.array([segments], self.segments.dtype)
        # Without a mask, padding would change the result, so only equal lengths share a batch.
        return Unit(inputs, label, "padded" if self.mask or fixed(self.tokens, 1) else len(ids))

    def join(self, units: Sequence[Tensors]) -> Tensors:
        length = fixed(self.tokens, 1) or max(unit[self.tokens.name].shape[1] for unit in units)
        joined = {}
        for name, first in units[0].items():
            joined[name] = np.full(
                (len(units), length), self.pad if name == self.tokens.name else 0, first.dtype
            )
            for row, unit in zip(joined[name], units, strict=True):
                row[: unit[name].shape[1]] = unit[name][0]
        return joined


def _feeder(name: str, signature: Signature, reading: Reading) -> tuple[_Feeder, Tokenizer]:
    tokens = token_input(signature)
    if tokens is None:
        raise InputError(
            f"{name} is read as text, but the model takes no token ids. Give it arrays, in a .npz."
        )
    mask = next((spec for spec in signature.inputs if "mask" in spec.name.lower()), None)
    for spec in signature.inputs:
        if spec not in (tokens, mask) and not is_derived(spec.name):
            raise InputError(
                f"Text cannot fill the model's input {spec.name!r}. Give all its inputs in a .npz."
            )
    if reading.tokenizer is None:
        raise InputError(
            f"{name} is text. Name the model's tokenizer with --tokenizer (a file, folder or hub id)."
        )
    tokenizer = Tokenizer(reading.tokenizer)
    segments = next((spec for spec in signature.inputs if is_segments(spec.name)), None)
    return _Feeder(tokens, mask, segments, tokenizer.pad), tokenizer


def _survey(documents: Documents, *settings: object) -> tuple[int, int, str]:
    count, characters, digest = 0, 0, hashlib.sha256(repr(settings).encode())
    for text, _ in documents():
        count, characters = count + 1, characters + len(text)
        digest.update(ascii(text).encode())
    return count, characters, digest.hexdigest()


def _blocks(documents: Documents) -> Iterator[str]:
    pending = ""
    for text, _ in documents():
        pending += str(text)
        while len(pending) >= _BLOCK_CHARACTERS:
            # Cutting before a space leaves the words on both sides as the tokenizer would find them.
            end = pending.rfind(" ", 1, _BLOCK_CHARACTERS)
            end = end if end > 0 else _BLOCK_CHARACTERS
            yield pending[:end]
            pending = pending[end:]
    yield pending


def _windows(name: str, documents: Documents, feeder: _Feeder, tokenizer: Tokenizer, length: int) -> Pool:
    _, characters, fingerprint = _survey(documents, length)
    stride = characters // max(_MOST_CHARACTERS, 1024 * length) + 1
    blocks = (block for place, block in enumerate(_blocks(documents)) if place % stride == 0)
    ids = np.concatenate([np.array(tokenizer.encode(block, special=False)[0], np.int32) for block in blocks])
    opening = np.array(tokenizer.opening()[:1], np.int32)
    step = length - len(opening)
    if 0 < len(ids) < 4 * step:
        raise InputError(
            f"{name} is too short: its {len(ids):,} tokens make under four windows of {length}. "
            "Give some tens of pages of text, or a smaller --max-length."
        )

    def fetch(numbers: Sequence[int]) -> Iterator[tuple[int, Unit]]:
        for number in numbers:
            yield (
                number,
                feeder.unit(np.append(opening, ids[number * step : (number + 1) * step]), None, None),
            )

    sizes = np.ones(len(ids) // step, np.int64)
    return Pool(name, sizes, fingerprint, fetch, feeder.join, batch=fixed(feeder.tokens, 0))


def text_pool(
    name: str, documents: Callable[[bool], Documents], signature: Signature, reading: Reading
) -> Pool:
    """`documents` is told whether the model reads running text."""
    feeder, tokenizer = _feeder(name, signature, reading)
    limit = fixed(feeder.tokens, 1) or reading.length_limit or tokenizer.limit
    if fixed(feeder.tokens, 1) and (reading.max_length or 0) > (limit or 0):
        raise InputError(f"--max-length is {reading.max_length}, and the model takes exactly {limit} tokens.")
    predicts = (vocabulary(signature) or 0) / max(tokenizer.size, 1) >= 0.9 and not tokenizer.has_mask_token
    names = " ".join(spec.name for spec in signature.outputs)
    embeds = reading.pooling or "hidden" in names or "embed" in names
    if not embeds and (predicts or any(is_cache(spec.name) for spec in signature.inputs)):
        length = reading.max_length or fixed(feeder.tokens, 1) or min(WINDOW, limit or WINDOW)
        return _windows(name, documents(True), feeder, tokenizer, length)
    most = reading.max_length or limit or tokenizer.usual_length or _USUAL_LIMIT
    read, notes = documents(False), list[str]()
    count, _, fingerprint = _survey(read, most)

    def fetch(numbers: Sequence[int]) -> Iterator[tuple[int, Unit]]:
        wanted, longest, cut = set(numbers), 0, slice(most * _CHARACTERS_A_TOKEN)
        chosen = [
            (number, text[cut] if isinstance(text, str) else (text[0][cut], text[1][cut]), label)
            for number, (text, label) in enumerate(read())
            if number in wanted
        ]
        cells = [label for _, _, label in chosen if label is not None]
        labels = encode_labels(cells, reading.class_names) if len(cells) == len(chosen) else None
        for place, (number, text, _) in enumerate(chosen):
            ids, segments = (side[:most] for side in tokenizer.encode(text, most))
            longest = max(longest, len(ids))
            if ids:
                yield (
                    number,
                    feeder.unit(ids, segments, None if labels is None else labels[place : place + 1]),
                )
        if limit and not reading.max_length and 4 * longest < limit:
            notes.append(
                f"The longest text has {longest} tokens and the model takes {limit}, so the drop on long "
                "texts is not measured. If you will use some, add some; --max-length says that you will not."
            )

    return Pool(
        name,
        np.ones(count, np.int64),
        fingerprint,
        fetch,
        feeder.join,
        notes=notes,
        batch=fixed(feeder.tokens, 0),
    )
