"""Transducers: the token error rate of greedy search, against the float model's tokens."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bitwright.metrics.arrays import Floats, require_finite
from bitwright.metrics.base import Metric
from bitwright.metrics.bounds import UNSEEN, bounded_score, jackknife_ratio
from bitwright.metrics.classification.probabilities import mean_divergence, softened
from bitwright.metrics.evidence import Evidence
from bitwright.metrics.language.texts import edit_distance
from bitwright.model.drivers.transducer import BLANK, LOGITS, OFFSETS, OWN_PATH, PATH, UNKNOWN
from bitwright.records import Array, Batch, Score, Tensors
from bitwright.support.errors import InputError

_RIVALS = 8  # symbols kept of each frame. By hand, as for CTC: the rest hold next to no probability


class _Digest(NamedTuple):
    rivals: Array  # [samples, frames, rivals]: the likeliest symbols along the float model's path
    log_p: Array  # [samples, frames, rivals]


def recognize_transducer(evidence: Evidence) -> str | None:
    """Say why the transducer metric applies to a model, or give None if it does not."""
    if PATH in evidence.batches[0].inputs:
        return "The model is a transducer, whose greedy search emits tokens."
    return None


def estimated_path(float_path: Array, choices: Array) -> Array:
    """Follow a candidate's greedy search through its teacher-forced choices.

    Most choices that differ only move a token by a frame or two, which is no error. So the search is followed
    while it is a token behind the float model or a token ahead, and is exact that far. After a real error it
    goes on from the float model's context, and so misses any further errors that the first one causes.

    Args:
        float_path: The token or the blank that the float model emitted at each frame, [frames].
        choices: The candidate's, for each of the driver's `OFFSETS` from that model's context,
            [offsets, frames].

    Returns:
        The token or the blank that the candidate would emit at each frame, [frames].
    """
    upcoming = [*float_path[float_path != BLANK].tolist(), BLANK]
    path = np.full_like(float_path, BLANK)
    float_count = 0  # of tokens so far
    count = 0  # of the float model's tokens that are in the candidate's context
    for frame, float_symbol in enumerate(float_path.tolist()):
        count = min(max(count, float_count + min(OFFSETS)), float_count + max(OFFSETS))
        symbol = choices[OFFSETS.index(count - float_count), frame]
        path[frame] = symbol
        if float_symbol != BLANK:
            float_count += 1
        if symbol == BLANK:
            continue
        if symbol == upcoming[count]:
            count += 1
        else:
            count = max(count, float_count)
    return path


def _logits(batch: Batch, outputs: Tensors) -> Array:
    """[offsets, samples, frames, symbols]."""
    logits = outputs[LOGITS]
    return logits.reshape(len(OFFSETS), *batch.inputs[PATH].shape, logits.shape[-1])


def _on_float_path(batch: Batch, outputs: Tensors) -> Array:
    """[samples, frames, symbols]."""
    return np.asarray(_logits(batch, outputs)[OFFSETS.index(0)])


def _log_p_among(rivals: Array, logits: Array) -> Array:
    among_rivals = require_finite(np.take_along_axis(logits, rivals, -1))
    return softened(among_rivals.astype(np.float64))


class TransducerMetric(Metric[_Digest, Floats]):
    """Counts the edits between two models' tokens. Its loss is their KL divergence at each frame.

    A saved model is scored on its own greedy search, and a trial plan on the `estimated_path`.

    Raises:
        InputError: If the model is not a transducer.
    """

    name = "transducer"
    description = "the token error rate of greedy search, with the float model's tokens as the truth"
    outputs = (LOGITS,)
    power = 1
    counts_decisions = True

    def __init__(self, evidence: Evidence) -> None:
        if not recognize_transducer(evidence):
            raise evidence.unfit(self.name, "an encoder, a decoder and a joiner, named by their folder")

    def digest(self, batch: Batch, outputs: Tensors) -> _Digest:
        logits = _on_float_path(batch, outputs)
        count = min(_RIVALS, logits.shape[-1])
        rivals = np.argpartition(logits, -count, axis=-1)[..., -count:].astype(np.int32)
        return _Digest(rivals, _log_p_among(rivals, logits))

    def distance(self, batch: Batch, digest: _Digest, outputs: Tensors) -> float:
        return mean_divergence(digest.log_p, _log_p_among(digest.rivals, _on_float_path(batch, outputs)))

    def observe(self, batch: Batch, digest: _Digest, outputs: Tensors) -> Floats:
        """Count the edits and the float model's tokens, as [samples, 2]."""
        choices = require_finite(_logits(batch, outputs)).argmax(-1)
        choices[choices == batch.inputs[UNKNOWN][:, None]] = BLANK
        table = np.zeros((batch.size, 2))
        for row, float_path in enumerate(batch.inputs[PATH]):
            if OWN_PATH in outputs:
                path = outputs[OWN_PATH][row]
            else:
                path = estimated_path(float_path, choices[:, row])
            float_tokens = float_path[float_path != BLANK]
            table[row] = [edit_distance(float_tokens, path[path != BLANK]), len(float_tokens)]
        return table

    def score(self, observed: Sequence[Floats], samples: int) -> Score:
        edits, lengths = np.concatenate(observed).T
        if not lengths.any():
            raise InputError(
                "The float model emits no tokens on the data, so there is no transcript to keep. Check that "
                "the samples hold speech, as the features that the model was trained on."
            )
        estimate = jackknife_ratio(edits, lengths)
        details = {"lines_changed": (edits > 0).mean(), "tokens": lengths.sum()}
        slack = 0.0 if estimate.value else UNSEEN / lengths.sum()
        return bounded_score(estimate, samples, details, slack)
