"""The calibration file: a zip of .npy arrays, with a JSON header that says what they were measured on.

It has two sections: `tensors`, whose entries are `Sample`s, and `sources`, whose entries are `Moments`. The
header lists each section's keys, and the arrays of the entry at an index of that list are the members
`SECTION/INDEX/FIELD.npy`.
"""

import json
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from bitwright.calibration.activations import Calibrated, Moments, Origin, Sample, Statistics
from bitwright.records import Array
from bitwright.support.errors import InputError
from bitwright.support.files import PathLike, atomic_write
from bitwright.support.npz import StoredArray, add_array, open_arrays
from bitwright.support.scratch import Scratch

VERSION = 2
_READABLE_VERSIONS = (1, VERSION)
_FORMAT = "bitwright-calibration"
_HEADER = "header.json"
# Limits what a damaged file can make us read. Set by hand.
_MAX_HEADER_BYTES = 64 << 20

_TENSORS = "tensors"
_SOURCES = "sources"
# What the file calls the fields of a Sample and of Moments, in the order in which those classes have them.
_FIELDS = {_TENSORS: ("low", "high", "sample", "count"), _SOURCES: ("gram", "mean", "count")}
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    OSError,
    EOFError,
    RuntimeError,
    ValueError,
    LookupError,
    TypeError,
    OverflowError,
)

_Entry = TypeVar("_Entry", Sample, Moments)
_Json = Mapping[str, Any]
_StoredEntry = tuple[PathLike, list[StoredArray]]
"""A file, and the members of one entry in it."""


@dataclass(frozen=True, eq=False)
class Observed:
    """What one file tells of the samples that it saw.

    Attributes:
        name: The file's path.
        origins: Which samples of which data it saw.
        inputs: What it kept of the model's inputs, by name. Empty unless an origin has no keys to go by.
    """

    name: str
    origins: Sequence[Origin]
    inputs: Mapping[str, Sample]


def _member_names(section: str, index: int) -> list[str]:
    return [f"{section}/{index}/{field}" for field in _FIELDS[section]]


def save(path: PathLike, calibrated: Calibrated, model: str) -> None:
    """Write a calibration file, atomically.

    Args:
        path: The file.
        calibrated: Its statistics and origins are saved.
        model: The fingerprint of the model that was measured.

    Raises:
        OutputError: The file cannot be written.
    """
    statistics = calibrated.statistics
    header = {
        "format": _FORMAT,
        "version": VERSION,
        "model": model,
        "origins": [asdict(origin) for origin in calibrated.origins],
        _TENSORS: sorted(statistics.tensors),
        _SOURCES: sorted(statistics.sources),
    }
    with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo(_HEADER), json.dumps(header))
        _write_section(archive, _TENSORS, statistics.tensors)
        _write_section(archive, _SOURCES, statistics.sources)


def _write_section(archive: zipfile.ZipFile, section: str, entries: Mapping[str, Sample | Moments]) -> None:
    for index, key in enumerate(sorted(entries)):
        for name, array in zip(_member_names(section, index), vars(entries[key]).values(), strict=True):
            add_array(archive, name, array)


@contextmanager
def _reading(path: PathLike) -> Iterator[None]:
    """Turn whatever a missing or damaged file raises into an `InputError`."""
    try:
        yield
    except FileNotFoundError as error:
        raise InputError(f"There is no calibration file {path}. Check the path.") from error
    except _DAMAGE as error:
        raise InputError(
            f"{path} is not a calibration file, or is damaged ({error}). Run `bitwright calibrate` again."
        ) from error


def _parse_origin(entry: _Json) -> Origin:
    # Going through NumPy refuses numbers that are out of range.
    samples = tuple(map(int, np.array(entry["samples"], np.int64)))
    keys = None
    if entry.get("keys") is not None:
        keys = tuple(map(int, np.array(entry["keys"], np.uint64)))
    return Origin(str(entry["data"]), int(entry["seed"]), samples, keys)


def _read_header(path: PathLike, model: str | None) -> tuple[_Json, list[Origin]]:
    with _reading(path), zipfile.ZipFile(Path(path)) as archive, archive.open(_HEADER) as member:
        header = dict(json.loads(member.read(_MAX_HEADER_BYTES)))
        if header["format"] != _FORMAT:
            raise ValueError("it has another format")
        version = header["version"]
    if version not in _READABLE_VERSIONS:
        raise InputError(
            f"{path} is a calibration of version {version!r}, and this bitwright reads up to version "
            f"{VERSION}. Upgrade bitwright."
        )
    with _reading(path):
        file_origins = [_parse_origin(entry) for entry in header["origins"]]
    if model is not None and header.get("model") != model:
        raise InputError(f"{path} was measured on another model. Run `bitwright calibrate` on this one.")
    return header, file_origins


def origins(paths: Sequence[PathLike], model: str | None = None) -> tuple[Origin, ...]:
    """Read from their headers which samples some calibration files saw.

    Args:
        paths: The files.
        model: The fingerprint that they must have, if any.

    Raises:
        InputError: A file is missing, damaged, of a newer version or of another model.
    """
    all_origins: list[Origin] = []
    for path in paths:
        _, file_origins = _read_header(path, model)
        all_origins += file_origins
    return tuple(all_origins)


def _read_arrays(section: str, members: Sequence[StoredArray]) -> list[Array]:
    """Read the fields of one entry, and raise ValueError unless they are sound."""
    arrays = [member.read() for member in members]
    for array in arrays:
        if array.dtype not in (np.float32, np.int64) or not array.size or not np.isfinite(array).all():
            raise ValueError("it holds unusable values")
    # Both kinds of entry end in a matrix and a count. Every axis of the other arrays has the matrix's width.
    *others, matrix, count = arrays
    lengths: set[int] = set()
    for array in others:
        lengths.update(array.shape)
    if lengths != {matrix.shape[1]} or count.shape or count < 1:
        raise ValueError(f"the arrays of its {section} do not fit each other")
    return arrays


def observed(path: PathLike, model: str, inputs: Collection[str]) -> Observed:
    """Read what a calibration file tells of the samples that it saw.

    Args:
        path: The file.
        model: The fingerprint that it must have.
        inputs: The names of the model's inputs.

    Raises:
        InputError: The file is missing, damaged, of a newer version or of another model.
    """
    header, file_origins = _read_header(path, model)
    input_samples = {}
    if any(origin.keys is None for origin in file_origins):
        with _reading(path), open_arrays(Path(path)) as arrays:
            for index, tensor in enumerate(header[_TENSORS]):
                if tensor in inputs:
                    members = [arrays[name] for name in _member_names(_TENSORS, index)]
                    input_samples[tensor] = Sample(*_read_arrays(_TENSORS, members))
    return Observed(str(path), file_origins, input_samples)


def _merged(
    section: str,
    stored: Sequence[_StoredEntry],
    make: Callable[..., _Entry],
    merge: Callable[[Sequence[_Entry]], _Entry],
) -> _Entry:
    parts = []
    for path, members in stored:
        with _reading(path):
            parts.append(make(*_read_arrays(section, members)))
    if len(parts) == 1:
        return parts[0]
    with _reading(path):
        return merge(parts)


def load(paths: Sequence[PathLike], model: str | None, scratch: Scratch) -> Calibrated:
    """Read and merge calibration files, with one entry in memory at a time.

    Args:
        paths: The files.
        model: The fingerprint that they must have, if any.
        scratch: Holds the merged entries.

    Raises:
        InputError: A file is missing, damaged, of a newer version or of another model.
    """
    statistics = Statistics(scratch.cache(), scratch.cache())
    unread: dict[tuple[str, str], list[_StoredEntry]] = {}  # by section and key
    with ExitStack() as stack:
        for path in paths:
            header, _ = _read_header(path, model)
            with _reading(path):
                arrays = stack.enter_context(open_arrays(Path(path)))
                for section in _FIELDS:
                    for index, key in enumerate(header[section]):
                        members = [arrays.pop(name) for name in _member_names(section, index)]
                        unread.setdefault((section, str(key)), []).append((path, members))
        while unread:
            (section, key), stored = unread.popitem()
            if section == _TENSORS:
                statistics.tensors[key] = _merged(section, stored, Sample, Sample.merge)
            else:
                statistics.sources[key] = _merged(section, stored, Moments, Moments.merge)
    return Calibrated(statistics, origins(paths))
