"""From whatever the user gave as data to its samples: tells the kind, and calls that kind's reader."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence, Sized
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from bitwright.data.arrays.named import from_files, from_value, is_whole, size_in_bytes
from bitwright.data.arrays.samples import ArrayReader
from bitwright.data.arrays.tabular import table_samples
from bitwright.data.audio.files import AUDIO_SUFFIXES, missing_sound_library
from bitwright.data.audio.samples import audio_samples
from bitwright.data.images.files import IMAGE_SUFFIXES, missing_image_library
from bitwright.data.images.preprocessing import image_input
from bitwright.data.images.samples import folder_labels, image_samples
from bitwright.data.media import passed_over, readable
from bitwright.data.roles import is_derived, token_input
from bitwright.data.samples import SampleSet
from bitwright.data.text.documents import Corpus, open_corpus
from bitwright.data.text.samples import text_samples
from bitwright.records import DataOptions, Signature
from bitwright.support.errors import InputError
from bitwright.support.events import assume
from bitwright.support.scratch import Scratch
from bitwright.tables.formats import SUFFIXES as TABLES

MAX_FILES, MAX_DEPTH, MAX_ITERABLE_BYTES = 2_000_000, 16, 1 << 30  # by hand: they bound time and disk
_TEXTS = (".txt", ".text", ".md")
_NUMPY_MAGIC = (b"PK", b"\x93NUMPY", b"\x80")
_UNNAMED = "The data"


def data_name(source: Any) -> str:
    """What messages call the data."""
    return str(Path(source)) if isinstance(source, str | os.PathLike) else _UNNAMED


def _natural(path: Path) -> tuple[list[str | int], str]:
    """Orders step9 before step10, which matters to a streaming model."""
    return [int(x) if at % 2 else x for at, x in enumerate(re.split(r"([0-9]+)", path.name))], path.name


def list_files(folder: Path) -> list[Path]:
    """Every file below a folder, in natural order, apart from hidden ones and archivers' leavings."""
    visited: set[Path] = set()  # links may lead in a circle

    def walk(here: Path, depth: int) -> Iterator[Path]:
        if depth > MAX_DEPTH:
            raise InputError(f"{folder} has folders more than {MAX_DEPTH} deep. Name one nearer the samples.")
        visited.add(here.resolve())
        for path in sorted(here.iterdir(), key=_natural):
            if path.name.startswith(".") or path.name == "__MACOSX":
                continue
            if path.is_file():
                yield path
            elif path.is_dir() and path.resolve() not in visited:
                yield from walk(path, depth + 1)

    try:
        files = list(islice(walk(folder, 0), MAX_FILES + 1))
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or folder}: {error.strerror}.") from error
    if len(files) > MAX_FILES:
        raise InputError(f"{folder} has over {MAX_FILES:,} files. Give a folder with a sample of them.")
    return files


def having(files: Sequence[Path], *suffixes: str) -> list[Path]:
    return [file for file in files if file.suffix.lower() in suffixes]


def sample_files(folder: Path) -> list[Path]:
    """The files below a folder that some model would read as data."""
    return having(list_files(folder), ".npz", ".npy", *IMAGE_SUFFIXES, *AUDIO_SUFFIXES, *TABLES, *_TEXTS)


def _takes_text(signature: Signature, data_options: DataOptions) -> bool:
    tokens = token_input(signature)
    asked = data_options.tokenizer is not None or bool(data_options.text_column)
    return tokens is not None and (asked or tokens.name == "input_ids")


def _clips(
    name: str, clips: Sequence[Path], files: Sequence[Path], signature: Signature, data_options: DataOptions
) -> SampleSet:
    notes = passed_over(files, clips, "sound")
    clips = readable(clips, missing_sound_library, notes)
    samples = audio_samples(name, clips, files, signature, data_options)
    samples.notes.extend(notes)
    return samples


def _image_folder(
    folder: Path, files: Sequence[Path], signature: Signature, data_options: DataOptions
) -> SampleSet:
    images = having(files, *IMAGE_SUFFIXES)
    notes = passed_over(files, images, "images")
    images = readable(images, missing_image_library, notes)
    labels = folder_labels(folder, images, signature, data_options)
    samples = image_samples(str(folder), images, labels, signature, data_options)
    samples.notes.extend(notes)
    return samples


def _image_list(items: list[Any], signature: Signature, data_options: DataOptions) -> SampleSet:
    if not all(isinstance(item, str | os.PathLike | Image.Image) for item in items):
        raise InputError("The data mixes images with other things. Give only images, or their paths.")
    notes: list[str] = []
    images = [item if isinstance(item, Image.Image) else Path(item) for item in items]
    images = readable(images, missing_image_library, notes)
    samples = image_samples(_UNNAMED, images, None, signature, data_options)
    samples.notes.extend(notes)
    return samples


def _folder(folder: Path, signature: Signature, data_options: DataOptions) -> SampleSet:
    name = str(folder)
    files = list_files(folder)
    archives = having(files, ".npz")
    images = having(files, *IMAGE_SUFFIXES)
    clips = having(files, *AUDIO_SUFFIXES)
    tables = having(files, *TABLES)
    sees_images = bool(images and image_input(signature))
    if clips and not archives and not sees_images and not _takes_text(signature, data_options):
        return _clips(name, clips, files, signature, data_options)
    if images and not archives and (sees_images or len(images) == len(files)):
        return _image_folder(folder, files, signature, data_options)
    if arrays := archives or having(files, ".npy"):
        return ArrayReader(signature, data_options).samples(name, lambda: from_files(arrays))
    texts = [
        x
        for x in tables or having(files, *_TEXTS) or having(files, ".json")
        if x.stem.upper() not in ("README", "LICENSE")
    ]
    if texts and _takes_text(signature, data_options):
        return text_samples(name, open_corpus(texts, data_options), signature, data_options)
    if tables:
        return table_samples(name, tables, signature, data_options)
    way_out = "Fill it with .npz files, images, sound or text."
    others = passed_over(files, (), "its inputs")
    raise InputError(" ".join([f"{folder} has no samples for this model.", *others, way_out]))


def _file(path: Path, signature: Signature, data_options: DataOptions) -> SampleSet:
    suffix, name = path.suffix.lower(), str(path)
    if suffix in (*IMAGE_SUFFIXES, *AUDIO_SUFFIXES):
        kind = "image" if suffix in IMAGE_SUFFIXES else "clip"
        raise InputError(f"{path} is one {kind}. Name a folder with a few hundred.")
    if suffix in (".pt", ".pth", ".pkl", ".pickle"):
        raise InputError(f"{path} is a pickle, which is never loaded. Save the arrays with numpy.savez.")
    with path.open("rb") as file:
        arrays = suffix not in (*TABLES, *_TEXTS) and file.read(6).startswith(_NUMPY_MAGIC)
    if arrays or suffix in (".npz", ".npy"):
        return ArrayReader(signature, data_options).samples(name, lambda: from_files([path]))
    if _takes_text(signature, data_options) or (suffix in _TEXTS and token_input(signature)):
        return text_samples(name, open_corpus([path], data_options), signature, data_options)
    if suffix in (*TABLES, ".txt", ".dat", ".data"):
        return table_samples(name, [path], signature, data_options)
    kinds = "a .npz, .npy, .txt, .csv, .tsv or .jsonl, or a folder"
    raise InputError(f"Cannot tell what {path} holds. Give {kinds}.")


def _path(path: Path, signature: Signature, data_options: DataOptions) -> SampleSet:
    try:
        if path.is_dir() or path.is_file():
            return (_folder if path.is_dir() else _file)(path, signature, data_options)
        if path.exists():
            raise InputError(f"{path} is a pipe or a device, and the data is read twice. Name a saved file.")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error
    raise InputError(f"There is no file or folder {path}. Check the path of the data.")


def _is_text(item: Any) -> bool:
    pair = isinstance(item, tuple | list) and len(item) == 2 and all(isinstance(side, str) for side in item)
    return pair or isinstance(item, str)


def _texts_or_images(items: list[Any], signature: Signature, data_options: DataOptions) -> SampleSet:
    paths = not token_input(signature) and all(isinstance(item, str | os.PathLike) for item in items)
    if paths and len(clips := having(list(map(Path, items)), *AUDIO_SUFFIXES)) == len(items):
        return _clips(_UNNAMED, clips, (), signature, data_options)
    takes_images = image_input(signature) and not token_input(signature)  # a cache can look like images
    if takes_images or isinstance(items[0], Image.Image):
        return _image_list(items, signature, data_options)
    if not all(map(_is_text, items)):
        raise InputError("The data mixes texts with other things. Give only strings, or pairs of strings.")
    texts = [item.strip() if isinstance(item, str) else (item[0], item[1]) for item in items]
    return text_samples(_UNNAMED, Corpus([[(text, None) for text in texts if text]]), signature, data_options)


def _is_file_or_text(item: Any) -> bool:
    return _is_text(item) or isinstance(item, os.PathLike | Image.Image)


def _items_with_room(first: Any, reader: ArrayReader, signature: Signature, most: int) -> int | None:
    """How many items like this one are read. None if they may be a stream's steps, whose state they lack."""
    if _is_file_or_text(first):
        return most
    needed = [spec.name for spec in signature.inputs if not is_derived(spec.name)]
    named = from_value(first, [spec.name for spec in (*signature.inputs, *signature.optional)], 0)
    if len(needed) > 1 and not named.arrays.keys() >= set(needed):
        return None
    by_count = most // max(reader.count(named), 1)
    by_bytes = MAX_ITERABLE_BYTES // max(size_in_bytes(named.arrays), 1)
    return max(min(by_count, by_bytes), 4)


def _items(source: Any, signature: Signature, data_options: DataOptions, most: int) -> Iterator[Any]:
    """In order. A large data set is often sorted by class, so one with an index is drawn from at random."""
    is_data_set = isinstance(source, Sized) and not isinstance(source, Iterable)
    if not is_data_set or not len(source) or data_options.state_pairs:
        in_order: Iterator[Any] = iter(source)
        return in_order
    room = _items_with_room(source[0], ArrayReader(signature, data_options), signature, most)
    places = np.arange(len(source))
    if room is not None and room < len(source):
        assume("samples", f"{room:,} of the data set's {len(source):,} items, at random")
        places = np.sort(np.random.default_rng(0).choice(places, room, replace=False))
    return (source[place] for place in places.tolist())


def open_samples(
    source: Any, signature: Signature, data_options: DataOptions, most: int, disk: Scratch
) -> SampleSet:
    """A one-shot iterable, which may be endless, is copied to `disk` up to `most` samples."""
    reader = ArrayReader(signature, data_options)
    names = [spec.name for spec in (*signature.inputs, *signature.optional)]
    if isinstance(source, str | os.PathLike):
        return _path(Path(source), signature, data_options)
    if is_whole(source, len(signature.inputs)):
        whole = from_value(source, names)
        return reader.samples(_UNNAMED, lambda: [whole])
    if not isinstance(source, Iterable) and not hasattr(source, "__getitem__"):
        raise InputError(f"The data is a {type(source).__name__}. Give a path, a dict of arrays, or batches.")
    items = _items(source, signature, data_options, most)
    stored = isinstance(source, list | tuple)
    head = list(islice(items, 1))
    items = chain(head, items)
    if head and _is_file_or_text(head[0]):
        samples = _texts_or_images(list(islice(items, None if stored else most)), signature, data_options)
    elif stored:
        return reader.samples(_UNNAMED, lambda: (from_value(x, names, at) for at, x in enumerate(source)))
    else:
        copies, count, size = disk.cache(), 0, 0
        for place, batch in enumerate(items):
            copies[place] = named = from_value(batch, names, place)
            count, size = count + max(reader.count(named), 1), size + size_in_bytes(named.arrays)
            if count >= most or (size > MAX_ITERABLE_BYTES and place >= 3):
                break
        samples = reader.samples(_UNNAMED, copies.values)
    if list(islice(items, 1)):
        first = f"Only the first {samples.sizes.sum():,} samples of the iterable were read."
        samples.notes.append(f"{first} If it is sorted, shuffle it.")
    return samples
