"""Boosted trees on a Dask cluster. The model has the same bytes as one that is trained on one machine.

`estimators` is the way in. `partitions` finds where the rows lie, and `ranks` starts a task on each worker
that holds some. Those tasks run the ordinary learner, whose collectives (`cluster`) go from worker to worker
(`links`, `messages`). Meanwhile the client takes in their `news`, and watches for a lost worker (`tasks`).
"""

from bitwright.support.errors import InputError

try:
    from bitwright.boost.dask.estimators import DaskClassifier, DaskRanker, DaskRegressor
    from bitwright.boost.dask.tasks import WorkerLostError
except ModuleNotFoundError as error:
    raise InputError(
        f"bitwright.boost.dask needs the dask extra ({error}). Run: pip install 'bitwright[dask]'"
    ) from error

__all__ = ["DaskClassifier", "DaskRanker", "DaskRegressor", "WorkerLostError"]
