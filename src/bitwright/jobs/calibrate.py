"""Saves a model's statistics for later runs."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Unpack

from bitwright.calibration import archive
from bitwright.calibration.activations import Calibrated
from bitwright.jobs.inputs import OpenModel, open_inputs, open_model, workspace
from bitwright.jobs.keywords import Keywords, ModelLike, with_keywords
from bitwright.jobs.options import Paths, Request, request_of
from bitwright.jobs.protected import each_file
from bitwright.jobs.surveying import survey
from bitwright.model.prepared import Prepared
from bitwright.report.types import CalibrationSummary
from bitwright.sources.resolve import resolve_model
from bitwright.stages.calibrate import batches as calibration
from bitwright.support.cluster import world
from bitwright.support.errors import InputError
from bitwright.support.events import Progress
from bitwright.support.files import PathLike, check_writable


@with_keywords
def calibrate(
    model: ModelLike,
    data: object,
    out: PathLike,
    *,
    merge: Paths = None,
    progress: Progress | None = None,
    **options: Unpack[Keywords],
) -> CalibrationSummary:
    """Write the statistics that `quantize(calibration=out)` reuses.

    It takes the same keywords as `quantize`, so that one set of options serves both. Those that only choose
    among plans, such as `prefer`, have no effect.

    Args:
        model: As for `quantize`.
        data: As for `quantize`. It may be None if there are files to merge.
        out: The file to write.
        merge: An earlier calibration of the same model, or several, to add in.
        progress: As for `quantize`.

    Returns:
        Counts of what the statistics cover.

    Raises:
        InputError: If the model, the data, a file to merge or an option cannot be used.
        OutputError: If the file cannot be written.
    """
    request = request_of(options, calibration=merge)
    if data is not None:
        return _calibrate_on_data(model, data, out, request, progress)
    if request.calibrations:
        return _merge_files(model, out, request, progress)
    raise InputError("There is nothing to calibrate on. Give data, or calibration files to merge.")


def _calibrate_on_data(
    model: ModelLike, data: object, out: PathLike, request: Request, progress: Progress | None
) -> CalibrationSummary:
    to_merge = request.calibrations
    request = replace(request, calibrations=())  # the files are merged in, and do not steer the split
    with open_inputs(model, data, request, progress, partial(_preflight, out, to_merge)) as inputs:
        surveyed = survey(inputs.prepared, inputs.split, request)
        prepared = surveyed.prepared
        cache = surveyed.caches.statistics
        calibrated = calibration.calibrate(
            prepared, surveyed.split, surveyed.workload, surveyed.stress, request.settings, cache
        )
        if to_merge:
            calibrated = _merged(calibrated, to_merge, prepared)
        return _save(calibrated, out, prepared.model.fingerprint)


def _merge_files(
    model: ModelLike, out: PathLike, request: Request, progress: Progress | None
) -> CalibrationSummary:
    with workspace(progress) as scratch, resolve_model(model, None, request.data_options) as source:
        opened = open_model(model, source, None, request, scratch)
        _preflight(out, request.calibrations, opened)
        fingerprint = opened.model.fingerprint
        calibrated = archive.load(request.calibrations, fingerprint, scratch)
        return _save(calibrated, out, fingerprint)


def _preflight(out: PathLike, to_merge: Sequence[PathLike], opened: OpenModel) -> None:
    """Fail if `out` cannot be written or is an input, or if a file to merge is of another model."""
    check_writable(out, each_file((*opened.files, *to_merge)))
    archive.origins(to_merge, opened.model.fingerprint)


def _merged(calibrated: Calibrated, files: Sequence[PathLike], prepared: Prepared) -> Calibrated:
    """Statistics are merged as they are loaded, so the new ones pass through a file too."""
    new_file = prepared.scratch.new_path()
    archive.save(new_file, calibrated, prepared.model.fingerprint)
    return archive.load((new_file, *files), None, prepared.scratch)


def _save(calibrated: Calibrated, out: PathLike, fingerprint: str) -> CalibrationSummary:
    if world().is_root:
        archive.save(out, calibrated, fingerprint)
    return {"samples": calibrated.samples, "tensors": len(calibrated.statistics.tensors)}
