"""Saves a model's statistics for later runs."""

from dataclasses import replace
from typing import Any

from bitwright.calibration import archive
from bitwright.calibration.activations import Calibrated
from bitwright.graph.load import Loaded
from bitwright.jobs.inputs import load_model, open_inputs, workspace
from bitwright.jobs.options import Paths, request_of
from bitwright.jobs.protected import each_file, input_files
from bitwright.jobs.surveying import survey
from bitwright.sources.resolve import Source, resolve_model
from bitwright.stages import calibrate as stage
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

    def preflight(source: Source, loaded: Loaded) -> None:
        check_writable(out, each_file(input_files(data, request, loaded)))
        archive.origins(files, loaded.fingerprint)

    def save(made: Calibrated, loaded: Loaded) -> dict[str, int]:
        if world().is_root:
            archive.save(out, made, loaded.fingerprint)
        return {"samples": made.samples, "tensors": len(made.statistics.tensors)}

    if data is None:
        with workspace(progress) as scratch, resolve_model(model, None, request.data_options) as source:
            preflight(source, loaded := load_model(model, source, scratch))
            return save(archive.load(files, loaded.fingerprint, scratch), loaded)
    alone = replace(request, calibrations=())  # the files are merged in, and do not steer the split
    with open_inputs(model, data, alone, progress, preflight) as (source, prepared, split):
        task, split, kept = survey(prepared, split, alone)
        made = stage.calibrate(prepared, split, task, settings, kept.statistics)
        if files:
            archive.save(own := prepared.scratch.new_path(), made, prepared.original.fingerprint)
            made = archive.load((own, *files), None, prepared.scratch)
        return save(made, prepared.original)
