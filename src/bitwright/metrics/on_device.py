"""Carries a score over from the CPU to a device that is too slow here to run all samples.

Both run the same few calls. A drop grows with the noise in the outputs, which is steady on so few, so the
drop that the CPU showed on all samples is raised by as much as the device is noisier.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from bitwright import tuning
from bitwright.backends.device import Device
from bitwright.graph.analysis.weight_readers import multiplies
from bitwright.metrics.metric_set import MetricSet
from bitwright.records import Array, Batch, Score, Tensors
from bitwright.records.findings import DeviceCheck
from bitwright.records.wording.verdict import some
from bitwright.support.scratch import Scratch

_ROUNDING_NOISE = 1e-10  # about what float32 leaves in a deep model's outputs, as a share of their power


@dataclass(frozen=True, eq=False)
class Witness:
    """One call of one graph, with what the CPU made of it."""

    batch: Batch
    """Its inputs, and where they are padding."""
    in_float: Tensors
    """The float model's outputs."""
    on_cpu: Tensors
    """The candidate's."""


def check_on_device(
    device: Device, graphs: Sequence[tuple[Path, Sequence[Witness]]], scratch: Scratch
) -> DeviceCheck:
    """Run each of a candidate's files on a device, and compare the noise there with that on the CPU.

    Raises:
        RunError: If the device cannot load or run one.
    """
    on_device: Counter[str] = Counter()
    on_cpu: Counter[str] = Counter()
    cpu_noises = []
    device_noises = []
    for path, witnesses in graphs:
        run = device.run(path, [witness.batch.inputs for witness in witnesses], scratch)
        on_device.update(run.on_device)
        on_cpu.update(run.on_cpu)
        for witness, outputs in zip(witnesses, run.outputs, strict=True):
            names = _compared_outputs(witness, outputs)
            cpu_noises.append(_noise(witness, witness.on_cpu, names))
            device_noises.append(_noise(witness, outputs, names))

    cpu_noise = float(np.mean(cpu_noises)) + _ROUNDING_NOISE
    device_noise = float(np.mean(device_noises)) + _ROUNDING_NOISE
    return DeviceCheck(
        name=device.name,
        version=device.version,
        is_emulated=run.is_emulated,
        calls=len(device_noises),
        cpu_error=100 * math.sqrt(cpu_noise),
        error=100 * math.sqrt(device_noise),
        nodes=on_device.total() + on_cpu.total(),
        on_cpu=dict(on_cpu.most_common()),
        misplacement=_misplacement(device, on_device, on_cpu),
    )


def carried_to_device(metrics: MetricSet, score: Score, check: DeviceCheck) -> Score:
    """Raise a score from the CPU to what is expected on the device. It is never lowered."""
    parts = []
    for criterion, part in metrics.verdicts(score):
        growth = check.error_ratio**criterion.metric.power if math.isfinite(check.error) else 1
        parts.append(_grown(part, max(growth, 1), _failure(check)))
    return metrics.joined(parts) if math.isfinite(score.drop) else score


def _grown(score: Score, growth: float, failure: str | None) -> Score:
    """A drop under 0 is luck, which more noise does not add to."""
    added = (growth - 1) * max(score.drop, 0)
    margin = growth * (score.upper - score.drop)
    return replace(
        score,
        drop=score.drop + added,
        upper=score.drop + added + margin,
        standard_error=growth * score.standard_error,
        failure=score.failure or failure,
    )


def _failure(check: DeviceCheck) -> str | None:
    if check.misplacement:
        return check.misplacement
    if not math.isfinite(check.error):
        return f"On {check.name} its outputs are not finite, where the float model's are."
    if check.error_ratio > tuning.MOST_DEVICE_ERROR_RATIO and check.error > tuning.HARMLESS_DEVICE_ERROR:
        return (
            f"On {check.name} its outputs are {check.error:.3g}% off the float model's, and on the CPU only "
            f"{check.cpu_error:.3g}%, so the CPU's score says nothing of the device."
        )
    return None


def _compared_outputs(witness: Witness, of_device: Tensors) -> list[str]:
    """The floats, since a label changes by leaps; or all numbers, if there are no floats."""
    shared = [name for name in of_device if name in witness.in_float and name in witness.on_cpu]
    return [name for name in shared if witness.in_float[name].dtype.kind == "f"] or shared


def _noise(witness: Witness, outputs: Tensors, names: Sequence[str]) -> float:
    """The mean over the outputs of their squared error, as a share of the float model's power."""
    shares = []
    for name in names:
        expected, found = _lined_up(witness.in_float[name], outputs[name], witness.batch)
        power = np.square(expected).sum()
        if not np.isfinite(found).all():
            return math.inf
        if power:
            shares.append(np.square(found - expected).sum() / power)
    return float(np.mean(shares)) if shares else 0.0


def _lined_up(expected: Array, found: Array, batch: Batch) -> tuple[Array, Array]:
    """The finite entries outside the padding. Lists of what passed a threshold are cut to the shorter."""
    common = tuple(slice(length) for length in map(min, expected.shape, found.shape))
    expected = np.asarray(expected[common], np.float64)
    found = np.asarray(found[common], np.float64)
    mask = batch.mask_of(expected.shape)
    if mask is not None and expected.ndim > mask.ndim:
        expected = expected[mask]
        found = found[mask]
    is_finite = np.isfinite(expected)
    return expected[is_finite], found[is_finite]


def _misplacement(device: Device, on_device: Counter[str], on_cpu: Counter[str]) -> str | None:
    """Products are nearly all of the work. Arithmetic on shapes is many nodes, and belongs on the CPU."""
    all_nodes = on_device + on_cpu
    products = [op for op in all_nodes if multiplies(op)]
    counted = products or list(all_nodes)
    left = sum(on_cpu[op] for op in counted)
    total = sum(all_nodes[op] for op in counted)
    if left <= tuning.MOST_LEFT_TO_CPU * total:
        return None
    kinds = some([op for op in counted if on_cpu[op]])
    return (
        f"{device.name} would mostly not run it: {left} of its {total} "
        f"{'products' if products else 'nodes'} fall back to the CPU ({kinds})."
    )
