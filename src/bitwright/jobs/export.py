"""Writes the float ONNX model that `quantize` starts from."""

import warnings
from contextlib import ExitStack
from pathlib import Path
from typing import Unpack

from bitwright.bundles.catalog import bundle_for
from bitwright.bundles.replacing import check_place
from bitwright.data.split import open_data
from bitwright.jobs.inputs import open_model, workspace
from bitwright.jobs.keywords import DataKeywords, ModelLike, with_keywords
from bitwright.jobs.options import request_of
from bitwright.jobs.protected import each_file
from bitwright.records import Signature
from bitwright.sources.resolve import resolve_model
from bitwright.sources.source import Source
from bitwright.support.errors import BitwrightWarning
from bitwright.support.events import Progress
from bitwright.support.files import PathLike, check_apart


@with_keywords
def export(
    model: ModelLike,
    out: PathLike | None = None,
    *,
    data: object = None,
    progress: Progress | None = None,
    **options: Unpack[DataKeywords],
) -> list[Path]:
    """Write the float ONNX model that `quantize` measures its result against.

    Args:
        model: A model folder, a hub id, a file on the hub or a torch module.
        out: An .onnx file; or, for a folder or a hub id, a drop-in folder. By default NAME-onnx, or
            NAME.onnx where the result is a file.
        data: Samples to check the export on. A module that is not from transformers needs them for
            its inputs' shapes.
        progress: Called with a stage's name, the steps done and the steps in all.

    Returns:
        The graphs that were written: one, or several in the order that they run.

    Raises:
        InputError: If the model cannot be exported, or the export computes something else.
        OutputError: If the result cannot be written.
    """
    request = request_of(options)
    if out is not None:
        check_place(out)
    with workspace(progress) as scratch, resolve_model(model, data, request.data_options) as source:
        opened = open_model(model, source, data, request, scratch)
        bundle = bundle_for(source, source.usual_float_output if out is None else out)
        bundle.check(opened.model.nbytes, opened.files)
        check_apart(bundle.files_at_risk(), each_file(opened.files))
        if data is not None:
            _check_on_data(source, opened.model.driver.data_signature, request.settings.seed)
        return bundle.write_float()


def _check_on_data(source: Source, signature: Signature, seed: int) -> None:
    if source.export_check is None:
        return
    with ExitStack() as stack:
        # The reader warns of how well the data can show a drop, and none is measured here.
        with warnings.catch_warnings(action="ignore", category=BitwrightWarning):
            split = stack.enter_context(open_data(source.data, signature, source.data_options, seed))
        source.export_check.on_samples(split.calibration)
