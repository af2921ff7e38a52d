"""Picks the float model's ONNX files out of a folder's, by their names alone."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from bitwright.data.roles import quoted
from bitwright.model.drivers.base import Driver
from bitwright.model.drivers.catalog import DRIVERS
from bitwright.sources.export import encoder_decoder_files
from bitwright.sources.folder import has_checkpoint
from bitwright.support.errors import InputError

_USUAL_GRAPHS = ("onnx/model.onnx", "model.onnx")
_QUANTIZED = re.compile(r"quant(?!ile)|(^|[/_.-])(q?u?int\d|q\d|bnb4|[iu]8\b)", re.IGNORECASE)
_HALVED_OR_OPTIMIZED = re.compile(r"(^|[/_.-])(b?fp?16|O\d\b)", re.IGNORECASE)
_PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")
_MOST_NAMED = 4  # files, in a message


@dataclass(frozen=True)
class ModelFiles:
    """The files that make a model, by their names within its folder."""

    driver: type[Driver]
    graphs: tuple[str, ...]
    others: tuple[str, ...] = ()
    """Whatever else `Driver.find` picked. They are fetched with the graphs, and copied into a result."""


def is_onnx(file: str) -> bool:
    return file.lower().endswith(".onnx")


def find_model(name: str, files: Sequence[str]) -> ModelFiles | None:
    """Find a model among a folder's files: under the usual name, or as a driver knows it, or as one graph.

    Args:
        name: What messages call the folder.
        files: All of the folder's.

    Returns:
        The model's files, or None if it must be exported from its checkpoint.

    Raises:
        InputError: If the folder holds no model, or several.
    """
    if set(files).isdisjoint(_USUAL_GRAPHS):
        for driver in DRIVERS:
            picked = driver.find(files)
            if picked:
                graphs = tuple(file for file in picked if is_onnx(file))
                others = tuple(file for file in picked if not is_onnx(file))
                return ModelFiles(driver, graphs, others)
    graph = find_graph(name, files)
    if graph is None:
        return None
    return ModelFiles(Driver, (graph,))


def find_graph(name: str, files: Sequence[str]) -> str | None:
    """Like `find_model`, for a model of one graph."""
    for usual in _USUAL_GRAPHS:
        if usual in files:
            return usual

    candidates = _float_graphs(files)
    if len(candidates) == 1:
        return candidates[0]
    decoder = encoder_decoder_files.decoder_without_encoder(candidates)
    if decoder:
        return decoder

    if candidates and not all(map(encoder_decoder_files.is_part, candidates)):
        listed = quoted(candidates, _MOST_NAMED)
        raise InputError(f"{name} has several ONNX files ({listed}). {_name_one(name, candidates)}")
    if has_checkpoint(files):
        return None
    if candidates:
        raise encoder_decoder_files.incomplete(name)
    raise _no_model(name, files)


def _float_graphs(files: Sequence[str]) -> list[str]:
    """The graphs that come nearest to the model as it was trained."""
    graphs = [file for file in files if is_onnx(file) and file.count("/") <= 1]
    floats = [file for file in graphs if not _QUANTIZED.search(file)]
    if not floats and not has_checkpoint(files):
        return graphs  # only its content can prove that a graph is quantized
    unaltered = [file for file in floats if not _HALVED_OR_OPTIMIZED.search(file)]
    return unaltered or floats


def _name_one(name: str, graphs: Sequence[str]) -> str:
    return f"Name one by its own path, as in {name.rstrip('/')}/{graphs[0]}"


def _no_model(name: str, files: Sequence[str]) -> InputError:
    deep_graphs = [file for file in files if is_onnx(file)]
    if deep_graphs:
        return InputError(
            f"{name} has ONNX files only in sub-folders, {len(deep_graphs):,} in all. "
            f"{_name_one(name, deep_graphs)}"
        )
    if any(file.endswith(_PICKLE_SUFFIXES) for file in files):
        return InputError(
            f"{name} has its weights only as a pickle, which is never loaded because it can run code. "
            "Convert them to safetensors, or load the model yourself and pass it to bitwright.quantize."
        )
    return InputError(f"{name} has neither an ONNX file nor safetensors weights with a config.json.")
