"""Chooses the batches that calibration sees, or takes saved calibrations in its place."""

from collections.abc import Sequence
from dataclasses import replace

from bitwright import tuning
from bitwright.calibration import archive
from bitwright.calibration.activations import Calibrated, Origin
from bitwright.data.split import Split, joined
from bitwright.data.stress.base import Use
from bitwright.model.prepared import Prepared
from bitwright.model.stress import StressSource
from bitwright.model.workload import Workload
from bitwright.records import Batch, Settings
from bitwright.stages.calibrate.collect import collect
from bitwright.support.cache import Cache
from bitwright.support.cluster import world
from bitwright.support.errors import InputError
from bitwright.support.events import fall_back
from bitwright.support.files import PathLike


def calibrate(
    prepared: Prepared,
    split: Split,
    workload: Workload,
    stress: StressSource,
    settings: Settings,
    cache: Cache,
) -> Calibrated:
    """Observe the first calibration batches and their stress samples, and leave the rest for the search."""
    batches = split.calibration
    seen = _to_observe(batches, workload, settings.work.calibration)
    statistics, answers = cache.kept(
        "statistics",
        lambda: collect(prepared, _with_stress(prepared, seen, stress, settings), settings.seed),
        world(),
    )
    ids: list[int] = []
    for batch in seen:
        ids += batch.ids.tolist()
    origin = Origin(split.fingerprint, settings.seed, tuple(ids), split.keys(seen))

    unseen = batches[len(seen) :]
    if not unseen:
        fall_back(__name__, "There is one batch to calibrate on, so plans are tried on that one too.")
    return Calibrated(statistics, (origin,), unseen or batches, answers[-len(seen) :])


def _to_observe(batches: Sequence[Batch], workload: Workload, allowance: float) -> Sequence[Batch]:
    share = batches[: max(int(len(batches) * tuning.OBSERVED_SHARE), 1)]
    affordable = workload.affordable(share, allowance)
    if workload.ample_batches is None:
        return affordable
    cheap_batches = int(tuning.CHEAP_CALIBRATION_SHARE * allowance / workload.work)
    return affordable[: max(workload.ample_batches, cheap_batches)]


def _with_stress(
    prepared: Prepared, seen: Sequence[Batch], stress: StressSource, settings: Settings
) -> Sequence[Batch]:
    """Stress samples and then the batches that they are made from, each ready to run alone.

    The longest come first, so that the other workers are kept busy meanwhile.
    """
    derived: list[Batch] = []
    for inputs in stress.derive(seen, Use.CALIBRATION, settings.work.calibration):
        batches = inputs.driver.self_contained(prepared.open_reference, inputs.batches)
        if inputs.driver.state:  # some steps of a long stream will do
            stride = max(2 * len(batches) // len(seen), 1)
            batches = batches[::stride]
        derived += batches
    return joined(derived, prepared.driver.self_contained(prepared.open_reference, seen))


def reuse(prepared: Prepared, split: Split, files: Sequence[PathLike], seed: int) -> Calibrated:
    """Merge saved calibrations, and leave the search the batches that they did not see.

    Raises:
        InputError: If they are of another model, or split this data with another seed.
    """
    saved = archive.load(files, prepared.model.fingerprint, prepared.scratch)
    other_seeds = {origin.seed for origin in saved.origins if origin.data == split.fingerprint} - {seed}
    if other_seeds:
        raise InputError(
            f"A calibration split this data with seed {min(other_seeds)}, so with seed {seed} it would have "
            "seen the held-out samples. Use one seed throughout."
        )

    sources = saved.statistics.sources
    layers = [layer for layer in prepared.layers if layer.sites]
    covered = [layer for layer in layers if layer.source in sources]
    widths_agree = all(sources[layer.source].mean.shape[1] == layer.rows for layer in covered)
    if layers and not (covered and widths_agree):
        raise InputError("The calibration does not fit the model's layers. Run `bitwright calibrate` again.")

    for place, batch in enumerate(split.calibration):
        if split.seen.isdisjoint(batch.ids.tolist()):
            return replace(saved, unseen=split.calibration[place:])
    fall_back(__name__, "The calibration saw some of every batch that plans are tried on.")
    return replace(saved, unseen=split.calibration)
