"""Runs a model on batches: side by side, or in order with a state that each hands to the next."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from bitwright.records import Array, Batch, Run, StatePairs, Tensors
from bitwright.support.threads import in_parallel

Results = Iterator[tuple[Batch, Tensors]]


def run_in_order(run: Run, batches: Iterable[Batch], state: StatePairs = ()) -> Results:
    """Yield each batch, with the state that this model really carried into it, and its outputs."""
    carried: dict[str, Array] = {}
    streams = 0
    for batch in batches:
        if carried and batch.size == streams:  # another number of streams starts afresh
            batch = replace(batch, inputs={**batch.inputs, **carried})
        outputs = run(batch.inputs)
        carried = {name: outputs[output] for output, name in state}
        streams = batch.size
        yield batch, outputs


def run_all(run: Run, batches: Iterable[Batch], state: StatePairs) -> Results:
    """Like `run_in_order`, but on all cores if there is no state."""
    if state:
        return run_in_order(run, batches, state)
    return in_parallel(lambda batch: (batch, run(batch.inputs)), batches)


def row_outputs(outputs: Tensors) -> dict[str, Array]:
    """The outputs with no more than a row for each sample, which are small enough to keep for all."""
    return {name: array for name, array in outputs.items() if array.ndim < 3}
