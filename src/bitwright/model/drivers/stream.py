"""A model that carries its own state from each batch to the next, such as a voice detector."""

from collections.abc import Callable, Sequence

from bitwright.graph.load import Loaded
from bitwright.model.drivers.base import Call, Driver
from bitwright.model.drivers.decoding_loop import cached_step
from bitwright.model.running import run_in_order
from bitwright.records import Batch, DataOptions, Run, Signature


class Stream(Driver):
    """Its steps run in order, so that errors build up in the state as they will in use."""

    def __init__(self, graphs: Sequence[Loaded], options: DataOptions) -> None:
        super().__init__(graphs, options)
        self.state = options.state_pairs

    @classmethod
    def suits(cls, signature: Signature, batch: Batch, options: DataOptions) -> bool:
        return bool(options.state_pairs)

    def self_contained(self, load: Callable[[], Run], batches: Sequence[Batch]) -> Sequence[Batch]:
        return [batch for batch, _ in run_in_order(load(), batches, self.state)]

    def call_to_time(self, signature: Signature, batch: Batch, batch_size: int) -> Call:
        step = cached_step(signature, batch)  # the state may be a decoder's cache
        if step is None:
            return super().call_to_time(signature, batch, batch_size)
        return Call(step, is_cached_step=True)
