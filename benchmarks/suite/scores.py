"""Scores a model's first output: an embedder's, a classifier's or a language model's."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import TypedDict

import numpy as np
from scipy.special import log_softmax, softmax
from scipy.stats import spearmanr

from suite.runtime import Arrays, in_batches, open_session


class Accuracy(TypedDict):
    """How a model compares with its float original.

    Attributes:
        expected: The drop in percent, measured without labels, whose noise is large on a small test set.
        labelled: The drop in percent of the task's own score, measured with the labels.
        agreement: The share of top answers that are the same, or the mean cosine of the two embeddings.
    """

    expected: float
    labelled: float
    agreement: float


def percent_lost(score: float, float_score: float) -> float:
    """Give the part of the float model's score that is lost, for a score where higher is better."""
    return float(100 * (1 - score / float_score))


def rank_correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Give Spearman's correlation of two (values,) arrays."""
    return float(spearmanr(first, second).statistic)


def unit_length(vectors: np.ndarray) -> np.ndarray:
    """Scale each row of a (vectors, width) array to length 1."""
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def similarity_drops(
    vectors: np.ndarray, float_vectors: np.ndarray, similarities: np.ndarray
) -> tuple[float, float]:
    """Measure how much worse an embedder ranks pairs of sentences than its float original.

    Args:
        vectors: (2 * pairs, width) unit vectors. The two sentences of a pair are neighbours.
        float_vectors: The same, from the float model.
        similarities: (pairs,) labels.

    Returns:
        The percent of rank correlation lost: against the float model's cosines, and against the labels.
    """
    cosines = _pair_cosines(vectors)
    float_cosines = _pair_cosines(float_vectors)
    expected = percent_lost(rank_correlation(cosines, float_cosines), 1)
    score = rank_correlation(cosines, similarities)
    float_score = rank_correlation(float_cosines, similarities)
    return expected, percent_lost(score, float_score)


def _pair_cosines(vectors: np.ndarray) -> np.ndarray:
    return np.sum(vectors[0::2] * vectors[1::2], axis=1)


def cached_array(path: Path, compute: Callable[[], np.ndarray]) -> np.ndarray:
    """Load a .npy file, after computing it if it is not there. It spares running a float model again."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(".part.npy")
        np.save(unfinished, compute())
        unfinished.replace(path)
    return np.load(path)


class Scorer(ABC):
    """The way in which one kind of model is scored."""

    def predict(self, model: Path, inputs: Arrays) -> np.ndarray:
        """Run a model on arrays of shape (samples, ...), and give a row of predictions for each sample."""
        session = open_session(model)
        predictions = []
        for batch in in_batches(inputs):
            output = session.run(None, batch)[0]
            predictions.append(self.summarize(output, batch))
        return np.concatenate(predictions)

    @abstractmethod
    def summarize(self, output: np.ndarray, batch: Arrays) -> np.ndarray:
        """Keep of a batch's output what `compare` needs."""

    @abstractmethod
    def compare(self, predictions: np.ndarray, reference: np.ndarray, labels: np.ndarray) -> Accuracy:
        """Compare a model's predictions with the float model's, and both with the (samples, ...) labels."""


class Embedding(Scorer):
    """Sentence vectors, (samples, width), scored by the similarities of neighbouring samples."""

    def summarize(self, output: np.ndarray, batch: Arrays) -> np.ndarray:
        unpadded = output * batch["attention_mask"][:, :, None]
        return unit_length(unpadded.sum(axis=1))

    def compare(self, predictions: np.ndarray, reference: np.ndarray, labels: np.ndarray) -> Accuracy:
        expected, labelled = similarity_drops(predictions, reference, labels[0::2])
        cosines = np.sum(predictions * reference, axis=1)
        return Accuracy(expected=expected, labelled=labelled, agreement=float(cosines.mean()))


class Classification(Scorer):
    """Probabilities, (samples, classes). The float model's are taken as each answer's chances."""

    def summarize(self, output: np.ndarray, batch: Arrays) -> np.ndarray:
        return softmax(output, axis=1)

    def compare(self, predictions: np.ndarray, reference: np.ndarray, labels: np.ndarray) -> Accuracy:
        answers = predictions.argmax(axis=1)
        float_answers = reference.argmax(axis=1)
        return Accuracy(
            expected=expected_class_drop(answers, reference),
            labelled=percent_lost(np.mean(answers == labels), np.mean(float_answers == labels)),
            agreement=float(np.mean(answers == float_answers)),
        )


def expected_class_drop(answers: np.ndarray, probabilities: np.ndarray) -> float:
    """Give the percent of accuracy that (samples,) answers lose under (samples, classes) probabilities."""
    chance_of_answer = probabilities[np.arange(len(answers)), answers]
    return percent_lost(chance_of_answer.mean(), probabilities.max(axis=1).mean())


class LanguageModelling(Scorer):
    """For each next token, (samples, tokens - 1, 2): the likeliest id, and the true id's log probability."""

    def summarize(self, output: np.ndarray, batch: Arrays) -> np.ndarray:
        log_probabilities = log_softmax(output[:, :-1], axis=2)
        next_tokens = batch["input_ids"][:, 1:, None]
        log_likelihoods = np.take_along_axis(log_probabilities, next_tokens, axis=2)
        return np.dstack([log_probabilities.argmax(axis=2), log_likelihoods])

    def compare(self, predictions: np.ndarray, reference: np.ndarray, labels: np.ndarray) -> Accuracy:
        extra_loss = reference[:, :, 1].mean() - predictions[:, :, 1].mean()
        rise_in_perplexity = float(100 * np.expm1(extra_loss))
        agreement = float(np.mean(predictions[:, :, 0] == reference[:, :, 0]))
        return Accuracy(expected=rise_in_perplexity, labelled=rise_in_perplexity, agreement=agreement)
