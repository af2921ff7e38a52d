"""Opens what a job works on, and cleans up however it ends."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import scipy.linalg  # noqa: F401 (loaded now, so that the limit on threads reaches its BLAS)
from threadpoolctl import threadpool_limits

from bitwright.calibration.archive import observed
from bitwright.data.batches import is_cached_step
from bitwright.data.split import Split, open_data
from bitwright.graph.joining import load_pair
from bitwright.graph.load import Loaded, load
from bitwright.graph.prepare import Prepared
from bitwright.jobs.options import Request
from bitwright.jobs.protected import beside_model
from bitwright.jobs.protected import input_files as input_files
from bitwright.recipes.plan import recipes_for
from bitwright.records.generation import ENCODER, STATES
from bitwright.sources.resolve import Source, resolve_model
from bitwright.stages.prepare import prepare
from bitwright.support.cluster import world
from bitwright.support.errors import InputError
from bitwright.support.events import Progress, listening, step, warn
from bitwright.support.files import check_can_be_folder
from bitwright.support.scratch import Scratch, open_scratch
from bitwright.support.threads import CORES, WORKERS

Preflight = Callable[[Source, Loaded], None]
"""Checks, before the long work, that the result can be written."""


@contextmanager
def workspace(progress: Progress | None) -> Iterator[Scratch]:
    """The job's own workers fill the cores, and BLAS threads on top of them would only spin."""
    with listening(progress), open_scratch() as scratch, threadpool_limits(CORES // WORKERS):
        yield scratch


def load_model(model: Any, source: Source, scratch: Scratch) -> Loaded:
    """With every file that came with the model among its `files`, after the graph."""
    loaded = (
        load_pair(source.onnx, source.decoders, scratch) if source.decoders else load(source.onnx, scratch)
    )
    return replace(loaded, files=(*loaded.files, *beside_model(model, source)))


def _check_use(source: Source, loaded: Loaded) -> None:
    if loaded.graphs:
        return
    if source.data_options.language:
        raise InputError("--language is for a model that writes text, named by its folder. Leave it out.")
    inputs = [spec.name for spec in loaded.signature.inputs]
    if source.onnx.stem == ENCODER or any(name == STATES or ".encoder." in name for name in inputs):
        message = (
            f"{source.onnx.name} is one graph of an encoder-decoder model, and is judged alone. To judge the "
            "text that the model writes, name its folder."
        )
        warn(message)


@contextmanager
def open_inputs(
    model: Any, data: Any, request: Request, progress: Progress | None, preflight: Preflight | None = None
) -> Iterator[tuple[Source, Prepared, Split]]:
    settings = request.settings
    if request.cache is not None:
        check_can_be_folder(request.cache)
    with (
        world().guard(),
        workspace(progress if world().is_root else None) as scratch,
        resolve_model(model, data, request.data_options) as source,
    ):
        with step("prepare"):
            loaded = load_model(model, source, scratch)
            if preflight and world().is_root:
                preflight(source, loaded)
            prepared = prepare(loaded, scratch, request.target, settings.keep_float)
        if request.plan:  # refused now, before the long work
            recipes_for(request.plan, prepared.layers + prepared.products)
        signature = loaded.graphs.get(ENCODER, loaded).signature
        if prepared.parts:  # a model of several graphs is run on its defaults
            signature = replace(signature, optional=())
        names = [spec.name for spec in signature.inputs]
        saved = [observed(path, loaded.fingerprint, names) for path in request.calibrations]
        _check_use(source, loaded)
        with open_data(source.data, signature, source.data_options, settings.seed, saved) as split:
            if source.export_check:
                with step("Checking the export"):
                    source.export_check.on_samples(split.calibration)
            if prepared.parts and not loaded.graphs:  # a merged decoder is measured in one of its branches
                if cached := is_cached_step(split.calibration[0]):
                    prepared = prepare(loaded, scratch, request.target, settings.keep_float, cached)
                split = split.calibrating_where(lambda batch: is_cached_step(batch) == cached)
            yield source, prepared.taking(split.calibration[0].inputs), split
