"""Runs a model on its first few batches, to choose its metric and the call to time."""

from bitwright.backends import outputs_if_accepted
from bitwright.data.split import Split
from bitwright.metrics import Evidence, Goal, MetricSet, choose_metric
from bitwright.model.drivers.base import Call, Driver
from bitwright.model.running import run_in_order
from bitwright.model.workload import Example
from bitwright.records import Batch, Run, Signature, Tensors
from bitwright.support.events import fall_back
from bitwright.support.scratch import Scratch

# Set by hand: enough samples to see the outputs' ranges, and fewer where inputs or outputs are large.
_EVIDENCE_SAMPLES = 32
_EVIDENCE_OF_LARGE_INPUTS = 4
_LARGE_INPUT_VALUES = 1e6
_MOST_OUTPUT_VALUES = 1e7


def choose_metrics(
    run: Run, signature: Signature, split: Split, goal: Goal, scratch: Scratch
) -> tuple[MetricSet, Example]:
    """Fit the metrics to a model's outputs.

    Args:
        run: The float model.
        signature: Its inputs and outputs.
        split: The data, of which a few calibration batches are run.
        goal: The metric and the budgets that the user asked for, if any.
        scratch: For what a user's own function keeps.

    Returns:
        The metrics, and the first batch with its outputs.
    """
    batches: list[Batch] = []
    outputs: list[Tensors] = []
    samples = 0
    input_values = 0
    output_values = 0
    for batch, result in run_in_order(run, split.calibration, split.state):
        batches.append(batch)
        outputs.append(result)
        samples += batch.size
        input_values += sum(array.size for array in batch.inputs.values())
        output_values += sum(array.size for array in result.values())
        enough = _EVIDENCE_OF_LARGE_INPUTS if input_values > _LARGE_INPUT_VALUES else _EVIDENCE_SAMPLES
        if samples >= enough or output_values > _MOST_OUTPUT_VALUES:
            break
    evidence = Evidence(signature, batches, outputs, split.data_options, split.calibration, run, scratch)
    return choose_metric(goal, evidence), Example(batches[0], outputs[0])


def choose_call(run: Run, driver: Driver, signature: Signature, batch: Batch, batch_size: int) -> Call:
    """The driver's typical call of `batch_size` samples, or the batch as it is if the model refuses that."""
    call = driver.call_to_time(signature, batch, batch_size)
    if outputs_if_accepted(run, call.inputs) is None:
        fall_back(__name__, "The model does not run on the batch to be timed, so the data's first is timed.")
        return Call(batch.inputs)
    return call
