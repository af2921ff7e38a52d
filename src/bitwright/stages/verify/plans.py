"""Checks plans on held-out data, as saved files that are loaded afresh."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from bitwright.backends import Backend, Session
from bitwright.graph.analysis.endings import with_map_types
from bitwright.graph.load import load
from bitwright.graph.save import embed_weights, save
from bitwright.metrics import MetricSet
from bitwright.metrics.checks import SAMPLES, checks_of, complaint, widened, widening
from bitwright.metrics.evaluation import Baseline
from bitwright.metrics.on_device import carried_to_device
from bitwright.model.prepared import Prepared
from bitwright.recipes.catalog import Choices
from bitwright.recipes.costs import Candidate, NonePassedError, Trial, Verified
from bitwright.recipes.rewrite import Graphs
from bitwright.records import Run, Settings
from bitwright.records.findings import DeviceCheck
from bitwright.stages.verify.device import Calls, try_on_device
from bitwright.stages.verify.held_out import HeldOut
from bitwright.stages.verify.rule import choose_plan
from bitwright.stages.verify.stress import StressCheck
from bitwright.support.events import fall_back, report, step
from bitwright.support.memory import release_memory

_FLOAT_STAGE = "run on held-out data"


def verify(
    candidates: Sequence[Candidate],
    build: Callable[[Choices], Graphs],
    prepared: Prepared,
    backend: Backend,
    baseline: Baseline,
    data: HeldOut,
    calls: Calls,
    settings: Settings,
) -> Verified:
    """Check the candidates that the rule asks for, each in use on the target's back end.

    Args:
        candidates: In the order of `--prefer`.
        build: Makes a plan's graphs.
        prepared: The float model, with its driver.
        backend: What runs the saved files.
        baseline: What they are compared with.
        data: What they are checked on.
        calls: The few that they are checked on again, if the back end stands in for a device.
        settings: With the limit on size, and whether the rule is strict.

    Raises:
        NonePassedError: If the rule leaves no plan to ship.
    """
    metrics = baseline.metrics
    own_set, stress_sets = baseline.record(data.own, data.stress, _FLOAT_STAGE, data.spare)
    added_errors = widening(len(candidates))
    stress = StressCheck(stress_sets, data.enlarged, partial(baseline.record_stress, stage=_FLOAT_STAGE))
    files: dict[int, tuple[Path, ...]] = {}
    on_device: list[Trial] = []

    def check(place: int) -> Trial:
        candidate = candidates[place]
        stage = f"verify plan {len(files) + 1}"
        report(stage, 0, 1)
        release_memory(prepared.scratch)
        files[place] = _save(build(candidate.choices), prepared)
        nbytes = sum(file.stat().st_size for file in files[place][0].parent.iterdir())

        plan = _open(files[place], prepared, backend)
        own_score, loss = own_set.evaluate(plan, stage)
        score = widened(own_score, added_errors)
        stressed = {}
        if candidate.is_safest or not metrics.objections(score, strict=True):
            stressed = stress.scores(plan, stage, own_score, loss, added_errors)
        trial = Trial(candidate.choices, score, loss, nbytes, stressed, seconds=candidate.seconds)
        if backend.device is None or not _may_ship(trial, candidate, metrics):
            return trial
        del plan
        with step(f"{stage} on {backend.device.name}"):
            device = try_on_device(files[place], calls, prepared, backend)
        on_device.append(_carried_over(trial, device, metrics))
        _give_up_if_hopeless(on_device, device)
        return on_device[-1]

    by_place, place = choose_plan(candidates, check, metrics, settings.strict)
    safest_first = tuple(reversed(by_place.values()))
    if place is None:
        raise _refusal(safest_first, metrics, settings.strict)
    chosen = by_place[place]
    if settings.max_size and chosen.nbytes > settings.max_size:
        message = f"The plan takes {chosen.nbytes:,} bytes, which is over the limit of {settings.max_size:,}."
        raise NonePassedError(message, chosen.nbytes, safest_first)
    for trial in by_place.values():
        if trial.score.failure:
            fall_back(__name__, f"A plan of {trial.nbytes:,} bytes was passed over. {trial.score.failure}")

    checked = [data.own, *stress.behind(chosen.stress)]
    extents = {each.name: data.coverage.extent(each.batches, bool(each.driver.state)) for each in checked}
    return Verified(safest_first, chosen, files[place], data.reach, extents)


def _may_ship(trial: Trial, candidate: Candidate, metrics: MetricSet) -> bool:
    checks = checks_of(metrics, trial.score, trial.stress)
    return all(check.is_kept if candidate.is_safest else check.is_confirmed for check in checks)


def _carried_over(trial: Trial, device: DeviceCheck, metrics: MetricSet) -> Trial:
    score = carried_to_device(metrics, trial.score, device)
    stress = {name: carried_to_device(metrics, each, device) for name, each in trial.stress.items()}
    return replace(trial, score=score, stress=stress, device=device)


def _give_up_if_hopeless(on_device: Sequence[Trial], last: DeviceCheck) -> None:
    """A device takes no more of a safer plan. And if two plans go wrong on it, the cause is not the plan."""
    failed = [trial.score for trial in on_device if trial.score.failure]
    if last.misplacement or len(failed) > 1:
        message = f"{failed[-1].failure} Choose another --target."
        raise NonePassedError(message, failed[-1].drop, on_device[::-1])


def _refusal(safest_first: Sequence[Trial], metrics: MetricSet, strict: bool) -> NonePassedError:
    closest = safest_first[0]
    check, fault = complaint(checks_of(metrics, closest.score, closest.stress), strict)
    message = f"No quantized plan keeps the budget on held-out data. The closest {fault} "
    message += "Raise the budget, or give more data."
    if check.inputs != SAMPLES:
        message += " If all of your inputs are like the samples, say --no-stress."
    if len(metrics.metric_names) > 1:
        flags = " or ".join(f"--metric {name}" for name in metrics.metric_names)
        message += f" The task is not certain: if it is known, say {flags}."
    return NonePassedError(message, check.score.drop, safest_first)


def _save(graphs: Graphs, prepared: Prepared) -> tuple[Path, ...]:
    folder = prepared.scratch.new_path()
    folder.mkdir()
    paths = []
    for (stem, model), original in zip(graphs.items(), prepared.model.graphs, strict=True):
        whole = with_map_types(embed_weights(model, prepared.scratch), original.map_types)
        path = folder / f"{stem}.onnx"
        save(whole, path, {})
        paths.append(path)
    return tuple(paths)


def _open(paths: Sequence[Path], prepared: Prepared, backend: Backend) -> Run:
    scratch = prepared.scratch
    driver = prepared.driver
    release_memory(scratch)
    sessions: list[Session] = []
    for path, original in zip(paths, prepared.model.graphs, strict=True):
        if driver.runs_as_saved(original.proto):
            sessions.append(backend.open(path))
        else:
            sessions.append(backend.load(driver.as_checked(load(path, scratch).proto, scratch), scratch))
    return driver.in_use(sessions)
