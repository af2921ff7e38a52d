"""Speech and text recognition: the character error rate against the float model's transcripts."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bitwright.metrics.base import UNSEEN, Floats, Metric, bounded, checked, ratio, real_positions
from bitwright.metrics.classification.classes import divergence, is_probability, log_probabilities
from bitwright.metrics.evidence import CLASS_WORDS, Evidence
from bitwright.records import Array, Batch, Score, Tensors
from bitwright.support.errors import InputError

_RIVALS = 8  # symbols kept of each frame. By hand: the rest hold next to no probability


def edit_distance(left: Array, right: Array) -> int:
    steps = np.arange(len(right) + 1)
    row = steps
    for done, symbol in enumerate(left, 1):
        reached = np.concatenate([[done], np.minimum(row[1:] + 1, row[:-1] + (right != symbol))])
        row = np.minimum.accumulate(reached - steps) + steps  # insertions, all at once
    return int(row[-1])


class _Digest(NamedTuple):
    lines: list[Array]
    rivals: Array  # [samples, frames, rivals]: the likeliest symbols
    log_p: Array  # [real frames, rivals]


class CtcMetric(Metric):
    name = "ctc"
    counts_decisions = True
    description = "the character error rate, with the float model's transcripts as the truth"
    power = 1

    def __init__(self, evidence: Evidence) -> None:
        self.outputs = (evidence.pick("ctc", (2, 3), *CLASS_WORDS),)
        examples, blank = evidence.all_of(self.outputs[0]), evidence.data_options.blank
        pairs = zip(evidence.batches, examples, strict=True)
        self._time_first = any(array.ndim == 3 and len(array) != batch.size for batch, array in pairs)
        self._probabilities = all(map(is_probability, examples))
        width = examples[0].shape[-1]
        if blank is not None and not -width <= blank < width:
            raise InputError(f"--blank is {blank}, and the model has {width} symbols.")
        chosen = np.concatenate([array.argmax(-1).reshape(-1) for array in examples])
        ends = (0, width - 1)  # where nearly every model keeps it; a dense line may use a letter more often
        counts = np.bincount(chosen, minlength=width)
        end = max(ends, key=lambda symbol: counts[symbol])
        usual = end if counts[end] >= counts.max() / 2 else int(counts.argmax())
        self.blank = usual if blank is None else blank % width

    def _frames(self, batch: Batch, outputs: Tensors) -> tuple[Array, Array]:
        """[samples, frames, symbols], and the frames that are not padding."""
        scores = outputs[self.outputs[0]]
        scores = scores[None] if scores.ndim == 2 else scores.swapaxes(0, 1) if self._time_first else scores
        mask = real_positions(batch, scores.shape)
        if mask is None and batch.mask is not None and len(batch.mask) == len(scores):
            mask = batch.mask[:, np.arange(scores.shape[1]) * batch.mask.shape[1] // max(scores.shape[1], 1)]
        return scores, np.ones(scores.shape[:2], bool) if mask is None else mask

    def _lines(self, scores: Array, mask: Array) -> list[Array]:
        paths = [path[real] for path, real in zip(scores.argmax(-1), mask, strict=True)]
        return [path[(np.diff(path, prepend=-1) != 0) & (path != self.blank)] for path in paths]

    def _among(self, scores: Array, mask: Array, rivals: Array) -> Floats:
        return log_probabilities(np.take_along_axis(scores, rivals, -1)[mask], self._probabilities)

    def digest(self, batch: Batch, outputs: Tensors) -> _Digest:
        scores, mask = self._frames(batch, outputs)
        count = min(_RIVALS, scores.shape[-1])
        rivals = np.argpartition(scores, -count, axis=-1)[..., -count:].astype(np.int32)
        return _Digest(self._lines(scores, mask), rivals, self._among(scores, mask, rivals))

    def distance(self, batch: Batch, digest: _Digest, outputs: Tensors) -> float:
        return divergence(digest.log_p, self._among(*self._frames(batch, outputs), digest.rivals))

    def observe(self, batch: Batch, digest: _Digest, outputs: Tensors) -> Floats:
        scores, mask = self._frames(batch, outputs)
        checked(scores.max(-1)[mask])
        label, table = batch.label, np.zeros((len(scores), 5))
        for place, (wanted, found) in enumerate(zip(digest.lines, self._lines(scores, mask), strict=True)):
            table[place, :2] = edit_distance(wanted, found), len(wanted)
            if label is not None and label.shape[:-1] == (len(scores),) and label.dtype.kind in "iu":
                truth = label[place][(label[place] >= 0) & (label[place] != self.blank)]
                table[place, 2:] = edit_distance(truth, wanted), edit_distance(truth, found), len(truth)
        return table

    def score(self, observed: Sequence[Floats], samples: int) -> Score:
        edits, lengths, before, after, labelled = np.concatenate(observed).T
        if not lengths.any():
            raise InputError(
                "The float model reads no characters in the data, so there is no transcript to keep. "
                "Check the data, its preprocessing and --blank."
            )
        drop, error, groups = ratio(edits, lengths)
        details = {"lines_changed": (edits > 0).mean(), "characters": lengths.sum()}
        if labelled.any():
            details |= {"float_cer": before.sum() / labelled.sum(), "cer": after.sum() / labelled.sum()}
        return bounded(drop, error, groups, samples, details, 0.0 if drop else UNSEEN / lengths.sum())
