"""Saves a model's statistics for later runs."""

from dataclasses import replace
from typing import Any

from bitwright.calibration import archive
from bitwright.calibration.activations import Calibrated
from bitwright.jobs.inputs import OpenModel, open_inputs, open_model, workspace
from bitwright.jobs.options import Paths, request_of
from bitwright.jobs.protected import each_file
from bitwright.jobs.surveying import survey
from bitwright.sources.resolve import resolve_model
from bitwright.stages.calibrate import batches as stage
from bitwright.support.cluster import world
from bitwright.support.errors import InputError
from bitwright.support.events import Progress
from bitwright.support.files import PathLike, check_writable


def calibrate(
    model: Any,
    data: Any,
    out: PathLike,
    *,
    merge: Paths = None,
    progress: Progress | None = None,
    **options: Any,
) -> dict[str, int]:
    """Write the statistics that `quantize(calibration=out)` reuses, and return counts of what they cover.

    `merge` names earlier calibrations of the same model to add in. With them, `data` may be None.
    """
    request = request_of(options, calibration=merge)
    files, settings = request.calibrations, request.settings
    if data is None and not files:
        raise InputError("There is nothing to calibrate on. Give data, or calibration files to merge.")

    def preflight(opened: OpenModel) -> None:
        check_writable(out, each_file(opened.files))
        archive.origins(files, opened.model.fingerprint)

    def save(made: Calibrated, fingerprint: str) -> dict[str, int]:
        if world().is_root:
            archive.save(out, made, fingerprint)
        return {"samples": made.samples, "tensors": len(made.statistics.tensors)}

    if data is None:
        with workspace(progress) as scratch, resolve_model(model, None, request.data_options) as source:
            opened = open_model(model, source, None, request, scratch)
            preflight(opened)
            fingerprint = opened.model.fingerprint
            return save(archive.load(files, fingerprint, scratch), fingerprint)

    alone = replace(request, calibrations=())  # the files are merged in, and do not steer the split
    with open_inputs(
        model, data, alone, progress, lambda opened: preflight(replace(opened, files=(*opened.files, *files)))
    ) as inputs:
        surveyed = survey(inputs.prepared, inputs.split, alone)
        prepared = surveyed.prepared
        fingerprint = prepared.model.fingerprint
        made = stage.calibrate(
            prepared, surveyed.split, surveyed.workload, surveyed.stress, settings, surveyed.caches.statistics
        )
        if files:
            own = prepared.scratch.new_path()
            archive.save(own, made, fingerprint)
            made = archive.load((own, *files), None, prepared.scratch)
        return save(made, fingerprint)
