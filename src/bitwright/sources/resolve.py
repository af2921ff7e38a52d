"""From whatever names a model to its ONNX files, and to what its own files say about its data.

Each `_from_...` step takes a `Source` that has no graphs yet, and gives it back with them.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import onnx
import onnx_ir

from bitwright.data.voice import config as voice
from bitwright.graph.external import data_files
from bitwright.graph.load import parse
from bitwright.records import DataOptions
from bitwright.sources import configs, hub_files, loaded_module
from bitwright.sources.chat.resolve import as_chat_model, with_fused_graph
from bitwright.sources.chat_use import ChatUse, gets_fused_graph
from bitwright.sources.early_checks import check_data_exists, check_texts
from bitwright.sources.export import encoder_decoder, encoder_decoder_files
from bitwright.sources.export.exporter import LARGE_BYTES, open_exporter, require_torch
from bitwright.sources.export.models import export_model
from bitwright.sources.export.torch_types import TorchObject
from bitwright.sources.folder import folder_files, weight_files
from bitwright.sources.graph_files import find_model
from bitwright.sources.pretrained import load_pretrained, refuse_own_code
from bitwright.sources.sentence import head
from bitwright.sources.sentence.modules import pooling_module
from bitwright.sources.source import Source
from bitwright.support.errors import InputError
from bitwright.support.hub import download, hub_file, is_hub_id
from bitwright.support.scratch import open_scratch


@contextmanager
def resolve_model(
    model: object, data: object, data_options: DataOptions, chat: ChatUse | None = None
) -> Iterator[Source]:
    """Find a float model, and download or export it if need be.

    Args:
        model: An ONNX file (here or on the hub), a ModelProto, a folder, a hub id or a torch module.
        data: The user's, or None. It is checked early, and may show the inputs of a torch module.
        data_options: The user's.
        chat: What the job allows a chat model. With None, that is run as any language model is.

    Yields:
        The model. Any files that were made for it are deleted when the block ends.

    Raises:
        InputError: If the model cannot be found or exported, or the data is plainly wrong.
    """
    check_data_exists(data)
    if data_options.voice_config is not None:
        voice.check_config(data_options.voice_config, "voice_config")
    source = Source(graphs=(), data_options=data_options, folder=None, name="model", data=data, chat=chat)
    with open_scratch() as scratch:
        if isinstance(model, onnx.ModelProto):
            source = _from_proto(source, model, scratch.folder)
        elif isinstance(model, str | os.PathLike):
            source = _from_name(source, os.fspath(model), scratch.folder)
        elif loaded_module.is_torch_module(model):
            source = _from_module(source, model, scratch.folder)
        else:
            raise InputError(
                f"The model is a {type(model).__name__}. Give an ONNX file or ModelProto, a model folder, "
                "a hub id or a torch.nn.Module."
            )
        yield as_chat_model(source)


def _from_proto(source: Source, model: onnx.ModelProto, scratch_folder: Path) -> Source:
    weights = model.graph.initializer
    if any(tensor.data_location == tensor.EXTERNAL for tensor in weights):
        raise InputError("The model's weights are in external files that were not loaded. Pass its path.")
    path = scratch_folder / "model.onnx"
    if sum(tensor.ByteSize() for tensor in weights) < LARGE_BYTES:
        path.write_bytes(model.SerializeToString())
    else:  # onnx.save would strip the weights out of the caller's model
        onnx_ir.save(onnx_ir.from_proto(model), path, external_data=f"{path.name}_data")
    return replace(source, graphs=(path,))


def _from_name(source: Source, name: str, scratch_folder: Path) -> Source:
    path = Path(name)
    if os.path.isfile(path):  # noqa: PTH113 - Path.is_file raises on a name that is too long
        return _from_file(replace(source, file=path), path, scratch_folder)
    if os.path.isdir(path):  # noqa: PTH112
        return _from_folder(replace(source, name=path.resolve().name), path, name, scratch_folder)
    if is_hub_id(name):
        folder = download(name, *hub_files.rounds_for_model(name, source))
        repository = name.partition("@")[0]
        return _from_folder(replace(source, name=repository.split("/")[1]), folder, name, scratch_folder)
    on_hub = hub_file(name)
    if on_hub:
        hub_id, graph = on_hub
        folder = download(hub_id, *hub_files.rounds_for_graph(hub_id, graph))
        return _from_file(source, folder / graph, scratch_folder)
    raise InputError(f"There is no file or folder {name}. Name an ONNX file, a folder or a hub id.")


def _from_file(source: Source, graph: Path, scratch_folder: Path) -> Source:
    source = _with_voice_config(replace(source, graphs=(graph,), name=graph.stem))
    if source.data_options.voice_config is not None:
        return source
    folder = configs.config_folder(graph.absolute())
    if folder is None:
        return source
    source = replace(source, data_options=configs.fill_options(source.data_options, folder))
    unknown = head.unknown_module(folder)
    if not unknown:
        return _with_sentence_head(source, folder, scratch_folder)
    if not head.has_final_output(parse(graph)):
        raise InputError(
            f"{graph} runs through sentence-transformers' {unknown}, which bitwright cannot reproduce. "
            "Export the whole model to ONNX, with the output `sentence_embedding`. To measure this "
            "graph alone, copy it to a folder without a modules.json."
        )
    return source


def _from_folder(source: Source, folder: Path, given_name: str, scratch_folder: Path) -> Source:
    """Messages call the model by `given_name`, as the user did."""
    head.refuse_unknown_module(given_name, folder)
    files = folder_files(folder)
    source = replace(source, folder=folder, data_options=configs.fill_options(source.data_options, folder))
    if gets_fused_graph(source.data_options, files, source.chat):
        source = with_fused_graph(source, folder, given_name, scratch_folder)
        if source.graphs:
            return source
    model = find_model(given_name, files)
    if model is None:
        return _from_checkpoint(source, folder, given_name, scratch_folder)
    graphs = tuple(folder / graph for graph in model.graphs)
    source = replace(source, graphs=graphs, driver=model.driver, driver_files=model.others)
    if not source.has_several_graphs:
        encoder_decoder_files.refuse_lone_part(given_name, graphs[0], source.data_options.model_config)
        source = _with_voice_config(source)
    return _as_its_folder_runs_it(source, scratch_folder)


def _with_voice_config(source: Source) -> Source:
    """A Piper voice is one file with its config, whatever else its folder holds."""
    (graph,) = source.graphs
    config = voice.config_beside(graph)
    if config is None:
        return source
    return replace(
        source,
        data_options=source.data_options.filled(voice_config=config),
        folder=None,
        originals=(Path(f"{graph}{voice.SUFFIX}"),),
    )


def _from_checkpoint(source: Source, folder: Path, given_name: str, scratch_folder: Path) -> Source:
    data_options = source.data_options
    refuse_own_code(folder, given_name)
    files = folder_files(folder)
    check_texts(source.data, data_options, source.chat, files)
    require_torch(given_name)
    weight_files(folder, files)  # refuses an index that names anything but its own shards
    is_pooled = bool(data_options.pooling or pooling_module(folder))
    model, missing_weights = load_pretrained(folder, given_name, is_pooled)
    source = replace(source, data_options=encoder_decoder.with_default_counts(data_options, model))
    return _from_export(source, model, scratch_folder, missing_weights)


def _from_module(source: Source, model: TorchObject, scratch_folder: Path) -> Source:
    source = replace(source, name=type(model).__name__)
    if loaded_module.is_sentence_transformer(model):
        saved = scratch_folder / "saved"
        loaded_module.save_sentence_transformer(model, saved)
        source = _from_folder(source, saved, source.name, scratch_folder)
        return replace(source, folder=None)  # it is gone by the time that a result is saved
    config = loaded_module.config_of(model)
    data_options = configs.fill_options(source.data_options, loaded_module.folder_of(model), config)
    check_texts(source.data, data_options, source.chat)
    source = replace(source, data_options=encoder_decoder.with_loaded_generation_config(data_options, model))
    return _from_export(source, model, scratch_folder)


def _from_export(
    source: Source, model: TorchObject, scratch_folder: Path, missing_weights: Sequence[str] = ()
) -> Source:
    with open_exporter(model, source.data_options, missing_weights) as exporter:
        export = export_model(exporter, source.data, source.data_options, scratch_folder)
        source = replace(
            source, graphs=export.graphs, driver=export.driver, data=export.data, export_check=exporter.check
        )
        return _as_its_folder_runs_it(source, scratch_folder)


def _as_its_folder_runs_it(source: Source, scratch_folder: Path) -> Source:
    """Add what the folder says should happen between the graphs, or after the only one."""
    if source.folder is None:
        return source
    if source.has_several_graphs:
        data_options = configs.with_generation_config(source.data_options, source.folder)
        return replace(source, data_options=data_options)
    return _with_sentence_head(source, source.folder, scratch_folder)


def _with_sentence_head(source: Source, folder: Path, scratch_folder: Path) -> Source:
    (graph,) = source.graphs
    extended = head.with_head(graph, folder, source.data_options, scratch_folder)
    if extended == graph:
        return source
    originals: tuple[Path, ...] = ()
    if source.export_check is None:  # an exported graph is not the user's
        originals = (graph, *data_files(parse(graph), graph).values())
    return replace(source, graphs=(extended,), originals=originals)
