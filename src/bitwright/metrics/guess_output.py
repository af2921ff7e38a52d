"""Tells what one output holds: classes, labels, vectors, sound, CTC frames or a single score."""

from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from bitwright.metrics.classification.entities import names_entities
from bitwright.metrics.classification.probabilities import (
    SUM_TOLERANCE,
    class_axis,
    is_probability,
    joined_classes,
)
from bitwright.metrics.evidence import CLASS_WORDS, EMBEDDING_WORDS, Evidence, mentions
from bitwright.metrics.signals.lists import list_axis
from bitwright.records import Array

_SHORTEST_CLIP = 2048  # values in a waveform. By hand
_MOST_SOUND_CHANNELS = 2  # of a waveform: stereo
_LARGEST_AMPLITUDE = 2  # of a waveform. By hand
_LEAST_SMOOTHNESS = 0.5  # of a waveform: the correlation between neighbouring values. By hand
_OFFSET_WEIGHT = 5  # times a waveform's squared mean stays under that share of its power. By hand
_LEAST_FRAMES = 8  # of a CTC output. By hand
_LEAST_SYMBOLS = 10  # of a CTC output. By hand
_LEAST_BLANK_SHARE = 0.3  # of a CTC output's frames. By hand
_LEAST_UNIT_WIDTH = 8  # of a vector that is taken for an embedding because its length is one. By hand
_LENGTH_TOLERANCE = 1e-2  # how far that length may be from one. By hand
_LEAST_TEXT_WIDTH = 128  # of a vector that is taken for an embedding because it is made from text. By hand
_FEW_POSITIVES = 4  # values over a half, without which an output is not taken for labels. By hand
_IMAGENET_WIDTHS = (1000, 1001)  # without and with a background class

_MEASURE_WORDS = ("box", "coord", "point", "mask", "image", "recon", "depth", "regress", "value", "action")
_SOUND_WORDS = ("audio", "wav", "speech", "mel", "spec")


class Guess(NamedTuple):
    """The tasks that fit the evidence."""

    metric_names: tuple[str, ...]  # the likeliest first
    why: str  # for the report


def guess_output(evidence: Evidence, name: str) -> Guess | None:
    """Name the metrics that fit one float output, or give None if it shows no known task."""
    if list_axis(name, evidence) is not None:  # only the error metric matches a list's entries
        return None
    if is_lone_number(evidence, name):
        return _lone_number(evidence, name)
    for rule in (_declared, _sound, _ctc_frames, _vectors, _classes):
        guess = rule(evidence, name)
        if guess:
            return guess
    return None


def is_lone_number(evidence: Evidence, name: str) -> bool:
    """Tell whether an output is one number for each sample."""
    return all(outputs[name].size == batch.size for batch, outputs in evidence.results())


def _is_distribution(array: Array, axis: int = -1) -> bool:
    """Tell whether an axis holds probabilities that sum to one, or their logarithms."""
    if array.ndim < 2 or array.shape[axis] < 2 or not array.size:
        return False
    log_sums = logsumexp(array.astype(np.float64), axis=axis)
    return bool(np.allclose(log_sums, 0, atol=SUM_TOLERANCE)) or is_probability(array, axis)


def _lone_number(evidence: Evidence, name: str) -> Guess | None:
    if len(evidence.floats) > 1 and not mentions(name, "score", *CLASS_WORDS):
        return None
    values = evidence.values_of(name)
    is_regression = evidence.config("problem_type") == "regression"
    may_be_probability = is_probability(values) and not is_regression
    if evidence.has_queries:
        why = f"{name!r} scores several documents for each query."
        # Where its values mean something, they count beside their order.
        if is_regression:
            return Guess(("rank", "error"), why)
        if may_be_probability:
            return Guess(("rank", "class"), why)
        return Guess(("rank",), why)
    if may_be_probability:
        return _lone_probability(evidence, name, values)
    if evidence.tokens:
        why = f"{name!r} is one score for each text: a reranker's, or a regression."
        return Guess(("rank", "error"), why)
    if mentions(name, "logit") and not is_regression and 0 < (values > 0).mean() < 1:
        return Guess(("class", "error"), f"{name!r} is a lone logit, or a regression.")
    return None


def _lone_probability(evidence: Evidence, name: str, values: Array) -> Guess:
    is_positive = values > 0.5
    if not is_positive.any() or is_positive.all():
        why = f"{name!r} lies between 0 and 1, but does not cross a half in the first samples."
        return Guess(("error", "class"), why)
    is_squashed = evidence.spec(name).last_op in ("Sigmoid", "Softmax")
    if (is_squashed and not mentions(name, *_MEASURE_WORDS)) or mentions(name, "prob"):
        return Guess(("class",), f"{name!r} is a lone probability, which counts as two classes.")
    return Guess(("class", "error"), f"{name!r} lies between 0 and 1: a probability, or a regression.")


def _declared(evidence: Evidence, name: str) -> Guess | None:
    """Go by what the config or the data says."""
    if mentions(name, *EMBEDDING_WORDS):
        return None
    if len(evidence.floats) > 1 and not mentions(name, *CLASS_WORDS):
        return None
    problem = evidence.config("problem_type")
    if problem == "regression":
        return Guess(("error",), "The model's config says that it is a regression.")
    if problem == "multi_label_classification":
        return Guess(("multilabel",), "The model's config says that a sample may have several labels.")
    array = evidence.floats[name]
    class_names = evidence.class_names
    if array.ndim == 3 and array.shape[-1] == len(class_names) and names_entities(class_names):
        return Guess(("entities",), f"{name!r} scores tags that begin and continue entities.")
    if array.shape[1:] == (2,) and evidence.has_queries and mentions(name, *CLASS_WORDS):
        return Guess(("class", "rank"), f"{name!r} scores two classes, for several documents of each query.")
    return None


def _sound(evidence: Evidence, name: str) -> Guess | None:
    array = evidence.floats[name]
    if not array.ndim or array.shape[-1] < _SHORTEST_CLIP:
        return None
    if array.size > _MOST_SOUND_CHANNELS * evidence.batches[0].size * array.shape[-1]:
        return None
    looks_like_sound = _looks_like_sound(array)
    takes_sound = any(mentions(spec.name, *_SOUND_WORDS) for spec in evidence.signature.inputs)
    if mentions(name, "audio", "wav") or (looks_like_sound and (evidence.tokens or takes_sound)):
        return Guess(("audio",), f"{name!r} is a waveform.")
    if looks_like_sound:
        return Guess(("audio", "error"), f"{name!r} looks like a waveform, but may be another signal.")
    return None


def _looks_like_sound(array: Array) -> bool:
    """Sound swings about zero, and neighbouring values are alike, which is not so for scores or vectors."""
    wave = array.reshape(-1, array.shape[-1]).astype(np.float64)
    threshold = _LEAST_SMOOTHNESS * (wave**2).sum()
    is_smooth = (wave[:, 1:] * wave[:, :-1]).sum() > threshold
    is_centred = threshold > _OFFSET_WEIGHT * wave.mean() ** 2 * wave.size
    return bool(is_smooth and is_centred and np.abs(wave).max() <= _LARGEST_AMPLITUDE)


def _ctc_frames(evidence: Evidence, name: str) -> Guess | None:
    array = evidence.floats[name]
    if array.ndim != 3 or evidence.tokens:
        return None
    if not (mentions(name, *CLASS_WORDS) or _is_distribution(array)):
        return None
    if evidence.is_a("ctc"):
        return Guess(("ctc",), "The model's config says that it was trained with CTC.")
    _, frames, symbols = array.shape
    if frames < _LEAST_FRAMES or symbols < _LEAST_SYMBOLS:
        return None

    stated_blank = evidence.data_options.blank
    blanks = (0, -1) if stated_blank is None else (stated_blank,)
    chosen = np.concatenate([scores.argmax(-1).reshape(-1) for scores in evidence.all_of(name)])
    blank_share = max((chosen == blank % symbols).mean() for blank in blanks)
    if not _LEAST_BLANK_SHARE < blank_share < 1:
        return None
    why = f"{name!r} scores symbols for each frame, and many frames are blank."
    if stated_blank is None:
        return Guess(("ctc", "class"), why)
    return Guess(("ctc",), why)


def _vectors(evidence: Evidence, name: str) -> Guess | None:
    array = evidence.floats[name]
    if array.ndim not in (2, 3) or mentions(name, *CLASS_WORDS) or _is_distribution(array):
        return None
    is_named_so = mentions(name, *EMBEDDING_WORDS)
    is_only_output = len(evidence.floats) == 1
    is_sequence = array.ndim == 3
    pooling = evidence.data_options.pooling
    if pooling and (is_named_so or is_only_output or is_sequence):
        return Guess(("embedding",), f"The model's vectors are pooled by {pooling!r}.")

    # The quote ends the name in the list of architectures, which leaves out CLIPTextModelWithProjection.
    feeds_decoder = evidence.config("is_encoder_decoder") or evidence.is_a("encodermodel", "cliptextmodel'")
    if is_sequence and (feeds_decoder or mentions(name, "encoder_")):
        return Guess(("error",), f"{name!r} holds hidden states that feed a decoder.")
    if is_named_so and is_sequence and not evidence.tokens:
        why = f"{name!r} holds hidden states: to be pooled, or to feed another model."
        return Guess(("embedding", "error"), why)
    if is_named_so:
        return Guess(("embedding",), f"{name!r} is a vector for each sample or token.")

    if not is_sequence and array.shape[1] >= _LEAST_UNIT_WIDTH:
        lengths = np.linalg.norm(array.astype(np.float64), axis=-1)
        if np.allclose(lengths, 1, atol=_LENGTH_TOLERANCE):
            return Guess(("embedding",), f"{name!r} is a vector of length one for each sample.")
    takes_text = evidence.tokens == "input_ids" and evidence.batches[0].mask is not None
    is_wide = array.shape[-1] >= _LEAST_TEXT_WIDTH
    if is_only_output and takes_text and is_wide and evidence.spec(name).last_op != "Sigmoid":
        return Guess(("embedding",), f"{name!r} is a wide vector made from text.")
    return None


def _classes(evidence: Evidence, name: str) -> Guess | None:
    array = evidence.floats[name]
    axis = class_axis(array, evidence)
    sums_to_one = all(_is_distribution(scores, axis) for scores in evidence.all_of(name))
    if sums_to_one and not mentions(name, "attention"):
        return Guess(("class",), f"{name!r} holds probabilities that sum to one.")
    if joined_classes(evidence, name):
        return Guess(("class",), f"Some columns of {name!r} hold probabilities that sum to one.")
    if is_probability(evidence.values_of(name)):
        return _independent_labels(evidence, name)

    if array.ndim < 2 or array.shape[axis] < 2:
        return None
    width = array.shape[axis]
    if mentions(name, *CLASS_WORDS) and not mentions(name, "mask", "box", *EMBEDDING_WORDS):
        return Guess(("class",), f"{name!r} scores {width:,} classes.")
    if len(evidence.floats) > 1 or array.ndim != 2:
        return None
    if _predicts_labels(array, evidence.batches[0].label):
        return Guess(("class",), f"{name!r} scores {width:,} classes, and the labels name them.")
    if evidence.takes_images and width in _IMAGENET_WIDTHS:
        return Guess(("class",), f"{name!r} has a score for each ImageNet class.")
    return None


def _predicts_labels(scores: Array, label: Array | None) -> bool:
    """Tell whether the best of the [samples, classes] is the label more often than by chance."""
    if label is None or label.dtype.kind not in "biu" or label.size != len(scores):
        return False
    classes = scores.shape[1]
    accuracy = (scores.argmax(-1) == label.reshape(-1)).mean()
    return bool(label.max() < classes and accuracy > 1 / classes)


def _independent_labels(evidence: Evidence, name: str) -> Guess | None:
    """Guess for numbers between 0 and 1 that do not sum to one."""
    is_squashed = evidence.spec(name).last_op == "Sigmoid"
    is_named_so = mentions(name, *CLASS_WORDS)
    if not (is_squashed or is_named_so) or (evidence.values_of(name) > 0.5).sum() < _FEW_POSITIVES:
        return None
    array = evidence.floats[name]
    may_be_autoencoder = any(array.size == given.size for given in evidence.batches[0].inputs.values())
    is_the_answer = is_named_so or (len(evidence.floats) == 1 and not may_be_autoencoder)
    if is_squashed and array.ndim == 2 and is_the_answer and not mentions(name, *_MEASURE_WORDS):
        return Guess(("multilabel",), f"{name!r} comes from a Sigmoid, so each label is its own yes or no.")
    why = f"{name!r} lies between 0 and 1: labels' probabilities, or measures."
    return Guess(("multilabel", "error"), why)
