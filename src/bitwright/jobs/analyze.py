"""Measures a model's layers without writing a model."""

from collections.abc import Iterable
from typing import Any

from bitwright.calibration.archive import first_seed
from bitwright.files import PathLike
from bitwright.jobs import describe, stages
from bitwright.jobs.job import MetricChoice, open_job
from bitwright.jobs.options import default_config, divide, given_config, paths
from bitwright.records.config import AnalysisConfig
from bitwright.records.progress import Progress, silent


def analyze(
    model: Any,
    data: Any,
    max_drop: float | None = None,
    *,
    metric: MetricChoice = "auto",
    config: AnalysisConfig | str | None = None,
    calibration: PathLike | Iterable[PathLike] | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Each layer's sensitivity with its class and advice, and the estimated front of accuracy against size
    and speed. The arguments are those of `quantize`.
    """
    given, files = given_config(config, max_drop), paths(calibration)
    settings, reading = divide(options, first_seed(files))
    with open_job(model, data, reading, metric, settings, progress or silent) as job:
        chosen = given or default_config(job.metric)
        calibrated = stages.calibration(job, files)
        context = stages.smoothed(job, calibrated.statistics)
        search = stages.searching(job, context, calibrated.unseen, chosen)
        found = (
            describe.plain(describe.analysis(job, calibrated, context, search, chosen, None))
            if search
            else {}
        )
        return dict(job.cluster.broadcast(found))
