"""From whatever names a model to an ONNX file, and what the model's own files say about its data."""

import difflib
import os
import posixpath
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

import onnx
import onnx_ir

from bitwright.data.libraries import quietly
from bitwright.data.roles import quoted
from bitwright.graph.external import data_files, locations
from bitwright.graph.load import parse
from bitwright.model.drivers.base import Driver
from bitwright.model.drivers.encoder_decoder import EncoderDecoder
from bitwright.records import DataOptions
from bitwright.records.generation import DECODER, ENCODER
from bitwright.sources import head, sentence_modules
from bitwright.sources.early_checks import check_data_exists, check_texts
from bitwright.sources.export import module as export
from bitwright.sources.export.check import ExportCheck
from bitwright.sources.export.encoder_decoder import export_pair, writes
from bitwright.sources.folder import (
    INDEX,
    companions,
    fill_options,
    find_graph,
    find_graphs,
    find_several,
    folder_files,
    incomplete,
    weights,
    with_generation,
)
from bitwright.sources.pretrained import load_pretrained, refuse_own_code
from bitwright.support.errors import InputError
from bitwright.support.hub import download, hub_file, is_hub_id, read_config
from bitwright.support.scratch import open_scratch


@dataclass(frozen=True, eq=False)
class Source:
    graphs: tuple[Path, ...]  # valid while the context lasts
    data_options: DataOptions
    folder: Path | None  # if the model was named by a folder or a hub id; the result is then a folder too
    name: str
    data: Any  # to read in place of the caller's, since an export may have drawn from a one-shot iterable
    originals: tuple[Path, ...] = ()  # the user's graph and its data, where ours is an extended copy
    driver: type[Driver] = Driver  # which loads the graphs
    export_check: ExportCheck | None = None  # if it was exported: to be run on the data, once that is open
    file: Path | None = None  # if the model was named by the path of a file on this machine

    @property
    def has_several_graphs(self) -> bool:
        return len(self.driver.roles) > 1

    @property
    def usual_output(self) -> Path:
        """Where the result goes by default: never into the hub's cache or a scratch folder."""
        if self.file:
            return self.file.with_suffix(".quantized.onnx")
        return Path(
            f"{self.name}-quantized"
            if self.folder or self.has_several_graphs
            else f"{self.name}.quantized.onnx"
        )

    def alone(self, command: str) -> Path:
        if self.has_several_graphs:
            raise InputError(
                f"{self.name} has several graphs, and `{command}` takes one. Name its ONNX file."
            )
        return self.graphs[0]


def _data_names(graphs: Sequence[str], files: Sequence[str], folder: Path) -> list[str]:
    """The files of a repository that hold these graphs' external data."""
    named = set()
    for graph in graphs:
        for location in locations(parse(folder / graph), folder / graph):
            named.add(posixpath.normpath(posixpath.join(posixpath.dirname(graph), location)))
    return sorted(named.intersection(files))


def _fetch(name: str, data: Any, data_options: DataOptions) -> Path:
    """In rounds: the configs name the weights and can show bad input, and a graph names its data files."""

    def configs(files: Sequence[str], _: Path | None) -> list[str]:
        if not find_graphs(name, files):
            export.require_torch(name)
        return companions(files)

    def modules(files: Sequence[str], folder: Path | None) -> list[str]:
        return [file for file in sentence_modules.module_files(folder) if file in files] if folder else []

    def graphs_or_index(files: Sequence[str], folder: Path | None) -> list[str]:
        graphs = find_graphs(name, files)
        if folder:
            _refuse_unknown_module(name, folder)
            if not graphs:
                refuse_own_code(folder, name)
            check_texts(data, fill_options(data_options, folder))
        return graphs or [file for file in files if file == INDEX]

    def tensors(files: Sequence[str], folder: Path | None) -> list[str]:
        assert folder is not None
        graphs = find_graphs(name, files)
        return _data_names(graphs, files, folder) if graphs else weights(folder, files)

    return download(name, configs, modules, graphs_or_index, tensors)


def _fetch_file(name: str, graph: str) -> Path:
    """One graph of a repository, with its data and the configs that `_home` looks for."""
    home = PurePosixPath(graph).parent
    if home.name == "onnx":
        home = home.parent

    def graph_and_configs(files: Sequence[str], _: Path | None) -> list[str]:
        if graph not in files:
            graphs = [file for file in files if file.lower().endswith(".onnx")]
            nearest = difflib.get_close_matches(graph, graphs, cutoff=0)
            raise InputError(f"{name} has no file {graph}. Its nearest ONNX files are: {quoted(nearest)}.")
        paths = [PurePosixPath(file) for file in files]
        at_home = [str(path.relative_to(home)) for path in paths if path.is_relative_to(home)]
        return [graph, *(str(home / file) for file in companions(at_home))]

    def tensors_and_modules(files: Sequence[str], folder: Path | None) -> list[str]:
        assert folder is not None
        modules = [str(home / file) for file in sentence_modules.module_files(folder / home)]
        return [*_data_names([graph], files, folder), *(file for file in modules if file in files)]

    return download(name, graph_and_configs, tensors_and_modules) / graph


def _home(graph: Path) -> Path | None:
    """The folder with the configs that belong to an ONNX file, if it lies where the hub would put it."""
    folder = graph.parent.parent if graph.parent.name == "onnx" else graph.parent
    marks = ("tokenizer.json", "tokenizer_config.json", "preprocessor_config.json", "processor_config.json")
    if any((folder / mark).is_file() for mark in marks):
        return folder
    with suppress(InputError):  # a config.json may be anybody's
        return folder if {"model_type", "pretrained_cfg"} & set(read_config(folder / "config.json")) else None
    return None


def _save(model: onnx.ModelProto, path: Path) -> None:
    if any(tensor.data_location == tensor.EXTERNAL for tensor in model.graph.initializer):
        raise InputError("The model's weights are in external files that were not loaded. Pass its path.")
    if sum(tensor.ByteSize() for tensor in model.graph.initializer) < export.LARGE_BYTES:
        path.write_bytes(model.SerializeToString())
    else:  # onnx.save would strip the weights out of the caller's model
        onnx_ir.save(onnx_ir.from_proto(model), path, external_data=f"{path.name}_data")


@contextmanager
def resolve_model(model: Any, data: Any, data_options: DataOptions) -> Iterator[Source]:
    """`model` is an ONNX file (here or on the hub) or ModelProto, a folder, a hub id or a torch module."""
    check_data_exists(data)
    with open_scratch() as scratch:
        made = scratch.folder / "model.onnx"
        if isinstance(model, onnx.ModelProto):
            _save(model, made)
            yield Source((made,), data_options, None, "model", data)
        elif isinstance(model, str | os.PathLike):
            yield _named(os.fspath(model), data, data_options, made)
        elif any(kind.__module__ == "torch.nn.modules.module" for kind in type(model).__mro__):
            yield _loaded(model, data, data_options, made)
        else:
            raise InputError(
                f"The model is a {type(model).__name__}. Give an ONNX file or ModelProto, a model folder, "
                "a hub id or a torch.nn.Module."
            )


def _refuse_subclasses(model: Any) -> None:
    """A sentence-transformers model is saved and loaded again, which would give transformers' own classes."""
    for module in model.modules():
        kind = type(module)
        is_model = any(base.__name__ == "PreTrainedModel" for base in kind.__mro__)
        if is_model and not kind.__module__.startswith("transformers."):
            raise InputError(
                f"The {type(model).__name__} holds a {kind.__name__}, which is not one of transformers' "
                "classes. Pass that module itself with `pooling`, or export the whole model to ONNX."
            )


def _loaded(model: Any, data: Any, data_options: DataOptions, made: Path) -> Source:
    name = type(model).__name__
    if type(model).__module__.startswith("sentence_transformers.") and hasattr(model, "save_pretrained"):
        _refuse_subclasses(model)
        with quietly(f"Cannot save the {name}", "Give the folder that it came from."):
            model.save_pretrained(os.fspath(home := made.with_name("saved")), create_model_card=False)
        return replace(_in_folder(name, home, data, data_options, made), folder=None, name=name)
    config = model.config.to_dict() if hasattr(getattr(model, "config", None), "to_dict") else {}
    if config:  # a config keeps the class of the checkpoint that the model started from
        stock = (kind for kind in type(model).__mro__ if kind.__module__.startswith("transformers."))
        config["architectures"] = [next(stock, type(model)).__name__]
    elif isinstance(getattr(model, "pretrained_cfg", None), dict):
        config = {"pretrained_cfg": model.pretrained_cfg}
    home = Path(getattr(model, "name_or_path", None) or made)
    data_options = fill_options(data_options, home if home.is_dir() else None, config)
    check_texts(data, data_options)
    if writes(model):
        data_options = data_options.filled(generation_config=model.generation_config.to_diff_dict())
    return _exported(model, name, None, data, data_options, made)


def _exported(
    model: Any,
    name: str,
    folder: Path | None,
    data: Any,
    data_options: DataOptions,
    made: Path,
    lacking: Sequence[str] = (),
) -> Source:
    with export.checking(model, data_options) as check:
        if writes(model):
            source = _several(
                EncoderDecoder,
                export_pair(model, data_options, made.parent, lacking),
                data_options,
                folder,
                name,
                data,
            )
        else:
            data = export.export_module(model, data, data_options, made, lacking)
            graph = _as_run(made, folder, data_options, made) if folder else made
            source = Source((graph,), data_options, folder, name, data)
    return replace(source, export_check=check)


def _several(
    driver: type[Driver],
    graphs: Sequence[Path],
    data_options: DataOptions,
    folder: Path | None,
    name: str,
    data: Any,
) -> Source:
    data_options = with_generation(data_options, folder) if folder else data_options
    return Source(tuple(graphs), data_options, folder, name, data, driver=driver)


def _as_run(graph: Path, folder: Path, data_options: DataOptions, made: Path) -> Path:
    """The graph, with what sentence-transformers would do to its outputs."""
    modules = head.head_modules(folder, data_options)
    return head.with_head(graph, modules, folder, made.with_name("whole.onnx")) if modules else graph


def _file(path: Path, data: Any, data_options: DataOptions, made: Path) -> Source:
    graph = path
    if home := _home(path.absolute()):
        data_options = fill_options(data_options, home)
        unknown = head.unknown_module(home)
        if not unknown:
            graph = _as_run(path, home, data_options, made)
        elif not head.gives_result(parse(path)):
            raise InputError(
                f"{path} runs through sentence-transformers' {unknown}, which bitwright cannot reproduce. "
                "Export the whole model to ONNX, with the output `sentence_embedding`. To measure this "
                "graph alone, copy it to a folder without a modules.json."
            )
    return Source((graph,), data_options, None, path.stem, data, _originals(path, graph))


def _originals(graph: Path, used: Path) -> tuple[Path, ...]:
    return () if used == graph else (graph, *data_files(parse(graph), graph).values())


def _refuse_unknown_module(name: str, folder: Path) -> None:
    if unknown := head.unknown_module(folder):
        raise InputError(
            f"{name} runs through sentence-transformers' {unknown}, which bitwright cannot reproduce. "
            "Export the whole model to ONNX, with the output `sentence_embedding`, and name that file."
        )


def _in_folder(name: str, folder: Path, data: Any, data_options: DataOptions, made: Path) -> Source:
    _refuse_unknown_module(name, folder)
    files, data_options = folder_files(folder), fill_options(data_options, folder)
    driver, graphs = find_several(files)
    if graphs:
        return _several(driver, [folder / file for file in graphs], data_options, folder, name, data)
    if graph := find_graph(name, files):
        if Path(graph).stem in (ENCODER, DECODER) and (data_options.model_config or {}).get(
            "is_encoder_decoder"
        ):
            raise incomplete(name)
        whole = _as_run(folder / graph, folder, data_options, made)
        return Source((whole,), data_options, folder, name, data, _originals(folder / graph, whole))
    refuse_own_code(folder, name)
    check_texts(data, data_options)
    export.require_torch(name)
    weights(folder, files)  # refuses an index that names anything but the folder's own shards
    pooled = bool(data_options.pooling or sentence_modules.pooling_module(folder))
    model, lacking = load_pretrained(folder, name, pooled)
    if writes(model):  # transformers.js needs the counts that a config may leave to its class
        counts = {key: value for key, value in model.config.to_diff_dict().items() if type(value) is int}
        data_options = replace(data_options, model_config={**counts, **(data_options.model_config or {})})
    return _exported(model, name, folder, data, data_options, made, lacking)


def _named(name: str, data: Any, data_options: DataOptions, made: Path) -> Source:
    path = Path(name)
    if os.path.isfile(path):  # noqa: PTH113 - Path.is_file raises on a name that is too long
        return replace(_file(path, data, data_options, made), file=path)
    if os.path.isdir(path):  # noqa: PTH112
        short = path.resolve().name
    elif is_hub_id(name):
        path, short = _fetch(name, data, data_options), name.partition("@")[0].split("/")[1]
    elif on_hub := hub_file(name):
        return _file(_fetch_file(*on_hub), data, data_options, made)
    else:
        raise InputError(f"There is no file or folder {name}. Name an ONNX file, a folder or a hub id.")
    return replace(_in_folder(name, path, data, data_options, made), name=short)
