"""scikit-learn's interface to the learner, with LightGBM's parameter names."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from numbers import Integral
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, column_or_1d, validate_data

from bitwright.boost.categories import as_label, check_spellings, total_counts
from bitwright.boost.checkpoint import Checkpoint
from bitwright.boost.custom import Functions
from bitwright.boost.dataset import Dataset, blocks
from bitwright.boost.frames import describe, encode_array, encode_frame, is_frame, positions
from bitwright.boost.matrices import Matrix
from bitwright.boost.metrics import evaluate
from bitwright.boost.model import Model, ensemble_of
from bitwright.boost.native import Array
from bitwright.boost.objectives import MAX_CLASSES, check_labels, label_type
from bitwright.boost.settings import REGRESSIONS, Parameters, Settings, objective_name
from bitwright.boost.training import Execution, Problem, Watcher, train
from bitwright.boost.trees import Ensemble, Schema
from bitwright.support.cluster import SOLO, Cluster, training_world
from bitwright.support.errors import InputError
from bitwright.support.files import PathLike, check_writable


class _Rows(NamedTuple):
    """A training or validation set, as the user gave it."""

    X: Any
    y: Any
    weights: Any
    init_score: Any
    group: Any = None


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


def _array_rules(cluster: Cluster) -> dict[str, Any]:
    rows = int(cluster.size == 1)
    return {
        "dtype": "numeric",
        "accept_sparse": "csr",
        "ensure_all_finite": False,
        "ensure_min_samples": rows,
    }


def _matrix(X: Any, schema: Schema, cluster: Cluster) -> Matrix:
    if is_frame(X):
        return check_array(encode_frame(X, schema, cluster), **_array_rules(cluster))
    return encode_array(X, schema, cluster)


def _bounds(group: Any, count: int) -> Array:
    sizes = np.asarray([count] * (count > 0) if group is None else group, np.float64)
    if sizes.ndim != 1 or sizes.sum() != count or (sizes < 1).any() or (sizes % 1).any():
        raise InputError(f"group must list each query's number of rows, in order, and add up to {count}.")
    return np.concatenate([[0], sizes.cumsum()]).astype(np.int64)


def _init_score(values: Any, count: int, outputs: int) -> Array | None:
    """(output, row). A flat array goes class by class, as in LightGBM."""
    if values is None:
        return None
    scores = np.asarray(values)
    fits = scores.shape in ((count, outputs), (count * outputs,)) and scores.dtype.kind in "biuf"
    if not (fits and np.isfinite(scores).all()):
        raise InputError(
            f"init_score must be finite numbers of shape {(count, outputs)[: 1 + (outputs > 1)]}."
        )
    return np.array(scores.T.reshape(outputs, count), np.float64, order="C")


def _validation_sets(pairs: Any, *extras: Any) -> list[_Rows]:
    pairs = [pairs] if isinstance(pairs, tuple) and not isinstance(pairs[0], tuple) else list(pairs or ())
    lists = [[None] * len(pairs) if each is None else list(each) for each in extras]
    if any(len(pair) != 2 for pair in pairs) or any(len(each) != len(pairs) for each in lists):
        raise InputError(
            "eval_set must be a list of (X, y), and its weights, scores and groups lists of the same length."
        )
    return [_Rows(*pair, *rest) for pair, *rest in zip(pairs, *lists, strict=True)]


def _columns(names: Sequence[str], count: int) -> list[tuple[str, str]]:
    """The validation set and the metric of each of `count` values in a row of the history."""
    return [(f"valid_{index // len(names)}", names[index % len(names)]) for index in range(count)]


def _printer(period: int) -> Watcher:
    def show(done: int, names: Sequence[str], values: Sequence[float]) -> None:
        if done % period == 0:
            pairs = zip(_columns(names, len(values)), values, strict=True)
            print(f"[{done}]", *(f"{own}'s {name}: {value:g}" for (own, name), value in pairs), sep="\t")

    return show


@dataclass(eq=False, repr=False, kw_only=True)
class _Estimator(BaseEstimator, Parameters):  # type: ignore[misc]
    _objectives: ClassVar[tuple[str, ...]]

    metric: Any = None
    early_stopping_rounds: int | None = None
    importance_type: Literal["split", "gain"] = "split"
    random_state: Any = None
    n_jobs: int | None = None
    distributed: bool = False
    verbose: int = 0

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = tags.target_tags.required = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "booster_")

    @property
    def feature_importances_(self) -> Array:
        check_is_fitted(self)
        return self.booster_.feature_importance(self.importance_type)

    def _settings(self, objective: str, metric: Any, cluster: Cluster) -> Settings:
        given = {each.name: getattr(self, each.name, None) for each in fields(Settings)}
        given |= {"objective": objective, "metric": metric}
        if isinstance(self.random_state, np.random.RandomState | np.random.Generator):
            given["random_state"] = cluster.broadcast(int.from_bytes(self.random_state.bytes(4)))
        settings = Settings(**{name: value for name, value in given.items() if value is not None})
        if settings != cluster.broadcast(settings):
            raise InputError(
                f"Rank {cluster.rank} has other parameters than rank 0. Give every rank the same."
            )
        return settings

    def _checked(self, X: Any, reset: bool, cluster: Cluster) -> Any:
        """A frame as it is, and anything else as a matrix."""
        return validate_data(self, X, reset=reset, skip_check_array=is_frame(X), **_array_rules(cluster))

    def _named_objective(self) -> str | None:
        return None if self.objective is None or callable(self.objective) else objective_name(self.objective)

    def _learn_labels(self, y: Array, cluster: Cluster) -> str:
        """Look at the training labels, and return the objective."""
        return self._named_objective() or self._objectives[0]

    def _targets(self, y: Array, objective: str) -> Array:
        try:
            if y.dtype.kind in "mM":
                raise TypeError(f"they are {y.dtype}")
            numbers = y if y.dtype.kind in "biuf" else y.astype(np.float64)
        except (TypeError, ValueError) as error:
            raise InputError(f"{objective} needs numbers as labels: {error}.") from error
        check_labels(numbers, objective, lambda row: f"y[{row}]")
        return np.require(numbers, label_type(objective), ["C", "W", "A", "E"])

    def _dataset(self, rows: _Rows, schema: Schema, objective: str, cluster: Cluster) -> Dataset:
        count, outputs = len(rows.y), len(schema.classes) if objective == "multiclass" else 1
        return Dataset(
            _matrix(rows.X, schema, cluster),
            self._targets(rows.y, objective),
            _weights(rows.weights, count),
            _bounds(rows.group, count) if objective == "lambdarank" else None,
            _init_score(rows.init_score, count, outputs),
        )

    def _problem(
        self, sets: list[_Rows], categorical: Any, metric: Any, earlier: Ensemble | None, how: Execution
    ) -> Problem:
        cluster = how.cluster
        if self._named_objective() not in (None, *self._objectives):
            raise InputError(f"{type(self).__name__} takes the objectives {', '.join(self._objectives)}.")
        for index, rows in enumerate(sets):
            X = self._checked(rows.X, index == 0, cluster)
            if rows.y is None:
                raise InputError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
            sets[index] = rows._replace(X=X, y=_labels(rows.y, X.shape[0], warn=True))
        metrics = list(metric) if isinstance(metric, list | tuple) else [] if metric is None else [metric]
        names = [each for each in metrics if not callable(each)]
        objective = self._learn_labels(sets[0].y, cluster)
        settings = self._settings(objective, names[0] if len(names) == 1 else names, cluster)
        older = how.checkpoint.older_run(cluster) if how.checkpoint else None
        if older and older.version > 1 and not older.schema.dates:
            older = None  # since version 2, only a frame's dates are read otherwise
        source = earlier or older
        basis = source.schema if source else None
        if basis and len(basis.names) != self.n_features_in_:
            basis = None  # training refuses it
        schema = describe(sets[0].X, self._schema(categorical), basis, cluster)
        data, *validation = (self._dataset(rows, schema, objective, cluster) for rows in sets)
        own = Functions(
            self.objective if callable(self.objective) else None, tuple(filter(callable, metrics))
        )
        return Problem(self._reweigh(data, cluster), validation, schema, settings, earlier, own)

    def _fit(
        self, sets: list[_Rows], categorical: Any, metric: Any, init_model: Any, checkpoint: PathLike | None
    ) -> Self:
        """Train on the first of `sets`."""
        cluster = training_world() if self.distributed else SOLO
        with cluster.guard(exit_others=False):
            earlier = None if init_model is None else ensemble_of(init_model)
            self.__dict__.pop("booster_", None)
            if checkpoint is not None and cluster.is_root:
                check_writable(checkpoint)
            if not isinstance(self.verbose, Integral):
                raise InputError(f"verbose is {self.verbose!r}. Give a whole number of rounds.")
            watcher = _printer(self.verbose) if self.verbose > 0 and cluster.is_root else None
            how = Execution(
                self.n_jobs, cluster, None if checkpoint is None else Checkpoint(checkpoint), watcher
            )
            result = train(self._problem(sets, categorical, metric or self.metric, earlier, how), how)
            if how.checkpoint and cluster.is_root:
                how.checkpoint.path.unlink(missing_ok=True)
        self.booster_: Model = Model(result.ensemble)
        self.objective_ = self.objective if callable(self.objective) else result.ensemble.objective
        self.n_iter_ = self.n_estimators_ = self.best_iteration_ = self.booster_.rounds
        self.evals_result_: dict[str, dict[str, list[float]]] = {}
        for index, (own, name) in enumerate(_columns(result.metrics, len(result.history[0]))):
            self.evals_result_.setdefault(own, {})[name] = [row[index] for row in result.history]
        return self

    def _reweigh(self, data: Dataset, cluster: Cluster) -> Dataset:
        return data

    def _schema(self, categorical: Any) -> Schema:
        named = hasattr(self, "feature_names_in_")
        names = tuple(
            self.feature_names_in_ if named else (f"Column_{i}" for i in range(self.n_features_in_))
        )
        chosen = (
            () if isinstance(categorical, str) and categorical == "auto" else positions(categorical, names)
        )
        return Schema(names, chosen, classes=tuple(map(as_label, getattr(self, "classes_", ()))), named=named)

    def _scores(self, X: Any, raw_score: bool, num_iteration: int | None, pred_contrib: bool = False) -> Any:
        check_is_fitted(self)
        matrix = _matrix(self._checked(X, False, SOLO), ensemble_of(self.booster_).schema, SOLO)
        return self.booster_._predict(matrix, raw_score, num_iteration, self.n_jobs, pred_contrib)

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        init_score: Any = None,
        *,
        eval_set: Sequence[tuple[Any, Any]] | None = None,
        eval_sample_weight: Sequence[Any] | None = None,
        eval_init_score: Sequence[Any] | None = None,
        eval_metric: Any = None,
        categorical_feature: Sequence[int | str] | Literal["auto"] = "auto",
        init_model: Any = None,
        checkpoint: PathLike | None = None,
    ) -> Self:
        """Train on `X` (row, feature) and `y` (row).

        Early stopping watches the last of `eval_set`. A run resumes from its `checkpoint`.
        """
        held = _validation_sets(eval_set, eval_sample_weight, eval_init_score)
        sets = [_Rows(X, y, sample_weight, init_score), *held]
        return self._fit(sets, categorical_feature, eval_metric, init_model, checkpoint)

    def predict(
        self, X: Any, raw_score: bool = False, num_iteration: int | None = None, *, pred_contrib: bool = False
    ) -> Any:
        return self._scores(X, raw_score, num_iteration, pred_contrib)


@dataclass(eq=False, repr=False, kw_only=True)
class Regressor(RegressorMixin, _Estimator):  # type: ignore[misc]
    """Boosted trees for a quantity: by squared error, `l1`, `huber`, `quantile`, `poisson` or `tweedie`."""

    __module__ = "bitwright.boost"
    _objectives = REGRESSIONS

    alpha: float = Settings.alpha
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
        if isinstance(self.classes_[0], str):
            check_spellings("y", total_counts(Counter(y.tolist()), cluster), cluster)
        objective = self._named_objective() or self._objectives[self.n_classes_ > 2]
        if objective == "binary" and self.n_classes_ > 2:
            raise InputError(f"y holds {self.n_classes_} classes, which is not binary. Use 'multiclass'.")
        return objective

    def _targets(self, y: Array, objective: str) -> Array:
        codes = np.empty(len(y), np.float32)
        for rows in blocks(len(y)):
            if not (known := np.isin(y[rows], self.classes_)).all():
                raise InputError(f"eval_set holds the class {y[rows][~known][0]!r}, and y does not. Drop it.")
            codes[rows] = np.searchsorted(self.classes_, y[rows])
        return codes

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
        return replace(data, weights=_weights(weights, len(codes)))

    def decision_function(self, X: Any) -> Any:
        """Raw scores: for two classes the log odds of the second, and otherwise one for each class."""
        scores = self._scores(X, True, None)
        return scores[:, 1] - scores[:, 0] if scores.shape[1:] == (2,) else scores

    def predict_proba(self, X: Any, num_iteration: int | None = None, *, pred_contrib: bool = False) -> Any:
        chances = self._scores(X, False, num_iteration, pred_contrib)
        if pred_contrib:
            return chances
        if self.booster_.objective == "custom":
            raise InputError(
                "The model gives raw scores: only its objective function knows how they become "
                "probabilities. Call decision_function, and apply that link yourself."
            )
        return np.stack([1 - chances, chances], axis=1) if chances.ndim == 1 else chances

    def predict(
        self, X: Any, raw_score: bool = False, num_iteration: int | None = None, *, pred_contrib: bool = False
    ) -> Any:
        scores = self._scores(X, True, num_iteration, pred_contrib)
        if raw_score or pred_contrib:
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
        init_score: Any = None,
        *,
        group: Any = None,
        eval_set: Sequence[tuple[Any, Any]] | None = None,
        eval_sample_weight: Sequence[Any] | None = None,
        eval_init_score: Sequence[Any] | None = None,
        eval_group: Sequence[Any] | None = None,
        eval_metric: Any = None,
        categorical_feature: Sequence[int | str] | Literal["auto"] = "auto",
        init_model: Any = None,
        checkpoint: PathLike | None = None,
    ) -> Self:
        """Train. `group` lists each query's number of rows; without it, all the rows are one query."""
        if group is None and self.distributed:
            raise InputError("A distributed Ranker needs group, since a query must stay on one rank.")
        if group is not None and eval_set and eval_group is None:
            raise InputError("eval_set needs eval_group: a list with each set's query sizes.")
        held = _validation_sets(eval_set, eval_sample_weight, eval_init_score, eval_group)
        sets = [_Rows(X, y, sample_weight, init_score, group), *held]
        return self._fit(sets, categorical_feature, eval_metric, init_model, checkpoint)

    def score(self, X: Any, y: Any, group: Any = None) -> float:
        """The mean over queries of NDCG at `eval_at`."""
        scores = self.predict(X)
        labels = self._targets(_labels(y, len(scores)), "lambdarank")
        data = Dataset(scores[:, None], labels, bounds=_bounds(group, len(scores)))
        return evaluate("ndcg", scores[None], data, Settings("lambdarank", eval_at=self.eval_at), SOLO)
