"""Saves a model's statistics for later runs."""

import os
from collections.abc import Iterable
from typing import Any

from bitwright.calibration import archive
from bitwright.calibration.activations import Statistics
from bitwright.errors import InputError
from bitwright.files import PathLike, check_writable
from bitwright.graph.load import Loaded, load
from bitwright.jobs import stages
from bitwright.jobs.job import open_job
from bitwright.jobs.options import divide, paths
from bitwright.jobs.workspace import workspace
from bitwright.models.sources import Source, resolve_model
from bitwright.records.progress import Progress, silent


def calibrate(
    model: Any,
    data: Any,
    out: PathLike,
    *,
    merge: PathLike | Iterable[PathLike] | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> dict[str, int]:
    """Write the statistics that `quantize(calibration=out)` reuses, and return counts of what they cover.

    `merge` names earlier calibrations of the same model to add in. With them, `data` may be None.
    """
    files = paths(merge)
    settings, reading = divide(options, archive.first_seed(files))
    if data is None and not files:
        raise InputError("There is nothing to calibrate on. Give data, or calibration files to merge.")

    def preflight(source: Source, loaded: Loaded) -> None:
        check_writable(out, [*loaded.files, *files, *([data] if isinstance(data, str | os.PathLike) else [])])
        archive.origins(files, loaded.fingerprint)

    if data is None:
        with workspace() as store, resolve_model(model, None, reading) as source:
            preflight(source, loaded := load(source.onnx, store))
            return _merge(files, out, loaded, Statistics.within(store.new_path("")))
    with open_job(model, data, reading, "error", settings, progress or silent, preflight) as job:
        made, store = stages.calibration(job), job.prepared.store
        if job.cluster.is_root:
            own = store.new_path("") if files else out
            archive.save(own, made.statistics, job.loaded.fingerprint, made.origins)
            if files:
                return _merge((own, *files), out, job.loaded, Statistics.within(store.new_path("")))
        return _counts(made.statistics, list(made.origins))


def _merge(files: tuple[PathLike, ...], out: PathLike, loaded: Loaded, into: Statistics) -> dict[str, int]:
    origins = archive.origins(files, loaded.fingerprint)
    archive.load(files, into)
    archive.save(out, into, loaded.fingerprint, origins)
    return _counts(into, origins)


def _counts(statistics: Statistics, origins: list[archive.Origin]) -> dict[str, int]:
    return {
        "samples": sum(len(origin.samples) for origin in origins),
        "tensors": len(list(statistics.tensors)),
    }
