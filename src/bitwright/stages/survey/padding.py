"""Spares calibration and the search the padding that changes no output."""

from functools import partial

from bitwright.backends import Mode, outputs_if_accepted
from bitwright.data.batches import without_padding
from bitwright.data.split import Split
from bitwright.metrics import MetricSet
from bitwright.model.agreement import disagreement
from bitwright.model.prepared import Prepared
from bitwright.model.workload import Example


def trim_padding(prepared: Prepared, split: Split, metrics: MetricSet, example: Example) -> Split:
    """Cut the calibration batches short, if that leaves the example's outputs as they are.

    Held-out samples stay as they were given, and so do all that a user's own function scores.
    """
    if metrics.is_user_function or prepared.driver.adds_inputs:
        return split
    trim = partial(without_padding, prepared.model.signature)
    short = trim(example.batch)
    if short is example.batch:
        return split
    outputs = outputs_if_accepted(prepared.open_reference(Mode.BRIEF), short.inputs)
    if outputs is None:
        return split
    expected = {}
    for name, array in outputs.items():
        same_part = tuple(slice(length) for length in array.shape)
        expected[name] = example.outputs[name][same_part]
    if disagreement(expected, outputs, prepared.half):
        return split
    return split.calibrating_on(trim)
