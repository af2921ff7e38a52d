"""The middle stages, from a job to a search: calibrate, smooth, measure."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import onnx

from bitwright.analysis import measure
from bitwright.analysis.evaluate import Exam
from bitwright.analysis.latency import find_links, race, time_layers
from bitwright.analysis.observe import observe
from bitwright.analysis.sensitivity import measure_losses
from bitwright.analysis.smooth import smooth
from bitwright.analysis.survey import difference
from bitwright.calibration import archive
from bitwright.calibration.activations import Statistics
from bitwright.data.decoding import first_sample, first_tokens
from bitwright.errors import InputError
from bitwright.files import PathLike
from bitwright.graph.noise import freeze
from bitwright.graph.prepare import MARK
from bitwright.graph.save import standalone_bytes
from bitwright.jobs.job import Job, tolerance
from bitwright.recipes.context import Context
from bitwright.recipes.rewrite import rewrite
from bitwright.records.batch import Batch
from bitwright.records.config import AnalysisConfig
from bitwright.records.findings import Choices, Measured, Trial
from bitwright.runtime.session import RunError, Session
from bitwright.runtime.slices import cut
from bitwright.runtime.versions import lower_ir_version
from bitwright.search.choose import Bench, Search

_OBSERVED_SHARE = 2 / 3
_QUICK_TOKENS = 32
_SLOWER = 1.25
_NOTICEABLE_SECONDS = 1e-4


@dataclass(frozen=True, eq=False)
class Calibrated:
    statistics: Statistics
    origins: tuple[archive.Origin, ...]
    unseen: Sequence[Batch]
    """Calibration batches that the statistics did not see. Plans are tried on these, since error feedback
    fits the others."""


def calibration(job: Job, files: Sequence[PathLike] = ()) -> Calibrated:
    batches, split, seed = job.split.calibration, job.split, job.settings.seed
    share = batches[: max(int(len(batches) * _OBSERVED_SHARE), 1)]
    if not files:
        seen = job.affordable(share, job.settings.work.calibration)
        statistics = observe(
            job.prepared, cut(job.prepared), job.in_order(seen), seed, job.cluster, job.progress
        )
        ids = tuple(int(place) for batch in seen for place in batch.ids)
        return Calibrated(
            statistics, (archive.Origin(split.fingerprint, seed, ids),), batches[len(seen) :] or batches
        )
    origins, store = archive.origins(files, job.loaded.fingerprint), job.prepared.store
    ours = [origin for origin in origins if origin.data == split.fingerprint]
    if other := {origin.seed for origin in ours} - {seed}:
        raise InputError(
            f"A calibration split this data with seed {min(other)}, so with seed {seed} it would have seen "
            "the held-out samples. Use one seed throughout."
        )
    statistics = Statistics.within(store.new_path(""))
    archive.load(files, statistics)
    _check_fit(job, statistics)
    used = {place for origin in ours for place in origin.samples}
    start = next((i for i, batch in enumerate(batches) if used.isdisjoint(batch.ids.tolist())), 0)
    return Calibrated(statistics, tuple(origins), batches[start:])


def _check_fit(job: Job, statistics: Statistics) -> None:
    layers = [layer for layer in job.prepared.layers if layer.sites]
    found = [layer for layer in layers if layer.source in statistics.sources]
    if (layers and not found) or any(
        statistics.sources.get(layer.source)["mean"].shape[1] != layer.rows for layer in found
    ):
        raise InputError("The calibration does not fit the model's layers. Run `bitwright calibrate` again.")


def smoothed(job: Job, statistics: Statistics) -> Context:
    job.progress("smooth", 0, 1)
    prepared, scaled, explicit = smooth(job.prepared, statistics)
    batch, expected = job.first
    found = Session.of(freeze(prepared.proto, prepared.store), prepared.store)(batch.inputs)
    job.progress("smooth", 1, 1)
    if difference(expected, found)[0] > tolerance(prepared):  # a graph that only looked foldable
        return Context(job.prepared, statistics, explicit, job.settings)
    return Context(prepared, scaled, explicit, job.settings)


def build(context: Context, choices: Choices) -> onnx.ModelProto:
    """The model as it will be saved, but for the weights that are still in the store."""
    context.prepared.store.release_memory()
    model = rewrite(context.prepared.proto, choices, context)
    model.metadata_props.add(key=MARK, value="quantized")
    lower_ir_version(model)
    return model


def _runnable(context: Context, choices: Choices, threads: int = 0) -> Session:
    store = context.prepared.store
    store.release_memory()
    return Session.of(
        freeze(rewrite(context.prepared.proto, choices, context, unpacked=True), store), store, threads
    )


def _probes(job: Job, unseen: Sequence[Batch]) -> Sequence[Batch]:
    """A layer has a run on these and one on half of them, each through half of the model on average."""
    work, signature = job.settings.work, job.loaded.signature
    allowance = work.probes / (0.85 * len(job.prepared.layers))
    probes = job.affordable(unseen, allowance, least=1)
    if allowance >= job.work / 3 or job.split.state:
        return job.in_order(probes[: max(work.probe_samples // job.first[0].size, 1)])
    probe = first_sample(signature, probes[0])
    if job.settings.effort == "quick" and job.metric.name == "perplexity":  # each token is a sample
        with suppress(RunError):  # the model's axes may claim more freedom than its operators have
            job.session()((short := first_tokens(signature, probe, _QUICK_TOKENS)).inputs)
            return [short]
    return [probe]


def searching(job: Job, context: Context, unseen: Sequence[Batch], config: AnalysisConfig) -> Search | None:
    """Measure every layer on every rank. The root alone goes on to search, and gets the result."""
    work, layers = job.settings.work, context.prepared.layers
    menus = measure.menus(context, job.pinned, job.metric.name, job.decoding)
    probes = _probes(job, unseen)
    losses = measure_losses(
        context, cut(context.prepared), job.metric, probes, menus, job.cluster, job.progress
    )
    if not job.cluster.is_root:
        return None
    timings = time_layers(context, menus, job.timed_shapes, job.progress)
    findings = {x.name: measure.price(x, menus[x.name], losses.get(x.name), timings[x.name]) for x in layers}
    batches = job.affordable(unseen, work.search)
    exam = job.exam(batches, "run the float model")
    seconds, slower = _speed(
        job, context, {name: f.probed for name, f in findings.items() if f.probed in f.costs}
    )
    if slower:
        findings = {name: measure.without_credit(finding, slower) for name, finding in findings.items()}
    measured = Measured(findings, find_links(context, timings), job.loaded.nbytes, seconds)
    return Search(measured, _bench(job, context, exam), config, job.settings)


def _speed(job: Job, context: Context, choices: Choices) -> tuple[float, float | None]:
    """The float model's time, and how much slower the whole model is at 8 bits, if it clearly is."""
    threads = job.settings.threads
    plain, integer = race([job.session(threads), _runnable(context, choices, threads)], job.timed, seconds=1)
    return plain, integer / plain if integer > _SLOWER * plain + _NOTICEABLE_SECONDS else None


def _bench(job: Job, context: Context, exam: Exam) -> Bench:
    numbers = iter(range(1, 1000))

    def weigh(choices: Choices) -> int:
        return standalone_bytes(build(context, choices))

    def run(choices: Choices) -> Trial:
        stage = f"try plan {next(numbers)}"
        job.progress(stage, 0, 1)
        score, loss = exam.sit(_runnable(context, choices), stage, job.progress)
        return Trial(choices, score, loss, weigh(choices))

    return Bench(run, weigh, job.metric.power, context.prepared.unchanged, job.pinned)
