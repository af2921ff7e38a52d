"""The times of Whisper's words, which callers find from the decoder's attention to the encoder."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.ndimage import median_filter
from scipy.special import rel_entr

from bitwright.metrics.arrays import Floats, require_finite
from bitwright.metrics.base import Metric
from bitwright.metrics.bounds import UNSEEN, bounded_score, jackknife_ratio
from bitwright.metrics.evidence import Evidence
from bitwright.records import Array, Batch, Score, Tensors
from bitwright.records.generation import CROSS_ATTENTIONS, Rules
from bitwright.support.errors import InputError

_COLLAR = 10  # frames of 0.02 seconds: the usual tolerance in scoring times
_USUAL_FILTER = 7  # frames: the default of Whisper's `median_filter_width`
_TINY = 1e-12  # a floor that keeps quotients and logarithms finite


class _Timing(NamedTuple):
    """The float model's alignment of one sample."""

    attention: Array  # [heads, tokens, frames]
    frames: Array  # [tokens]: where each begins


def _attention_names(evidence: Evidence) -> tuple[str, ...]:
    return tuple(name for name in evidence.floats if name.startswith(CROSS_ATTENTIONS))


def has_word_times(evidence: Evidence) -> bool:
    """Tell whether the model gives its cross-attentions, and its config names the heads that align words."""
    config = evidence.data_options.generation_config or {}
    return bool(_attention_names(evidence) and config.get("alignment_heads"))


def _cheapest_path(costs: Floats) -> Array:
    """Find the first frame of each of the [tokens], by dynamic time warping through [tokens, frames]."""
    tokens, frames = costs.shape
    totals = np.full((tokens + 1, frames + 1), np.inf)
    totals[0, 0] = 0
    for token, row in enumerate(costs):
        entering = np.minimum(totals[token, :-1], totals[token, 1:])
        sums = np.cumsum(row)
        totals[token + 1, 1:] = sums + np.minimum.accumulate(entering - (sums - row))

    first_frames = np.zeros(tokens, np.int64)
    token = tokens
    frame = frames
    while token > 0 and frame > 0:
        first_frames[token - 1] = frame - 1
        diagonal = totals[token - 1, frame - 1]
        above = totals[token - 1, frame]
        before = totals[token, frame - 1]
        if diagonal < min(above, before):
            token -= 1
            frame -= 1
        elif above < min(diagonal, before):
            token -= 1
        else:
            frame -= 1
    return first_frames


def token_frames(attention: Array, filter_width: int) -> Array:
    """Find the frame at which each token begins, as transformers does.

    Args:
        attention: The alignment heads' attention to the encoder, [heads, tokens, frames].
        filter_width: The width of the median filter, in frames.

    Returns:
        The frames, [tokens].
    """
    spread = np.maximum(attention.std(axis=1, keepdims=True), _TINY)
    standardized = (attention - attention.mean(axis=1, keepdims=True)) / spread
    smoothed = median_filter(standardized, (1, 1, filter_width), mode="mirror")
    return _cheapest_path(-smoothed.mean(axis=0).astype(np.float64))


def _frames_of_sound(batch: Batch, row: int, frames: int) -> int:
    """Count the encoder's frames that a clip fills. Its features are all alike after that."""
    features = batch.inputs.get("input_features")
    if features is None or features.ndim != 3:
        return frames
    differs = (features[row] != features[row, :, -1:]).any(axis=0)
    if not differs.any():
        return frames
    filled = (int(np.flatnonzero(differs)[-1]) + 1) / len(differs)
    return math.ceil(filled * frames)


class WordTimesMetric(Metric[list[_Timing], Floats]):
    """Compares the time of each token, for a model that `has_word_times`.

    Its one detail, `timed_tokens`, is a count.

    Raises:
        InputError: If the config names an alignment head that the decoder lacks.
    """

    name = "word_times"
    description = "the share of tokens whose time moves by over 0.2 seconds"
    power = 1
    gain = 0.1

    def __init__(self, evidence: Evidence, rules: Rules) -> None:
        self.outputs = _attention_names(evidence)
        config = evidence.data_options.generation_config or {}
        self._heads = [(f"{CROSS_ATTENTIONS}{layer}", head) for layer, head in config["alignment_heads"]]
        for name, head in self._heads:
            if name not in self.outputs or head >= evidence.floats[name].shape[1]:
                raise InputError(
                    f"The generation config's alignment_heads name head {head} of {name!r}, which the "
                    "decoder lacks. Correct them, or export the model without its attentions."
                )
        self._prompt_length = len(rules.prompt)
        model_config = evidence.data_options.model_config or {}
        self._filter_width = int(model_config.get("median_filter_width") or _USUAL_FILTER)

    def _attentions(self, batch: Batch, outputs: Tensors) -> Iterator[Array]:
        """Yield each sample's attention, [heads, tokens, frames], without the prompt and the padding."""
        assert batch.mask is not None
        for row, length in enumerate(batch.mask.sum(axis=1)):
            tokens = slice(self._prompt_length, length)
            heads = np.stack([outputs[name][row, head, tokens] for name, head in self._heads])
            frames = _frames_of_sound(batch, row, heads.shape[-1])
            yield require_finite(heads[..., :frames].astype(np.float32))

    def _frames(self, attention: Array) -> Array:
        if attention.shape[1] <= 1:  # a single token has no spread to be standardized by, and so no time
            return np.zeros(0, int)
        return token_frames(attention, self._filter_width)

    def digest(self, batch: Batch, outputs: Tensors) -> list[_Timing]:
        return [_Timing(attention, self._frames(attention)) for attention in self._attentions(batch, outputs)]

    def distance(self, batch: Batch, digest: list[_Timing], outputs: Tensors) -> float:
        """Compute the mean KL divergence of a head's attention."""
        total = 0.0
        rows = 0
        for timing, candidate in zip(digest, self._attentions(batch, outputs), strict=True):
            baseline = timing.attention
            # The last two terms allow for rows that no longer sum to one, once the padding is cut off.
            total += float((rel_entr(baseline, np.maximum(candidate, _TINY)) - baseline + candidate).sum())
            rows += baseline.shape[0] * baseline.shape[1]
        return total / max(rows, 1)

    def observe(self, batch: Batch, digest: list[_Timing], outputs: Tensors) -> Floats:
        """Count [samples, 2]: the tokens that move, and all tokens."""
        counts = []
        for timing, attention in zip(digest, self._attentions(batch, outputs), strict=True):
            moved = np.abs(self._frames(attention) - timing.frames) > _COLLAR
            counts.append((moved.sum(), len(moved)))
        return np.array(counts, np.float64)

    def score(self, observed: Sequence[Floats], samples: int) -> Score:
        moved, tokens = np.concatenate(observed).T
        estimate = jackknife_ratio(moved, tokens)
        slack = 0.0 if estimate.error else UNSEEN / max(tokens.sum(), 1)
        return bounded_score(estimate, samples, {"timed_tokens": tokens.sum()}, slack)
