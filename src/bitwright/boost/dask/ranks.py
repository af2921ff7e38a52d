"""Runs a function on every worker that holds rows, as the ranks of one job."""

import uuid
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from typing import Any, TypeVar

from distributed import Client, get_client, secede
from distributed.protocol import pickle

from bitwright.boost.dask.cluster import WorkerCluster, corner_of
from bitwright.boost.dask.links import Links
from bitwright.boost.dask.news import NewsReader, NewsSender
from bitwright.boost.dask.partitions import Block, SetPlan, share_out
from bitwright.boost.dask.tasks import Call, run_on_workers
from bitwright.boost.formats.checkpoint import Checkpoint
from bitwright.boost.inputs.fit_arguments import GivenSet
from bitwright.support.errors import InputError

T = TypeVar("T")
RankFunction = Callable[[list[GivenSet], WorkerCluster], T]
"""Is given one worker's rows of each set, and the ranks."""


def run_ranks(
    function: RankFunction[T],
    sets: Sequence[GivenSet],
    in_queries: bool,
    checkpoint: Checkpoint | None = None,
) -> T:
    """Call the function on each of the current client's workers that holds features.

    Args:
        function: What each rank does.
        sets: With Dask collections.
        in_queries: Whether the rows are those of a ranker.
        checkpoint: Where to store the checkpoints that the root sends.

    Returns:
        The root's result.

    Raises:
        InputError: If there is no client, or the sets cannot be shared out.
        WorkerLostError: If a worker has gone.
    """
    client = _current_client()
    shares = share_out(client, sets, in_queries)
    run = f"bitwright-{uuid.uuid4().hex}"
    workers = list(shares)
    # Dask would pickle it too, but a worker that cannot load a task shuts down. This way only the task fails.
    pickled = pickle.dumps(function)
    calls = {
        worker: Call(partial(_be_rank, pickled, share.plans, run, rank, workers), share.partitions)
        for rank, (worker, share) in enumerate(shares.items())
    }
    with closing(NewsReader(run, client, checkpoint)) as news:
        results = run_on_workers(client, calls, meanwhile=news.read)
    root_result: T = results[0]
    return root_result


def _current_client() -> Client:
    try:
        client = get_client()
    except ValueError:
        raise InputError("There is no Dask client. Make one first, as in `distributed.Client()`.") from None
    if client.asynchronous:
        raise InputError("The Dask client is asynchronous, and fit blocks. Make one with asynchronous=False.")
    return client


def _be_rank(
    pickled_function: bytes,
    plans: Sequence[SetPlan],
    run: str,
    rank: int,
    workers: Sequence[str],
    *partitions: Block,
) -> Any:
    """Do one rank's work. Only the root returns its result, so that one copy goes to the client."""
    # Out of the worker's pool of threads, two runs cannot each hold a thread that the other waits for.
    secede()
    try:
        function = pickle.loads(pickled_function)
    except (ImportError, AttributeError) as error:
        raise InputError(
            f"A worker cannot load the estimator, its objective or a metric: {error}. "
            "Install their modules on every worker, or send them with client.upload_file."
        ) from error
    neighbours = {other: workers[other] for other in corner_of(rank, len(workers)).neighbours}
    with Links(run, rank, neighbours) as links, closing(NewsSender(run)) as news:
        sets = [plan.assemble(partitions) for plan in plans]
        result = function(sets, WorkerCluster(rank, len(workers), links, news))
    return result if rank == 0 else None
