"""What every job that calibrates does first."""

from bitwright.data.split import Split
from bitwright.graph.prepare import Prepared
from bitwright.jobs.caching import Caches, caches
from bitwright.jobs.options import Request
from bitwright.metrics.task import Task
from bitwright.stages import prepare


def survey(prepared: Prepared, split: Split, request: Request) -> tuple[Task, Split, Caches]:
    """With the calibration part as the later stages take it."""
    task = prepare.survey(prepared, split, request.metric, request.settings.batch_size)
    split = prepare.unpadded(prepared, split, task)
    answers = caches(prepared, split, task.metric, request).scores
    task, split = prepare.close_calls_last(prepared, split, task, request.settings, answers)
    return task, split, caches(prepared, split, task.metric, request)
