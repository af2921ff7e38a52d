"""A trained model."""

from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from bitwright.boost.frames import as_matrix
from bitwright.boost.predicting import Forest, flatten, raw_scores
from bitwright.boost.text_format import from_text, read_text, to_text
from bitwright.boost.threads import count_threads
from bitwright.boost.trees import Ensemble, Label, link
from bitwright.errors import InputError
from bitwright.files import PathLike, atomic_write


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
        self, data: Any, raw_score: bool = False, num_iteration: int | None = None, n_jobs: int | None = None
    ) -> NDArray[np.float64]:
        """From (row, feature) to (row), or for multiclass (row, class).

        `num_iteration` uses only the first rounds.
        """
        ensemble = self._ensemble
        rounds = min(int(num_iteration), self.rounds) if num_iteration and num_iteration > 0 else self.rounds
        matrix, threads = as_matrix(data, ensemble.schema), count_threads(n_jobs)
        scores = raw_scores(self._forest, rounds * ensemble.outputs, ensemble.outputs, matrix, threads)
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
        with atomic_write(path) as file:
            file.write(self.model_to_string().encode())

    def save_onnx(self, path: PathLike) -> None:
        """Write an ONNX model from float32 `features`, with categories as codes, to `prediction`."""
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


def _restore(text: str) -> Model:
    """Release 1's pickles call this."""
    return Model(from_text(text, "the pickle"))
