"""From whatever names a model to an ONNX file, and what the model's own files say about its data."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import onnx_ir

from bitwright.errors import InputError
from bitwright.hub import download, is_hub_id
from bitwright.models import export
from bitwright.models.folder import companions, fill_reading, find_graph, folder_files, weights
from bitwright.records import Reading
from bitwright.scratch import open_scratch


@dataclass(frozen=True, eq=False)
class Source:
    onnx: Path  # valid while the context lasts
    reading: Reading
    folder: Path | None  # if the model was named by a folder or a hub id; the result is then a folder too
    name: str
    data: Any  # to read in place of the caller's, since an export may have drawn from a one-shot iterable


def _needed(name: str, files: Sequence[str]) -> list[str]:
    graph = find_graph(name, files)
    if graph is None:
        export.require_torch(name)  # before the weights are fetched
        return companions(files) + weights(files)
    stem = graph.removesuffix(".onnx")
    return companions(files) + [file for file in files if file.startswith(graph) or file == f"{stem}.data"]


def _home(graph: Path) -> Path | None:
    """The folder with the configs that belong to an ONNX file, if it lies where the hub would put it."""
    folder = graph.parent.parent if graph.parent.name == "onnx" else graph.parent
    marks = ("tokenizer.json", "tokenizer_config.json", "preprocessor_config.json")
    return folder if any((folder / mark).is_file() for mark in marks) else None


def _save(model: onnx.ModelProto, path: Path) -> None:
    if any(tensor.data_location == tensor.EXTERNAL for tensor in model.graph.initializer):
        raise InputError("The model's weights are in external files that were not loaded. Pass its path.")
    if sum(tensor.ByteSize() for tensor in model.graph.initializer) < export.LARGE_BYTES:
        path.write_bytes(model.SerializeToString())
    else:  # onnx.save would strip the weights out of the caller's model
        onnx_ir.save(onnx_ir.from_proto(model), path, external_data=f"{path.name}_data")


@contextmanager
def resolve_model(model: Any, data: Any, reading: Reading) -> Iterator[Source]:
    """`model` is an ONNX file or ModelProto, a model folder, a hub id, or a torch module."""
    with open_scratch() as scratch:
        made = scratch.folder / "model.onnx"
        if isinstance(model, onnx.ModelProto):
            _save(model, made)
            yield Source(made, reading, None, "model", data)
        elif isinstance(model, str | os.PathLike):
            yield _named(os.fspath(model), data, reading, made)
        elif any(kind.__module__ == "torch.nn.modules.module" for kind in type(model).__mro__):
            home = Path(getattr(model, "name_or_path", None) or made)
            reading = fill_reading(reading, home) if home.is_dir() else reading
            data = export.export_module(model, data, reading, made)
            yield Source(made, reading, None, type(model).__name__, data)
        else:
            raise InputError(
                f"The model is a {type(model).__name__}. Give an ONNX file or ModelProto, a model folder, "
                "a hub id or a torch.nn.Module."
            )


def _named(name: str, data: Any, reading: Reading, made: Path) -> Source:
    path = Path(name)
    if os.path.isfile(path):  # noqa: PTH113 - Path.is_file raises on a name that is too long
        home = _home(path.absolute())
        return Source(path, fill_reading(reading, home) if home else reading, None, path.stem, data)
    if os.path.isdir(path):  # noqa: PTH112
        short = path.resolve().name
    elif is_hub_id(name):
        path, short = download(name, lambda files: _needed(name, files)), name.partition("@")[0].split("/")[1]
    else:
        raise InputError(f"There is no file or folder {name}. Name an ONNX file, a folder or a hub id.")
    graph, reading = find_graph(name, folder_files(path)), fill_reading(reading, path)
    if graph is None:
        export.require_torch(name)
        data = export.export_module(export.load_pretrained(path, name), data, reading, made)
    return Source(path / graph if graph else made, reading, path, short, data)
