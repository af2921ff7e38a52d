"""Chooses the reader for data that is a Python value: arrays, a list, an iterable or an indexed data set."""

import os
from collections.abc import Iterable, Iterator, Sequence, Sized
from itertools import chain, islice
from pathlib import Path
from typing import Protocol, TypeGuard

import numpy as np
from PIL import Image

from bitwright.data.arrays.named import NamedArrays, from_value, is_whole, size_in_bytes
from bitwright.data.arrays.samples import ArrayReader
from bitwright.data.audio.files import AUDIO_SUFFIXES
from bitwright.data.audio.samples import audio_samples
from bitwright.data.images.files import ImageSource
from bitwright.data.images.preprocessing import image_input
from bitwright.data.images.samples import image_list_samples
from bitwright.data.roles import is_derived, token_input
from bitwright.data.samples import SampleSet
from bitwright.data.sources.listing import having
from bitwright.data.sources.texts import corpus_samples
from bitwright.data.text.documents import Corpus, Document
from bitwright.data.text.tokenizer import Text
from bitwright.records import DataOptions, Signature
from bitwright.support.errors import InputError
from bitwright.support.events import assume
from bitwright.support.scratch import DiskCache, Scratch

UNNAMED_DATA = "The data"
# The most bytes that are read from an iterable. By hand: it bounds the scratch disk.
MAX_ITERABLE_BYTES = 1 << 30
# This many items are read however large they are, since a quarter must be held out.
_LEAST_ITEMS = 4


class _Indexed(Protocol):
    """A data set as PyTorch has them, which Python iterates by counting up until an IndexError."""

    def __getitem__(self, place: int, /) -> object: ...


def _is_indexed(source: object) -> TypeGuard[_Indexed]:
    return hasattr(source, "__getitem__")


def _input_names(signature: Signature) -> list[str]:
    return [spec.name for spec in (*signature.inputs, *signature.optional)]


def _as_text(item: object) -> Text | None:
    """The item as a text or a pair of texts, if it is one."""
    if isinstance(item, str):
        return item.strip()
    if isinstance(item, tuple | list) and len(item) == 2 and all(isinstance(side, str) for side in item):
        return item[0], item[1]
    return None


def _is_text_or_media(item: object) -> bool:
    return _as_text(item) is not None or isinstance(item, os.PathLike | Image.Image)


def _as_clips(items: Sequence[object]) -> list[Path]:
    """The items as paths of sound files, if they all are; or else none."""
    paths = [Path(item) for item in items if isinstance(item, str | os.PathLike)]
    clips = having(paths, *AUDIO_SUFFIXES)
    return clips if len(clips) == len(items) else []


def _as_images(items: Sequence[object]) -> list[ImageSource]:
    images: list[ImageSource] = []
    for item in items:
        if isinstance(item, Image.Image):
            images.append(item)
        elif isinstance(item, str | os.PathLike):
            images.append(Path(item))
        else:
            raise InputError("The data mixes images with other things. Give only images, or their paths.")
    return images


def as_corpus(items: Sequence[object]) -> Corpus:
    """Take a list of texts, or of pairs, as a corpus.

    Raises:
        InputError: If an item is something else.
    """
    documents: list[Document] = []
    for item in items:
        text = _as_text(item)
        if text is None:
            raise InputError(
                "The data mixes texts with other things. Give only strings, or pairs of strings."
            )
        if text:
            documents.append((text, None))
    return Corpus([documents])


def _text_or_media_samples(
    items: Sequence[object], signature: Signature, data_options: DataOptions
) -> SampleSet:
    takes_tokens = token_input(signature) is not None
    clips = [] if takes_tokens else _as_clips(items)
    if clips:
        return audio_samples(UNNAMED_DATA, clips, (), signature, data_options)
    takes_images = image_input(signature) is not None and not takes_tokens  # a cache can look like images
    if takes_images or isinstance(items[0], Image.Image):
        return image_list_samples(UNNAMED_DATA, _as_images(items), signature, data_options)
    return corpus_samples(UNNAMED_DATA, as_corpus(items), signature, data_options)


def _items_to_read(first: object, signature: Signature, data_options: DataOptions, most: int) -> int | None:
    """How many items like this one are read. None if they may be a stream's steps, whose state they lack."""
    if _is_text_or_media(first):
        return most
    needed = [spec.name for spec in signature.inputs if not is_derived(spec.name)]
    named = from_value(first, _input_names(signature), 0)
    if len(needed) > 1 and not named.arrays.keys() >= set(needed):
        return None
    samples_per_item = ArrayReader(signature, data_options).count(named)
    by_count = most // max(samples_per_item, 1)
    by_bytes = MAX_ITERABLE_BYTES // max(size_in_bytes(named.arrays), 1)
    return max(min(by_count, by_bytes), _LEAST_ITEMS)


def _iterate(source: object, signature: Signature, data_options: DataOptions, most: int) -> Iterator[object]:
    """The items in order. A large indexed data set is often sorted by class, so it is sampled at random."""
    if isinstance(source, Iterable):
        return iter(source)
    if not _is_indexed(source):
        raise InputError(f"The data is a {type(source).__name__}. Give a path, a dict of arrays, or batches.")
    length = len(source) if isinstance(source, Sized) else 0
    if not length or data_options.state_pairs:
        return iter(source)
    count = _items_to_read(source[0], signature, data_options, most)
    places = np.arange(length)
    if count is not None and count < length:
        assume("samples", f"{count:,} of the data set's {length:,} items, at random")
        places = np.sort(np.random.default_rng(0).choice(places, count, replace=False))
    return (source[place] for place in places.tolist())


def _as_batches(items: Iterable[object], signature: Signature) -> Iterator[NamedArrays]:
    names = _input_names(signature)
    for place, item in enumerate(items):
        yield from_value(item, names, place)


def _copied_samples(
    batches: Iterator[NamedArrays], reader: ArrayReader, most: int, disk: Scratch
) -> SampleSet:
    """Copy batches that can be read only once to disk, up to `most` samples, and survey the copies."""
    copies: DiskCache[int, NamedArrays] = disk.cache()
    total_samples = 0
    total_bytes = 0
    for place, named in enumerate(batches):
        copies[place] = named
        total_samples += max(reader.count(named), 1)
        total_bytes += size_in_bytes(named.arrays)
        is_disk_full = total_bytes > MAX_ITERABLE_BYTES and len(copies) >= _LEAST_ITEMS
        if total_samples >= most or is_disk_full:
            break
    return reader.samples(UNNAMED_DATA, copies.values)


def value_samples(
    source: object, signature: Signature, data_options: DataOptions, most: int, disk: Scratch
) -> SampleSet:
    """Survey data that is a Python value. The arguments and errors are those of `open_samples`."""
    reader = ArrayReader(signature, data_options)
    if is_whole(source, len(signature.inputs)):
        named = from_value(source, _input_names(signature))
        return reader.samples(UNNAMED_DATA, lambda: [named])

    items = _iterate(source, signature, data_options, most)
    head = list(islice(items, 1))
    items = chain(head, items)
    if head and _is_text_or_media(head[0]):
        limit = None if isinstance(source, list | tuple) else most
        samples = _text_or_media_samples(list(islice(items, limit)), signature, data_options)
    elif isinstance(source, list | tuple):
        return reader.samples(UNNAMED_DATA, lambda: _as_batches(source, signature))
    else:
        samples = _copied_samples(_as_batches(items, signature), reader, most, disk)

    unread = list(islice(items, 1))
    if unread:
        samples.notes.append(
            f"Only the first {samples.sizes.sum():,} samples of the iterable were read. "
            "If it is sorted, shuffle it."
        )
    return samples
