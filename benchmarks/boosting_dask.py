"""Boosted trees on Dask, beside `lightgbm.dask` on the same cluster. Prints Markdown tables.

    python benchmarks/boosting_dask.py

The cluster is two processes on this machine, with a thread each. Each holds half of the partitions before the
clock starts. Bytes are counted by the operating system, on the loopback interface.
"""

import argparse
import math
import warnings

import dask.array as da
import lightgbm
import numpy as np
import psutil
from boosting import best_times, synthetic, table
from distributed import Client, LocalCluster, wait
from sklearn.base import clone
from sklearn.metrics import roc_auc_score

from bitwright import boost
from bitwright.boost.dask import DaskClassifier

FEATURES = 28
LEAVES = 63
PARTITIONS = 8
FEW_ROWS = 40_000  # on each worker, when the time of the exchanges is wanted
NETWORK_BYTES_PER_SECOND = 1.25e9


def spread(client, data, workers):
    """Deal the partitions of an array to the workers in turn."""
    chunks = []
    for number, block in enumerate(np.array_split(data, PARTITIONS)):
        (future,) = client.scatter([block], workers=workers[number % len(workers)], hash=False)
        chunks.append(da.from_delayed(future, block.shape, block.dtype))
    array = da.concatenate(chunks).persist()
    wait(array)
    return array


def loopback_bytes():
    counters = psutil.net_io_counters(pernic=True)
    return (counters.get("lo") or counters["lo0"]).bytes_sent


def bytes_sent(model, x, y):
    before = loopback_bytes()
    model.fit(x, y)
    return loopback_bytes() - before


def with_one_tree(model):
    """Its fit costs what starting and binning do, which is taken off to leave the cost of the trees."""
    return clone(model).set_params(n_estimators=1)


def compare(client, options):
    """Print the table of speeds, and return the bytes that one of our two workers sends for a tree."""
    workers = list(client.nthreads())
    rows = synthetic(options.rows, FEATURES)
    x, y = (spread(client, data, workers) for data in rows)
    test_x, test_y = synthetic(200_000, FEATURES, seed=1)
    shared = {"n_estimators": options.trees, "num_leaves": LEAVES}
    models = {
        "bitwright": DaskClassifier(**shared),
        # With `use_quantized_grad` on two workers, LightGBM 4.7 fails a check or learns next to nothing.
        "LightGBM float": lightgbm.DaskLGBMClassifier(**shared, verbose=-1),
    }
    first_bytes = []
    for model in models.values():
        single = with_one_tree(model)
        single.fit(x, y)  # the workers import and load what it needs
        first_bytes.append(bytes_sent(single, x, y))

    all_bytes = {}

    def job(name):
        return lambda: all_bytes.update({name: bytes_sent(models[name], x, y)})

    seconds = best_times([job(name) for name in models], options.repeats)
    tree_bytes = (np.array(list(all_bytes.values())) - first_bytes) / (options.trees - 1) / len(workers)
    lines = []
    for (name, model), own_seconds, own_bytes in zip(models.items(), seconds, tree_bytes, strict=True):
        auc = roc_auc_score(test_y, model.to_local().predict_proba(test_x)[:, 1])
        ratio = own_seconds / seconds[0]
        lines.append([name, f"{own_seconds:.2f}", f"{ratio:.2f}", f"{auc:.4f}", f"{own_bytes / 1e6:.1f}"])
    title = (
        f"Two Dask workers: {options.rows:,} rows, {options.trees} trees of {LEAVES} leaves, binning included"
    )
    table(
        title, ["learner", "seconds", "times as long", "test AUC", "MB that a worker sends for a tree"], lines
    )
    is_same = models["bitwright"].booster_ == boost.Classifier(**shared).fit(*rows).booster_
    print(f"\nThe model has the bytes of the local one: {is_same}.")
    return tree_bytes[0]


def exchange_seconds(client):
    """Return what a second worker adds to the time of a tree, when each has the same few rows as before."""
    model = DaskClassifier(n_estimators=30, num_leaves=LEAVES)
    seconds = []
    for count in (1, 2):
        workers = list(client.nthreads())[:count]
        x, y = (spread(client, data, workers) for data in synthetic(FEW_ROWS * count, FEATURES))
        whole, single = best_times([model.fit, with_one_tree(model).fit], 3, x, y)
        seconds.append((whole - single) / (model.n_estimators - 1))
    return seconds[1] - seconds[0]


def estimate(tree_bytes, tree_seconds):
    """Each sum takes a step for each doubling of the workers, and two workers take one."""
    lines = []
    for workers in (2, 16, 256):
        steps = math.log2(workers)
        sent = steps * tree_bytes
        milliseconds = 1e3 * np.array([steps * tree_seconds, sent / NETWORK_BYTES_PER_SECOND])
        figures = [sent / 1e6, workers * sent / 1e6, *milliseconds]
        lines.append([workers, *(f"{figure:,.0f}" for figure in figures)])
    header = ["workers", "MB from each", "MB from all", "ms in Dask and Python", "ms on a link of 10 Gb/s"]
    table("An estimate, not a measurement: what the sums of one tree cost", header, lines)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument("--trees", type=int, default=40)
    parser.add_argument("--repeats", type=int, default=2)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "X does not have valid feature names")
    warnings.filterwarnings("ignore", "Parameter .* will be ignored")
    on_loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, threads_per_worker=1, **on_loopback) as cluster, Client(cluster) as client:
        tree_bytes = compare(client, options)
        estimate(tree_bytes, exchange_seconds(client))


if __name__ == "__main__":
    main()
