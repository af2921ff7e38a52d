"""Tells a model's task from its config, its graph and its names, and only then from its outputs' values.

Where these leave several readings open, all are given. The thresholds are by hand.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from bitwright.data.roles import PAIR_SCORE, is_cache
from bitwright.metrics.classification.classes import class_axis, is_probability, joined_classes
from bitwright.metrics.classification.entities import names_entities
from bitwright.metrics.detection.box_layouts import find_layout, pooled
from bitwright.metrics.evidence import CLASS_WORDS, EMBEDDING_WORDS, Evidence, says
from bitwright.metrics.language.generation import generates
from bitwright.metrics.signals.lists import list_axis
from bitwright.metrics.signals.residual import find_copies
from bitwright.records import Array

_WIDER_THAN_HIDDEN, _SHORTEST_CLIP, _IMAGENET, _FEW_POSITIVES = 8192, 2048, (1000, 1001), 4
_MEASURES = ("box", "coord", "point", "mask", "image", "recon", "depth", "regress", "value", "action")
_SOUND = ("audio", "wav", "speech", "mel", "spec")


class Guess(NamedTuple):
    metric_names: str  # the metrics' names, with commas between
    why: str


def _is_distribution(array: Array, axis: int = -1) -> bool:
    if array.ndim < 2 or array.shape[axis] < 2 or not array.size:
        return False
    logs = np.allclose(logsumexp(array.astype(np.float64), axis=axis), 0, atol=1e-2)
    return bool(logs) or is_probability(array, axis)


def _values(evidence: Evidence, name: str) -> Array:
    return np.concatenate([each.reshape(-1) for each in evidence.all_of(name)])


def _is_lone(evidence: Evidence, name: str) -> bool:
    return all(x.size == batch.size for batch, x in zip(evidence.batches, evidence.all_of(name), strict=True))


def _language(evidence: Evidence) -> Guess | None:
    if generates(evidence):
        return Guess("generation", "The model is an encoder and a decoder, which writes text.")
    cached = any(is_cache(spec.name) for spec in evidence.signature.inputs)
    for name, array in evidence.floats.items():
        if not evidence.tokens or array.ndim != 3 or says(name, *EMBEDDING_WORDS):
            continue
        ids, width = evidence.batches[0].inputs[evidence.tokens], array.shape[-1]
        covers = array.shape[:2] == ids.shape and width / 2 < ids.max(initial=0) + 1 <= width
        covers |= evidence.is_a("causallm", "maskedlm", "lmhead")
        tags = evidence.is_a("tokenclassification") or len(evidence.class_names) == width
        if not tags and (cached or width > _WIDER_THAN_HIDDEN or (covers and says(name, "logit"))):
            return Guess("perplexity", f"{name!r} scores a vocabulary of {width:,} for each token.")
    return None


def _detector(evidence: Evidence) -> Guess | None:
    suppresses = "NonMaxSuppression" in evidence.signature.operators
    if not (layout := find_layout(evidence) if evidence.takes_images or suppresses else None):
        return None
    boxes, scores = pooled(layout, evidence)
    why = f"{layout.boxes!r} holds boxes in an image."
    if suppresses or says(layout.boxes, "box") or evidence.is_a("objectdetection"):
        return Guess("detection", why)
    rows = evidence.floats[layout.boxes].ndim > 2 or "k" in layout.columns
    found = "e" not in layout.columns or scores.max(initial=0) > 0.25
    return Guess("detection", why) if rows and found and boxes.max(initial=0) > 8 else None


def _spans(evidence: Evidence) -> Guess | None:
    if sum(says(name, "start_logit", "end_logit") for name in evidence.floats) == 2:
        return Guess("class", "The outputs score where an answer starts and ends.")
    return None


def _lone(evidence: Evidence, name: str) -> Guess | None:
    """One number for each sample."""
    values, problem = _values(evidence, name), evidence.config("problem_type")
    chance = is_probability(values) and problem != "regression"
    squashed = evidence.spec(name).last_op in ("Sigmoid", "Softmax") and not says(name, *_MEASURES)
    if len(evidence.floats) > 1 and not says(name, "score", *CLASS_WORDS):
        return None
    if evidence.has_queries:
        also = ",error" if problem == "regression" else ",class" if chance else ""  # its values count too
        return Guess(f"rank{also}", f"{name!r} scores several documents for each query.")
    if chance:
        if not (values > 0.5).any() or (values > 0.5).all():
            return Guess("error,class", f"{name!r} lies between 0 and 1, but never crosses a half.")
        if squashed or says(name, "prob"):
            return Guess("class", f"{name!r} is a lone probability, which counts as two classes.")
        return Guess("class,error", f"{name!r} lies between 0 and 1: a probability, or a regression.")
    if evidence.tokens:
        return Guess("rank,error", f"{name!r} is one score for each text: a reranker's, or a regression.")
    if says(name, "logit") and problem != "regression" and 0 < (values > 0).mean() < 1:
        return Guess("class,error", f"{name!r} is a lone logit, or a regression.")
    return None


def _declared(evidence: Evidence, name: str) -> Guess | None:
    array, names, problem = evidence.floats[name], evidence.class_names, evidence.config("problem_type")
    if says(name, *EMBEDDING_WORDS) or (len(evidence.floats) > 1 and not says(name, *CLASS_WORDS)):
        return None
    if problem == "regression":
        return Guess("error", "The model's config says that it is a regression.")
    if problem == "multi_label_classification":
        return Guess("multilabel", "The model's config says that a sample may have several labels.")
    if array.ndim == 3 and array.shape[-1] == len(names) and names_entities(names):
        return Guess("entities", f"{name!r} scores tags that begin and continue entities.")
    if array.shape[1:] == (2,) and evidence.has_queries and says(name, *CLASS_WORDS):
        return Guess("class,rank", f"{name!r} scores two classes, for several documents of each query.")
    return None


def _sound(evidence: Evidence, name: str) -> Guess | None:
    array, size = evidence.floats[name], evidence.batches[0].size
    if not array.ndim or array.shape[-1] < _SHORTEST_CLIP or array.size > 2 * size * array.shape[-1]:
        return None
    wave = array.reshape(-1, array.shape[-1]).astype(np.float64)
    power = (wave**2).sum()
    # Sound swings about zero, and neighbouring samples are alike, which is not so for scores or vectors.
    smooth = (wave[:, 1:] * wave[:, :-1]).sum() > 0.5 * power > 5 * wave.mean() ** 2 * wave.size
    smooth = smooth and np.abs(wave).max() <= 2
    heard = evidence.tokens or any(says(spec.name, *_SOUND) for spec in evidence.signature.inputs)
    if says(name, "audio", "wav") or (smooth and heard):
        return Guess("audio", f"{name!r} is a waveform.")
    return (
        Guess("audio,error", f"{name!r} looks like a waveform, but may be another signal.")
        if smooth
        else None
    )


def _frames(evidence: Evidence, name: str) -> Guess | None:
    array, blank = evidence.floats[name], evidence.data_options.blank
    if array.ndim != 3 or evidence.tokens or not (says(name, *CLASS_WORDS) or _is_distribution(array)):
        return None
    if evidence.is_a("ctc"):
        return Guess("ctc", "The model's config says that it was trained with CTC.")
    if array.shape[1] < 8 or array.shape[2] < 10:
        return None
    chosen = np.concatenate([each.argmax(-1).reshape(-1) for each in evidence.all_of(name)])
    if (
        not 0.3
        < max((chosen == x % array.shape[2]).mean() for x in ((0, -1) if blank is None else (blank,)))
        < 1
    ):
        return None
    why = f"{name!r} scores symbols for each frame, and many frames are blank."
    return Guess("ctc,class" if blank is None else "ctc", why)


def _vectors(evidence: Evidence, name: str) -> Guess | None:
    array, named = evidence.floats[name], says(name, *EMBEDDING_WORDS)
    if array.ndim not in (2, 3) or says(name, *CLASS_WORDS) or _is_distribution(array):
        return None
    alone = len(evidence.floats) == 1
    if evidence.data_options.pooling and (named or alone or array.ndim == 3):
        return Guess("embedding", f"The model's vectors are pooled by {evidence.data_options.pooling!r}.")
    decoded = evidence.config("is_encoder_decoder") or evidence.is_a("encodermodel", "cliptextmodel'")
    if array.ndim == 3 and (decoded or says(name, "encoder_")):
        return Guess("error", f"{name!r} holds hidden states that feed a decoder.")
    if named and array.ndim == 3 and not evidence.tokens:
        return Guess(
            "embedding,error", f"{name!r} holds hidden states: to be pooled, or to feed another model."
        )
    if named:
        return Guess("embedding", f"{name!r} is a vector for each sample or token.")
    lengths = np.linalg.norm(array.astype(np.float64), axis=-1)
    if array.ndim == 2 and array.shape[1] >= 8 and np.allclose(lengths, 1, atol=1e-2):
        return Guess("embedding", f"{name!r} is a vector of length one for each sample.")
    masked = evidence.tokens == "input_ids" and evidence.batches[0].mask is not None
    if alone and masked and array.shape[-1] >= 128 and evidence.spec(name).last_op != "Sigmoid":
        return Guess("embedding", f"{name!r} is a wide vector made from text.")
    return None


def _independent(evidence: Evidence, name: str) -> Guess | None:
    """Numbers between 0 and 1 that do not sum to one."""
    array, squashed = evidence.floats[name], evidence.spec(name).last_op == "Sigmoid"
    if not (squashed or says(name, *CLASS_WORDS)) or (_values(evidence, name) > 0.5).sum() < _FEW_POSITIVES:
        return None
    copied = any(array.size == x.size for x in evidence.batches[0].inputs.values())  # as an autoencoder's
    alone = len(evidence.floats) == 1 and not copied
    if squashed and array.ndim == 2 and not says(name, *_MEASURES) and (alone or says(name, *CLASS_WORDS)):
        return Guess("multilabel", f"{name!r} comes from a Sigmoid, so each label is its own yes or no.")
    return Guess("multilabel,error", f"{name!r} lies between 0 and 1: labels' probabilities, or measures.")


def _classes(evidence: Evidence, name: str) -> Guess | None:
    array, label = evidence.floats[name], evidence.batches[0].label
    axis = class_axis(array, evidence)
    if all(_is_distribution(each, axis) for each in evidence.all_of(name)) and not says(name, "attention"):
        return Guess("class", f"{name!r} holds probabilities that sum to one.")
    if joined_classes(evidence, name):
        return Guess("class", f"Some columns of {name!r} hold probabilities that sum to one.")
    if is_probability(_values(evidence, name)):
        return _independent(evidence, name)
    if (width := array.shape[axis] if array.ndim > 1 else 0) < 2:
        return None
    if says(name, *CLASS_WORDS) and not says(name, "mask", "box", *EMBEDDING_WORDS):
        return Guess("class", f"{name!r} scores {width:,} classes.")
    if len(evidence.floats) > 1 or array.ndim != 2:
        return None
    if label is not None and label.dtype.kind in "biu" and label.size == len(array):
        agreed = (array.argmax(-1) == label.reshape(-1)).mean()
        if label.max() < width and agreed > 1 / width:
            return Guess("class", f"{name!r} scores {width:,} classes, and the labels name them.")
    if evidence.takes_images and width in _IMAGENET:
        return Guess("class", f"{name!r} has a score for each ImageNet class.")
    return None


def guess_output(evidence: Evidence, name: str) -> Guess | None:
    if list_axis(name, evidence) is not None:  # only the error metric matches its entries
        return None
    if _is_lone(evidence, name):
        return _lone(evidence, name)
    rules = _declared, _sound, _frames, _vectors, _classes
    return next(filter(None, (rule(evidence, name) for rule in rules)), None)


def guess(evidence: Evidence) -> Guess:
    """The readings of the model's task, with the residual's where an output is close to an input."""
    task = _task(evidence)
    for copy in find_copies(evidence):
        own = guess_output(evidence, copy.output)
        if own is None or not {"error", "audio"}.isdisjoint(own.metric_names.split(",")):
            why = f"{copy.output!r} is close to the input {copy.input!r}, so their difference may be read."
            return Guess(f"{task.metric_names},residual", f"{task.why} {why}")
    return task


def _task(evidence: Evidence) -> Guess:
    """Of several outputs, the task's own is the one furthest from the model's inner workings."""
    for name in ("sentence_embedding", PAIR_SCORE):  # any logits beside it only feed it
        if name in evidence.floats and (found := guess_output(evidence, name)):
            return found
    for rule in (_language, _detector, _spans):
        if found := rule(evidence):
            return found

    def remoteness(pair: tuple[str, Guess]) -> tuple[bool, ...]:
        name, (metric_names, _) = pair
        inner = says(name, *EMBEDDING_WORDS) or metric_names.startswith("embedding")
        weak, settled = metric_names.startswith("multilabel"), "error" not in metric_names
        return inner, _is_lone(evidence, name), weak, inner and settled  # hidden states before their pooling

    each = [(name, found) for name in evidence.floats if (found := guess_output(evidence, name))]
    return min(each, key=remoteness)[1] if each else Guess("error", "The outputs do not show a known task.")
