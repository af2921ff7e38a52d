"""scikit-learn's interface to the learner, with LightGBM's parameter names."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Literal, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, column_or_1d, validate_data

from bitwright.boost.checkpoint import Checkpoint
from bitwright.boost.dataset import Dataset, blocks
from bitwright.boost.frames import Levels, as_label, encode, find_levels, is_frame, positions
from bitwright.boost.metrics import evaluate
from bitwright.boost.model import Model
from bitwright.boost.native import Array
from bitwright.boost.objectives import MAX_CLASSES, check_labels
from bitwright.boost.settings import Parameters, Settings, objective_name
from bitwright.boost.training import Execution, train
from bitwright.boost.trees import Schema
from bitwright.cluster import SOLO, Cluster, world
from bitwright.errors import InputError
from bitwright.files import PathLike, check_writable


def _weights(values: Any, count: int) -> Array | None:
    if values is None:
        return None
    with np.errstate(over="ignore"):
        weights = np.array(np.asarray(values), np.float32)
    if weights.shape != (count,) or not ((weights >= 0) & (weights < np.inf)).all():
        raise InputError(
            f"sample_weight must be {count} finite numbers, one for each row, and none negative."
        )
    return weights


def _labels(y: Any, count: int, warn: bool = False) -> Array:
    labels: Array = column_or_1d(y, warn=warn)
    if len(labels) != count:
        raise InputError(f"X has {count} rows and y has {len(labels)}. Give one label for each row.")
    return labels


def _bounds(group: Any, count: int) -> Array:
    sizes = np.asarray([count] * (count > 0) if group is None else group, np.float64)
    if sizes.ndim != 1 or sizes.sum() != count or (sizes < 1).any() or (sizes % 1).any():
        raise InputError(f"group must list each query's number of rows, in order, and add up to {count}.")
    return np.concatenate([[0], sizes.cumsum()]).astype(np.int64)


@dataclass(eq=False, repr=False, kw_only=True)
class _Estimator(BaseEstimator, Parameters):  # type: ignore[misc]
    _objectives: ClassVar[tuple[str, ...]]

    metric: str | None = None
    early_stopping_rounds: int | None = None
    importance_type: Literal["split", "gain"] = "split"
    random_state: Any = None
    n_jobs: int | None = None
    distributed: bool = False

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.target_tags.required = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "booster_")

    @property
    def feature_importances_(self) -> Array:
        check_is_fitted(self)
        return self.booster_.feature_importance(self.importance_type)

    def _settings(self, objective: str, metric: str | None, cluster: Cluster) -> Settings:
        given = {each.name: getattr(self, each.name, None) for each in fields(Settings)}
        given |= {"objective": objective, "metric": metric or self.metric}
        if isinstance(self.random_state, np.random.RandomState | np.random.Generator):
            given["random_state"] = cluster.broadcast(int.from_bytes(self.random_state.bytes(4)))
        settings = Settings(**{name: value for name, value in given.items() if value is not None})
        if settings != cluster.broadcast(settings):
            raise InputError(
                f"Rank {cluster.rank} has other parameters than rank 0. Give every rank the same."
            )
        return settings

    def _matrix(self, X: Any, levels: Levels, reset: bool = False, min_rows: int = 1) -> Array:
        options = {"dtype": "numeric", "ensure_all_finite": False, "ensure_min_samples": min_rows}
        if is_frame(X):
            validate_data(self, X, reset=reset, skip_check_array=True)
            return np.asarray(check_array(encode(X, levels), **options))
        return np.asarray(validate_data(self, X, reset=reset, **options))

    def _learn_labels(self, y: Array, cluster: Cluster) -> str:
        """Look at the training labels, and return the objective."""
        return objective_name(self.objective or self._objectives[0])

    def _dataset(self, X: Array, y: Array, weights: Array | None, group: Any, objective: str) -> Dataset:
        try:
            numbers = y if y.dtype.kind in "biuf" else y.astype(np.float64)
        except (TypeError, ValueError) as error:
            raise InputError(f"{objective} needs numbers as labels: {error}.") from error
        check_labels(numbers, objective, lambda row: f"y[{row}]")
        bounds = _bounds(group, len(y)) if objective == "lambdarank" else None
        return Dataset(X, np.require(numbers, np.float32, ["C", "W", "A", "E"]), weights, bounds)

    def _fit(
        self,
        sets: list[tuple[Any, Any, Any, Any]],
        categorical: Any,
        metric: str | None,
        checkpoint: PathLike | None,
    ) -> Self:
        """Train on the first of `sets`, each of which is features, labels, weights and groups."""
        cluster = world() if self.distributed else SOLO
        self.__dict__.pop("booster_", None)
        with cluster.guard(exit_others=False):
            if self.objective is not None and objective_name(self.objective) not in self._objectives:
                raise InputError(f"{type(self).__name__} takes the objectives {', '.join(self._objectives)}.")
            if checkpoint is not None and cluster.is_root:
                check_writable(checkpoint)
            levels, datasets = find_levels(sets[0][0], cluster), []
            for index, (X, y, weights, group) in enumerate(sets):
                matrix = self._matrix(X, levels, index == 0, int(cluster.size == 1))
                if y is None:
                    raise InputError(
                        f"{type(self).__name__} requires y to be passed, but the target y is None."
                    )
                y = _labels(y, len(matrix), warn=True)
                if index == 0:
                    settings = self._settings(self._learn_labels(y, cluster), metric, cluster)
                datasets.append(
                    self._dataset(matrix, y, _weights(weights, len(y)), group, settings.objective)
                )
            schema = self._schema(levels, categorical)
            how = Execution(self.n_jobs, cluster, None if checkpoint is None else Checkpoint(checkpoint))
            result = train(self._reweigh(datasets[0], cluster), datasets[1:], schema, settings, how)
            if how.checkpoint and cluster.is_root:
                how.checkpoint.path.unlink(missing_ok=True)
        self._levels = levels
        self.booster_ = Model(result.ensemble)
        self.objective_ = settings.objective
        self.n_iter_ = self.n_estimators_ = self.best_iteration_ = self.booster_.rounds
        columns = enumerate(zip(*result.history, strict=True))
        self.evals_result_ = {f"valid_{index}": {result.metric: list(values)} for index, values in columns}
        return self

    def _reweigh(self, data: Dataset, cluster: Cluster) -> Dataset:
        return data

    def _schema(self, levels: Levels, categorical: Any) -> Schema:
        named = hasattr(self, "feature_names_in_")
        names = tuple(
            self.feature_names_in_ if named else (f"Column_{i}" for i in range(self.n_features_in_))
        )
        chosen = (
            set() if isinstance(categorical, str) and categorical == "auto" else positions(categorical, names)
        )
        chosen |= {position for position, _ in levels}
        classes = tuple(map(as_label, getattr(self, "classes_", ())))
        return Schema(names, tuple(sorted(chosen)), levels, classes, named)

    def _scores(self, X: Any, raw_score: bool, num_iteration: int | None) -> Array:
        check_is_fitted(self)
        return self.booster_.predict(self._matrix(X, self._levels), raw_score, num_iteration, self.n_jobs)

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        eval_set: Sequence[tuple[Any, Any]] | None = None,
        eval_sample_weight: Sequence[Any] | None = None,
        eval_metric: str | None = None,
        categorical_feature: Sequence[int | str] | Literal["auto"] = "auto",
        checkpoint: PathLike | None = None,
    ) -> Self:
        """Train on `X` (row, feature) and `y` (row).

        Early stopping watches the last of `eval_set`. A run resumes from its `checkpoint`.
        """
        sets = [(X, y, sample_weight, None), *_validation_sets(eval_set, eval_sample_weight, None)]
        return self._fit(sets, categorical_feature, eval_metric, checkpoint)

    def predict(self, X: Any, raw_score: bool = False, num_iteration: int | None = None) -> Array:
        return self._scores(X, raw_score, num_iteration)


def _validation_sets(pairs: Any, weights: Any, groups: Any) -> list[tuple[Any, Any, Any, Any]]:
    pairs = [pairs] if isinstance(pairs, tuple) and not isinstance(pairs[0], tuple) else list(pairs or ())
    extras = [[None] * len(pairs) if each is None else list(each) for each in (weights, groups)]
    if any(len(pair) != 2 for pair in pairs) or any(len(each) != len(pairs) for each in extras):
        raise InputError(
            "eval_set must be a list of (X, y), and its weights and groups lists of the same length."
        )
    return [(X, y, weight, group) for (X, y), weight, group in zip(pairs, *extras, strict=True)]


@dataclass(eq=False, repr=False, kw_only=True)
class Regressor(RegressorMixin, _Estimator):  # type: ignore[misc]
    """Boosted trees for `regression` (squared error), `poisson` or `tweedie`."""

    __module__ = "bitwright.boost"
    _objectives = ("regression", "poisson", "tweedie")

    tweedie_variance_power: float = Settings.tweedie_variance_power


@dataclass(eq=False, repr=False, kw_only=True)
class Classifier(ClassifierMixin, _Estimator):  # type: ignore[misc]
    """Boosted trees for two or more classes."""

    __module__ = "bitwright.boost"
    _objectives = ("binary", "multiclass")

    class_weight: dict[Any, float] | Literal["balanced"] | None = None

    def _learn_labels(self, y: Array, cluster: Cluster) -> str:
        if y.dtype.kind == "f" and not np.isfinite(y).all():
            raise InputError("y holds NaN or infinity. Drop the rows that have no class.")
        own = np.unique(np.concatenate([y[:0], *(np.unique(y[rows]) for rows in blocks(len(y)))]))
        self.classes_ = np.unique(
            np.concatenate([each for each in cluster.allgather(own) if len(each)] or [own])
        )
        self.n_classes_ = len(self.classes_)
        check_classification_targets(np.repeat(self.classes_, 3))
        if not 2 <= self.n_classes_ <= MAX_CLASSES:
            found = "one class" if self.n_classes_ == 1 else f"{self.n_classes_:,} classes"
            raise InputError(f"y holds {found}. A classifier needs from 2 to {MAX_CLASSES:,}.")
        objective = objective_name(self.objective or self._objectives[self.n_classes_ > 2])
        if objective == "binary" and self.n_classes_ > 2:
            raise InputError(f"y holds {self.n_classes_} classes, which is not binary. Use 'multiclass'.")
        return objective

    def _dataset(self, X: Array, y: Array, weights: Array | None, group: Any, objective: str) -> Dataset:
        codes = np.empty(len(y), np.float32)
        for rows in blocks(len(y)):
            if not (known := np.isin(y[rows], self.classes_)).all():
                raise InputError(f"eval_set holds the class {y[rows][~known][0]!r}, and y does not. Drop it.")
            codes[rows] = np.searchsorted(self.classes_, y[rows])
        return Dataset(X, codes, weights)

    def _reweigh(self, data: Dataset, cluster: Cluster) -> Dataset:
        if self.class_weight is None:
            return data
        codes = data.labels.astype(np.int64)
        if isinstance(self.class_weight, dict) and set(self.class_weight) <= set(self.classes_):
            factors = np.array([self.class_weight.get(each, 1.0) for each in self.classes_])
        elif self.class_weight == "balanced":
            counts = cluster.allreduce(np.bincount(codes, minlength=self.n_classes_))
            factors = counts.mean() / counts
        else:
            raise InputError(
                f"class_weight is {self.class_weight!r}. Give 'balanced', or a dict of y's classes."
            )
        weights = factors[codes] if data.weights is None else factors[codes] * data.weights
        return Dataset(data.features, data.labels, _weights(weights, len(codes)))

    def decision_function(self, X: Any) -> Array:
        """Raw scores: for two classes the log odds of the second, and otherwise one for each class."""
        scores = self._scores(X, True, None)
        return scores[:, 1] - scores[:, 0] if scores.shape[1:] == (2,) else scores

    def predict_proba(self, X: Any, num_iteration: int | None = None) -> Array:
        chances = self._scores(X, False, num_iteration)
        return np.stack([1 - chances, chances], axis=1) if chances.ndim == 1 else chances

    def predict(self, X: Any, raw_score: bool = False, num_iteration: int | None = None) -> Array:
        scores = self._scores(X, True, num_iteration)
        if raw_score:
            return scores
        return np.asarray(
            self.classes_[(scores > 0).astype(int) if scores.ndim == 1 else scores.argmax(axis=1)]
        )


@dataclass(eq=False, repr=False, kw_only=True)
class Ranker(_Estimator):
    """Boosted trees that order the rows of each query, by LambdaRank. Labels are grades from 0 to 30."""

    __module__ = "bitwright.boost"
    _objectives = ("lambdarank",)

    lambdarank_truncation_level: int = Settings.lambdarank_truncation_level
    eval_at: int = Settings.eval_at

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = True
        return tags

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        group: Any = None,
        eval_set: Sequence[tuple[Any, Any]] | None = None,
        eval_sample_weight: Sequence[Any] | None = None,
        eval_group: Sequence[Any] | None = None,
        eval_metric: str | None = None,
        categorical_feature: Sequence[int | str] | Literal["auto"] = "auto",
        checkpoint: PathLike | None = None,
    ) -> Self:
        """Train. `group` lists each query's number of rows; without it, all the rows are one query."""
        if group is None and self.distributed:
            raise InputError("A distributed Ranker needs group, since a query must stay on one rank.")
        if group is not None and eval_set and eval_group is None:
            raise InputError("eval_set needs eval_group: a list with each set's query sizes.")
        sets = [(X, y, sample_weight, group), *_validation_sets(eval_set, eval_sample_weight, eval_group)]
        return self._fit(sets, categorical_feature, eval_metric, checkpoint)

    def score(self, X: Any, y: Any, group: Any = None) -> float:
        """The mean over queries of NDCG at `eval_at`."""
        scores = self.predict(X).astype(np.float32)
        data = self._dataset(scores[:, None], _labels(y, len(scores)), None, group, "lambdarank")
        return evaluate(scores[None], data, Settings("lambdarank", eval_at=self.eval_at), SOLO)
