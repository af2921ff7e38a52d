"""Opens what a job works on, and cleans up however it ends."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import scipy.linalg  # noqa: F401 (loaded now, so that the limit on threads reaches its BLAS)
from threadpoolctl import threadpool_limits

from bitwright.calibration.archive import observed
from bitwright.data.split import Split, open_data
from bitwright.data.voice.kokoro import is_kokoro
from bitwright.graph import branches
from bitwright.jobs.options import Request
from bitwright.jobs.protected import input_files
from bitwright.jobs.shaping import shaped
from bitwright.model.model import Model, load_model
from bitwright.model.prepared import Prepared
from bitwright.recipes.plan import recipes_for
from bitwright.recipes.targets import Target
from bitwright.records.generation import ENCODER, STATES
from bitwright.sources.chat_use import FUSED_SINCE, ChatUse
from bitwright.sources.resolve import resolve_model
from bitwright.sources.source import Source
from bitwright.stages.prepare import prepare
from bitwright.support.cluster import world
from bitwright.support.errors import InputError
from bitwright.support.events import Progress, listening, step, warn
from bitwright.support.files import PathLike, check_can_be_folder
from bitwright.support.scratch import Scratch, open_scratch
from bitwright.support.threads import CORES, WORKERS


@dataclass(frozen=True, eq=False)
class OpenModel:
    """A model that has been found and loaded."""

    source: Source
    model: Model
    files: tuple[PathLike, ...]
    """All that the job reads, which none of its outputs may replace."""


@dataclass(frozen=True, eq=False)
class Inputs:
    """A prepared model with its data."""

    source: Source
    prepared: Prepared
    split: Split
    files: tuple[PathLike, ...]
    """All that the job reads, which none of its outputs may replace."""


Preflight = Callable[[OpenModel], None]
"""Checks, before the long work, that the result can be written."""


@contextmanager
def workspace(progress: Progress | None, target: Target | None = None) -> Iterator[Scratch]:
    """Start a job, with its scratch store. Its own workers fill the cores, so BLAS gets no more threads.

    Raises:
        InputError: If the runtime of the job's target cannot be started.
    """
    with listening(progress), open_scratch() as scratch, threadpool_limits(CORES // WORKERS):
        if target:
            target.backend.require(scratch)
        yield scratch


def open_model(named: object, source: Source, data: object, request: Request, scratch: Scratch) -> OpenModel:
    """Load a model that has been found. `named` and `data` are as the caller gave them."""
    model = load_model(source.graphs, source.driver, source.data_options, scratch)
    return OpenModel(source, model, input_files(named, source, model, data, request))


def load_one_graph(source: Source, job: str, scratch: Scratch) -> Model:
    """Load a model for a job that takes only one graph.

    Raises:
        InputError: If it has several, or cannot be read.
    """
    return load_model([source.alone(job)], source.driver, source.data_options, scratch)


@contextmanager
def open_inputs(
    named: object,
    data: object,
    request: Request,
    progress: Progress | None,
    preflight: Preflight | None = None,
) -> Iterator[Inputs]:
    """Find, load and prepare the model, and split the data. Both are valid while the context lasts.

    Args:
        named: The model, as the caller gave it.
        data: The data, likewise.
        request: The caller's other arguments.
        progress: Is told of each step, on the root rank.
        preflight: Runs on the root rank once the model is loaded.

    Raises:
        InputError: If the model, the data or a plan cannot be used.
    """
    settings = request.settings
    if request.cache is not None:
        check_can_be_folder(request.cache)
    with (
        world().guard(),
        workspace(progress if world().is_root else None, request.target) as scratch,
        resolve_model(named, data, request.data_options, _chat_use(data, request)) as source,
    ):
        with step("prepare"):
            opened = open_model(named, source, data, request, scratch)
            if preflight and world().is_root:
                preflight(opened)
            source, model = shaped(source, opened.model, request)
            prepared = prepare(model, scratch, request.target, settings.keep_float)
        if request.plan:  # one that does not fit is refused now, before the long work
            recipes_for(request.plan, prepared.layers + prepared.products)

        signature = prepared.driver.data_signature
        if not prepared.is_one_plain_graph:  # it is run on its defaults
            signature = replace(signature, optional=())
        input_names = [spec.name for spec in signature.inputs]
        saved = [observed(path, opened.model.fingerprint, input_names) for path in request.calibrations]
        _check_use(source, opened.model)
        with open_data(source.data, signature, prepared.driver.options, settings.seed, saved) as given:
            split = given.with_each(prepared.driver.as_fed)
            split = split.led_by(prepared.driver.most_typical(split.calibration))
            if source.export_check:
                with step("Checking the export"):
                    source.export_check.on_samples(split.calibration)
            if branches.FLAG in input_names:
                prepared, split = _in_one_branch(prepared, split, request)
            model = prepared.model.for_data(split.calibration[0], split.data_options)
            yield Inputs(source, replace(prepared, model=model), split, opened.files)


def _chat_use(data: object, request: Request) -> ChatUse:
    """Plain text may be meant for `perplexity`, or go with a plan or a calibration of the plain graph."""
    goal = request.metric
    is_open = goal.metric == "auto" and not (goal.evaluate or request.plan or request.calibrations)
    target = request.target
    has_operators = not target.backend.is_portable and (target.runtime or FUSED_SINCE) >= FUSED_SINCE
    takes_plain_text = is_open or goal.metric == "chat"
    return ChatUse(data, request.data_options, takes_plain_text, takes_fused_graph=has_operators)


def _check_use(source: Source, model: Model) -> None:
    if source.data_options.voices is not None and not is_kokoro(model.driver.data_signature):
        raise InputError("--voices is for Kokoro, which takes token ids, a style and a speed. Leave it out.")
    if source.has_several_graphs:
        return
    if source.data_options.language:
        raise InputError("--language is for a model that writes text, named by its folder. Leave it out.")
    (file,) = source.graphs
    inputs = [spec.name for spec in model.signature.inputs]
    if file.stem == ENCODER or any(name == STATES or ".encoder." in name for name in inputs):
        warn(
            f"{file.name} is one graph of an encoder-decoder model, and is checked alone. To check the text "
            "that the model writes, name its folder."
        )


def _in_one_branch(prepared: Prepared, split: Split, request: Request) -> tuple[Prepared, Split]:
    """A merged decoder that the data feeds directly is measured in the branch that its first batch takes."""
    if prepared.is_one_plain_graph:
        return prepared, split
    cached = branches.is_cached_step(split.calibration[0].inputs)
    if cached:
        keep_float = request.settings.keep_float
        prepared = prepare(prepared.model, prepared.scratch, request.target, keep_float, cached_steps=True)
    return prepared, split.calibrating_where(lambda batch: branches.is_cached_step(batch.inputs) == cached)
