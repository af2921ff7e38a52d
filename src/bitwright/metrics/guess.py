"""Tells a model's task from the names, shapes and values of its outputs. Its thresholds are by hand."""

import numpy as np
from scipy.special import logsumexp

from bitwright.data.roles import is_cache
from bitwright.metrics.boxes import find_layout
from bitwright.metrics.classes import class_axis, is_probability
from bitwright.metrics.evidence import CLASS_WORDS, EMBEDDING_WORDS, Evidence, says
from bitwright.records import Array

_WIDER_THAN_HIDDEN, _SHORTEST_CLIP, _IMAGENET = 8192, 2048, (1000, 1001)
Guess = tuple[str, str]  # a metric's name, and the reason


def _is_distribution(array: Array) -> bool:
    if array.ndim < 2 or array.shape[class_axis(array)] < 2 or not array.size:
        return False
    logs = np.allclose(logsumexp(array.astype(np.float64), axis=class_axis(array)), 0, atol=1e-2)
    return bool(logs) or is_probability(array, class_axis(array))


def _language(evidence: Evidence) -> Guess | None:
    cached = any(is_cache(spec.name) for spec in evidence.signature.inputs)
    for name, array in evidence.floats.items():
        if not evidence.tokens or array.ndim != 3 or says(name, *EMBEDDING_WORDS):
            continue
        ids, width = evidence.batches[0].inputs[evidence.tokens], array.shape[-1]
        covers = array.shape[:2] == ids.shape and width / 2 < ids.max(initial=0) + 1 <= width
        if cached or width > _WIDER_THAN_HIDDEN or (covers and says(name, "logit")):
            return "perplexity", f"{name!r} scores a vocabulary of {width:,} for each token."
    return None


def _embedding(evidence: Evidence) -> Guess | None:
    names, floats = list(evidence.floats), evidence.floats
    if evidence.reading.pooling and not any(says(name, *CLASS_WORDS) for name in names):
        return "embedding", f"The model's vectors are pooled by {evidence.reading.pooling!r}."
    if names and all(says(name, *EMBEDDING_WORDS) and floats[name].ndim in (2, 3) for name in names):
        return "embedding", f"{names[0]!r} is a vector for each sample or token."
    if len(names) != 1:
        return None
    array = floats[names[0]]
    if array.ndim == 2 and array.shape[1] >= 8 and not _is_distribution(array):
        lengths = np.linalg.norm(array.astype(np.float64), axis=1)
        if np.allclose(lengths, 1, atol=1e-2):
            return "embedding", f"{names[0]!r} is a vector of length one for each sample."
    wide = array.ndim in (2, 3) and array.shape[-1] >= 128
    masked = evidence.tokens == "input_ids" and evidence.batches[0].mask is not None
    if wide and masked and not says(names[0], *CLASS_WORDS) and not _is_distribution(array):
        return "embedding", f"{names[0]!r} is a wide vector made from text."
    return None


def _classes(evidence: Evidence) -> Guess | None:
    names, batch = list(evidence.floats), evidence.batches[0]
    if len(names) == 2 and all(says(name, "start_logit", "end_logit") for name in names):
        return "class", "The outputs score where an answer starts and ends."
    if len(names) != 1:
        return None
    name, array = names[0], evidence.floats[names[0]]
    if array.size == batch.size:
        lone = "class", f"{name!r} is a lone probability, which counts as two classes."
        return lone if all(is_probability(each.reshape(-1)) for each in evidence.all_of(name)) else None
    if all(map(_is_distribution, evidence.all_of(name))):
        return "class", f"{name!r} holds probabilities that sum to one."
    width = array.shape[class_axis(array)] if array.ndim > 1 else 0
    if width < 2 or 0 <= array.min(initial=0) <= array.max(initial=0) <= 1:
        return None
    if says(name, *CLASS_WORDS):
        return "class", f"{name!r} scores {width:,} classes."
    label = batch.label
    if array.ndim == 2 and label is not None and label.dtype.kind in "biu" and label.size == len(array):
        agreed = (array.argmax(-1) == label.reshape(-1)).mean()
        if label.max() < width and agreed > 1 / width:
            return "class", f"{name!r} scores {width:,} classes, and the labels name them."
    if array.ndim == 2 and evidence.takes_images and width in _IMAGENET:
        return "class", f"{name!r} has a score for each ImageNet class."
    return None


def _detector(evidence: Evidence) -> Guess | None:
    layout = find_layout(evidence) if evidence.takes_images else None
    grid = layout and evidence.floats[layout.boxes].ndim == 3
    if layout and (says(layout.boxes, "box") or (grid and layout.pooled(evidence)[0].max(initial=0) > 8)):
        return "detection", f"{layout.boxes!r} holds boxes in an image."
    return None


def _lone_output(evidence: Evidence) -> Guess | None:
    if len(evidence.floats) != 1:
        return None
    ((name, array),) = evidence.floats.items()
    size, chances = (
        evidence.batches[0].size,
        (is_probability(each.reshape(-1)) for each in evidence.all_of(name)),
    )
    if evidence.tokens and array.size == size and not all(chances):
        return "rank", f"{name!r} is one score for each text, as a reranker gives."
    if array.ndim and array.shape[-1] >= _SHORTEST_CLIP and array.size <= 2 * size * array.shape[-1]:
        wave = array.reshape(-1, array.shape[-1]).astype(np.float64)
        power = (wave**2).sum()
        # Sound swings about zero, and neighbouring samples are alike, which is not so for scores or vectors.
        smooth = (wave[:, 1:] * wave[:, :-1]).sum() > 0.5 * power > 5 * wave.mean() ** 2 * wave.size
        if says(name, "audio", "wav") or (smooth and np.abs(wave).max() <= 2):
            return "audio", f"{name!r} is a waveform."
    scores = says(name, *CLASS_WORDS) or _is_distribution(array)
    if array.ndim == 3 and not evidence.tokens and scores and array.shape[1] >= 8 and array.shape[2] >= 10:
        chosen = np.concatenate([each.argmax(-1).reshape(-1) for each in evidence.all_of(name)])
        blanks = (0, -1) if evidence.reading.blank is None else (evidence.reading.blank,)
        if 0.3 < max((chosen == blank % array.shape[2]).mean() for blank in blanks) < 1:
            return "ctc", f"{name!r} scores symbols for each frame, and many frames are blank."
    return None


def guess(evidence: Evidence) -> Guess:
    for rule in (_language, _detector, _lone_output, _embedding, _classes):
        if found := rule(evidence):
            return found
    return "error", "The outputs do not show a known task."
