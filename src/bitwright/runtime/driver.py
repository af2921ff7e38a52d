"""Runs a streaming model step by step on its own state, so that its errors build up as they will in use."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from bitwright.records.batch import Array, Batch, Tensors
from bitwright.records.reading import StatePairs


def run_in_order(
    run: Callable[[Tensors], Tensors], batches: Iterable[Batch], state_pairs: StatePairs = ()
) -> Iterator[tuple[Batch, Tensors]]:
    """Yield each batch, with the state that this model really carried into it, and its outputs."""
    carried: dict[str, Array] = {}
    size = 0
    for batch in batches:
        if carried and batch.size == size:  # another number of streams starts afresh
            batch = replace(batch, inputs={**batch.inputs, **carried})
        outputs = run(batch.inputs)
        carried, size = {name: outputs[output] for output, name in state_pairs}, batch.size
        yield batch, outputs
