"""An output as a grid of decisions: one for each sample, token, pixel or label, with a row of scores each."""

import math
from abc import ABC, abstractmethod

import numpy as np

from bitwright.metrics.arrays import Floats, real_places
from bitwright.metrics.classification.probabilities import class_axis, is_probability, log_probabilities
from bitwright.metrics.evidence import Evidence
from bitwright.records import Array, Batch, Tensors

ALL_COLUMNS = slice(None)


class Grid(ABC):
    """Reads the decisions that lie in one output.

    In its methods, `shape` is that of the decisions, which is that of the scores without their last axis, and
    `places` are flat indices into it.
    """

    output: str
    are_probabilities: bool  # its scores are such, and not logits
    is_map: bool  # it has decisions for each pixel
    is_multilabel = False  # each decision is a yes or no to a label. Class 0 is then the no of them all

    @abstractmethod
    def scores(self, batch: Batch, outputs: Tensors) -> Array:
        """View the output as [..., scores], without a copy. A lone score stands for two classes."""

    @abstractmethod
    def real_places(self, batch: Batch, shape: tuple[int, ...]) -> Array:
        """List the places of the decisions that are not padding."""

    def classes(self, chosen: Array, places: Array, shape: tuple[int, ...]) -> Array:
        """Give the class that each chosen score stands for. `chosen` and the result are [places]."""
        return chosen

    def log_probabilities(self, scores: Array, places: Array) -> Floats:
        """Turn the scores at some places into log probabilities, [places, classes]."""
        shape = scores.shape[:-1]
        if scores.ndim < 2 or len(places) == math.prod(shape):
            rows = scores.reshape(-1, scores.shape[-1])
        else:
            rows = scores[np.unravel_index(places, shape)]
        return log_probabilities(rows, self.are_probabilities)

    def decisions(self, batch: Batch, outputs: Tensors) -> Array:
        """Give the class of each decision that is not padding, [decisions]."""
        scores = self.scores(batch, outputs)
        shape = scores.shape[:-1]
        places = self.real_places(batch, shape)
        if scores.shape[-1] == 1:
            threshold = 0.5 if self.are_probabilities else 0.0
            chosen = scores[..., 0] > threshold
        else:
            chosen = scores.argmax(axis=-1)
        return self.classes(chosen.reshape(-1)[places].astype(np.int64), places, shape)


class ClassGrid(Grid):
    """Each decision is for one class among several.

    Args:
        output: The output's name.
        evidence: A few runs of the float model.
        columns: Those of the output that hold the classes.
    """

    def __init__(self, output: str, evidence: Evidence, columns: slice) -> None:
        examples = evidence.all_of(output)
        self.output = output
        self.is_map = examples[0].ndim > 3
        self._axis = class_axis(examples[0], evidence)
        self._columns = columns
        is_joined = columns != ALL_COLUMNS  # such columns were found by their sum of one
        self.are_probabilities = is_joined or all(is_probability(array, self._axis) for array in examples)

    def scores(self, batch: Batch, outputs: Tensors) -> Array:
        scores = outputs[self.output]
        if scores.ndim < 2:
            rows = batch.size if scores.size % batch.size == 0 else 1
            scores = scores.reshape(rows, -1)
        return np.moveaxis(scores, self._axis, -1)[..., self._columns]

    def real_places(self, batch: Batch, shape: tuple[int, ...]) -> Array:
        if len(shape) == 2:  # samples by positions
            return real_places(batch, shape)
        return np.arange(math.prod(shape))


class LabelGrid(Grid):
    """Each decision is a yes or no to one label. A yes to label `n` is class `n + 1`."""

    is_multilabel = True

    def __init__(self, output: str, evidence: Evidence) -> None:
        examples = evidence.all_of(output)
        self.output = output
        self.are_probabilities = all(is_probability(array.reshape(-1)) for array in examples)
        self.is_map = examples[0].ndim > 3
        self._axis = class_axis(examples[0], evidence)

    def scores(self, batch: Batch, outputs: Tensors) -> Array:
        scores = outputs[self.output]
        if scores.ndim < 2:
            return scores.reshape(-1, 1, 1)
        return np.moveaxis(scores, self._axis, -1)[..., None]

    def real_places(self, batch: Batch, shape: tuple[int, ...]) -> Array:
        if len(shape) > 2:  # with only two axes, the second holds labels and not positions
            return real_places(batch, shape)
        return np.arange(math.prod(shape))

    def classes(self, chosen: Array, places: Array, shape: tuple[int, ...]) -> Array:
        labels = places % shape[-1]
        return np.asarray(chosen * (1 + labels))
