"""Tells a model's task from the names, shapes and values of its outputs."""

import numpy as np
from scipy.special import logsumexp

from bitwright.data.roles import is_cache
from bitwright.metrics.boxes import find_layout, in_pixels
from bitwright.metrics.classes import class_axis, is_probability
from bitwright.metrics.evidence import Evidence, says
from bitwright.records.batch import Array

EMBEDDING_WORDS = ("sentence_embedding", "embed", "last_hidden", "hidden_state", "pooler")
CLASS_WORDS = ("logit", "prob", "class", "softmax")
_WIDER_THAN_HIDDEN = 8192
_SHORTEST_CLIP = 2048
_IMAGENET = (1000, 1001)

Guess = tuple[str, str]
"""A metric's name, and the reason."""


def _is_distribution(array: Array) -> bool:
    if array.ndim < 2 or array.shape[class_axis(array)] < 2 or not array.size:
        return False
    logs = np.allclose(logsumexp(array.astype(np.float64), axis=class_axis(array)), 0, atol=1e-2)
    return bool(logs) or is_probability(array, class_axis(array))


def _language(seen: Evidence) -> Guess | None:
    cached = any(is_cache(spec.name) for spec in seen.signature.inputs)
    for name, array in seen.floats.items():
        if not seen.tokens or array.ndim != 3 or says(name, *EMBEDDING_WORDS):
            continue
        ids, width = seen.batches[0].inputs[seen.tokens], array.shape[-1]
        covers = seen.per_token(array) and width / 2 < ids.max(initial=0) + 1 <= width and says(name, "logit")
        if cached or width > _WIDER_THAN_HIDDEN or covers:
            return "perplexity", f"{name!r} scores a vocabulary of {width:,} for each token."
    return None


def _embedding(seen: Evidence) -> Guess | None:
    names = list(seen.floats)
    if seen.reading.pooling and not any(says(name, *CLASS_WORDS) for name in names):
        return "embedding", f"The model's vectors are pooled by {seen.reading.pooling!r}."
    if names and all(says(name, *EMBEDDING_WORDS) and seen.floats[name].ndim in (2, 3) for name in names):
        return "embedding", f"{names[0]!r} is a vector for each sample or token."
    if len(names) != 1:
        return None
    array = seen.floats[names[0]]
    if array.ndim == 2 and array.shape[1] >= 8 and not _is_distribution(array):
        lengths = np.linalg.norm(array.astype(np.float64), axis=1)
        if np.allclose(lengths, 1, atol=1e-2):
            return "embedding", f"{names[0]!r} is a vector of length one for each sample."
    wide = array.ndim in (2, 3) and array.shape[-1] >= 128
    masked = seen.tokens and seen.batches[0].mask is not None and seen.tokens == "input_ids"
    if wide and masked and not says(names[0], *CLASS_WORDS) and not _is_distribution(array):
        return "embedding", f"{names[0]!r} is a wide vector made from text."
    return None


def _classes(seen: Evidence) -> Guess | None:
    names, batch = list(seen.floats), seen.batches[0]
    if len(names) == 2 and all(says(name, "start_logit", "end_logit") for name in names):
        return "class", "The outputs score where an answer starts and ends."
    if len(names) != 1:
        return None
    name, array = names[0], seen.floats[names[0]]
    if array.size == batch.size:
        if all(is_probability(each.reshape(-1)) for each in seen.all_of(name)):
            return "class", f"{name!r} is a lone probability, which counts as two classes."
        return None
    if all(map(_is_distribution, seen.all_of(name))):
        return "class", f"{name!r} holds probabilities that sum to one."
    if (
        array.ndim < 2
        or array.shape[class_axis(array)] < 2
        or 0 <= array.min(initial=0) <= array.max(initial=0) <= 1
    ):
        return None
    width = array.shape[class_axis(array)]
    if says(name, *CLASS_WORDS):
        return "class", f"{name!r} scores {width:,} classes."
    label = batch.label
    if array.ndim == 2 and label is not None and label.dtype.kind in "biu" and label.size == len(array):
        agreed = (array.argmax(-1) == label.reshape(-1)).mean()
        if label.max() < width and agreed > 1 / width:
            return "class", f"{name!r} scores {width:,} classes, and the labels name them."
    if array.ndim == 2 and seen.picture is not None and width in _IMAGENET:
        return "class", f"{name!r} has a score for each ImageNet class."
    return None


def _detector(seen: Evidence) -> Guess | None:
    layout = find_layout(seen) if seen.picture is not None else None
    if layout and (
        says(layout.boxes, "box") or (in_pixels(layout, seen) and seen.floats[layout.boxes].ndim == 3)
    ):
        return "detection", f"{layout.boxes!r} holds boxes in an image."
    return None


def _lone_output(seen: Evidence) -> Guess | None:
    if len(seen.floats) != 1:
        return None
    ((name, array),) = seen.floats.items()
    size = seen.batches[0].size
    if (
        seen.tokens
        and array.size == size
        and not all(is_probability(x.reshape(-1)) for x in seen.all_of(name))
    ):
        return "rank", f"{name!r} is one score for each text, as a reranker gives."
    if array.ndim and array.shape[-1] >= _SHORTEST_CLIP and array.size <= 2 * size * array.shape[-1]:
        wave = array.reshape(-1, array.shape[-1]).astype(np.float64)
        power = (wave**2).sum()
        # Sound swings about zero, and neighbouring samples are alike, which is not so for scores or vectors.
        smooth = (wave[:, 1:] * wave[:, :-1]).sum() > 0.5 * power > 5 * wave.mean() ** 2 * wave.size
        if says(name, "audio", "wav") or (smooth and np.abs(wave).max() <= 2):
            return "audio", f"{name!r} is a waveform."
    scores = says(name, *CLASS_WORDS) or _is_distribution(array)
    if array.ndim == 3 and not seen.tokens and scores and array.shape[1] >= 8 and array.shape[2] >= 10:
        chosen = np.concatenate([each.argmax(-1).reshape(-1) for each in seen.all_of(name)])
        blanks = (0, -1) if seen.reading.blank is None else (seen.reading.blank,)
        if 0.3 < max((chosen == blank % array.shape[2]).mean() for blank in blanks) < 1:
            return "ctc", f"{name!r} scores symbols for each frame, and many frames are blank."
    return None


def guess(seen: Evidence) -> Guess:
    for rule in (_language, _detector, _lone_output, _embedding, _classes):
        if found := rule(seen):
            return found
    return "error", "The outputs do not show a known task."
