"""The calibration file: a zip of .npy arrays, with a JSON header that says what they were measured on."""

import json
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bitwright.calibration.activations import Channels, Moments, Statistics
from bitwright.errors import InputError
from bitwright.files import PathLike, atomic_write
from bitwright.records.batch import Array

VERSION = 1
_HEADER = "header.json"
_MAX_HEADER_BYTES = 64 << 20
_MAX_ARRAY_BYTES = 1 << 30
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
)


@dataclass(frozen=True)
class Origin:
    """Which samples of which data were observed, so that they are never used to judge the result."""

    data: str
    seed: int
    samples: tuple[int, ...]


def save(path: PathLike, statistics: Statistics, model: str, origins: Sequence[Origin]) -> None:
    shelves = {"tensors": statistics.tensors, "sources": statistics.sources}
    header = {"format": "bitwright-calibration", "version": VERSION, "model": model}
    header |= {"origins": [asdict(origin) for origin in origins]} | {k: list(v) for k, v in shelves.items()}
    with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo(_HEADER), json.dumps(header))
        for kind, shelf in shelves.items():
            for index, key in enumerate(shelf):
                for name, array in shelf.get(key).items():
                    with archive.open(zipfile.ZipInfo(f"{kind}/{index}/{name}.npy"), "w") as member:
                        np.save(member, array)


@contextmanager
def _reading(path: PathLike) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except FileNotFoundError as error:
        raise InputError(f"There is no calibration file {path}. Check the path.") from error
    except _DAMAGE as error:
        raise InputError(
            f"{path} is not a calibration file, or is damaged ({error}). Run `bitwright calibrate` again."
        ) from error


def _header(archive: zipfile.ZipFile, path: PathLike) -> dict[str, Any]:
    if archive.getinfo(_HEADER).file_size > _MAX_HEADER_BYTES:
        raise ValueError("its header is too large")
    header = dict(json.loads(archive.read(_HEADER)))
    if header["format"] != "bitwright-calibration":
        raise ValueError("it has another format")
    if header["version"] != VERSION:
        raise InputError(
            f"{path} is a calibration of version {header['version']!r}, and this bitwright reads version "
            f"{VERSION}. Upgrade bitwright."
        )
    return header


def origins(paths: Sequence[PathLike], model: str | None) -> list[Origin]:
    """What the files observed, once it is clear that they belong to this model."""
    found = []
    for path in paths:
        with _reading(path), zipfile.ZipFile(Path(path)) as archive:
            header = _header(archive, path)
            if model is not None and header["model"] != model:
                raise InputError(
                    f"{path} was measured on another model. Run `bitwright calibrate` on this one."
                )
            found += [
                Origin(str(o["data"]), int(o["seed"]), tuple(map(int, o["samples"])))
                for o in header["origins"]
            ]
    return found


def first_seed(paths: Sequence[PathLike]) -> dict[str, Any]:
    """The setting that splits data as the first file did, if there is one."""
    found = origins(paths, None)
    return {"seed": found[0].seed} if found else {}


def _array(archive: zipfile.ZipFile, name: str) -> Array:
    if archive.getinfo(name).file_size > _MAX_ARRAY_BYTES:
        raise ValueError(f"{name} is too large")
    raw = archive.read(name)  # checks the CRC, which reading through a stream may not reach
    with archive.open(name) as member:
        np.lib.format.read_magic(member)
        shape, _, dtype = np.lib.format.read_array_header_1_0(member)
        array = np.frombuffer(raw, dtype, offset=member.tell()).reshape(shape)
    if dtype not in (np.float32, np.int64) or not np.isfinite(array).all():
        raise ValueError(f"{name} holds unusable values")
    return array


def _check(kind: str, arrays: Mapping[str, Array]) -> None:
    width = arrays["sample" if kind == "tensors" else "mean"].shape[1]
    sides = {side for name in ("low", "high", "gram") if name in arrays for side in arrays[name].shape}
    if (
        sides != {width}
        or arrays["count"].shape
        or arrays["count"] < 1
        or not all(x.size for x in arrays.values())
    ):
        raise ValueError("its arrays do not fit each other")


def load(paths: Sequence[PathLike], into: Statistics) -> None:
    """Merge the files, an entry at a time."""
    with ExitStack() as stack:
        entries: dict[tuple[str, str], list[tuple[PathLike, zipfile.ZipFile, int]]] = {}
        for path in paths:
            with _reading(path):
                archive = stack.enter_context(zipfile.ZipFile(Path(path)))
                header = _header(archive, path)
                for kind in _FIELDS:
                    for index, key in enumerate(header[kind]):
                        entries.setdefault((kind, str(key)), []).append((path, archive, index))
        for (kind, key), places in entries.items():
            parts = []
            for path, archive, index in places:
                with _reading(path):
                    parts.append(
                        {name: _array(archive, f"{kind}/{index}/{name}.npy") for name in _FIELDS[kind]}
                    )
                    _check(kind, parts[-1])
            with _reading(places[-1][0]):
                if len(parts) == 1:
                    merged = parts[0]
                elif kind == "tensors":
                    merged = vars(Channels.merge([Channels(**part) for part in parts]))
                else:
                    merged = vars(Moments.merge([Moments(**part) for part in parts]))
            (into.tensors if kind == "tensors" else into.sources).put(key, merged)
