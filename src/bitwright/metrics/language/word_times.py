"""The times of Whisper's words, which callers find from the decoder's attention to the encoder."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from scipy.ndimage import median_filter
from scipy.special import rel_entr

from bitwright.metrics.base import UNSEEN, Floats, Metric, bounded, checked, ratio
from bitwright.metrics.evidence import Evidence
from bitwright.records import Array, Batch, Score, Tensors
from bitwright.records.generation import CROSS_ATTENTIONS, Rules
from bitwright.support.errors import InputError

_COLLAR = 10  # frames of 0.02 seconds: the usual tolerance in scoring times
_USUAL_FILTER = 7  # frames: the default of Whisper's `median_filter_width`
_TINY = 1e-12

_Digest = list[tuple[Array, Array]]
"""For each sample: its attention, [heads, tokens, frames], and the frame of each token."""


def _attention_names(evidence: Evidence) -> tuple[str, ...]:
    return tuple(name for name in evidence.floats if name.startswith(CROSS_ATTENTIONS))


def has_word_times(evidence: Evidence) -> bool:
    config = evidence.data_options.generation_config or {}
    return bool(_attention_names(evidence) and config.get("alignment_heads"))


def _cheapest_path(costs: Floats) -> Array:
    """[tokens]: each token's first frame, by dynamic time warping through `costs`, [tokens, frames]."""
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
    """[tokens]: the frame at which each begins, from [heads, tokens, frames], as transformers finds it."""
    spread = np.maximum(attention.std(axis=1, keepdims=True), _TINY)
    standardized = (attention - attention.mean(axis=1, keepdims=True)) / spread
    smoothed = median_filter(standardized, (1, 1, filter_width), mode="mirror")
    return _cheapest_path(-smoothed.mean(axis=0).astype(np.float64))


def _frames_of_sound(batch: Batch, row: int, frames: int) -> int:
    """How many of the encoder's frames a clip fills. Its features are all alike after that."""
    features = batch.inputs.get("input_features")
    if features is None or features.ndim != 3:
        return frames
    differs = (features[row] != features[row, :, -1:]).any(axis=0)
    if not differs.any():
        return frames
    filled = (int(np.flatnonzero(differs)[-1]) + 1) / len(differs)
    return math.ceil(filled * frames)


class WordTimesMetric(Metric):
    """Only for an export that gives its cross-attentions. Its one detail, `timed_tokens`, is a count."""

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
        self._start = len(rules.prompt)
        self._filter_width = int(evidence.config("median_filter_width") or _USUAL_FILTER)

    def _attentions(self, batch: Batch, outputs: Tensors) -> Iterator[Array]:
        """Each sample's, as [heads, tokens, frames], without the prompt and the padding."""
        assert batch.mask is not None
        for row, length in enumerate(batch.mask.sum(axis=1)):
            heads = np.stack([outputs[name][row, head, self._start : length] for name, head in self._heads])
            frames = _frames_of_sound(batch, row, heads.shape[-1])
            yield checked(heads[..., :frames].astype(np.float32))

    def _frames(self, attention: Array) -> Array:
        """A single token has no spread to be standardized by, and so no time."""
        return token_frames(attention, self._filter_width) if attention.shape[1] > 1 else np.zeros(0, int)

    def digest(self, batch: Batch, outputs: Tensors) -> _Digest:
        return [(attention, self._frames(attention)) for attention in self._attentions(batch, outputs)]

    def distance(self, batch: Batch, digest: _Digest, outputs: Tensors) -> float:
        """The mean KL of a head's attention."""
        total = 0.0
        rows = 0
        for (wanted, _), found in zip(digest, self._attentions(batch, outputs), strict=True):
            total += float((rel_entr(wanted, np.maximum(found, _TINY)) - wanted + found).sum())
            rows += wanted.shape[0] * wanted.shape[1]
        return total / max(rows, 1)

    def observe(self, batch: Batch, digest: _Digest, outputs: Tensors) -> Floats:
        """[samples, 2]: the tokens that move, and all tokens."""
        counts = []
        for (_, wanted), attention in zip(digest, self._attentions(batch, outputs), strict=True):
            moved = np.abs(self._frames(attention) - wanted) > _COLLAR
            counts.append((moved.sum(), len(moved)))
        return np.array(counts, np.float64)

    def score(self, observed: Sequence[Floats], samples: int) -> Score:
        moved, tokens = np.concatenate(observed).T
        drop, error, groups = ratio(moved, tokens)
        slack = 0.0 if error else UNSEEN / max(tokens.sum(), 1)
        return bounded(drop, error, groups, samples, {"timed_tokens": tokens.sum()}, slack)
