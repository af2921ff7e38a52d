"""scikit-learn's interface to the learner, with LightGBM's parameter names."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import astuple, dataclass, fields, replace
from numbers import Integral
from typing import Any, ClassVar, Literal, Self, TypeAlias, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from bitwright.boost.arrays import Array, blocks
from bitwright.boost.dataset import Dataset
from bitwright.boost.distributed.collectives import join_distinct, locate_rows, sum_counts
from bitwright.boost.estimator_docs import with_shared_docs
from bitwright.boost.formats.checkpoint import Checkpoint
from bitwright.boost.inputs.categories import check_spellings
from bitwright.boost.inputs.encoding import Features, encode_array, encode_frame
from bitwright.boost.inputs.fit_arguments import (
    EvalPair,
    GivenSet,
    categorical_positions,
    checked_init_score,
    checked_weights,
    checked_y,
    numeric_labels,
    query_starts,
    validation_sets,
)
from bitwright.boost.inputs.frames import describe, is_frame
from bitwright.boost.matrices import Matrix
from bitwright.boost.model import Model, ModelSource, ensemble_of, explain_encoded, predict_encoded
from bitwright.boost.objectives.custom import UserFunctions
from bitwright.boost.objectives.labels import MAX_CLASSES
from bitwright.boost.objectives.metrics import mean_ndcg
from bitwright.boost.predicting.contributions import Contributions
from bitwright.boost.schema import Schema, as_label
from bitwright.boost.settings import REGRESSIONS, MetricFunction, Parameters, Settings, objective_name
from bitwright.boost.training import Execution, Problem, Training, Watcher, train
from bitwright.boost.trees import Ensemble
from bitwright.support.cluster import SOLO, Cluster, training_world
from bitwright.support.errors import InputError
from bitwright.support.files import PathLike, check_writable

Metrics: TypeAlias = str | MetricFunction | Sequence[str | MetricFunction]
CategoricalFeatures: TypeAlias = Sequence[int | str] | Literal["auto"]


def _array_rules(cluster: Cluster) -> dict[str, object]:
    """Return the options of scikit-learn's `check_array`."""
    return {
        "dtype": "numeric",
        "accept_sparse": "csr",
        "ensure_all_finite": False,
        "ensure_min_samples": 1 if cluster.size == 1 else 0,  # one of several ranks may have no rows
    }


def _encode(X: Matrix, schema: Schema, cluster: Cluster) -> Matrix:
    """Turn checked rows, which may be a frame, into (row, feature) numbers."""
    if is_frame(X):
        return check_array(encode_frame(X, schema, cluster), **_array_rules(cluster))
    return encode_array(X, schema, cluster)


def _split_metrics(metrics: Metrics | None) -> tuple[object, tuple[MetricFunction, ...]]:
    """Return the value of `Settings.metric`, and the metrics that are functions."""
    if metrics is None:
        return None, ()
    listed = metrics if isinstance(metrics, list | tuple) else [metrics]
    names = [metric for metric in listed if not callable(metric)]
    functions = tuple(metric for metric in listed if callable(metric))
    if len(names) == 1:
        return names[0], functions
    return names, functions


def _history_columns(metrics: Sequence[str], count: int) -> list[tuple[str, str]]:
    """Name the validation set and the metric of each of the `count` values in a row of the history."""
    columns = []
    for index in range(count):
        set_number, metric_number = divmod(index, len(metrics))
        columns.append((f"valid_{set_number}", metrics[metric_number]))
    return columns


def _print_every(period: int, cluster: Cluster) -> Watcher:
    def show(done: int, metrics: Sequence[str], values: Sequence[float]) -> None:
        if done % period:
            return
        columns = zip(_history_columns(metrics, len(values)), values, strict=True)
        cells = [f"{set_name}'s {metric}: {value:g}" for (set_name, metric), value in columns]
        cluster.show("\t".join([f"[{done}]", *cells]))

    return show


# scikit-learn has no type annotations, and strict mypy refuses any class that derives from one of its own.
@dataclass(eq=False, repr=False, kw_only=True)
class _Estimator(BaseEstimator, Parameters):  # type: ignore[misc]
    """What the estimators share. As scikit-learn asks, parameters are checked by `fit` and not before."""

    _objectives: ClassVar[tuple[str, ...]]  # the first is the default

    metric: Metrics | None = None
    early_stopping_rounds: int | None = None
    importance_type: Literal["split", "gain"] = "split"
    random_state: int | np.random.RandomState | np.random.Generator | None = None
    n_jobs: int | None = None
    distributed: bool = False
    verbose: int = 0

    def fit(
        self,
        X: Features,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        init_score: ArrayLike | None = None,
        *,
        eval_set: Sequence[EvalPair] | EvalPair | None = None,
        eval_sample_weight: Sequence[ArrayLike | None] | None = None,
        eval_init_score: Sequence[ArrayLike | None] | None = None,
        eval_metric: Metrics | None = None,
        categorical_feature: CategoricalFeatures = "auto",
        init_model: ModelSource | None = None,
        checkpoint: PathLike | None = None,
    ) -> Self:
        """Train the model.

        Args:
            X: (row, feature) as an array, a pandas frame or a SciPy sparse matrix. NaN is a missing value.
                A frame's category and text columns are categorical, and its dates become seconds.
            y: (row) the labels.
            sample_weight: (row) weights, none of which is negative.
            init_score: (row), or (row, class) for several classes: each row's starting score. Predictions
                leave it out.
            eval_set: A list of validation sets, each (X, y). Early stopping watches the last.
            eval_sample_weight: (row) weights for each validation set.
            eval_init_score: Starting scores for each validation set.
            eval_metric: Takes the place of the parameter `metric`.
            categorical_feature: The names or positions of columns whose numbers are categories, which must
                be whole numbers from 0.
            init_model: A fitted estimator, a `Model` or a model's path, ours or LightGBM's. Training adds
                `n_estimators` rounds to it.
            checkpoint: A file in which progress is saved, and from which a killed run resumes. It is removed
                at the end.

        Returns:
            The estimator itself.

        Raises:
            InputError: If a parameter or an argument is not allowed, or training diverges.
        """
        training = GivenSet(X, y, sample_weight, init_score)
        validation = validation_sets(eval_set, eval_sample_weight, eval_init_score)
        return self._fit([training, *validation], categorical_feature, eval_metric, init_model, checkpoint)

    @overload
    def predict(
        self,
        X: Features,
        raw_score: bool = ...,
        num_iteration: int | None = ...,
        *,
        pred_contrib: Literal[False] = ...,
    ) -> Array: ...

    @overload
    def predict(
        self, X: Features, raw_score: bool = ..., num_iteration: int | None = ..., *, pred_contrib: bool
    ) -> Contributions: ...

    def predict(
        self,
        X: Features,
        raw_score: bool = False,
        num_iteration: int | None = None,
        *,
        pred_contrib: bool = False,
    ) -> Array | Contributions:
        """Predict for each row.

        Args:
            X: (row, feature), with the columns that training had.
            raw_score: Whether to return the trees' sums, before the objective's link function.
            num_iteration: How many of the first rounds to use. None, or 0 or less, uses all.
            pred_contrib: Whether to return SHAP values instead.

        Returns:
            (row) a regressor's quantities, a classifier's classes or a ranker's scores. With `raw_score`,
            (row) sums, or (row, class) for a multiclass model. With `pred_contrib`, SHAP values as
            `Model.predict` lays them out.

        Raises:
            InputError: If a column cannot be read as in training.
        """
        if pred_contrib:
            return self._contributions(X, num_iteration)
        if raw_score:
            return self._scores(X, num_iteration, raw=True)
        return self._predictions(X, num_iteration)

    @property
    def feature_importances_(self) -> Array:
        """(feature) the number of splits on each, or their total gain, as `importance_type` says."""
        check_is_fitted(self)
        return self.booster_.feature_importance(self.importance_type)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.sparse = True
        tags.target_tags.required = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "booster_")

    # The four steps that a classifier does in its own way.

    def _learn_labels(self, y: Array, cluster: Cluster) -> str:
        """Look at the training labels (row), and return the objective's name."""
        return self._named_objective() or self._objectives[0]

    def _encode_labels(self, y: Array, objective: str) -> Array:
        return numeric_labels(y, objective)

    def _reweigh(self, data: Dataset, cluster: Cluster) -> Dataset:
        return data

    def _predictions(self, X: Features, num_iteration: int | None) -> Array:
        return self._scores(X, num_iteration, raw=False)

    # Training.

    def _fit(
        self,
        sets: list[GivenSet],
        categorical_feature: CategoricalFeatures,
        eval_metric: Metrics | None,
        init_model: ModelSource | None,
        checkpoint: PathLike | None,
    ) -> Self:
        """Train on the first of `sets`, and validate on the others."""
        cluster = training_world() if self.distributed else SOLO
        with cluster.guard(exit_others=False):
            earlier = None if init_model is None else ensemble_of(init_model)
            self.__dict__.pop("booster_", None)  # a fit that fails leaves the estimator unfitted
            file = None if checkpoint is None else Checkpoint(checkpoint)
            if file and cluster.is_root:
                check_writable(file.path)
            result = self._train(sets, categorical_feature, eval_metric, earlier, file, cluster)
            if file and cluster.is_root:
                file.path.unlink(missing_ok=True)
        self._keep(result)
        return self

    def _train(
        self,
        sets: list[GivenSet],
        categorical_feature: CategoricalFeatures,
        eval_metric: Metrics | None,
        earlier: Ensemble | None,
        checkpoint: Checkpoint | None,
        cluster: Cluster,
    ) -> Training:
        """Do one rank's part of a fit. It sets the attributes that describe the columns and the classes."""
        if not isinstance(self.verbose, Integral):
            raise InputError(f"verbose is {self.verbose!r}. Give a whole number of rounds.")
        watcher = _print_every(self.verbose, cluster) if self.verbose > 0 and cluster.is_root else None
        execution = Execution(self.n_jobs, cluster, checkpoint, watcher)
        problem = self._problem(sets, categorical_feature, eval_metric or self.metric, earlier, execution)
        return train(problem, execution)

    def _problem(
        self,
        sets: list[GivenSet],
        categorical_feature: CategoricalFeatures,
        metrics: Metrics | None,
        earlier: Ensemble | None,
        execution: Execution,
    ) -> Problem:
        cluster = execution.cluster
        if self._named_objective() not in (None, *self._objectives):
            raise InputError(f"{type(self).__name__} takes the objectives {', '.join(self._objectives)}.")
        checked = [self._checked_set(given, index == 0, cluster) for index, given in enumerate(sets)]
        training_X, training_y = checked[0]

        metric_names, metric_functions = _split_metrics(metrics)
        objective = self._learn_labels(training_y, cluster)
        settings = self._settings(objective, metric_names, cluster)
        earlier_schema = self._earlier_schema(earlier, execution)
        place = locate_rows(len(training_y), sets[0].place, cluster)
        declared_schema = self._declared_schema(categorical_feature)
        schema = describe(training_X, place, declared_schema, earlier_schema, cluster)

        datasets = []
        for given, (X, y) in zip(sets, checked, strict=True):
            data = Dataset(
                features=_encode(X, schema, cluster),
                labels=self._encode_labels(y, objective),
                weights=checked_weights(given.weights, len(y)),
                query_starts=query_starts(given.group, len(y)) if objective == "lambdarank" else None,
                init_score=checked_init_score(given.init_score, len(y), schema.count_outputs(objective)),
                place=given.place,
            )
            datasets.append(data)
        objective_function = self.objective if callable(self.objective) else None
        functions = UserFunctions(objective_function, metric_functions)
        return Problem(
            self._reweigh(datasets[0], cluster), datasets[1:], schema, settings, earlier, functions
        )

    def _named_objective(self) -> str | None:
        if self.objective is None or callable(self.objective):
            return None
        return objective_name(self.objective)

    def _checked_X(self, X: Features, is_training: bool, cluster: Cluster) -> Matrix:
        """Have scikit-learn record or compare the columns. A frame stays one; all else becomes a matrix."""
        return validate_data(
            self, X, reset=is_training, skip_check_array=is_frame(X), **_array_rules(cluster)
        )

    def _checked_set(self, given: GivenSet, is_training: bool, cluster: Cluster) -> tuple[Matrix, Array]:
        X = self._checked_X(given.X, is_training, cluster)
        if given.y is None:
            raise InputError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        return X, checked_y(given.y, X.shape[0], warn_of_column=True)

    def _settings(self, objective: str, metric_names: object, cluster: Cluster) -> Settings:
        given = {field.name: getattr(self, field.name, None) for field in fields(Settings)}
        given["objective"] = objective
        given["metric"] = metric_names
        given["random_state"] = self._seed(cluster)
        settings = Settings.from_values({name: value for name, value in given.items() if value is not None})
        values = astuple(settings)
        if values != cluster.broadcast(values):
            raise InputError(
                f"Rank {cluster.rank} has other parameters than rank 0. Give every rank the same."
            )
        return settings

    def _seed(self, cluster: Cluster) -> int | None:
        """Return `random_state`, or the root's draw from it if it is a generator."""
        if isinstance(self.random_state, np.random.RandomState | np.random.Generator):
            return cluster.broadcast(int.from_bytes(self.random_state.bytes(4)))
        return self.random_state

    def _declared_schema(self, categorical_feature: CategoricalFeatures) -> Schema:
        """Return the schema without what a frame's dtypes add."""
        named = hasattr(self, "feature_names_in_")
        if named:
            names = tuple(self.feature_names_in_)
        else:
            names = tuple(f"Column_{position}" for position in range(self.n_features_in_))
        classes = tuple(map(as_label, getattr(self, "classes_", ())))
        return Schema(names, categorical_positions(categorical_feature, names), classes=classes, named=named)

    def _earlier_schema(self, earlier: Ensemble | None, execution: Execution) -> Schema | None:
        """Return the schema that columns must be read by: that of `init_model`, or of an older checkpoint."""
        older = execution.checkpoint.older_run(execution.cluster) if execution.checkpoint else None
        if earlier:
            schema = earlier.schema
        elif older and (older.version == 1 or older.schema.dates):
            schema = older.schema  # since version 2, only a frame's dates are read otherwise
        else:
            return None
        if len(schema.names) != self.n_features_in_:
            return None  # training refuses it
        return schema

    def _keep(self, result: Training) -> None:
        """Set the attributes of a fitted estimator."""
        self.booster_: Model = Model(result.ensemble)
        self.objective_ = self.objective if callable(self.objective) else result.ensemble.objective
        self.n_iter_ = self.n_estimators_ = self.best_iteration_ = self.booster_.rounds
        self.evals_result_: dict[str, dict[str, list[float]]] = {}
        self.best_score_: dict[str, dict[str, float]] = {}
        columns = _history_columns(result.metrics, len(result.history[0]))
        for index, (set_name, metric) in enumerate(columns):
            values = [row[index] for row in result.history]
            self.evals_result_.setdefault(set_name, {})[metric] = values
            self.best_score_.setdefault(set_name, {})[metric] = values[result.kept_rounds - 1]

    # Predicting.

    def _rows_to_predict(self, X: Features) -> Matrix:
        check_is_fitted(self)
        checked = self._checked_X(X, is_training=False, cluster=SOLO)
        return _encode(checked, ensemble_of(self.booster_).schema, SOLO)

    def _scores(self, X: Features, num_iteration: int | None, raw: bool) -> NDArray[np.float64]:
        matrix = self._rows_to_predict(X)
        return predict_encoded(self.booster_, matrix, raw, num_iteration, self.n_jobs)

    def _contributions(self, X: Features, num_iteration: int | None) -> Contributions:
        matrix = self._rows_to_predict(X)
        return explain_encoded(self.booster_, matrix, num_iteration, self.n_jobs)


@with_shared_docs
@dataclass(eq=False, repr=False, kw_only=True)
class Regressor(RegressorMixin, _Estimator):  # type: ignore[misc]
    """Boosted trees that predict a quantity.

    Args:
        objective: "regression" (squared error, the default), "l1", "huber", "quantile", "poisson" or
            "tweedie". Or a function of (y_true, raw scores), and then `weight` if it likes, that returns
            (row) gradients and (row) hessians.
        alpha: The quantile to predict, or the error at which Huber's loss turns linear.
        tweedie_variance_power: From 1, which is Poisson's distribution, to below 2, which is the gamma.
    """

    __module__ = "bitwright.boost"
    _objectives = REGRESSIONS

    alpha: float = Settings.alpha
    tweedie_variance_power: float = Settings.tweedie_variance_power


@with_shared_docs
@dataclass(eq=False, repr=False, kw_only=True)
class Classifier(ClassifierMixin, _Estimator):  # type: ignore[misc]
    """Boosted trees that choose among two or more classes.

    After `fit`, `classes_` (class) holds the sorted classes, and `n_classes_` their number.

    Args:
        objective: "binary" or "multiclass". None chooses by the number of classes. Or a function of
            (positions in `classes_`, raw scores), and then `weight` if it likes, that returns gradients and
            hessians in the scores' shape: (row), or (row, class) for more than two classes.
        class_weight: A factor on the weights of each class's rows. "balanced" makes each inversely
            proportional to the class's number of rows.
    """

    __module__ = "bitwright.boost"
    _objectives = ("binary", "multiclass")

    class_weight: dict[Any, float] | Literal["balanced"] | None = None

    def decision_function(self, X: Features) -> NDArray[np.float64]:
        """Compute raw scores.

        Args:
            X: (row, feature), with the columns that training had.

        Returns:
            For two classes, (row) log odds of the second. Otherwise (row, class) scores.
        """
        scores = self._scores(X, None, raw=True)
        if scores.shape[1:] == (2,):  # two classes that were trained as multiclass
            return scores[:, 1] - scores[:, 0]
        return scores

    @overload
    def predict_proba(
        self, X: Features, num_iteration: int | None = ..., *, pred_contrib: Literal[False] = ...
    ) -> NDArray[np.float64]: ...

    @overload
    def predict_proba(
        self, X: Features, num_iteration: int | None = ..., *, pred_contrib: bool
    ) -> Contributions: ...

    def predict_proba(
        self, X: Features, num_iteration: int | None = None, *, pred_contrib: bool = False
    ) -> NDArray[np.float64] | Contributions:
        """Compute the probability of each class.

        Args:
            X: (row, feature), with the columns that training had.
            num_iteration: How many of the first rounds to use. None, or 0 or less, uses all.
            pred_contrib: Whether to return SHAP values instead, as `predict` does.

        Returns:
            (row, class) probabilities, in the order of `classes_`.

        Raises:
            InputError: If the objective was a function, whose scores have no known link to probabilities.
        """
        if pred_contrib:
            return self._contributions(X, num_iteration)
        probabilities = self._scores(X, num_iteration, raw=False)
        if self.booster_.objective == "custom":
            raise InputError(
                "The model gives raw scores: only its objective function knows how they become "
                "probabilities. Call decision_function, and apply that link yourself."
            )
        if probabilities.ndim == 1:
            return np.stack([1 - probabilities, probabilities], axis=1)
        return probabilities

    def _predictions(self, X: Features, num_iteration: int | None) -> Array:
        scores = self._scores(X, num_iteration, raw=True)
        codes = np.where(scores > 0, 1, 0) if scores.ndim == 1 else scores.argmax(axis=1)
        return np.asarray(self.classes_[codes])

    def _learn_labels(self, y: Array, cluster: Cluster) -> str:
        if y.dtype.kind == "f" and not np.isfinite(y).all():
            raise InputError("y holds NaN or infinity. Drop the rows that have no class.")
        by_block = [np.unique(y[rows]) for rows in blocks(len(y))]  # so that all of y is never copied
        self.classes_ = join_distinct(np.unique(np.concatenate([y[:0], *by_block])), cluster)
        self.n_classes_ = len(self.classes_)
        # Repeated, since scikit-learn warns if most labels differ.
        check_classification_targets(np.repeat(self.classes_, 3))
        if not 2 <= self.n_classes_ <= MAX_CLASSES:
            how_many = "one class" if self.n_classes_ == 1 else f"{self.n_classes_:,} classes"
            raise InputError(f"y holds {how_many}. A classifier needs from 2 to {MAX_CLASSES:,}.")
        if isinstance(self.classes_[0], str):
            counts: Counter[Hashable] = Counter(y.tolist())
            check_spellings("y", sum_counts(counts, cluster), cluster)

        default_objective = "binary" if self.n_classes_ == 2 else "multiclass"
        objective = self._named_objective() or default_objective
        if objective == "binary" and self.n_classes_ > 2:
            raise InputError(f"y holds {self.n_classes_} classes, which is not binary. Use 'multiclass'.")
        return objective

    def _encode_labels(self, y: Array, objective: str) -> Array:
        codes = np.empty(len(y), np.float32)
        for rows in blocks(len(y)):
            is_known = np.isin(y[rows], self.classes_)
            if not is_known.all():
                unknown = y[rows][~is_known][0]
                raise InputError(f"eval_set holds the class {unknown!r}, and y does not. Drop it.")
            codes[rows] = np.searchsorted(self.classes_, y[rows])
        return codes

    def _reweigh(self, data: Dataset, cluster: Cluster) -> Dataset:
        if self.class_weight is None:
            return data
        codes = data.labels.astype(np.int64)
        if isinstance(self.class_weight, dict) and set(self.class_weight) <= set(self.classes_):
            factors = np.array([self.class_weight.get(label, 1.0) for label in self.classes_])
        elif self.class_weight == "balanced":
            counts = cluster.allreduce(np.bincount(codes, minlength=self.n_classes_))
            factors = counts.mean() / counts
        else:
            raise InputError(
                f"class_weight is {self.class_weight!r}. Give 'balanced', or a dict of y's classes."
            )
        weights = factors[codes]
        if data.weights is not None:
            weights = weights * data.weights
        return replace(data, weights=checked_weights(weights, len(codes)))


@with_shared_docs
@dataclass(eq=False, repr=False, kw_only=True)
class Ranker(_Estimator):
    """Boosted trees that order the rows of each query, by LambdaRank. Labels are grades from 0 to 30.

    Args:
        objective: "lambdarank", the default. Or a function of (y_true, raw scores), and then `weight` and
            `group` if it likes, that returns (row) gradients and (row) hessians.
        lambdarank_truncation_level: A pair of rows counts only if one is within this many ranks of the top.
        eval_at: The rank down to which NDCG is measured. It is one number, and not a list.
    """

    __module__ = "bitwright.boost"
    _objectives = ("lambdarank",)

    lambdarank_truncation_level: int = Settings.lambdarank_truncation_level
    eval_at: int = Settings.eval_at

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = True
        return tags

    def fit(
        self,
        X: Features,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        init_score: ArrayLike | None = None,
        *,
        group: ArrayLike | None = None,
        eval_set: Sequence[EvalPair] | EvalPair | None = None,
        eval_sample_weight: Sequence[ArrayLike | None] | None = None,
        eval_init_score: Sequence[ArrayLike | None] | None = None,
        eval_group: Sequence[ArrayLike] | None = None,
        eval_metric: Metrics | None = None,
        categorical_feature: CategoricalFeatures = "auto",
        init_model: ModelSource | None = None,
        checkpoint: PathLike | None = None,
    ) -> Self:
        """Train the model. The rows of each query must stand together.

        Args:
            X: (row, feature) as an array, a pandas frame or a SciPy sparse matrix. NaN is a missing value.
                A frame's category and text columns are categorical, and its dates become seconds.
            y: (row) each row's relevance, as a whole number from 0 to 30.
            sample_weight: (row) weights, none of which is negative.
            init_score: (row) each row's starting score. Predictions leave it out.
            group: (query) each query's number of rows, in order. Without it, all the rows are one query.
            eval_set: A list of validation sets, each (X, y). Early stopping watches the last.
            eval_sample_weight: (row) weights for each validation set.
            eval_init_score: (row) starting scores for each validation set.
            eval_group: (query) sizes for each validation set. It is needed if `group` is given.
            eval_metric: Takes the place of the parameter `metric`.
            categorical_feature: The names or positions of columns whose numbers are categories, which must
                be whole numbers from 0.
            init_model: A fitted estimator, a `Model` or a model's path, ours or LightGBM's. Training adds
                `n_estimators` rounds to it.
            checkpoint: A file in which progress is saved, and from which a killed run resumes. It is removed
                at the end.

        Returns:
            The estimator itself.

        Raises:
            InputError: If a parameter or an argument is not allowed, or training diverges.
        """
        if group is None and self.distributed:
            raise InputError("A distributed Ranker needs group, since a query must stay on one rank.")
        if group is not None and eval_set and eval_group is None:
            raise InputError("eval_set needs eval_group: a list with each set's query sizes.")
        training = GivenSet(X, y, sample_weight, init_score, group)
        validation = validation_sets(eval_set, eval_sample_weight, eval_init_score, eval_group)
        return self._fit([training, *validation], categorical_feature, eval_metric, init_model, checkpoint)

    def score(self, X: Features, y: ArrayLike, group: ArrayLike | None = None) -> float:
        """Measure how well the model orders some queries.

        Args:
            X: (row, feature), with the columns that training had.
            y: (row) each row's relevance, as a whole number from 0 to 30.
            group: (query) each query's number of rows, in order. Without it, all the rows are one query.

        Returns:
            The mean over queries of NDCG at `eval_at`. A query with no relevant row counts as 1.

        Raises:
            InputError: If `y` or `group` does not match the rows.
        """
        return self._ndcg(self.predict(X), GivenSet(X, y, None, None, group), SOLO)

    def _ndcg(self, scores: Array, given: GivenSet, cluster: Cluster) -> float:
        grades = numeric_labels(checked_y(given.y, len(scores)), "lambdarank")
        starts = query_starts(given.group, len(scores))
        settings = Settings("lambdarank", eval_at=self.eval_at)  # which checks the parameter
        return mean_ndcg(scores, grades, starts, settings.eval_at, cluster)
