"""The estimators for Dask. Each is its local namesake, which trains, predicts and scores on the workers."""

import uuid
from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any, ClassVar, Generic, Self, TypeVar

import dask
import numpy as np
from distributed import get_worker
from numpy.typing import DTypeLike
from sklearn.utils.validation import check_is_fitted

from bitwright.boost.arrays import Array
from bitwright.boost.dask import scores
from bitwright.boost.dask.cluster import WorkerCluster
from bitwright.boost.dask.news import RelayedCheckpoint
from bitwright.boost.dask.partitions import Block, Collection, check_whole_rows, is_collection
from bitwright.boost.dask.ranks import run_ranks
from bitwright.boost.estimators import CategoricalFeatures, Classifier, Metrics, Ranker, Regressor, _Estimator
from bitwright.boost.formats.checkpoint import Checkpoint
from bitwright.boost.inputs.encoding import Features
from bitwright.boost.inputs.fit_arguments import GivenSet
from bitwright.boost.matrices import is_sparse
from bitwright.boost.model import ModelSource, ensemble_of
from bitwright.boost.training import Training
from bitwright.boost.trees import Ensemble
from bitwright.support.cluster import SOLO, Cluster
from bitwright.support.errors import InputError
from bitwright.support.files import PathLike, check_writable

Local = TypeVar("Local", bound=_Estimator)
_Measure = Callable[[Array, GivenSet, Cluster], float]


def _fitted_attributes(estimator: _Estimator) -> dict[str, object]:
    return {name: value for name, value in vars(estimator).items() if name.endswith("_")}


def _with_workers_threads(estimator: Local) -> Local:
    """Copy an estimator for one rank. Without `n_jobs`, it uses as many threads as the worker has."""
    own = copy(estimator)
    own.n_jobs = own.n_jobs or get_worker().state.nthreads
    return own


def _train_rank(
    estimator: _Estimator,
    categorical_feature: CategoricalFeatures,
    eval_metric: Metrics | None,
    earlier: Ensemble | None,
    checkpoint: Checkpoint | None,
    checkpoint_text: str | None,
    sets: list[GivenSet],
    cluster: WorkerCluster,
) -> tuple[Training, dict[str, object]]:
    """Return the result of training, and the attributes that describe the columns and the classes."""
    own = _with_workers_threads(estimator)
    relayed = RelayedCheckpoint(checkpoint, checkpoint_text, cluster.news) if checkpoint else None
    result = own._train(sets, categorical_feature, eval_metric, earlier, relayed, cluster)
    return result, _fitted_attributes(own)


def _score_rank(estimator: _Estimator, measure: _Measure, sets: list[GivenSet], cluster: Cluster) -> float:
    (given,) = sets
    return measure(_with_workers_threads(estimator).predict(given.X), given, cluster)


def _predict_block(block: Block, predict: Callable[[Block], Array], empty: Array) -> Array:
    return predict(block) if block.shape[0] else empty


class _OnDask(_Estimator, Generic[Local]):
    """What the estimators for Dask share."""

    _local_type: ClassVar[type[Any]]

    def to_local(self) -> Local:
        """Return the estimator of `bitwright.boost` with the same parameters and model. It needs no Dask."""
        local: Local = self._local_type(**self.get_params(deep=False))
        local.__dict__.update(_fitted_attributes(self))
        return local

    def predict(
        self,
        X: Features,
        raw_score: bool = False,
        num_iteration: int | None = None,
        *,
        pred_contrib: bool = False,
    ) -> Collection:
        """Predict as the local estimator does. For a Dask array or frame, the result is a lazy Dask array."""
        check_is_fitted(self)
        if pred_contrib:
            return self._explain(X, num_iteration)
        if raw_score:
            outputs = ensemble_of(self.booster_).outputs
            columns = outputs if outputs > 1 else None
            return self._lazily("predict", X, columns, raw_score=True, num_iteration=num_iteration)
        dtype = self.classes_.dtype if hasattr(self, "classes_") else np.float64
        return self._lazily("predict", X, None, dtype, num_iteration=num_iteration)

    def _fit(
        self,
        sets: list[GivenSet],
        categorical_feature: CategoricalFeatures,
        eval_metric: Metrics | None,
        init_model: ModelSource | None,
        checkpoint: PathLike | None,
    ) -> Self:
        if self.distributed:
            raise InputError(
                f"distributed=True is for MPI, and {type(self).__name__} runs on Dask. Leave it out."
            )
        earlier = None if init_model is None else ensemble_of(init_model)
        for name in _fitted_attributes(self):  # a fit that fails leaves the estimator unfitted
            delattr(self, name)
        file = None if checkpoint is None else Checkpoint(checkpoint)
        if file:
            check_writable(file.path)
        local = self.to_local().set_params(random_state=self._seed(SOLO))
        saved_text = file.stored() if file else None

        train = partial(_train_rank, local, categorical_feature, eval_metric, earlier, file, saved_text)
        result, attributes = run_ranks(train, sets, isinstance(self, Ranker), file)
        if file:
            file.path.unlink(missing_ok=True)
        self.__dict__.update(attributes)
        self._keep(result)
        return self

    def _score(self, measure: _Measure, given: GivenSet) -> float:
        check_is_fitted(self)
        return run_ranks(partial(_score_rank, self.to_local(), measure), [given], isinstance(self, Ranker))

    def _explain(self, X: Features, num_iteration: int | None) -> Collection:
        if is_collection(X) and is_sparse(getattr(X, "_meta", None)):
            raise InputError(
                "pred_contrib takes no sparse Dask array. Make its chunks dense, or use to_local()."
            )
        columns = ensemble_of(self.booster_).outputs * (self.n_features_in_ + 1)
        return self._lazily("predict", X, columns, num_iteration=num_iteration, pred_contrib=True)

    def _lazily(
        self,
        method: str,
        X: Collection,
        columns: int | None,
        dtype: DTypeLike = np.float64,
        **options: object,
    ) -> Collection:
        """Call the local estimator's method on each partition, or at once if `X` is in memory.

        Its result must be (row, `columns`) of this `dtype`, or (row) if `columns` is None.
        """
        local = self.to_local()
        if not is_collection(X):
            return getattr(local, method)(X, **options)
        if X.ndim != 2:
            raise InputError(f"X has {X.ndim} dimension(s). Give an array of (rows, features), or a frame.")
        check_whole_rows(X, "X")
        local.n_jobs = local.n_jobs or 1  # Dask runs the partitions side by side
        # As a node of its own, the model goes to each worker once, and not with every task.
        predict = dask.delayed(
            partial(getattr(local, method), **options), name=f"bitwright-{uuid.uuid4().hex}"
        )
        empty = np.empty((0,) if columns is None else (0, columns), dtype)
        task = partial(_predict_block, empty=empty)
        if hasattr(X, "map_partitions"):
            return X.map_partitions(task, predict, meta=empty)
        if columns is None:
            return X.map_blocks(task, predict, drop_axis=1, meta=empty)
        return X.map_blocks(task, predict, chunks=(X.chunks[0], (columns,)), meta=empty)


class DaskRegressor(_OnDask[Regressor], Regressor):
    """A `Regressor` whose `fit` takes Dask arrays and frames, and trains on the workers that hold them."""

    __module__ = "bitwright.boost.dask"
    _local_type = Regressor

    def score(self, X: Collection, y: Collection, sample_weight: Collection | None = None) -> float:
        """Return R², as the local estimator does. For Dask collections, the workers compute it."""
        if not is_collection(X):
            return float(super().score(X, y, sample_weight))
        return self._score(scores.r_squared, GivenSet(X, y, sample_weight, None))


class DaskClassifier(_OnDask[Classifier], Classifier):
    """A `Classifier` whose `fit` takes Dask arrays and frames, and trains on the workers that hold them."""

    __module__ = "bitwright.boost.dask"
    _local_type = Classifier

    def decision_function(self, X: Features) -> Collection:
        """Compute raw scores as the local estimator does, and lazily for a Dask array or frame."""
        check_is_fitted(self)
        return self._lazily("decision_function", X, self.n_classes_ if self.n_classes_ > 2 else None)

    def predict_proba(
        self, X: Features, num_iteration: int | None = None, *, pred_contrib: bool = False
    ) -> Collection:
        """Compute probabilities as the local estimator does, and lazily for a Dask array or frame."""
        check_is_fitted(self)
        if pred_contrib:
            return self._explain(X, num_iteration)
        return self._lazily("predict_proba", X, self.n_classes_, num_iteration=num_iteration)

    def score(self, X: Collection, y: Collection, sample_weight: Collection | None = None) -> float:
        """Return the accuracy, as the local estimator does. For Dask collections, the workers compute it."""
        if not is_collection(X):
            return float(super().score(X, y, sample_weight))
        return self._score(scores.accuracy, GivenSet(X, y, sample_weight, None))


class DaskRanker(_OnDask[Ranker], Ranker):
    """A `Ranker` whose `fit` takes Dask arrays and frames, and trains on the workers that hold them.

    Each query must lie within one partition of `X`. `group` and `eval_group` may be in memory or on Dask.
    """

    __module__ = "bitwright.boost.dask"
    _local_type = Ranker

    def score(self, X: Collection, y: Collection, group: Collection | None = None) -> float:
        """Return the mean NDCG, as the local estimator does. For Dask collections, the workers compute it."""
        if not is_collection(X):
            return super().score(X, y, group)
        return self._score(self.to_local()._ndcg, GivenSet(X, y, None, None, group))
