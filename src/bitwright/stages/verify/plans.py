"""Checks plans on held-out data, as saved files that are loaded afresh."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import onnx

from bitwright.backends.onnx_runtime.memory import release_memory
from bitwright.backends.onnx_runtime.session import Session
from bitwright.data.split import Split, joined
from bitwright.data.stress.base import Use
from bitwright.data.stress.batches import LARGEST_BATCH, LargeBatches, takes_any_batch
from bitwright.graph.analysis.endings import with_map_types
from bitwright.graph.load import load
from bitwright.graph.passes.noise import draws_random_numbers, freeze
from bitwright.graph.prepare import Prepared
from bitwright.graph.save import embed_weights, save
from bitwright.metrics import MetricSet
from bitwright.metrics.checks import SAMPLES, checks_of, complaint, widened, widening
from bitwright.metrics.evaluation import EvaluationSet, evaluate_stress, float_model, record_stress
from bitwright.metrics.task import Task
from bitwright.model.writing.generator import Generator
from bitwright.recipes.catalog import Choices, depends_on_batch
from bitwright.recipes.costs import Candidate, NonePassedError, Trial, Verified
from bitwright.records import Batch, Run, Settings
from bitwright.records.settings import EFFORTS
from bitwright.stages.verify.rule import choose_plan
from bitwright.support.cache import Cache
from bitwright.support.events import fall_back, report

Graphs = Mapping[str, onnx.ModelProto]
Build = Callable[[Choices], Graphs]
MOST_HELD_OUT = 1024  # the split's default cap
_LARGE_BATCH_WORK = 200  # billions of multiply-adds. By hand: it bounds the memory of one run


@dataclass(frozen=True, eq=False)
class HeldOut:
    """What plans are checked on."""

    samples: Sequence[Batch]
    spare: Sequence[Batch]
    """More samples, for the first judge alone."""
    stress: Mapping[str, Sequence[Batch]]
    reach: Mapping[str, int]
    """The most samples that each effort would score, from the one in use upwards."""

    @cached_property
    def counts(self) -> dict[str, int]:
        sets = {SAMPLES: joined(self.samples, self.spare), **self.stress}
        return {name: sum(batch.size for batch in batches) for name, batches in sets.items()}


def held_out(split: Split, task: Task, settings: Settings) -> HeldOut:
    """As many of the held-out samples as the effort pays for, and stress samples made from those."""
    samples = task.affordable(split.held_out, settings.work.verification)
    stress = task.stress_samples(samples, Use.CHECK, settings.work.verification, settings.seed)
    return HeldOut(samples, split.spare, stress, _reach(split, task, settings))


def verify(
    candidates: Sequence[Candidate],
    build: Build,
    prepared: Prepared,
    data: HeldOut,
    task: Task,
    settings: Settings,
    cache: Cache,
) -> Verified:
    """Check the candidates that the rule asks for. They come in the order of `--prefer`.

    Raises:
        NonePassedError: If the rule leaves no plan to ship.
    """
    stress = dict(data.stress)
    if any(depends_on_batch(candidate.choices) for candidate in candidates):
        stress |= _large_batches(prepared, data.samples, task, settings)
    original = float_model(prepared)
    own_samples = joined(data.samples, data.spare)
    samples = EvaluationSet.record(
        original, task, own_samples, "run on held-out data", cache, len(data.spare)
    )
    stress_sets = record_stress(original, task, stress, "run on held-out data", cache)
    del original
    files: dict[int, tuple[Path, ...]] = {}

    def check(place: int) -> Trial:
        candidate = candidates[place]
        stage = f"verify plan {len(files) + 1}"
        report(stage, 0, 1)
        release_memory(prepared.scratch)
        files[place] = _save(build(candidate.choices), prepared)
        nbytes = sum(file.stat().st_size for file in files[place][0].parent.iterdir())
        session = _open(files[place], prepared, task)
        errors = widening(len(candidates))
        own, loss = samples.evaluate(session, stage)
        score = widened(own, errors)
        ruled_out = not candidate.is_safest and task.metric.objections(score, strict=True)
        scores = {} if ruled_out else evaluate_stress(stress_sets, session, stage, own, loss)
        stressed = {name: widened(each, errors) for name, each in scores.items()}
        return Trial(candidate.choices, score, loss, nbytes, stressed, seconds=candidate.seconds)

    by_place, place = choose_plan(candidates, check, task.metric, settings.strict)
    trials = list(by_place.values())
    if place is None:
        raise _refusal(trials, task.metric, settings.strict)
    chosen = by_place[place]
    if settings.max_size and chosen.nbytes > settings.max_size:
        message = f"The plan takes {chosen.nbytes:,} bytes, which is over the limit of {settings.max_size:,}."
        raise NonePassedError(message, chosen.nbytes, trials[::-1])
    for trial in trials:
        if trial.score.failure:
            fall_back(__name__, f"A plan of {trial.nbytes:,} bytes was passed over. {trial.score.failure}")
    checked = {SAMPLES: own_samples} | {name: stress[name] for name in chosen.stress}
    extents = {
        name: task.coverage.extent(batches, bool(task.state_of(name))) for name, batches in checked.items()
    }
    return Verified(tuple(trials[::-1]), chosen, files[place], data.reach, extents)


def _refusal(trials: Sequence[Trial], metric: MetricSet, strict: bool) -> NonePassedError:
    closest = trials[-1]
    check, wrong = complaint(checks_of(metric, closest.score, closest.stress), strict)
    message = f"No quantized plan keeps the budget on held-out data. The closest {wrong} "
    message += "Raise the budget, or give more data."
    if check.inputs != SAMPLES:
        message += " If all of your inputs are like the samples, say --no-stress."
    if len(metric.metric_names) > 1:
        flags = " or ".join(f"--metric {name}" for name in metric.metric_names)
        message += f" The task is not certain: if it is known, say {flags}."
    return NonePassedError(message, check.score.drop, trials[::-1])


def _large_batches(
    prepared: Prepared, samples: Sequence[Batch], task: Task, settings: Settings
) -> dict[str, Sequence[Batch]]:
    size = max(settings.batch_size, LARGEST_BATCH if settings.stress else 0)
    free = takes_any_batch(prepared.original.signature, samples[0])
    if size <= samples[0].size or not free or task.state or task.writing or not task.metric.metric_names:
        return {}
    large = LargeBatches(size)
    return {large.name: large.derive(samples, Use.CHECK, _LARGE_BATCH_WORK / task.work, settings.seed)}


def _save(graphs: Graphs, prepared: Prepared) -> tuple[Path, ...]:
    (folder := prepared.scratch.new_path()).mkdir()
    for name, model in graphs.items():
        whole = with_map_types(embed_weights(model, prepared.scratch), prepared.original.map_types)
        save(whole, folder / f"{name}.onnx", {})
    return tuple(folder / f"{name}.onnx" for name in graphs)


def _open(paths: Sequence[Path], prepared: Prepared, task: Task) -> Run:
    release_memory(scratch := prepared.scratch)
    if task.writing:
        return Generator(Session(paths[0]), Session(paths[1]), task.writing.rules)
    if draws_random_numbers(prepared.original.proto):
        return Session.of(freeze(load(paths[0], scratch).proto, scratch), scratch)
    return Session(paths[0])


def _reach(split: Split, task: Task, settings: Settings) -> dict[str, int]:
    sizes, efforts = [batch.size for batch in split.held_out], list(EFFORTS)
    # Where far less than a quarter is held out of plenty, the split's own cap has been reached.
    most = sum(sizes) if 5 * sum(sizes) < split.total > MOST_HELD_OUT // 4 else max(MOST_HELD_OUT, sum(sizes))
    batches = {name: max(int(EFFORTS[name].verification / task.work), 2) for name in efforts}
    return {
        name: min(batches[name] * sum(sizes) // len(sizes), most)
        for name in efforts[efforts.index(settings.effort) :]
    }
