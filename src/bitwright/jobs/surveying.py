"""What every job that calibrates does first."""

from dataclasses import replace

from bitwright.data.split import Split
from bitwright.graph.prepare import Prepared
from bitwright.jobs.caching import Caches, caches
from bitwright.jobs.options import Request
from bitwright.metrics.task import Task, Writing
from bitwright.records.generation import ENCODER
from bitwright.stages import generate, prepare, stress
from bitwright.stages.stress_texts import WithTexts


def survey(prepared: Prepared, split: Split, request: Request) -> tuple[Task, Split, Caches]:
    """With the data as the later stages take it."""
    if prepared.original.graphs:
        return _with_texts(prepared, split, request)
    task = prepare.survey(prepared, split, request.metric, request.settings.batch_size)
    split = prepare.unpadded(prepared, split, task)
    answers = caches(prepared, split, task.metric, request).scores
    task, split = prepare.close_calls_last(prepared, split, task, request.settings, answers)
    kept = caches(prepared, split, task.metric, request)
    signature = prepared.original.signature
    coverage = stress.coverage(prepared, signature, split, task, request.settings.stress, kept.statistics)
    return replace(task, coverage=coverage), split, kept


def _with_texts(prepared: Prepared, split: Split, request: Request) -> tuple[Task, Split, Caches]:
    rules, work = generate.rules_for(split.data_options), request.settings.work
    texts = generate.Texts(prepared.original, prepared.scratch, rules)
    extended = split.with_each(texts.extend)
    task = prepare.survey(prepared, extended, request.metric, request.settings.batch_size)
    kept, step = caches(prepared, split, task.metric, request), texts.cached_step(task.timed)
    used = sum(len(task.affordable(split.calibration, x)) for x in (work.calibration, work.search))
    needed = split.calibration[:used], task.affordable(split.held_out, work.verification)
    steps = texts.write_ahead(needed, kept.statistics)
    signature = prepared.original.graphs[ENCODER].signature
    coverage = stress.coverage(prepared, signature, split, task, request.settings.stress, kept.statistics)
    stressors = tuple(WithTexts(each, signature, texts.extend) for each in coverage.stressors)
    task = replace(task, writing=Writing(rules, steps, step), coverage=replace(coverage, stressors=stressors))
    return task, extended, kept
