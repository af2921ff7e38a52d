"""Chooses which of a repository's files to download.

They come in rounds, the small ones first: the configs name the weights and can show that the user's input is
wrong, and a graph names its data files. Each round is a `hub.Choose`.
"""

import difflib
import posixpath
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from bitwright.data.roles import quoted
from bitwright.data.voice import config as voice
from bitwright.data.voice import styles
from bitwright.graph.external import locations
from bitwright.graph.load import parse
from bitwright.sources.chat_use import gets_fused_graph
from bitwright.sources.configs import fill_options
from bitwright.sources.early_checks import check_texts
from bitwright.sources.export.exporter import require_torch
from bitwright.sources.folder import SHARD_INDEX, companions, weight_files
from bitwright.sources.graph_files import ModelFiles, find_model, is_onnx
from bitwright.sources.pretrained import refuse_own_code
from bitwright.sources.sentence.head import refuse_unknown_module
from bitwright.sources.sentence.modules import module_files
from bitwright.sources.source import Source
from bitwright.support.errors import InputError
from bitwright.support.hub import Choose


def rounds_for_model(name: str, source: Source) -> list[Choose]:
    """Plan the download of a repository's model: its float graphs, or else its checkpoint.

    Args:
        name: The hub id.
        source: Has the user's data, which is checked before any weights are fetched, and options.
    """

    def model_among(files: Sequence[str], folder: Path | None) -> ModelFiles | None:
        if folder and gets_fused_graph(fill_options(source.data_options, folder), files, source.chat):
            return None
        return find_model(name, files)

    def configs(files: Sequence[str], folder: Path | None) -> list[str]:
        if find_model(name, files) is None:
            require_torch(name)
        return companions(files)

    def sentence_modules(files: Sequence[str], folder: Path | None) -> list[str]:
        if folder is None:
            return []
        return [file for file in module_files(folder) if file in files]

    def graphs_or_index(files: Sequence[str], folder: Path | None) -> list[str]:
        model = model_among(files, folder)
        if folder:
            refuse_unknown_module(name, folder)
            if model is None:
                refuse_own_code(folder, name)
            check_texts(source.data, fill_options(source.data_options, folder), source.chat, files)
        if model:
            return [*model.graphs, *model.others, *_voice_files(model.graphs, files)]
        return [SHARD_INDEX] if SHARD_INDEX in files else []

    def weights(files: Sequence[str], folder: Path | None) -> list[str]:
        assert folder is not None
        model = model_among(files, folder)
        if model:
            return _external_data(model.graphs, files, folder)
        return weight_files(folder, files)

    return [configs, sentence_modules, graphs_or_index, weights]


def rounds_for_graph(name: str, graph: str) -> list[Choose]:
    """Plan the download of one graph, with its data and the configs that `config_folder` looks for.

    Args:
        name: The hub id.
        graph: The file's path in the repository.
    """
    home = PurePosixPath(graph).parent
    if home.name == "onnx":
        home = home.parent

    def graph_and_configs(files: Sequence[str], folder: Path | None) -> list[str]:
        if graph not in files:
            graphs = [file for file in files if is_onnx(file)]
            nearest = difflib.get_close_matches(graph, graphs, cutoff=0)
            raise InputError(f"{name} has no file {graph}. Its nearest ONNX files are: {quoted(nearest)}.")
        paths = [PurePosixPath(file) for file in files]
        at_home = [str(path.relative_to(home)) for path in paths if path.is_relative_to(home)]
        configs = [str(home / file) for file in companions(at_home)]
        return [graph, *configs, *_voice_files([graph], files)]

    def weights_and_modules(files: Sequence[str], folder: Path | None) -> list[str]:
        assert folder is not None
        possible = [str(home / file) for file in module_files(folder / home)]
        modules = [file for file in possible if file in files]
        return [*_external_data([graph], files, folder), *modules]

    return [graph_and_configs, weights_and_modules]


def _voice_files(graphs: Sequence[str], files: Sequence[str]) -> list[str]:
    """Piper's configs, and Kokoro's speakers."""
    configs = [graph + voice.SUFFIX for graph in graphs if graph + voice.SUFFIX in files]
    return [*configs, *filter(styles.IN_FOLDER.fullmatch, files)]


def _external_data(graphs: Sequence[str], files: Sequence[str], folder: Path) -> list[str]:
    """The files of the repository that hold these graphs' weights."""
    named = set()
    for graph in graphs:
        path = folder / graph
        for location in locations(parse(path), path):
            from_root = posixpath.join(posixpath.dirname(graph), location)
            named.add(posixpath.normpath(from_root))
    return sorted(named.intersection(files))
