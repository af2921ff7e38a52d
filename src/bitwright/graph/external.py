"""Finds the files that hold a model's external data, and refuses any that is not the model's own."""

import os
from pathlib import Path

import onnx

from bitwright.graph import protos
from bitwright.support.errors import InputError


def locations(model: onnx.ModelProto, path: Path) -> list[str]:
    """The names of the data files, relative to the model's folder."""
    found: dict[str, None] = {}
    for tensor in filter(protos.is_external, protos.all_tensors(model)):
        location = protos.placement(tensor).get("location", "")
        if not isinstance(location, str) or not location or "\0" in location:
            raise InputError(f"{path} is corrupt: tensor {tensor.name!r} names no external data file.")
        found[location] = None
    return list(found)


def _hub_stores(folder: Path) -> list[Path]:
    """Where the links of CACHE/REPOSITORY/snapshots/COMMIT lead: the repository's blobs, or the cache's."""
    homes = [above.parent for above in folder.parents if above.name == "snapshots"]
    return [(at / "blobs").resolve() for home in homes if "--" in home.name for at in (home, home.parent)]


def data_files(model: onnx.ModelProto, path: Path) -> dict[str, Path]:
    """Where each data file is. A link may lead beside the model's own target, or into its hub cache."""
    folder, files = path.parent.resolve(), {}
    for location in locations(model, path):
        named = Path(os.path.normpath(folder / location))
        real = Path(os.path.realpath(named))
        own = real.parent == path.resolve().parent or any(
            map(real.is_relative_to, (folder, *_hub_stores(folder)))
        )
        if not named.is_relative_to(folder) or not own:
            raise InputError(
                f"{path} keeps external data in {location!r}, outside its own folder. "
                "Move the data beside the model."
            )
        if not os.path.isfile(real):  # noqa: PTH113 (unlike Path.is_file, it takes any name)
            raise InputError(f"The external data file {location!r} of {path} is missing. Put it beside it.")
        files[location] = real
    return files
