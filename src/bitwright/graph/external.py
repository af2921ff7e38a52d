"""Finds the files that hold a model's external data, and refuses any that is not the model's own."""

import os
from pathlib import Path

import onnx

from bitwright.graph import serialized
from bitwright.support.errors import InputError


def locations(model: onnx.ModelProto, path: Path) -> list[str]:
    """List the names of a model's data files, relative to the folder of its file `path`.

    Raises:
        InputError: If an external tensor names no file.
    """
    names = []
    for tensor in serialized.external_tensors(model):
        location = serialized.placement(tensor).get("location", "")
        if not isinstance(location, str) or not location or "\0" in location:
            raise InputError(f"{path} is corrupt: tensor {tensor.name!r} names no external data file.")
        names.append(location)
    return list(dict.fromkeys(names))


def data_files(model: onnx.ModelProto, path: Path) -> dict[str, Path]:
    """Find where each data file of the model at `path` really is.

    A file must be named within the model's folder. If it is a link, it may lead beside the target of the
    model's own link, or into the model's hub cache.

    Returns:
        The files, by the names that the model gives them.

    Raises:
        InputError: If one is elsewhere, or is missing.
    """
    folder = path.parent.resolve()
    files = {}
    for location in locations(model, path):
        named = Path(os.path.normpath(folder / location))
        real = Path(os.path.realpath(named))
        is_beside_target = real.parent == path.resolve().parent
        is_in_own_folder = any(real.is_relative_to(home) for home in (folder, *_hub_stores(folder)))
        if not named.is_relative_to(folder) or not (is_beside_target or is_in_own_folder):
            raise InputError(
                f"{path} keeps external data in {location!r}, outside its own folder. "
                "Move the data beside the model."
            )
        if not os.path.isfile(real):  # noqa: PTH113 (unlike Path.is_file, it takes any name)
            raise InputError(f"The external data file {location!r} of {path} is missing. Put it beside it.")
        files[location] = real
    return files


def _hub_stores(folder: Path) -> list[Path]:
    """Where the links of CACHE/REPOSITORY/snapshots/COMMIT lead: the repository's blobs, or the cache's."""
    stores = []
    for above in folder.parents:
        repository = above.parent
        if above.name == "snapshots" and "--" in repository.name:
            stores.append((repository / "blobs").resolve())
            stores.append((repository.parent / "blobs").resolve())
    return stores
