"""A trained model."""

import os
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from bitwright.boost.categories import warn
from bitwright.boost.contributions import contributions
from bitwright.boost.frames import as_matrix
from bitwright.boost.matrices import Matrix
from bitwright.boost.predicting import Forest, add_scores, flatten
from bitwright.boost.text_format import from_text, read_text, to_text
from bitwright.boost.threads import count_threads
from bitwright.boost.trees import Ensemble, Label, link
from bitwright.support.errors import InputError
from bitwright.support.files import PathLike, atomic_write
from bitwright.support.threads import Pool


class Model:
    """Trees, from an estimator's `booster_` or from `Model.load`. It needs no scikit-learn."""

    __module__ = "bitwright.boost"

    def __init__(self, ensemble: Ensemble) -> None:
        self._ensemble = ensemble

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read LightGBM's text format."""
        return cls(from_text(read_text(Path(path)), str(path)))

    @property
    def objective(self) -> str:
        return self._ensemble.objective

    @property
    def feature_names(self) -> tuple[str, ...]:
        return self._ensemble.schema.names

    @property
    def classes(self) -> tuple[Label, ...]:
        """The classes in the order of their probabilities. A binary model predicts that of the second."""
        return self._ensemble.schema.classes

    @property
    def rounds(self) -> int:
        return len(self._ensemble.trees) // self._ensemble.outputs

    @cached_property
    def _forest(self) -> Forest:
        return flatten(self._ensemble)

    def predict(
        self,
        data: Any,
        raw_score: bool = False,
        num_iteration: int | None = None,
        n_jobs: int | None = None,
        *,
        pred_contrib: bool = False,
    ) -> Any:
        """From (row, feature) to (row), or for multiclass (row, class).

        `num_iteration` uses only the first rounds. `pred_contrib` gives SHAP values, laid out as in LightGBM.
        """
        matrix = as_matrix(data, self._ensemble.schema)
        return self._predict(matrix, raw_score, num_iteration, n_jobs, pred_contrib)

    def _predict(
        self,
        matrix: Matrix,
        raw_score: bool,
        num_iteration: int | None,
        n_jobs: int | None,
        pred_contrib: bool = False,
    ) -> Any:
        """For rows whose categories are already codes."""
        ensemble = self._ensemble
        rounds = min(int(num_iteration), self.rounds) if num_iteration and num_iteration > 0 else self.rounds
        with Pool(count_threads(n_jobs)) as pool:
            if pred_contrib:
                return contributions(ensemble, self._forest, rounds * ensemble.outputs, matrix, pool)
            scores = np.zeros((ensemble.outputs, matrix.shape[0])).T
            add_scores(self._forest, rounds * ensemble.outputs, matrix, scores.T, pool)
        scores = scores if raw_score else link(np.ascontiguousarray(scores), ensemble.objective)
        return scores[:, 0] if ensemble.outputs == 1 else scores

    def feature_importance(self, importance_type: Literal["split", "gain"] = "split") -> NDArray[Any]:
        """For each feature, how many splits use it, or their total gain."""
        if importance_type not in ("split", "gain"):
            raise InputError(f"importance_type is {importance_type!r}. Choose 'split' or 'gain'.")
        trees = self._ensemble.trees
        gains = np.concatenate([tree.gain for tree in trees]) if importance_type == "gain" else None
        return np.bincount(np.concatenate([tree.feature for tree in trees]), gains, len(self.feature_names))

    def model_to_string(self) -> str:
        """The model in LightGBM's text format."""
        return to_text(self._ensemble)

    def save_model(self, path: PathLike) -> None:
        """Write LightGBM's text format."""
        if self._ensemble.schema.renamed:
            warn(
                "LightGBM's format cannot name categories such as intervals. LightGBM predicts the same only "
                "for a frame whose columns have the training frame's categories, in order."
            )
        with atomic_write(path) as file:
            file.write(self.model_to_string().encode())

    def save_onnx(self, path: PathLike) -> None:
        """Write an ONNX model from `features` to `prediction`: float32, unless a warning says otherwise."""
        from bitwright.boost.onnx_export import to_onnx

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


def ensemble_of(model: Any) -> Ensemble:
    """The trees of a model, a fitted estimator or a model's file. LightGBM's own serve too."""
    if isinstance(model, str | os.PathLike):
        model = Model.load(model)
    model = getattr(model, "booster_", model)
    if isinstance(model, Model):
        return model._ensemble
    if not hasattr(model, "model_to_string"):
        raise InputError(f"init_model is {model!r:.60}. Give a fitted estimator, a Model or a model's path.")
    return from_text(model.model_to_string(), "init_model")


def _restore(text: str) -> Model:
    """Release 1's pickles call this."""
    return Model(from_text(text, "the pickle"))
