"""The first stages of every job on a float model: load, prepare, split the data, and pick the metric."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import onnx

from bitwright.analysis.evaluate import Exam
from bitwright.analysis.measure import pin_reasons
from bitwright.analysis.survey import Shapes, Surveyor, difference, work
from bitwright.cluster import Cluster, world
from bitwright.data.decoding import decode_step, timing_inputs
from bitwright.data.split import Split, open_data
from bitwright.errors import InputError
from bitwright.graph import protos
from bitwright.graph.editor import MICROSOFT
from bitwright.graph.load import Loaded, load
from bitwright.graph.noise import draws_random_numbers, freeze
from bitwright.graph.prepare import Prepared, prepare
from bitwright.graph.store import Store
from bitwright.jobs.workspace import workspace
from bitwright.metrics import Metric, check_metric, choose_metric
from bitwright.models.sources import Source, resolve_model
from bitwright.records.batch import Batch, Tensors
from bitwright.records.progress import Progress, silent
from bitwright.records.reading import Reading
from bitwright.records.settings import Settings
from bitwright.runtime.driver import run_in_order
from bitwright.runtime.session import RunError, Session
from bitwright.runtime.versions import lower_ir_version, oldest_runtime

MetricChoice = str | Callable[..., Any]
Preflight = Callable[[Source, Loaded], None]
"""Checks, before the long work, that the result can be written."""
_EVIDENCE_SAMPLES = 32
_LEAST_BATCHES = 2
_FRUGAL_BYTES = 10**9


@dataclass(frozen=True, eq=False)
class Job:
    source: Source
    loaded: Loaded
    prepared: Prepared
    reference: onnx.ModelProto
    """The float model that results are judged against."""
    split: Split
    metric: Metric
    pinned: dict[str, str]
    first: tuple[Batch, Tensors]
    """A batch, and the reference's outputs for it."""
    work: float
    """Billions of multiply-adds for one batch."""
    timed: Tensors
    timed_shapes: Shapes
    decoding: bool
    settings: Settings
    cluster: Cluster
    progress: Progress

    def session(self, threads: int = 0) -> Session:
        return Session.of(self.reference, self.prepared.store, threads)

    def affordable(
        self, batches: Sequence[Batch], allowance: float, least: int = _LEAST_BATCHES
    ) -> Sequence[Batch]:
        """As many of the batches as an allowance of work pays for."""
        return batches[: max(int(allowance / self.work), least)]

    def exam(self, batches: Sequence[Batch], stage: str) -> Exam:
        answers = self.prepared.store.new_path("")
        return Exam.set_by(
            self.session(), self.metric, batches, self.split.state, answers, stage, self.progress
        )

    def in_order(self, batches: Sequence[Batch]) -> Sequence[Batch]:
        """The steps of a stream with the float model's state filled in, so that each can run alone."""
        if not self.split.state:
            return batches
        return [batch for batch, _ in run_in_order(self.session(), batches, self.split.state)]


def tolerance(prepared: Prepared) -> float:
    """The relative error that reordering float arithmetic may cause."""
    return 3e-2 if prepared.half else 2e-3


def sample_outputs(session: Session, split: Split, batches: Sequence[Batch]) -> list[tuple[Batch, Tensors]]:
    """Enough of the float model's outputs to choose a metric by."""
    seen: list[tuple[Batch, Tensors]] = []
    for pair in run_in_order(session, batches, split.state):
        seen.append(pair)
        values = sum(array.size for _, outputs in seen for array in outputs.values())
        inputs = sum(array.size for batch, _ in seen for array in batch.inputs.values())
        if sum(batch.size for batch, _ in seen) >= _EVIDENCE_SAMPLES or max(values / 10, inputs) > 1e6:
            break
    return seen


def inputs_to_time(
    loaded: Loaded, batches: Sequence[Batch], batch_size: int, run: Session
) -> tuple[Tensors, bool]:
    """One decoding step if the model has a cache, and otherwise a batch of the size asked for."""
    step = decode_step(loaded.signature, batches[0])
    inputs = step or timing_inputs(loaded.signature, batches, batch_size)
    try:
        run(inputs)
    except RunError:  # its axes claim more freedom than its operators have
        return batches[0].inputs, False
    return inputs, step is not None


def _prepared(loaded: Loaded, store: Store) -> Prepared:
    try:
        return prepare(loaded.proto, store)
    except InputError:
        raise
    except Exception as error:  # the graph libraries meet a malformed model with errors of any kind
        if isinstance(error, OSError | MemoryError):
            raise
        Session.of(loaded.proto, store)  # the runtime says best what is wrong
        cause = " ".join(str(error.__cause__ or error).split())[:200]
        raise InputError(
            f"The model's graph cannot be edited ({type(error).__name__}: {cause}). Check it with "
            "onnx.checker, or export it again."
        ) from error


@contextmanager
def open_job(
    model: Any,
    data: Any,
    reading: Reading,
    metric: MetricChoice,
    settings: Settings,
    progress: Progress,
    preflight: Preflight | None = None,
) -> Iterator[Job]:
    check_metric(metric)
    cluster = world()
    progress = progress if cluster.is_root else silent
    with cluster.guard(), workspace() as store, resolve_model(model, data, reading, progress) as source:
        progress("prepare", 0, 1)
        loaded = load(source.onnx, store)
        store.frugal = loaded.nbytes > _FRUGAL_BYTES
        if preflight and cluster.is_root:
            preflight(source, loaded)
        prepared = _prepared(loaded, store)
        _check_runtime(prepared, settings)
        pinned = pin_reasons(prepared.layers, settings.keep_float)
        reference = freeze(prepared.proto, store) if draws_random_numbers(loaded.proto) else loaded.proto
        with open_data(source.data, loaded.signature, source.reading, settings.seed) as split:
            session = Session.of(reference, store)
            batches, outputs = zip(*sample_outputs(session, split, split.calibration), strict=True)
            chosen = choose_metric(metric, loaded.signature, batches, outputs, split.reading)
            timed, decoding = inputs_to_time(loaded, batches, settings.batch_size, session)
            first = batches[0], outputs[0]
            del session, outputs
            cost, shapes = _survey(prepared, first, timed)
            progress("prepare", 1, 1)
            yield Job(
                *(source, loaded, prepared, reference, split, chosen, pinned, first, cost),
                *(timed, shapes, decoding, settings, cluster, progress),
            )


def _survey(prepared: Prepared, first: tuple[Batch, Tensors], timed: Tensors) -> tuple[float, Shapes]:
    surveyor = Surveyor(prepared)
    found, shapes = surveyor(first[0].inputs)
    error, name = difference(first[1], found)
    if error > tolerance(prepared):
        raise InputError(
            f"The output {name!r} changed by {error:.1%} before anything was quantized, so no drop can be "
            "measured. The model is unstable or random (Dropout in training mode?): export it for inference."
        )
    return work(prepared, shapes), surveyor(timed)[1]


def _check_runtime(prepared: Prepared, settings: Settings) -> None:
    proto = protos.copy_of(prepared.proto)
    lower_ir_version(proto)
    if settings.runtime and (needed := oldest_runtime(proto)) > settings.runtime:
        raise InputError(
            f"The float model (opset {protos.opset(proto)}) already needs ONNX Runtime "
            f"{needed[0]}.{needed[1]}. Export it with an older opset, or name a newer runtime."
        )
    foreign = {node.op_type for node in protos.all_nodes(proto) if node.domain == MICROSOFT}
    if settings.target == "onnx" and foreign:
        raise InputError(
            f"The model holds operators that only ONNX Runtime knows ({', '.join(sorted(foreign))}), so the "
            "target 'onnx' cannot be met. Start from an export that was not optimized for it."
        )
