"""Runs a model on batches: side by side, or as a stream that carries its own state from step to step."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from bitwright.records import Array, Batch, Run, StatePairs, Tensors
from bitwright.support.threads import in_parallel

Results = Iterator[tuple[Batch, Tensors]]


def run_in_order(run: Run, batches: Iterable[Batch], state: StatePairs = ()) -> Results:
    """Yield each batch, with the state that this model really carried into it, and its outputs."""
    carried: dict[str, Array] = {}
    size = 0
    for batch in batches:
        if carried and batch.size == size:  # another number of streams starts afresh
            batch = replace(batch, inputs={**batch.inputs, **carried})
        outputs = run(batch.inputs)
        carried, size = {name: outputs[output] for output, name in state}, batch.size
        yield batch, outputs


def run_all(run: Run, batches: Iterable[Batch], state: StatePairs) -> Results:
    """A stream's steps run in order, so that its errors build up as they will in use."""
    if state:
        return run_in_order(run, batches, state)
    return in_parallel(lambda batch: (batch, run(batch.inputs)), batches)


def record_feeds(load: Callable[[], Run], batches: Sequence[Batch], state: StatePairs) -> Sequence[Batch]:
    """The batches with the model's state filled in, so that each can run alone."""
    return [batch for batch, _ in run_in_order(load(), batches, state)] if state else batches
