"""The steps of `quantize` and `analyze`. Each hands its stages the values that they use."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import onnx

from bitwright.calibration.activations import Calibrated
from bitwright.data.split import Split
from bitwright.data.stress.base import Use
from bitwright.jobs.options import Request
from bitwright.jobs.surveying import Survey
from bitwright.metrics.checks import SAMPLES
from bitwright.model.stress import InputSet
from bitwright.recipes.catalog import Choices, depends_on_batch
from bitwright.recipes.costs import Benchmark, Builder, Candidate, Costs, Explanation, Verified
from bitwright.recipes.plan import Plan
from bitwright.recipes.rewrite import Graphs, build_files
from bitwright.recipes.rounding import Rounding
from bitwright.recipes.smoothed import Smoothed
from bitwright.records import LEAST_FOR_BOUND, Batch
from bitwright.report.layout.result import Outcome
from bitwright.stages import benchmark, refit, trials
from bitwright.stages import smooth as smoothing
from bitwright.stages.assess import result as assessing
from bitwright.stages.assess.runtime import runtime_needs
from bitwright.stages.calibrate import batches as calibration
from bitwright.stages.measure.costs import tabulate_costs
from bitwright.stages.measure.latency import estimate_latency
from bitwright.stages.measure.offers import offer_recipes
from bitwright.stages.measure.probes import choose_probes
from bitwright.stages.measure.scaling import Losses
from bitwright.stages.measure.sensitivity import measure_losses
from bitwright.stages.ranges import with_ranges
from bitwright.stages.replay import replay
from bitwright.stages.search import explain as explaining
from bitwright.stages.search.candidates import choose
from bitwright.stages.search.estimates import Estimates, estimate
from bitwright.stages.survey import low_margins
from bitwright.stages.untimed import untimed
from bitwright.stages.verify import plans
from bitwright.stages.verify.device import Calls, device_calls
from bitwright.stages.verify.held_out import HeldOut, with_large_batches
from bitwright.stages.verify.held_out import held_out as choose_held_out
from bitwright.support.cluster import world
from bitwright.support.events import warn

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Ready:
    """A model that any plan can be built for: surveyed, calibrated and smoothed."""

    survey: Survey
    calibrated: Calibrated
    split: Split
    """The survey's, with any calibration samples that were set aside for the check."""
    smoothed: Smoothed
    rounding: Rounding


@dataclass(frozen=True, eq=False)
class Shortlist:
    """The plans to verify."""

    candidates: Sequence[Candidate]
    """From the most preferred to the safest."""
    estimates: Estimates | None
    """What the search chose them by. A replay has none."""


def calibrate_and_smooth(survey: Survey, request: Request) -> Ready:
    """Do the work on the float model that every plan needs, whether it is searched for or replayed."""
    calibrated, split = calibrate(survey, request)
    smoothed = smooth(survey, calibrated)
    if request.target.dialect.needs_ranges:
        smoothed = with_ranges(
            smoothed,
            split.calibration,
            survey.workload,
            survey.stress,
            request.settings,
            survey.caches.weights,
        )
    rounding = Rounding(smoothed, request.target.saturates, survey.caches.weights)
    return Ready(survey, calibrated, split, smoothed, rounding)


def calibrate(survey: Survey, request: Request) -> tuple[Calibrated, Split]:
    """Gather the statistics, and divide the samples that are left between the search and the check."""
    prepared = survey.prepared
    split = survey.split
    workload = survey.workload
    settings = request.settings
    if request.calibrations:
        calibrated = calibration.reuse(prepared, split, request.calibrations, settings.seed)
    else:
        calibrated = calibration.calibrate(
            prepared, split, workload, survey.stress, settings, survey.caches.statistics
        )
    low_margins.learn_margins(
        prepared,
        split.calibration,
        calibrated.answers,
        survey.metrics,
        workload,
        settings,
        survey.caches.scores,
    )
    return low_margins.set_aside(calibrated, split, survey.metrics, survey.example, workload, settings)


def smooth(survey: Survey, calibrated: Calibrated) -> Smoothed:
    """Even out the activations' channels."""
    return smoothing.smooth(survey.prepared, calibrated.statistics, survey.example, survey.caches.statistics)


def measure(ready: Ready, request: Request) -> Costs | None:
    """Price each recipe of each layer.

    Returns:
        None for a replay, which needs no prices. Otherwise every rank probes some layers, and all but the
        root get None.
    """
    if request.plan:
        return None
    survey = ready.survey
    smoothed = ready.smoothed
    prepared = smoothed.prepared
    metrics = survey.metrics
    target = request.target
    settings = request.settings
    lengthening = survey.stress.coverage.lengthening
    offers = offer_recipes(smoothed, target, metrics, settings, survey.scenario, lengthening > 1)

    def probe() -> dict[str, Losses]:
        batches = ready.calibrated.unseen
        probes = choose_probes(prepared, batches, metrics, survey.workload, settings)
        return measure_losses(ready.rounding, smoothed, target, metrics, probes, offers)

    offered = {name: list(map(str, recipes)) for name, recipes in offers.items()}
    losses = survey.caches.scores.kept(("losses", offered), probe, world())
    if not world().is_root:
        return None
    latency = estimate_latency(ready.rounding.encode, smoothed, target, survey.scenario, settings)
    is_on_cpu = target.backend.device is None
    return tabulate_costs(prepared, offers, losses, latency, lengthening, metrics.power, is_on_cpu)


def estimate_front(ready: Ready, costs: Costs, request: Request) -> Explanation:
    """Turn the costs into each layer's sensitivity and the front, without choosing a plan."""
    settings = request.settings
    builder = _trial_builder(ready, {}, request)
    estimates = estimate(costs, builder, request.config_for(ready.survey.metrics), settings)
    return explaining.explain(estimates, (), None, settings.prefer)


def hold_out(ready: Ready, request: Request) -> HeldOut:
    """Pick the held-out samples that the effort pays for, and derive their stress samples."""
    return choose_held_out(ready.split, ready.survey.workload, ready.survey.stress, request.settings)


def search(ready: Ready, costs: Costs | None, held_out: HeldOut, request: Request) -> Shortlist:
    """Find the candidates. Without costs, the only one is the plan that is being replayed."""
    if costs is None:
        choices = replay(request.plan or Plan({}), ready.smoothed, request.target)
        return Shortlist((Candidate(choices, is_safest=True),), estimates=None)
    survey = ready.survey
    builder = _trial_builder(ready, held_out.counts, request)
    has_bound = survey.split.is_independent and held_out.counts[SAMPLES] >= LEAST_FOR_BOUND
    searched = choose(costs, builder, request.config_for(survey.metrics), request.settings, has_bound)
    return Shortlist(searched.candidates, searched.estimates)


def _trial_builder(ready: Ready, held_out_counts: Mapping[str, int], request: Request) -> Builder:
    """Make what tries plans, on as many unseen batches as the effort pays for and on their stress samples."""
    survey = ready.survey
    effort = request.settings.work
    batches = ready.calibrated.unseen
    scored = survey.workload.sufficient(batches, effort.search, effort.search_tokens)
    samples = InputSet(SAMPLES, scored, survey.prepared.driver)
    inputs = [samples, *survey.stress.derive(batches, Use.SEARCH, effort.search)]
    return trials.trial_builder(
        ready.rounding.encode, ready.smoothed, request.target, survey.baseline, inputs, held_out_counts
    )


def verify(ready: Ready, shortlist: Shortlist, held_out: HeldOut, request: Request) -> Verified:
    """Build candidates as saved files, refitted if the effort pays for that, and pick the one to ship."""
    survey = ready.survey
    candidates = shortlist.candidates
    target = request.target
    settings = request.settings
    to_fit_on: Sequence[Batch] = ()
    if settings.work.refit:
        to_fit_on = survey.workload.affordable(ready.split.calibration, settings.work.refit)

    def build(choices: Choices) -> Graphs:
        encode = refit.refit(choices, ready.rounding, ready.smoothed, target, to_fit_on)
        return build_files(choices, encode, ready.smoothed, target)

    needs_large_batches = any(depends_on_batch(candidate.choices) for candidate in candidates)
    if needs_large_batches and not survey.metrics.is_user_function:
        held_out = with_large_batches(held_out, survey.workload, settings)
    calls: Calls = ()
    if target.backend.device:
        calls = device_calls(survey.prepared, held_out, survey.scenario, survey.workload, settings)
    return plans.verify(
        candidates, build, survey.prepared, target.backend, survey.baseline, held_out, calls, settings
    )


def time_result(ready: Ready, verified: Verified, request: Request) -> Benchmark:
    """Time and load the result beside the float model."""
    ready.rounding.forget()
    survey = ready.survey
    prepared = survey.prepared
    target = request.target
    settings = request.settings
    if target.backend.device:
        if settings.max_memory != target.most_memory:
            warn("Memory is not measured for this target, so --max-memory holds only by an estimate.")
        return untimed(verified, prepared, target.backend, settings)
    build_exact = partial(build_files, {}, ready.rounding.encode, ready.smoothed, target)
    empty = benchmark.odd_inputs(prepared, survey.stress.coverage, survey.example.batch, settings.stress)
    return benchmark.benchmark(
        verified, build_exact, prepared, survey.scenario, empty, target.backend, settings
    )


def explain(ready: Ready, shortlist: Shortlist, verified: Verified, request: Request) -> Explanation:
    """Say why each layer got its recipe, and place the result on the front."""
    if shortlist.estimates is None:
        return Explanation()
    layers = ready.smoothed.prepared.layers
    return explaining.explain(shortlist.estimates, layers, verified.chosen.choices, request.settings.prefer)


def assess(
    ready: Ready, explained: Explanation, verified: Verified, timed: Benchmark, request: Request
) -> Outcome:
    """Read the result's graphs back, and draw the conclusions that the report shows."""
    graphs = tuple(onnx.load(path) for path in verified.paths)
    runtime = runtime_needs(graphs, request.target.backend)
    metrics = ready.survey.metrics
    settings = request.settings
    assessed = assessing.assess(ready.smoothed, metrics, explained, verified, timed, runtime, settings)
    return Outcome(graphs, explained, verified, timed, assessed)


def from_root(value: T | None) -> T:
    """Give every rank the value that the root alone has made."""
    shared = world().broadcast(value)
    assert shared is not None
    return shared
