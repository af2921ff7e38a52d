"""The calibration file: a zip of .npy arrays, with a JSON header that says what they were measured on."""

import json
import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bitwright.calibration.activations import Calibrated, Moments, Origin, Sample, Statistics
from bitwright.records import Array
from bitwright.support.errors import InputError
from bitwright.support.files import PathLike, atomic_write
from bitwright.support.npz import StoredArray, add_array, open_arrays
from bitwright.support.scratch import Scratch

VERSION = 2
_HEADER = "header.json"
_MAX_HEADER_BYTES = 64 << 20
# The members that hold each field of a Sample and of Moments.
_FIELDS = {"tensors": ("low", "high", "sample", "count"), "sources": ("gram", "mean", "count")}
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


@dataclass(frozen=True, eq=False)
class Observed:
    """What one file tells of the samples that it saw."""

    name: str
    origins: Sequence[Origin]
    inputs: Mapping[str, Sample]
    """The rows that it kept of the model's inputs, where an origin has no keys to go by."""


def save(path: PathLike, calibrated: Calibrated, model: str) -> None:
    entries = {kind: getattr(calibrated.statistics, kind) for kind in _FIELDS}
    header = {"format": "bitwright-calibration", "version": VERSION, "model": model}
    header |= {"origins": list(map(asdict, calibrated.origins))} | {k: sorted(v) for k, v in entries.items()}
    with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo(_HEADER), json.dumps(header))
        for kind, cache in entries.items():
            for index, key in enumerate(sorted(cache)):
                for name, array in zip(_FIELDS[kind], vars(cache[key]).values(), strict=True):
                    add_array(archive, f"{kind}/{index}/{name}", array)


@contextmanager
def _reading(path: PathLike) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise InputError(f"There is no calibration file {path}. Check the path.") from error
    except _DAMAGE as error:
        raise InputError(
            f"{path} is not a calibration file, or is damaged ({error}). Run `bitwright calibrate` again."
        ) from error


def _origin(entry: Mapping[str, Any]) -> Origin:
    samples = tuple(map(int, np.array(entry["samples"], np.int64)))
    keys = None if entry.get("keys") is None else tuple(map(int, np.array(entry["keys"], np.uint64)))
    return Origin(str(entry["data"]), int(entry["seed"]), samples, keys)


def _header(path: PathLike, model: str | None) -> tuple[dict[str, Any], list[Origin]]:
    with _reading(path), zipfile.ZipFile(Path(path)) as archive, archive.open(_HEADER) as member:
        header = dict(json.loads(member.read(_MAX_HEADER_BYTES)))
        if header["format"] != "bitwright-calibration":
            raise ValueError("it has another format")
        known = (version := header["version"]) in (1, VERSION)
        found = [_origin(entry) for entry in header["origins"]] if known else []
    if not known:
        raise InputError(
            f"{path} is a calibration of version {version!r}, and this bitwright reads up to version "
            f"{VERSION}. Upgrade bitwright."
        )
    if model is not None and header.get("model") != model:
        raise InputError(f"{path} was measured on another model. Run `bitwright calibrate` on this one.")
    return header, found


def origins(paths: Sequence[PathLike], model: str | None = None) -> tuple[Origin, ...]:
    """What the files observed, once it is clear that they belong to this model."""
    return tuple(origin for path in paths for origin in _header(path, model)[1])


def _entry(kind: str, members: Sequence[StoredArray]) -> list[Array]:
    *arrays, count = found = [member.read() for member in members]
    if any(x.dtype not in (np.float32, np.int64) or not x.size or not np.isfinite(x).all() for x in found):
        raise ValueError("it holds unusable values")
    sides = {side for array in arrays[:-1] for side in array.shape}
    if sides != {arrays[-1].shape[1]} or count.shape or count < 1:
        raise ValueError(f"the arrays of its {kind} do not fit each other")
    return found


def observed(path: PathLike, model: str, inputs: Collection[str]) -> Observed:
    (header, found), kept = _header(path, model), {}
    if any(origin.keys is None for origin in found):
        with _reading(path), open_arrays(Path(path)) as arrays:
            for index, name in enumerate(header["tensors"]):
                if name in inputs:
                    members = [arrays[f"tensors/{index}/{field}"] for field in _FIELDS["tensors"]]
                    kept[name] = Sample(*_entry("tensors", members))
    return Observed(str(path), found, kept)


def load(paths: Sequence[PathLike], model: str | None, scratch: Scratch) -> Calibrated:
    """Merge the files, an entry at a time."""
    statistics = Statistics(scratch.cache(), scratch.cache())
    entries: dict[tuple[str, str], list[tuple[PathLike, list[StoredArray]]]] = {}
    with ExitStack() as stack:
        for path in paths:
            header = _header(path, model)[0]
            with _reading(path):
                arrays = stack.enter_context(open_arrays(Path(path)))
                for kind, names in _FIELDS.items():
                    for index, key in enumerate(header[kind]):
                        members = [arrays.pop(f"{kind}/{index}/{name}") for name in names]
                        entries.setdefault((kind, str(key)), []).append((path, members))
        while entries:
            (kind, key), places = entries.popitem()
            record: Any = Sample if kind == "tensors" else Moments
            parts = []
            for path, members in places:
                with _reading(path):
                    parts.append(record(*_entry(kind, members)))
            with _reading(path):
                getattr(statistics, kind)[key] = record.merge(parts) if parts[1:] else parts[0]
    return Calibrated(statistics, origins(paths))
