"""Tells what kind of data the user gave, and opens it with the right reader."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any

from PIL import Image

from bitwright.data import pictures
from bitwright.data.arrays import ArrayReader
from bitwright.data.documents import Documents, as_paragraphs, file_documents
from bitwright.data.images import folder_labels, image_pool
from bitwright.data.pieces import (
    file_pieces,
    is_array,
    is_whole,
    list_files,
    list_pieces,
    spool_pieces,
    to_piece,
)
from bitwright.data.pool import Pool
from bitwright.data.roles import token_input
from bitwright.data.spool import Spool
from bitwright.data.tabular import table_pieces
from bitwright.data.text import text_pool
from bitwright.errors import InputError
from bitwright.records.reading import Reading
from bitwright.records.signature import Signature
from bitwright.tables.table import SUFFIXES as TABLES

_TEXTS = (".txt", ".text", ".md")
_MAGIC = (b"PK", b"\x93NUMPY", b"\x80")
_NAME = "The data"


def _takes_text(signature: Signature, reading: Reading) -> bool:
    tokens = token_input(signature)
    asked = reading.tokenizer is not None or bool(reading.text_column)
    return tokens is not None and (asked or tokens.name == "input_ids")


def _texts(name: str, files: Sequence[Path], signature: Signature, reading: Reading) -> Pool:
    return text_pool(name, lambda running: file_documents(files, reading, running), signature, reading)


def _tables(name: str, files: Sequence[Path], signature: Signature, reading: Reading) -> Pool:
    parts = [table_pieces(file, signature, reading) for file in files]
    return ArrayReader(signature, reading).pool(name, lambda: chain.from_iterable(part() for part in parts))


def _folder(folder: Path, signature: Signature, reading: Reading) -> Pool:
    files, name = list_files(folder), str(folder)

    def having(*suffixes: str) -> list[Path]:
        return [file for file in files if file.suffix.lower() in suffixes]

    archives, images = having(".npz"), having(*pictures.SUFFIXES)
    if images and not archives and (pictures.picture_input(signature) or len(images) == len(files)):
        return image_pool(name, images, folder_labels(folder, images, signature, reading), signature, reading)
    if arrays := archives or having(".npy"):
        return ArrayReader(signature, reading).pool(name, file_pieces(arrays, len(arrays) > 1))
    texts = [
        file for file in having(*TABLES) or having(*_TEXTS) if file.stem.upper() not in ("README", "LICENSE")
    ]
    if texts and _takes_text(signature, reading):
        return _texts(name, texts, signature, reading)
    if tables := having(*TABLES):
        return _tables(name, tables, signature, reading)
    raise InputError(f"{folder} has no samples for this model. Fill it with .npz files, images or text.")


def _file(path: Path, signature: Signature, reading: Reading) -> Pool:
    suffix, name = path.suffix.lower(), str(path)
    if suffix in pictures.SUFFIXES:
        raise InputError(f"{path} is one image. Name a folder with a few hundred.")
    with path.open("rb") as file:
        arrays = suffix not in (*TABLES, *_TEXTS) and file.read(6).startswith(_MAGIC)
    if suffix in (".pt", ".pth", ".pkl", ".pickle"):
        raise InputError(f"{path} is a pickle, which is never loaded. Save the arrays with numpy.savez.")
    if arrays or suffix in (".npz", ".npy"):
        return ArrayReader(signature, reading).pool(name, file_pieces([path], False))
    if _takes_text(signature, reading) or (suffix in _TEXTS and token_input(signature)):
        return _texts(name, [path], signature, reading)
    if suffix in (*TABLES, ".txt", ".dat", ".data"):
        return _tables(name, [path], signature, reading)
    raise InputError(
        f"Cannot tell what {path} holds. Give a .npz, .npy, .txt, .csv, .tsv or .jsonl, or a folder."
    )


def _path(path: Path, signature: Signature, reading: Reading) -> Pool:
    try:
        if path.is_dir():
            return _folder(path, signature, reading)
        if path.is_file():
            return _file(path, signature, reading)
        if path.exists():
            raise InputError(f"{path} is a pipe or a device, and the data is read twice. Name a saved file.")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error
    raise InputError(f"There is no file or folder {path}. Check the path of the data.")


def _is_text(item: Any) -> bool:
    pair = isinstance(item, tuple | list) and len(item) == 2 and all(isinstance(side, str) for side in item)
    return pair or isinstance(item, str)


def _listed(items: list[Any], signature: Signature, reading: Reading) -> Pool:
    """Texts, pairs of texts, images, or paths of images."""
    if pictures.picture_input(signature) or isinstance(items[0], Image.Image):
        if not all(isinstance(item, str | os.PathLike | Image.Image) for item in items):
            raise InputError("The data mixes images with other things. Give only images, or their paths.")
        images = [item if isinstance(item, Image.Image) else Path(item) for item in items]
        return image_pool(_NAME, images, None, signature, reading)
    if not all(map(_is_text, items)):
        raise InputError("The data mixes texts with other things. Give only strings, or pairs of strings.")
    rows = [(item.strip() if isinstance(item, str) else (item[0], item[1]), None) for item in items]

    def documents(running: bool) -> Documents:
        filled = [row for row in rows if row[0]]
        return lambda: as_paragraphs(filled) if running else filled

    return text_pool(_NAME, documents, signature, reading)


@contextmanager
def open_pool(source: Any, signature: Signature, reading: Reading, enough: int) -> Iterator[Pool]:
    """A one-shot iterable is read up to `enough` samples."""
    reader, names = ArrayReader(signature, reading), [spec.name for spec in signature.inputs]
    if isinstance(source, str | os.PathLike):
        yield _path(Path(source), signature, reading)
        return
    if isinstance(source, Mapping) or is_array(source) or is_whole(source, len(names)):
        piece = to_piece(source, names, "the data", False)
        yield reader.pool(_NAME, lambda: [piece])
        return
    if not isinstance(source, Iterable) and not hasattr(source, "__getitem__"):
        raise InputError(f"The data is a {type(source).__name__}. Give a path, a dict of arrays, or batches.")
    items, stored = iter(source), isinstance(source, list | tuple)
    head = list(islice(items, 1))
    cut_short = False
    with closing(Spool()) as spool:
        if head and (_is_text(head[0]) or isinstance(head[0], os.PathLike | Image.Image)):
            listed = list(islice(chain(head, items), None if stored else enough))
            pool, cut_short = _listed(listed, signature, reading), any(True for _ in islice(items, 1))
        elif stored:
            pool = reader.pool(_NAME, list_pieces(source, names))
        else:
            pieces, cut_short = spool_pieces(chain(head, items), names, spool, reader.count, enough)
            pool = reader.pool(_NAME, pieces)
        if cut_short:
            pool.notes.append(
                f"Only the first {pool.sizes.sum():,} samples of the iterable were read. "
                "If it is sorted, shuffle it."
            )
        yield pool
