"""The estimators for Dask beside the local ones, on a real cluster of processes on this machine."""

import json
import multiprocessing
import os
import pickle
import re
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster, futures_of
from distributed.protocol.pickle import dumps
from distributed.utils import get_mp_context
from scipy import sparse
from sklearn.base import clone

from bitwright import BitwrightWarning, InputError
from bitwright.boost import Classifier, Ranker, Regressor
from bitwright.boost.dask import DaskClassifier, DaskRanker, DaskRegressor, WorkerLostError, messages, ranks
from bitwright.boost.dask.links import accept_links
from bitwright.boost.dask.tasks import Call, run_on_workers
from bitwright.boost.distributed.collectives import deal_columns
from bitwright.boost.formats import checkpoint
from bitwright.support.cluster import Cluster

QUICK = {"n_estimators": 3, "num_leaves": 6, "subsample_for_bin": 5000}
ROWS = 40_000  # enough that the gradients' steps follow from a sample of rows
# Where the partitions start, and the worker that holds each.
LAYOUTS = {
    "one partition": ([0], [1]),
    "one worker holds nothing": ([0, 20, 20, 9000, 31_000], [2, 0, 0, 2, 0]),
    "interleaved": ([0, 0, 1020, 7000, 7020, 20_000, 39_980], [1, 2, 0, 1, 2, 0, 1]),
    "one worker holds only an empty partition": ([0, 15_000, 15_000], [1, 0, 2]),
}
INTERLEAVED = LAYOUTS["interleaved"]

rng = np.random.default_rng(0)
X = rng.standard_normal((ROWS, 5))
X[:, 4] = rng.integers(0, 30, ROWS)
Y = X[:, 0] * X[:, 1] + np.sin(X[:, 4]) + rng.normal(0, 0.5, ROWS)
X[rng.random(X.shape) < 0.05] = np.nan
GRADES = np.digitize(Y, [-1, 1])
WEIGHTS = rng.lognormal(0, 2, ROWS)
GROUP = np.tile([3, 17], ROWS // 20)


@pytest.fixture(scope="module")
def client():
    Regressor(**QUICK).fit(X, Y).predict(X)  # so that the workers do not each compile the kernels
    with dask.config.set({"distributed.worker.multiprocessing-method": "forkserver"}):
        get_mp_context()  # which sets a list of its own
        multiprocessing.set_forkserver_preload(["bitwright.boost.dask", "dask.array", "dask.dataframe"])
        options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 100}
        options["scheduler_kwargs"] = {"dashboard": False}
        with LocalCluster(n_workers=3, threads_per_worker=1, **options) as cluster, Client(cluster) as client:
            yield client


def spread(client, data, layout=INTERLEAVED):
    """Make a collection whose partitions lie on the layout's workers."""
    starts, holders = layout
    workers = sorted(client.nthreads())
    rows = data.iloc if hasattr(data, "iloc") else data
    blocks = [rows[start:stop] for start, stop in zip(starts, [*starts[1:], None], strict=True)]
    futures = [
        client.scatter([block], workers=workers[holder], hash=False)[0]
        for block, holder in zip(blocks, holders, strict=True)
    ]
    if hasattr(data, "iloc"):
        return dd.from_delayed(futures, meta=rows[:0])
    chunks = zip(futures, blocks, strict=True)
    return da.concatenate([da.from_delayed(each, block.shape, meta=rows[:0]) for each, block in chunks])


def assert_same(ours, local):
    assert ours.booster_.model_to_string() == local.booster_.model_to_string()
    assert (ours.evals_result_, ours.best_score_) == (local.evals_result_, local.best_score_)


def first_rows_error():
    """Make a metric that depends on the order of rows and of queries. Workers need no module for it."""

    def metric(y, guess, weight, group):
        order = 0 if group is None else np.arange(len(group)) @ group
        return "first rows", np.abs(y - guess)[:8000].sum() + order, False

    return metric


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_any_layout_gives_the_local_model_and_no_features_move(client, layout):
    settings = QUICK | {"subsample": 0.5, "subsample_freq": 2, "colsample_bytree": 0.8}
    x, y, weights = (spread(client, each, layout) for each in (X, Y, WEIGHTS))
    ours = DaskRegressor(**settings).fit(x, y, weights, categorical_feature=[4])
    assert_same(ours, Regressor(**settings).fit(X, Y, WEIGHTS, categorical_feature=[4]))
    assert {len(workers) for workers in client.who_has(futures_of(x)).values()} == {1}
    assert ours.score(x, y, weights) == pytest.approx(ours.to_local().score(X, Y, WEIGHTS), 1e-6)


def test_early_stopping_on_rows_that_other_workers_hold(client, capsys):
    settings = QUICK | {"n_estimators": 50, "learning_rate": 1.0, "early_stopping_rounds": 2, "verbose": 2}
    settings |= {"class_weight": "balanced", "metric": ["auc", first_rows_error()]}
    y, offsets = Y > 0, np.nan_to_num(X[:, 2]) / 10
    validation = (X[::-1], ~y[::-1] ^ (WEIGHTS > 1), WEIGHTS)

    def fit(model, put):
        fresh, truth, weights = (put(each, INTERLEAVED) for each in validation)
        training = (put(X, ([0, 5000], [0, 0])), put(y, ([0, 77, 30_000], [2, 1, 0])))
        model.fit(
            *training, None, put(offsets, ([0], [1])), eval_set=[(fresh, truth)], eval_sample_weight=[weights]
        )
        return capsys.readouterr().out

    ours, local = DaskClassifier(**settings), Classifier(**settings)
    assert fit(ours, partial(spread, client)) == fit(local, lambda data, _: data) != ""
    assert_same(ours, local)
    assert ours.best_iteration_ < 48


def test_frames_train_and_predict_as_if_they_were_computed(client):
    frame = pd.DataFrame({"a": X[:, 0], "whole": np.arange(ROWS) % 7, "kind": GRADES[::-1] * 1000 + (Y > 0)})
    frame["town"] = np.where(np.arange(ROWS) > 30_000, "East", np.array(["east", "west", "north"])[GRADES])
    # Only the first rows show that this is no column of dates.
    frame["code"] = np.where(np.arange(ROWS) < 1020, "none yet", "2024-01-02")
    frame["day"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(ROWS) % 50, "D")
    labels = pd.Series(np.array(["low", "mid", "top"])[GRADES])
    layout = ([0, 0, 20, 1020, 31_000], [1, 2, 0, 2, 0])
    x = spread(client, frame, layout).astype({"kind": "category"})  # each partition finds its own categories
    y = spread(client, labels, layout)
    whole = x.compute()
    with pytest.warns(BitwrightWarning, match="letter case") as caught:
        ours = DaskClassifier(**QUICK).fit(x, y)
    with pytest.warns(BitwrightWarning):
        local = Classifier(**QUICK).fit(whole, labels)
    assert len(caught) == 1
    assert_same(ours, local)
    assert list(ours.feature_names_in_) == list(frame)
    np.testing.assert_array_equal(ours.predict(x).compute(), local.predict(whole))
    np.testing.assert_array_equal(ours.predict_proba(x).compute(), local.predict_proba(whole))
    assert ours.score(x, y) == pytest.approx(local.score(whole, labels))


def test_sparse_rows_with_a_quantile_go_on_from_a_model(client):
    thin = sparse.hstack([X, sparse.random_array((ROWS, 40), density=0.02, rng=1)], format="csr")
    settings = QUICK | {"objective": "quantile", "interaction_constraints": [[0, 1], range(2, 45)]}
    earlier = Regressor(**settings).fit(thin, Y)
    ours = DaskRegressor(**settings, random_state=np.random.default_rng(1), n_jobs=2)
    x = spread(client, sparse.csr_matrix(thin))
    ours.fit(x, spread(client, Y), init_model=earlier)
    local = Regressor(**settings, random_state=np.random.default_rng(1)).fit(thin, Y, init_model=earlier)
    assert_same(ours, local)
    assert ours.random_state.random() == local.random_state.random()
    np.testing.assert_array_equal(ours.predict(x).compute(), local.predict(thin))


def test_a_ranker_keeps_queries_whole(client):
    x, y = spread(client, X), spread(client, GRADES)
    group = np.concatenate([GROUP[:700], [20] * (ROWS // 20 - 350)])
    settings = QUICK | {"metric": ["ndcg", first_rows_error()]}
    ours = DaskRanker(**settings).fit(
        x, y, group=da.from_array(group, 99), eval_set=[(x, y)], eval_group=[group]
    )
    local = Ranker(**settings).fit(X, GRADES, group=group, eval_set=[(X, GRADES)], eval_group=[group])
    assert_same(ours, local)
    assert ours.score(x, y, group) == local.score(X, GRADES, group)
    with pytest.raises(InputError, match="Query 25 has rows 1,000 to 1,039, but a partition of X starts at"):
        ours.fit(x, y, group=[40] * 1000)


@pytest.mark.parametrize("classes", [2, 3])
def test_predictions_are_lazy_and_of_the_local_shapes(client, classes):
    ours = DaskClassifier(**QUICK).fit(da.from_array(X, (15_000, 5)), da.from_array(GRADES % classes))
    x = da.from_array(X[:50], ((20, 0, 30), 5))
    calls = [("predict", {}), ("predict", {"raw_score": True, "num_iteration": 1}), ("decision_function", {})]
    for method, options in [*calls, ("predict_proba", {}), ("predict_proba", {"pred_contrib": True})]:
        lazy = getattr(ours, method)(x, **options)
        wanted = getattr(ours.to_local(), method)(X[:50], **options)
        assert (type(lazy), lazy.shape, lazy.dtype) == (da.Array, wanted.shape, wanted.dtype)
        np.testing.assert_array_equal(lazy.compute(), wanted)
    copied = pickle.loads(pickle.dumps(ours))
    assert copied.score(X, GRADES % classes) == ours.to_local().score(X, GRADES % classes)
    assert type(ours.to_local()) is Classifier
    assert clone(ours).get_params() == Classifier(**QUICK).get_params()


def test_bad_input_names_its_cause(client):
    x, y = spread(client, X), spread(client, Y)
    cases = [
        ({}, (X, y), "X is of type ndarray"),
        ({}, (x, y[1:]), "y has 39,999 rows, and its X has 40,000"),
        ({}, (x[:0], y[:0]), "X has no rows"),
        ({}, (da.ones((4, 4), chunks=2), y), "divide its columns"),
        ({"distributed": True}, (x, y), "is for MPI"),
        ({"num_leaves": 0}, (x, y), "num_leaves is 0"),
        ({"objective": assert_same}, (x, y), "A worker cannot load .* No module named"),
        # Only one worker meets this, while the others wait for it.
        ({}, (x, spread(client, np.where(np.arange(ROWS) == 7005, np.nan, Y))), "the label is missing"),
    ]
    for settings, arguments, message in cases:
        with pytest.raises(InputError, match=message):
            DaskRegressor(**settings).fit(*arguments)


def test_two_fits_share_workers_of_one_thread(client):
    x, y = spread(client, X), spread(client, Y)
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: DaskRegressor(**QUICK).fit(x, y), range(2))
    assert first.booster_ == second.booster_ == Regressor(**QUICK).fit(X, Y).booster_


@pytest.mark.parametrize("size", [6, 8])
def test_the_collectives_on_more_ranks_than_workers(client, size):
    def collectives(_, cluster):
        own = np.array([[cluster.rank, -(2**40)]])
        reduced = [cluster.allreduce(own, how).tolist() for how in ("sum", "max", "min")]
        parcels = cluster.exchange([(cluster.rank, other) for other in range(size)])
        return cluster.allgather((reduced, parcels, cluster.broadcast(f"from {cluster.rank}")))

    run_on_workers(client, dict.fromkeys(client.nthreads(), Call(accept_links, [])))
    workers = (list(client.nthreads()) * 3)[:size]
    be_rank = partial(ranks._be_rank, dumps(collectives), [], f"run of {size}")
    futures = [client.submit(be_rank, rank, workers, workers=worker) for rank, worker in enumerate(workers)]
    everyone, *_ = client.gather(futures)
    reduced = [[[sum(range(size)), -size * 2**40]], [[size - 1, -(2**40)]], [[0, -(2**40)]]]
    assert everyone == [(reduced, [(other, rank) for other in range(size)], "from 0") for rank in range(size)]


@pytest.mark.parametrize("form", [np.asarray, sparse.csc_array])
def test_the_sample_for_the_bins_travels_without_its_rows(form):
    class Recorder(Cluster):
        size = 2

        def exchange(self, values):
            sent.append(messages.pack(values))
            return values[:1]

    sent = []
    block = np.nan_to_num(X[:100, :4])
    for rows in (block, np.random.default_rng(0).permuted(block, axis=0)):  # each column in its own order
        deal_columns(form(rows), Recorder())
    assert sent[0] == sent[1]


def test_messages_hold_plain_values_only():
    plain = [None, (1, (True, -(2**70))), {("a", 1.5): b"x", "\ud800": float("inf")}]
    assert messages.unpack(messages.pack([*plain, Counter(a=np.int8(2))])) == [*plain, {"a": 2}]
    for array in (X[:3].T, np.array(["a", 1], object), np.array(["ab"]), np.empty((0, 2), "M8[s]")):
        np.testing.assert_array_equal(messages.unpack(messages.pack(array)), array, strict=True)
    with pytest.raises(InputError, match="cannot exchange"):
        messages.pack([Path()])


def test_without_the_extra_the_error_names_it():
    script = "import sys; sys.modules['dask'] = None; import bitwright.boost.dask"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "pip install 'bitwright[dask]'" in done.stderr


def test_the_manuals_example_runs(client, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/reference/trees.md").read_text("utf-8")
    (example,) = re.findall(r"```py\n(.*?)```", page, re.DOTALL)
    monkeypatch.chdir(tmp_path)
    pd.DataFrame({"a": X[:, 0], "signal": X[:, 0] > 0}).to_parquet("events.parquet")
    example = example.replace("tcp://scheduler:8786", client.scheduler.address)
    names = {}
    exec(example.replace("events.parquet", str(tmp_path / "events.parquet")), names)
    with names["client"]:
        assert names["chances"].compute().shape == (ROWS, 2)


def running_tasks(client):
    return sum(client.run(lambda dask_worker: len(dask_worker.active_keys)).values())


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_an_interrupt_stops_the_workers(client, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("bitwright.boost.dask.news.print", interrupt, raising=False)
    with pytest.raises(KeyboardInterrupt):
        DaskRegressor(n_estimators=10**6, verbose=1).fit(spread(client, X), spread(client, Y))
    wait_until(lambda: running_tasks(client) == 0)


def test_a_killed_root_gives_an_error_and_the_run_goes_on_from_its_checkpoint(client, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "SAVE_INTERVAL", 0.05)
    path = tmp_path / "run"
    root = sorted(client.nthreads())[2]
    root_pid = client.run(os.getpid, workers=[root])[root]

    def kill_once_saved():
        wait_until(path.exists)
        os.kill(root_pid, signal.SIGKILL)

    def fit(model, put, **options):
        return model.fit(put(X), put(GRADES), group=GROUP, checkpoint=path, **options)

    settings = QUICK | {"subsample": 0.5, "subsample_freq": 2}
    threading.Thread(target=kill_once_saved).start()
    with pytest.raises(WorkerLostError, match=f"the worker {root} has died"):
        fit(DaskRanker(**settings | {"n_estimators": 10**6}), partial(spread, client))
    wait_until(lambda: running_tasks(client) == 0)

    # A mark in the saved trees shows that they are not grown again.
    saved = json.loads(path.read_text())
    saved["model"] = saved["model"].replace("shrinkage=0.1", "shrinkage=0.7", 1)
    saved["checksum"] = checkpoint.hash_json(saved["model"], saved["history"])
    path.write_text(json.dumps(saved))
    settings["n_estimators"] = len(saved["history"]) + 2
    ours = fit(DaskRanker(**settings), partial(spread, client, layout=([0, 40, 20_000], [0, 1, 0])))
    assert not path.exists()
    wanted = fit(Ranker(**settings), lambda data: data).booster_.model_to_string()
    assert ours.booster_.model_to_string() == wanted.replace("shrinkage=0.1", "shrinkage=0.7", 1) != wanted
