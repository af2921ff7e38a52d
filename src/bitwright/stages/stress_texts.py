"""Stress samples for an encoder and a decoder."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from bitwright.data.stress.base import Stressor, Use
from bitwright.records import Batch, Signature


class WithTexts(Stressor):
    """Another kind, made of the encoder's inputs, with the text that the float model then writes for each."""

    def __init__(self, inner: Stressor, encoder: Signature, extend: Callable[[Batch], Batch]) -> None:
        self.name = inner.name
        self.share = inner.share
        self.allowance = inner.allowance
        self._inner = inner
        self._encoder = encoder
        self._extend = extend

    def _without_text(self, batch: Batch) -> Batch:
        inputs = {spec.name: batch.inputs[spec.name] for spec in self._encoder.inputs}
        return replace(batch, inputs=inputs, mask=batch.source_mask, source_mask=None)

    def derive(self, batches: Sequence[Batch], use: Use, most: float, seed: int) -> Sequence[Batch]:
        sources = [self._without_text(batch) for batch in batches]
        return [self._extend(batch) for batch in self._inner.derive(sources, use, most, seed)]
