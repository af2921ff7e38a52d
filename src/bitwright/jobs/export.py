"""Writes the float ONNX model that `quantize` starts from."""

import shutil
import warnings
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from bitwright.bundles.hub_folder import check_folder, write_float_folder
from bitwright.bundles.replacing import check_place
from bitwright.data.split import open_data
from bitwright.graph.analysis.endings import with_map_types
from bitwright.graph.external import locations
from bitwright.graph.load import load, parse
from bitwright.graph.save import data_file, embed_weights, save
from bitwright.jobs.inputs import open_model, workspace
from bitwright.jobs.options import request_of
from bitwright.jobs.protected import each_file
from bitwright.jobs.result import wants_folder
from bitwright.records import DataOptions, Signature
from bitwright.sources.resolve import Source, resolve_model
from bitwright.support.errors import BitwrightWarning
from bitwright.support.events import Progress
from bitwright.support.files import PathLike, atomic_paths, check_apart, check_writable
from bitwright.support.scratch import open_scratch


def export(
    model: Any,
    out: PathLike | None = None,
    *,
    data: Any = None,
    progress: Progress | None = None,
    **options: Any,
) -> list[Path]:
    """Write the float ONNX model that `quantize` measures its result against.

    Args:
        model: A model folder, a hub id, a file on the hub or a torch module.
        out: An .onnx file; or, for a folder or a hub id, a drop-in folder. By default NAME-onnx, or
            NAME.onnx where the result is a file.
        data: Samples to check the export on. A module that is not from transformers needs them for
            its inputs' shapes.
        progress: Called with a stage's name, the steps done and the steps in all.
        **options: Those that say how to read the data, as for `quantize`.

    Returns:
        The graphs that were written: one, or an encoder and its decoders.

    Raises:
        InputError: The model cannot be exported, or the export computes something else.
        OutputError: The result cannot be written.
    """
    DataOptions.of(**options)  # a search's options have no place here
    request = request_of(options)
    if out is not None:
        check_place(out)
    with workspace(progress) as scratch, resolve_model(model, data, request.data_options) as source:
        target = Path(out) if out is not None else _usual_name(source)
        opened = open_model(model, source, data, request, scratch)
        _check_target(source, target, opened.files, opened.model.nbytes)
        if data is not None:
            _check_on_data(source, opened.model.driver.data_signature, request.settings.seed)
        if wants_folder(source, target):
            return write_float_folder(source, target, _copy_graph)
        _copy_graph(source.graphs[0], target)
        return [target]


def _check_on_data(source: Source, signature: Signature, seed: int) -> None:
    if source.export_check is None:
        return
    with ExitStack() as stack:
        # The reader warns of how well the data can show a drop, and none is measured here.
        with warnings.catch_warnings(action="ignore", category=BitwrightWarning):
            split = stack.enter_context(open_data(source.data, signature, source.data_options, seed))
        source.export_check.on_samples(split.calibration)


def _usual_name(source: Source) -> Path:
    return Path(
        f"{source.name}-onnx" if source.folder or source.has_several_graphs else f"{source.name}.onnx"
    )


def _check_target(source: Source, target: Path, inputs: tuple[PathLike, ...], needs_bytes: int) -> None:
    if wants_folder(source, target):
        check_folder(source, target)
        check_apart([path for path in target.rglob("*") if path.is_file()], each_file(inputs))
    else:
        check_writable(target, needs_bytes=needs_bytes)
        check_apart([target, data_file(target)], each_file(inputs))


def _copy_graph(graph: Path, copy: Path) -> None:
    """External data is gathered into the one file, or into a data file that is named after the copy."""
    if not locations(parse(graph), graph):
        with atomic_paths(copy) as (temporary,):
            shutil.copyfile(graph, temporary)
        return
    with open_scratch() as scratch:
        loaded = load(graph, scratch)
        whole = embed_weights(loaded.proto, scratch)
        save(with_map_types(whole, loaded.map_types), copy, {})
