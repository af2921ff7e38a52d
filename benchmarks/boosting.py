"""Boosted trees beside LightGBM. Prints Markdown tables.

    python benchmarks/boosting.py [HIGGS_FOLDER] [--only SECTION ...]

HIGGS_FOLDER holds train.tsv and test.tsv, with the label first; without it that row is left out.
"""

import argparse
import json
import math
import resource
import subprocess
import sys
import time
import warnings
from pathlib import Path

import lightgbm
import numpy as np
from sklearn import datasets, metrics
from sklearn.model_selection import KFold

from bitwright import boost

SHAPES = {"base": (28, 63), "leaves": (28, 255), "wide": (200, 63)}
SEEDS = range(5)


def table(title, header, rows):
    print(f"\n**{title}**\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def signal(x):
    """Interactions and curves in every one of the first 28 features."""
    pairs = sum(x[:, j] * x[:, j + 1] / (1 + j / 8) for j in range(0, 14, 2))
    return 0.6 * pairs + np.sin(2 * x[:, 14:20]).sum(axis=1) / 2 + x[:, 20:28].sum(axis=1) / 3


def synthetic(rows, width, seed=0):
    """Made a block at a time, so that making it sets no memory peak."""
    rng = np.random.default_rng(seed)
    x, y = np.empty((rows, width), np.float32), np.empty(rows, np.int8)
    for start in range(0, rows, 8192):
        block = rng.standard_normal(dtype=np.float32, out=x[start : start + 8192])
        y[start : start + 8192] = signal(block) + rng.logistic(size=len(block)) > 0
    return x, y


def timed(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def best_times(jobs, rounds, *arguments):
    """The jobs take turns, so that a slow spell of the machine falls on all."""
    return np.min([[timed(job, *arguments) for job in jobs] for _ in range(rounds)], axis=0)


def warm_up():
    x, y = synthetic(2000, 28)
    boost.Classifier(n_estimators=2).fit(x, y).predict(x)


def speed(options):
    warm_up()
    predictions = []

    def rows():
        for shape in options.shapes:
            width, leaves = SHAPES[shape]
            (x, y), (test_x, test_y) = synthetic(options.rows, width), synthetic(200_000, width, seed=1)
            for threads in options.threads:
                shared = {"n_estimators": options.trees, "num_leaves": leaves, "n_jobs": threads}
                models = [
                    boost.Classifier(**shared),
                    lightgbm.LGBMClassifier(**shared, verbose=-1),
                    lightgbm.LGBMClassifier(**shared, verbose=-1, use_quantized_grad=True),
                ]
                case = [f"{width} features, {leaves} leaves", threads]
                ours, *theirs = best_times([model.fit for model in models], options.repeats, x, y)
                aucs = [metrics.roc_auc_score(test_y, model.predict_proba(test_x)[:, 1]) for model in models]
                seconds = [f"{each:.2f}" for each in (ours, *theirs)]
                yield [*case, *seconds, f"{min(theirs) / ours:.2f}", " / ".join(f"{auc:.4f}" for auc in aucs)]
                ours, *theirs = best_times([model.predict_proba for model in models], options.repeats, test_x)
                seconds = [f"{each:.3f}" for each in (ours, *theirs)]
                predictions.append([*case, *seconds, f"{min(theirs) / ours:.1f}"])

    header = ["case", "threads", "bitwright, s", "LightGBM float, s", "LightGBM quantized, s", "times faster"]
    title = f"Training {options.trees} trees on {options.rows:,} rows, binning included"
    table(title, [*header, "test AUC, in that order"], rows())
    table("Predicting 200,000 rows", header, predictions)


def _pair(kind, seed, **settings):
    shared = {"random_state": seed, "n_jobs": 1, **settings}
    return getattr(boost, kind)(**shared), getattr(lightgbm, f"LGBM{kind}")(**shared, verbose=-1)


def _compare(name, metric, scores):
    """`scores` holds ours and LightGBM's for each seed."""
    ours, theirs = np.transpose(scores)
    cells = [f"{each.mean():.4f} ± {each.std(ddof=1):.4f}" for each in (ours, theirs)]
    return [name, metric, *cells, f"{ours.mean() / theirs.mean() - 1:+.1%}"]


def _bundled(name, seed):
    x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    errors = np.zeros(2)
    for train, test in KFold(4, shuffle=True, random_state=seed).split(x):
        for index, model in enumerate(_pair("Regressor" if name == "diabetes" else "Classifier", seed)):
            guess = model.fit(x[train], y[train]).predict(x[test])
            errors[index] += np.sum((guess - y[test]) ** 2 if name == "diabetes" else guess != y[test])
    return np.sqrt(errors / len(y)) if name == "diabetes" else errors / len(y)


def accuracy(options):
    def rows():
        if options.higgs:
            train, test = (np.loadtxt(options.higgs / f"{part}.tsv") for part in ("train", "test"))
            for leaves in (31, 63):
                scores = []
                for seed in SEEDS:
                    models = _pair("Classifier", seed, num_leaves=leaves)
                    chances = [
                        each.fit(train[:, 1:], train[:, 0]).predict_proba(test[:, 1:]) for each in models
                    ]
                    scores.append([metrics.roc_auc_score(test[:, 0], each[:, 1]) for each in chances])
                yield _compare(f"HIGGS, {leaves} leaves", "AUC (higher is better)", scores)
        for name in ("iris", "wine", "breast_cancer", "digits", "diabetes"):
            metric = "RMSE" if name == "diabetes" else "error rate"
            yield _compare(name, metric, [_bundled(name, seed) for seed in SEEDS])

    header = ["data", "metric", "bitwright", "LightGBM float", "difference"]
    table("Test scores: mean ± deviation over 5 seeds", header, rows())


def _hard_case(name, seed, rows=200_000):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((2 * rows, 28))
    s, kind, settings, extra = signal(x), "Regressor", {}, {}
    y, loss = s + rng.normal(size=len(s)), metrics.mean_squared_error
    if name == "Tweedie":
        y, settings = rng.gamma(rng.poisson(np.exp(s / 2 - 2)), 3), {"objective": "tweedie"}

        def loss(y, guess):
            return metrics.mean_tweedie_deviance(y, guess, power=1.5)
    elif name == "Poisson":
        y, settings, loss = (
            rng.poisson(np.exp(s / 2)),
            {"objective": "poisson"},
            metrics.mean_poisson_deviance,
        )
    elif name == "rare positives":
        y, kind, loss = s + rng.logistic(size=len(s)) > 6.5, "Classifier", metrics.log_loss
    elif name == "categories":
        x[:, 0] = rng.zipf(1.3, len(s)) % 200
        y, extra = y + rng.normal(size=200)[x[:, 0].astype(int)], {"categorical_feature": [0]}
    elif name == "sampling":
        settings = {"subsample": 0.5, "subsample_freq": 1, "colsample_bytree": 0.5}
    elif name == "uneven weights":
        extra = {"sample_weight": rng.lognormal(0, 1.5, rows)}
    models = [model.fit(x[:rows], y[:rows], **extra) for model in _pair(kind, seed, **settings)]
    return [loss(y[rows:], getattr(model, "predict_proba", model.predict)(x[rows:])) for model in models]


def hard(options):
    cases = {
        "squared error": "MSE",
        "Tweedie": "deviance",
        "Poisson": "deviance",
        "rare positives": "log loss",
    }
    cases |= dict.fromkeys(["categories", "sampling", "uneven weights"], "MSE")
    rows = (
        _compare(name, metric, [_hard_case(name, seed) for seed in (0, 1)]) for name, metric in cases.items()
    )
    header = ["synthetic case", "test loss", "bitwright", "LightGBM float", "difference"]
    table("Cases that are hard for quantized gradients: 200,000 rows, 2 seeds", header, rows)


def _child(*words, launcher=()):
    command = [*launcher, sys.executable, __file__, "--child", *map(str, words)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def _peak_bytes():
    status = Path("/proc/self/status")  # on Linux, getrusage starts from the parent's peak
    if status.exists():
        return int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def child_scale(rows, trees, threads):
    warm_up()
    x, y = synthetic(rows, 28)
    before, start = _peak_bytes(), time.process_time()
    seconds = timed(boost.Classifier(n_estimators=trees, num_leaves=63, n_jobs=threads).fit, x, y)
    print(json.dumps([seconds, time.process_time() - start, _peak_bytes() - before]))


def scale(options):
    def rows():
        for threads in options.threads:
            first = None
            for count in (options.rows, 10 * options.rows):
                seconds, busy, memory = _child("scale", count, options.trees, threads)
                first = first or (seconds, busy)
                ratios = (
                    f"{seconds / first[0]:.1f}",
                    f"{busy / first[1]:.1f}",
                    f"{memory / 1e6:.0f}",
                    f"{memory / (count * 28):.2f}",
                )
                yield [f"{count:,}", threads, f"{seconds:.2f}", *ratios]

    header = [
        "rows",
        "threads",
        "seconds",
        "times the first",
        "in CPU time",
        "peak beyond the input, MB",
        "in binned tables",
    ]
    table(f"Ten times the rows: 28 features, {options.trees} trees of 63 leaves", header, rows())


def child_ranks(rows, trees):
    from bitwright.boost.dataset import Dataset
    from bitwright.boost.settings import Settings
    from bitwright.boost.training import Execution, train
    from bitwright.boost.trees import Schema
    from bitwright.cluster import world

    warm_up()
    cluster, (x, y) = world(), synthetic(rows, 28)
    own = cluster.share(rows)
    data = Dataset(x[own.start : own.stop], y[own.start : own.stop].astype(np.float32))
    schema = Schema(tuple(map(str, range(28))), classes=(0, 1))
    cluster.allgather(None)
    start = time.perf_counter()
    result = train(
        data, [], schema, Settings("binary", n_estimators=trees, num_leaves=63), Execution(1, cluster)
    )
    seconds, values = time.perf_counter() - start, [tree.value.tolist() for tree in result.ensemble.trees]
    if cluster.is_root:
        print(json.dumps({"seconds": seconds, "values": values, **vars(result.traffic)}))


def ranks(options):
    trees, mpiexec = options.trees, Path(sys.executable).with_name("mpiexec")
    launcher = [str(mpiexec) if mpiexec.exists() else "mpiexec", "-n"]
    small = _child("ranks", options.rows // 100, trees, launcher=[*launcher, "2"])  # this one compiles
    one, two = (_child("ranks", options.rows, trees, launcher=[*launcher, count]) for count in "12")
    sent, floats = two["histogram_bytes"] / trees, two["bins"] * 16 / trees
    calls = (two["histograms"] + two["counts"]) / trees + 4
    rows = [
        ["seconds on 1 rank and on 2", f"{one['seconds']:.2f}, {two['seconds']:.2f}"],
        ["the same leaf values on both", one["values"] == two["values"]],
        ["histogram bytes that a rank offers for a tree", f"{sent:,.0f}"],
        ["the same histograms as two float64 a bin", f"{floats:,.0f}"],
        ["ratio", f"{sent / floats:.2f}"],
        ["ratio with a hundredth of the rows", f"{small['histogram_bytes'] / small['bins'] / 16:.2f}"],
        ["sums over ranks for a tree", f"{calls:.0f}"],
    ]
    table(
        f"Real ranks: {options.rows:,} rows, 28 features, 63 leaves, one thread each",
        ["what", "measured"],
        rows,
    )

    def paper():
        # Rabenseifner's allreduce: 2 log2(P) steps, and 2 (P - 1) / P of the data. A roll call adds log2(P).
        compute, widest = one["seconds"] / trees, floats / 2
        for network, latency, bandwidth in (
            ("10 Gb/s, 25 µs", 25e-6, 1.25e9),
            ("100 Gb/s, 2 µs", 2e-6, 12.5e9),
        ):
            waiting = calls * 3 * math.log2(64) * latency
            ours, theirs = (2 * 63 / 64 * size / bandwidth for size in (widest, floats))
            times = (f"{each * 1e3:.1f}" for each in (compute, waiting, ours, theirs))
            yield [network, *times, f"{64 * compute / (compute + waiting + ours):.0f}"]

    header = ["network", "compute, ms", "latency, ms", "transfer, ms", "float64 transfer, ms", "speed-up"]
    table(
        f"An estimate, not a measurement: one tree on 64 ranks of {options.rows:,} rows each", header, paper()
    )


def main():
    sections = {each.__name__: each for each in (speed, accuracy, hard, scale, ranks)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("higgs", nargs="?", type=Path)
    parser.add_argument("--only", nargs="+", choices=sections, default=list(sections))
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--trees", type=int, default=100)
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--child", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "X does not have valid feature names")
    if options.child:
        {"scale": child_scale, "ranks": child_ranks}[options.child[0]](*map(int, options.child[1:]))
        return
    for name in options.only:
        sections[name](options)


if __name__ == "__main__":
    main()
