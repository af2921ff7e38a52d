"""Files, folders and Python values as a series of named arrays that can be read twice."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bitwright.data.layout import Rows
from bitwright.data.spool import Slot, Spool
from bitwright.errors import InputError
from bitwright.npz import UNNAMED, open_arrays
from bitwright.records.batch import Array

MAX_FILES = 2_000_000
MAX_DEPTH = 16
MAX_SPOOLED_BYTES = 1 << 30


@dataclass(frozen=True, eq=False)
class Piece:
    where: str
    arrays: Mapping[str, Rows]
    ready: bool
    """One of many batches, rather than all the data."""


Pieces = Callable[[], Iterable[Piece]]


def _natural(path: Path) -> list[str | int]:
    """Orders step9 before step10, which matters to a streaming model."""
    return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"([0-9]+)", path.name))]


def list_files(folder: Path) -> list[Path]:
    """Every file below a folder, in natural order, apart from hidden ones and archivers' leavings."""
    files: list[Path] = []
    seen: set[Path] = set()

    def walk(here: Path, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise InputError(f"{folder} has folders more than {MAX_DEPTH} deep. Name one nearer the samples.")
        seen.add(here.resolve())
        for path in sorted(here.iterdir(), key=lambda path: (_natural(path), path.name)):
            if path.name.startswith(".") or path.name == "__MACOSX":
                continue
            if path.is_file():
                files.append(path)
            elif path.is_dir() and path.resolve() not in seen:
                walk(path, depth + 1)
            if len(files) > MAX_FILES:
                raise InputError(
                    f"{folder} has over {MAX_FILES:,} files. Give a folder with a sample of them."
                )

    try:
        walk(folder, 0)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or folder}: {error.strerror}.") from error
    return files


def file_pieces(paths: Sequence[Path], ready: bool) -> Pieces:
    def read() -> Iterator[Piece]:
        for path in paths:
            with open_arrays(path) as arrays:
                yield Piece(str(path), arrays, ready)

    return read


def is_array(value: object) -> bool:
    return hasattr(value, "__array__") and hasattr(value, "shape")


def is_whole(value: object, inputs: int) -> bool:
    """Whether a tuple holds the inputs in order, and perhaps the labels, rather than batches."""
    if not isinstance(value, tuple) or not 0 < len(value) <= inputs + 1:
        return False
    return is_array(value[-1]) and (is_array(value[0]) or isinstance(value[0], Mapping))


def _array(value: Any, name: str, where: str) -> Array:
    if hasattr(value, "detach"):  # a torch tensor, perhaps on a GPU, or of a type that NumPy lacks
        value = value.detach().cpu()
        value = (value.float() if "bfloat" in str(value.dtype) else value).numpy()
    try:
        array = np.asarray(value)
    except (ValueError, TypeError) as error:
        raise InputError(
            f"{name!r} in {where} is not an array with one shape. "
            "Give samples of different lengths as separate batches."
        ) from error
    if array.dtype.hasobject:
        if not all(isinstance(item, str) for item in array.flat):
            raise InputError(f"{name!r} in {where} holds Python objects. Give plain numeric arrays.")
        return array.astype(str)
    return array


def to_piece(value: Any, names: Collection[str], where: str, ready: bool) -> Piece:
    """A dict, an array, or a tuple of the inputs in order and then the labels."""
    label: dict[str, Any] = {}
    if isinstance(value, tuple | list) and value and isinstance(value[0], Mapping) and len(value) <= 2:
        value, label = value[0], dict(zip(["label"], value[1:], strict=False))
    if isinstance(value, Mapping):
        named = {str(key): item for key, item in value.items()} | label
    elif isinstance(value, tuple | list) and value and is_array(value[0]):
        named = {f"arr_{place}": item for place, item in enumerate(value)}
    elif is_array(value) or isinstance(value, list):
        named = {UNNAMED: value}
    else:
        raise InputError(f"{where} is of type {type(value).__name__}. Give a dict of arrays, or an array.")
    used = {*names, "label", "labels", *(f"arr_{place}" for place in range(len(names) + 1))}
    # Other entries (file names, say) may be anything. Their keys are kept for error messages.
    arrays = {key: _array(item, key, where) if key in used else np.empty(0) for key, item in named.items()}
    return Piece(where, arrays, ready)


def list_pieces(batches: Sequence[Any], names: Collection[str]) -> Pieces:
    return lambda: (to_piece(batch, names, f"batch {place}", True) for place, batch in enumerate(batches))


def spool_pieces(
    batches: Iterable[Any], names: Collection[str], spool: Spool, count: Callable[[Piece], int], enough: int
) -> tuple[Pieces, bool]:
    """Read a one-shot, perhaps endless, iterable. Also says whether it was cut short."""
    kept: list[tuple[str, dict[str, Slot]]] = []
    samples, cut_short = 0, False
    for place, batch in enumerate(batches):
        if cut_short := samples >= enough or (spool.size > MAX_SPOOLED_BYTES and place >= 4):
            break
        piece = to_piece(batch, names, f"batch {place}", True)
        samples += max(count(piece), 1)
        kept.append((piece.where, spool.put_all({k: np.asarray(v) for k, v in piece.arrays.items()})))
    return lambda: (Piece(where, spool.get_all(slots), True) for where, slots in kept), cut_short
