"""What every job that calibrates does first: see what the float model does with the data."""

from dataclasses import dataclass, replace

from bitwright.backends import Mode
from bitwright.backends.measured import processor_of
from bitwright.data.split import Split
from bitwright.jobs.caching import Caches, caches
from bitwright.jobs.options import Request
from bitwright.metrics import MetricSet
from bitwright.metrics.evaluation import Baseline
from bitwright.model.prepared import Prepared
from bitwright.model.scenario import Scenario
from bitwright.model.stress import StressSource
from bitwright.model.teacher import Teacher
from bitwright.model.workload import Example, Workload
from bitwright.recipes.plan import Plan, recipes_for
from bitwright.records import Settings
from bitwright.stages.survey import attention, coverage, first_runs, low_margins, padding, sizes


@dataclass(frozen=True, eq=False)
class Survey:
    """The values that the survey's stages made. A job hands each later stage those that it uses."""

    prepared: Prepared
    """With attention's products among its layers, where they are offered a kernel."""
    split: Split
    """As the later stages take it."""
    baseline: Baseline
    example: Example
    workload: Workload
    scenario: Scenario
    stress: StressSource
    caches: Caches

    @property
    def metrics(self) -> MetricSet:
        return self.baseline.metrics


def survey(prepared: Prepared, split: Split, request: Request) -> Survey:
    """Choose the metrics, size up the work, and ready the data."""
    settings = request.settings
    driver = prepared.driver
    signature = prepared.model.signature
    driver.announce()
    teacher = Teacher(prepared.model, prepared.scratch)

    run = prepared.open_reference(Mode.BRIEF)
    completed = split.with_each(teacher.complete)
    metrics, example = first_runs.choose_metrics(run, signature, completed, request.metric, prepared.scratch)
    call = first_runs.choose_call(run, driver, signature, example.batch, settings.batch_size)
    del run
    measured = sizes.measure_sizes(prepared, example, call, metrics)
    workload = measured.workload

    split = padding.trim_padding(prepared, split, metrics, example)
    cache = caches(prepared, split, metrics, request).scores
    split, answers = low_margins.move_last(prepared, split, metrics, example, workload, settings, cache)
    kept = caches(prepared, split, metrics, request)  # keyed anew, since the samples may have a new order
    needed = _batches_needed(split, workload, settings, driver.most_checked)
    if driver.most_checked:  # so that no stage has it decide on more
        split = needed
    loops = teacher.decide_ahead(needed.calibration, needed.held_out, call.inputs, kept.statistics)
    scenario = Scenario(call, measured.shapes, loops)

    if settings.stress:
        covered = coverage.stressed(prepared, split, metrics, example.batch, scenario, kept.statistics)
    else:
        covered = coverage.unstressed(prepared, split)
    covered = replace(covered, stressors=tuple(map(teacher.completing, covered.stressors)))
    can_be_scored = not metrics.is_user_function
    stress = StressSource(
        covered, driver, workload.work, settings.seed, can_be_scored, metrics.counts_decisions
    )

    planned = recipes_for(request.plan or Plan({}), prepared.layers + prepared.products)
    processor = processor_of(request.target.backend, settings)
    prepared = attention.with_products(prepared, measured.shapes, processor, settings.threads, planned)
    prepared = replace(prepared, masked=measured.masked)
    baseline = Baseline(metrics, prepared.open_reference, answers, kept.scores)
    completed = split.calibrating_on(teacher.complete).checking_on(teacher.complete_for_check)
    return Survey(prepared, completed, baseline, example, workload, scenario, stress, kept)


def _batches_needed(split: Split, workload: Workload, settings: Settings, most_checked: int | None) -> Split:
    """The split with only the batches that the effort pays for."""
    effort = settings.work
    to_calibrate = len(workload.affordable(split.calibration, effort.calibration))
    to_search = len(workload.affordable(split.calibration, effort.search))
    held_out = workload.affordable(split.held_out, effort.verification)[:most_checked]
    return replace(split, calibration=split.calibration[: to_calibrate + to_search], held_out=held_out)
