"""Speech and text recognition: the character error rate against the float model's transcripts."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bitwright.metrics.arrays import Flags, Floats, position_mask, require_finite
from bitwright.metrics.base import Metric
from bitwright.metrics.bounds import UNSEEN, bounded_score, jackknife_ratio
from bitwright.metrics.classification.probabilities import is_probability, log_probabilities, mean_divergence
from bitwright.metrics.evidence import CLASS_WORDS, Evidence
from bitwright.metrics.language.texts import edit_distance
from bitwright.records import Array, Batch, Score, Tensors
from bitwright.support.errors import InputError

_RIVALS = 8  # symbols kept of each frame. By hand: the rest hold next to no probability


class _Digest(NamedTuple):
    transcripts: list[Array]  # each sample's symbols
    rivals: Array  # [samples, frames, rivals]: the likeliest symbols
    log_p: Array  # [real frames, rivals]


def _find_blank(examples: Sequence[Array], stated: int | None) -> int:
    """Take the blank symbol that the user stated, or find it from the float model's [..., symbols]."""
    symbols = examples[0].shape[-1]
    if stated is not None:
        if not -symbols <= stated < symbols:
            raise InputError(f"--blank is {stated}, and the model has {symbols} symbols.")
        return int(stated % symbols)
    chosen = np.concatenate([scores.argmax(-1).reshape(-1) for scores in examples])
    counts = np.bincount(chosen, minlength=symbols)
    # Nearly every model keeps it first or last, and a dense line may use a letter more often.
    commoner_end = max((0, symbols - 1), key=lambda symbol: counts[symbol])
    if counts[commoner_end] >= counts.max() / 2:
        return int(commoner_end)
    return int(counts.argmax())


class CtcMetric(Metric[_Digest, Floats]):
    """Compares the transcripts that greedy CTC decoding gives.

    Raises:
        InputError: If the blank that the user stated is none of the model's symbols.
    """

    name = "ctc"
    description = "the character error rate, with the float model's transcripts as the truth"
    power = 1
    counts_decisions = True

    def __init__(self, evidence: Evidence) -> None:
        output = evidence.pick("ctc", (2, 3), *CLASS_WORDS)
        examples = evidence.all_of(output)
        pairs = zip(evidence.batches, examples, strict=True)
        self.outputs = (output,)
        self._is_time_first = any(scores.ndim == 3 and len(scores) != batch.size for batch, scores in pairs)
        self._are_probabilities = all(map(is_probability, examples))
        self._blank = _find_blank(examples, evidence.data_options.blank)

    def _frames(self, batch: Batch, outputs: Tensors) -> tuple[Array, Flags]:
        """Give the scores as [samples, frames, symbols], and the [samples, frames] that are not padding."""
        scores = outputs[self.outputs[0]]
        if scores.ndim == 2:
            scores = scores[None]
        elif self._is_time_first:
            scores = scores.swapaxes(0, 1)
        samples, frames = scores.shape[:2]

        mask = position_mask(batch, scores.shape)
        if mask is not None:
            return scores, mask
        if batch.mask is not None and len(batch.mask) == samples:  # the model changes the rate of the frames
            input_positions = np.arange(frames) * batch.mask.shape[1] // max(frames, 1)
            return scores, batch.mask[:, input_positions]
        return scores, np.ones((samples, frames), bool)

    def _transcripts(self, scores: Array, mask: Flags) -> list[Array]:
        transcripts = []
        for padded_path, real in zip(scores.argmax(-1), mask, strict=True):
            path = padded_path[real]
            is_new = np.diff(path, prepend=-1) != 0
            transcripts.append(path[is_new & (path != self._blank)])
        return transcripts

    def _log_p_among(self, rivals: Array, scores: Array, mask: Flags) -> Floats:
        return log_probabilities(np.take_along_axis(scores, rivals, -1)[mask], self._are_probabilities)

    def digest(self, batch: Batch, outputs: Tensors) -> _Digest:
        scores, mask = self._frames(batch, outputs)
        count = min(_RIVALS, scores.shape[-1])
        rivals = np.argpartition(scores, -count, axis=-1)[..., -count:].astype(np.int32)
        return _Digest(self._transcripts(scores, mask), rivals, self._log_p_among(rivals, scores, mask))

    def distance(self, batch: Batch, digest: _Digest, outputs: Tensors) -> float:
        scores, mask = self._frames(batch, outputs)
        return mean_divergence(digest.log_p, self._log_p_among(digest.rivals, scores, mask))

    def observe(self, batch: Batch, digest: _Digest, outputs: Tensors) -> Floats:
        """Count edits and lengths, as [samples, 5].

        The columns are the edits between the two transcripts, and the length of the float model's. Where
        there are labels, each model's edits from the label follow, and the label's length.
        """
        scores, mask = self._frames(batch, outputs)
        require_finite(scores.max(-1)[mask])
        label = batch.label
        if label is not None and (label.shape[:-1] != (len(scores),) or label.dtype.kind not in "iu"):
            label = None

        table = np.zeros((len(scores), 5))
        transcripts = zip(digest.transcripts, self._transcripts(scores, mask), strict=True)
        for row, (baseline, candidate) in enumerate(transcripts):
            table[row, :2] = [edit_distance(baseline, candidate), len(baseline)]
            if label is not None:
                truth = label[row][(label[row] >= 0) & (label[row] != self._blank)]
                table[row, 2:] = [edit_distance(truth, baseline), edit_distance(truth, candidate), len(truth)]
        return table

    def score(self, observed: Sequence[Floats], samples: int) -> Score:
        edits, lengths, float_errors, errors, label_lengths = np.concatenate(observed).T
        if not lengths.any():
            raise InputError(
                "The float model reads no characters in the data, so there is no transcript to keep. "
                "Check the data, its preprocessing and --blank."
            )
        estimate = jackknife_ratio(edits, lengths)
        details = {"lines_changed": (edits > 0).mean(), "characters": lengths.sum()}
        if label_lengths.any():
            details["float_cer"] = float_errors.sum() / label_lengths.sum()
            details["cer"] = errors.sum() / label_lengths.sum()
        slack = 0.0 if estimate.value else UNSEEN / lengths.sum()
        return bounded_score(estimate, samples, details, slack)
