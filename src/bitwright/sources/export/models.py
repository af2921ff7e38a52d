"""Chooses the graphs that a PyTorch model is exported as, and the driver that runs them."""

from dataclasses import dataclass
from pathlib import Path

from bitwright.data.roles import is_cache, quoted
from bitwright.model.drivers.base import Driver
from bitwright.model.drivers.encoder_decoder import EncoderDecoder
from bitwright.records import DataOptions
from bitwright.sources.export import encoder_decoder_files
from bitwright.sources.export.any_module import module_spec
from bitwright.sources.export.encoder_decoder import encoder_decoder_specs, writes_text
from bitwright.sources.export.exporter import Exporter
from bitwright.sources.export.transformers_models import transformers_spec
from bitwright.support.events import assume


@dataclass(frozen=True, eq=False)
class Export:
    graphs: tuple[Path, ...]
    driver: type[Driver]
    data: object
    """The user's, which is whole again if an example was drawn from it."""


def export_model(exporter: Exporter, data: object, data_options: DataOptions, folder: Path) -> Export:
    """Write a model's graphs, and check each on inputs of several sizes.

    Args:
        exporter: Holds the model.
        data: The user's, or None. It is read only if nothing else shows the model's inputs.
        data_options: The user's, filled in from the model's configs.
        folder: Takes the files.

    Raises:
        InputError: If the model cannot be exported, or a graph computes something else.
    """
    if writes_text(exporter.model):
        return _export_encoder_decoder(exporter, data, data_options, folder)
    return _export_one_graph(exporter, data, data_options, folder)


def _export_one_graph(exporter: Exporter, data: object, data_options: DataOptions, folder: Path) -> Export:
    path = folder / "model.onnx"
    with exporter.evaluating():
        spec = transformers_spec(exporter.model, data_options)
        if spec is None:
            spec, data = module_spec(exporter.model, data, data_options)
        outputs = exporter.write_graph(spec, path)
    answers = [name for name in outputs if not is_cache(name)]
    assume("export", f"{exporter.model_name}, with the outputs {quoted(answers)}")
    return Export((path,), Driver, data)


def _export_encoder_decoder(
    exporter: Exporter, data: object, data_options: DataOptions, folder: Path
) -> Export:
    paths = tuple(folder / name for name in encoder_decoder_files.EXPORTED)
    with exporter.evaluating():
        specs = encoder_decoder_specs(exporter.model, data_options)
        for spec, path in zip(specs, paths, strict=True):
            exporter.write_graph(spec, path)
    assume("export", f"{exporter.model_name}, as an encoder and a merged decoder")
    return Export(paths, EncoderDecoder, data)
