"""A trained model."""

import os
from functools import cached_property
from pathlib import Path
from typing import Literal, Protocol, Self, TypeAlias, overload, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from bitwright.boost.distributed.collectives import warn_once
from bitwright.boost.distributed.threads import count_threads
from bitwright.boost.formats.text_reader import from_text, read_text
from bitwright.boost.formats.text_writer import to_text
from bitwright.boost.inputs.encoding import Features, as_matrix
from bitwright.boost.matrices import Matrix
from bitwright.boost.predicting.contributions import Contributions, contributions
from bitwright.boost.predicting.forest import Forest, flatten
from bitwright.boost.predicting.scores import add_scores
from bitwright.boost.schema import Label
from bitwright.boost.trees import Ensemble, link
from bitwright.support.errors import InputError
from bitwright.support.files import PathLike, atomic_write
from bitwright.support.threads import Pool


class Model:
    """Trained trees, from an estimator's `booster_` or from `Model.load`. It needs no scikit-learn.

    Models pickle as their text, and are equal if their texts are.
    """

    __module__ = "bitwright.boost"

    def __init__(self, ensemble: Ensemble) -> None:
        self._ensemble = ensemble

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read a model in LightGBM's text format.

        Args:
            path: A file from `save_model`. LightGBM's own serve too, unless they use another objective,
                linear trees, `zero_as_missing` or pandas categories.

        Returns:
            The model.

        Raises:
            InputError: If the file cannot be read, is damaged or cut short, or uses what is not supported.
        """
        return cls(from_text(read_text(Path(path)), str(path)))

    @property
    def objective(self) -> str:
        """The objective's name, or "custom" if it was the user's function."""
        return self._ensemble.objective

    @property
    def feature_names(self) -> tuple[str, ...]:
        """The features' names, in the order that `predict` takes an array's columns."""
        return self._ensemble.schema.names

    @property
    def classes(self) -> tuple[Label, ...]:
        """The classes in the order of their probabilities. A binary model predicts that of the second."""
        return self._ensemble.schema.classes

    @property
    def rounds(self) -> int:
        """The number of boosting rounds. A multiclass model has a tree for each class in each round."""
        return self._ensemble.rounds

    @cached_property
    def _forest(self) -> Forest:
        return flatten(self._ensemble)

    @overload
    def predict(
        self,
        data: Features,
        raw_score: bool = ...,
        num_iteration: int | None = ...,
        n_jobs: int | None = ...,
        *,
        pred_contrib: Literal[False] = ...,
    ) -> NDArray[np.float64]: ...

    @overload
    def predict(
        self,
        data: Features,
        raw_score: bool = ...,
        num_iteration: int | None = ...,
        n_jobs: int | None = ...,
        *,
        pred_contrib: bool,
    ) -> Contributions: ...

    def predict(
        self,
        data: Features,
        raw_score: bool = False,
        num_iteration: int | None = None,
        n_jobs: int | None = None,
        *,
        pred_contrib: bool = False,
    ) -> NDArray[np.float64] | Contributions:
        """Predict for each row.

        Args:
            data: (row, feature) as an array, a pandas frame or a SciPy sparse matrix. A frame's columns are
                matched by name, if training had names. In an array, a category that is a number stands as
                itself, and any other as its position among the training categories.
            raw_score: Whether to return the trees' sums, before the objective's link function.
            num_iteration: How many of the first rounds to use. None, or 0 or less, uses all.
            n_jobs: The number of threads. None uses all processors, or `OMP_NUM_THREADS`.
            pred_contrib: Whether to return SHAP values instead.

        Returns:
            (row) predictions, or (row, class) for a multiclass model. A classifier's are probabilities.
            With `pred_contrib`, (row, output * (feature + 1)) as in LightGBM: for each output, a column for
            each feature and then the mean. Those are sparse if `data` is, and several outputs then come as
            a list of (row, feature + 1).

        Raises:
            InputError: If the rows lack one of the model's features, or cannot be read as in training.
        """
        matrix = as_matrix(data, self._ensemble.schema)
        if pred_contrib:
            return explain_encoded(self, matrix, num_iteration, n_jobs)
        return predict_encoded(self, matrix, raw_score, num_iteration, n_jobs)

    def feature_importance(
        self, importance_type: Literal["split", "gain"] = "split"
    ) -> NDArray[np.intp | np.float64]:
        """Measure how much the trees use each feature.

        Args:
            importance_type: "split" counts the splits on a feature, and "gain" adds up their gains.

        Returns:
            (feature) counts or gains.

        Raises:
            InputError: If `importance_type` is neither.
        """
        if importance_type not in ("split", "gain"):
            raise InputError(f"importance_type is {importance_type!r}. Choose 'split' or 'gain'.")
        trees = self._ensemble.trees
        features = np.concatenate([tree.feature for tree in trees])
        gains = None
        if importance_type == "gain":
            gains = np.concatenate([tree.gain for tree in trees])
        return np.bincount(features, weights=gains, minlength=len(self.feature_names))

    def model_to_string(self) -> str:
        """Return the model in LightGBM's text format."""
        return to_text(self._ensemble)

    def save_model(self, path: PathLike) -> None:
        """Write the model in LightGBM's text format, which `Model.load` and `lightgbm.Booster` read.

        Args:
            path: The file to write. It is replaced whole, or not at all.

        Raises:
            OutputError: If the file cannot be written.
        """
        if self._ensemble.schema.renamed:
            warn_once(
                "LightGBM's format cannot name categories such as intervals. LightGBM predicts the same only "
                "for a frame whose columns have the training frame's categories, in order."
            )
        with atomic_write(path) as file:
            file.write(self.model_to_string().encode())

    def save_onnx(self, path: PathLike) -> None:
        """Write the model as ONNX, from `features` (row, feature) to `prediction` (row, output).

        Both are float32, unless a warning says that one needs float64. Categories are given as in an array
        to `predict`, and the metadata key `bitwright.boost.schema` lists them.

        Args:
            path: The file to write. It is replaced whole, or not at all.

        Raises:
            OutputError: If the file cannot be written.
        """
        from bitwright.boost.formats.onnx_export import to_onnx  # importing onnx is slow

        with atomic_write(path) as file:
            file.write(to_onnx(self._ensemble).SerializeToString())

    def __getstate__(self) -> str:
        return self.model_to_string()

    def __setstate__(self, text: str) -> None:
        self._ensemble = from_text(text, "the pickle")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Model) and self.model_to_string() == other.model_to_string()

    def __repr__(self) -> str:
        return f"<Model: {self.objective}, {self.rounds} rounds, {len(self.feature_names)} features>"


def _count_trees(ensemble: Ensemble, num_iteration: int | None) -> int:
    rounds = ensemble.rounds
    if num_iteration and num_iteration > 0:
        rounds = min(int(num_iteration), rounds)
    return rounds * ensemble.outputs


def predict_encoded(
    model: Model, matrix: Matrix, raw_score: bool, num_iteration: int | None, n_jobs: int | None
) -> NDArray[np.float64]:
    """Do `Model.predict` for a `matrix` (row, feature) whose categories are already codes."""
    ensemble = model._ensemble
    by_output = np.zeros((ensemble.outputs, matrix.shape[0]))
    with Pool(count_threads(n_jobs)) as pool:
        add_scores(model._forest, _count_trees(ensemble, num_iteration), matrix, by_output, pool)
    scores = by_output.T
    if not raw_score:
        scores = link(np.ascontiguousarray(scores), ensemble.objective)
    return scores[:, 0] if ensemble.outputs == 1 else scores


def explain_encoded(
    model: Model, matrix: Matrix, num_iteration: int | None, n_jobs: int | None
) -> Contributions:
    """Do `Model.predict` with `pred_contrib`, for a `matrix` (row, feature) whose categories are codes."""
    ensemble = model._ensemble
    with Pool(count_threads(n_jobs)) as pool:
        return contributions(ensemble, model._forest, _count_trees(ensemble, num_iteration), matrix, pool)


@runtime_checkable
class Booster(Protocol):
    """A `Model`, or LightGBM's `Booster`."""

    def model_to_string(self) -> str: ...


class FittedEstimator(Protocol):
    """One of our estimators or LightGBM's, after `fit`."""

    @property
    def booster_(self) -> Booster: ...


ModelSource: TypeAlias = Booster | FittedEstimator | PathLike


def ensemble_of(source: ModelSource) -> Ensemble:
    """Return the trees of a model, a fitted estimator or a model's file. LightGBM's own serve too.

    Raises:
        InputError: If `source` is none of these, or cannot be loaded.
    """
    if isinstance(source, str | os.PathLike):
        return Model.load(source)._ensemble
    booster = getattr(source, "booster_", source)
    if isinstance(booster, Model):
        return booster._ensemble
    if not isinstance(booster, Booster):
        raise InputError(
            f"init_model is {booster!r:.60}. Give a fitted estimator, a Model or a model's path."
        )
    return from_text(booster.model_to_string(), "init_model")


def _restore(text: str) -> Model:
    """Rebuild a model from its text. Release 1's pickles call this."""
    return Model(from_text(text, "the pickle"))
