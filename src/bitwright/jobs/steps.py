"""The steps of the main job. Each hands its stages the values that they use."""

from collections.abc import Mapping, Sequence
from functools import partial

from bitwright.calibration.activations import Calibrated
from bitwright.data.split import Split
from bitwright.data.stress.base import Use
from bitwright.jobs.options import Request
from bitwright.jobs.surveying import Survey
from bitwright.metrics.checks import SAMPLES
from bitwright.model.stress import InputSet
from bitwright.recipes.catalog import Choices, depends_on_batch
from bitwright.recipes.costs import Benchmark, Builder, Candidate, Costs, Verified
from bitwright.recipes.rewrite import Graphs, build_files
from bitwright.recipes.rounding import Rounding
from bitwright.recipes.smoothed import Smoothed
from bitwright.records import LEAST_FOR_BOUND, Batch
from bitwright.stages import benchmark, refit, trials
from bitwright.stages import smooth as smoothing
from bitwright.stages.calibrate import batches as calibration
from bitwright.stages.measure.costs import tabulate_costs
from bitwright.stages.measure.latency import estimate_latency
from bitwright.stages.measure.offers import offer_recipes
from bitwright.stages.measure.probes import choose_probes
from bitwright.stages.measure.scaling import Losses
from bitwright.stages.measure.sensitivity import measure_losses
from bitwright.stages.search.candidates import Search, choose
from bitwright.stages.survey import low_margins
from bitwright.stages.verify import plans
from bitwright.stages.verify.held_out import HeldOut, with_large_batches
from bitwright.support.cluster import world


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


def measure(
    survey: Survey, smoothed: Smoothed, rounding: Rounding, batches: Sequence[Batch], request: Request
) -> Costs | None:
    """Price each recipe of each layer. Every rank probes some layers, and the root alone gets the result."""
    prepared = smoothed.prepared
    metrics = survey.metrics
    target = request.target
    settings = request.settings
    lengthening = survey.stress.coverage.lengthening
    offers = offer_recipes(smoothed, target, metrics, settings, survey.scenario.decodes, lengthening > 1)

    def probe() -> dict[str, Losses]:
        probes = choose_probes(prepared, batches, metrics, survey.example, survey.workload, settings)
        return measure_losses(rounding, smoothed, target, metrics, probes, offers)

    offered = {name: list(map(str, recipes)) for name, recipes in offers.items()}
    losses = survey.caches.scores.kept(("losses", offered), probe, world())
    if not world().is_root:
        return None
    latency = estimate_latency(rounding.encode, smoothed, target, survey.scenario, settings)
    return tabulate_costs(prepared, offers, losses, latency, lengthening, metrics.power, settings)


def trial_builder(
    survey: Survey,
    smoothed: Smoothed,
    rounding: Rounding,
    batches: Sequence[Batch],
    held_out: Mapping[str, int],
    request: Request,
) -> Builder:
    """Make what tries plans, on as many of the batches as the effort pays for and on their stress samples."""
    effort = request.settings.work
    scored = survey.workload.sufficient(batches, effort.search, effort.search_tokens)
    own = InputSet(SAMPLES, scored, survey.prepared.driver)
    inputs = [own, *survey.stress.derive(batches, Use.SEARCH, effort.search)]
    return trials.trial_builder(rounding.encode, smoothed, request.target, survey.baseline, inputs, held_out)


def search(survey: Survey, costs: Costs, builder: Builder, held_out: HeldOut, request: Request) -> Search:
    """Find the candidates, from the most preferred to the safest."""
    has_bound = survey.split.is_independent and held_out.counts[SAMPLES] >= LEAST_FOR_BOUND
    return choose(costs, builder, request.config_for(survey.metrics), request.settings, has_bound)


def verify(
    survey: Survey,
    smoothed: Smoothed,
    rounding: Rounding,
    candidates: Sequence[Candidate],
    split: Split,
    held_out: HeldOut,
    request: Request,
) -> Verified:
    """Build candidates as saved files, refitted if the effort pays for that, and pick the one to ship."""
    target = request.target
    settings = request.settings
    to_fit_on: Sequence[Batch] = ()
    if settings.work.refit:
        to_fit_on = survey.workload.affordable(split.calibration, settings.work.refit)

    def build(choices: Choices) -> Graphs:
        encode = refit.refit(choices, rounding, smoothed, target, to_fit_on)
        return build_files(choices, encode, smoothed, target)

    needs_large_batches = any(depends_on_batch(candidate.choices) for candidate in candidates)
    if needs_large_batches and not survey.metrics.is_user_function:
        held_out = with_large_batches(held_out, survey.workload, settings)
    return plans.verify(
        candidates, build, survey.prepared, target.backend, survey.baseline, held_out, settings
    )


def time_result(
    survey: Survey, smoothed: Smoothed, rounding: Rounding, verified: Verified, request: Request
) -> Benchmark:
    """Time and load the result beside the float model."""
    rounding.forget()
    prepared = survey.prepared
    target = request.target
    settings = request.settings
    build_exact = partial(build_files, {}, rounding.encode, smoothed, target)
    empty = benchmark.odd_inputs(prepared, survey.stress.coverage, survey.example.batch, settings.stress)
    return benchmark.benchmark(
        verified, build_exact, prepared, survey.scenario, empty, target.backend, settings
    )
