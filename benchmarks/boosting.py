"""Boosted trees beside LightGBM. Prints Markdown tables.

    python benchmarks/boosting.py [HIGGS_FOLDER] [--only SECTION ...]

HIGGS_FOLDER holds train.tsv and test.tsv, with the label first; without it that row is left out.
"""

import argparse
import hashlib
import json
import math
import resource
import subprocess
import sys
import time
import warnings
from pathlib import Path
from unittest import mock

import lightgbm
import numpy as np
from sklearn import datasets, dummy, metrics
from sklearn.model_selection import KFold

from bitwright import boost
from bitwright.boost import training
from bitwright.boost.dataset import Dataset
from bitwright.boost.formats.text_writer import to_text
from bitwright.boost.schema import Schema
from bitwright.boost.settings import Settings
from bitwright.boost.training import Execution, Problem
from bitwright.support import cluster as mpi
from bitwright.support.cluster import SOLO, world

SHAPES = {"base": (28, 63), "leaves": (28, 255), "wide": (200, 63)}
SEEDS = range(5)
APART = "2 processes that each train alone on half"  # what the two cores give when nothing is shared
FEW_ROWS = "2 ranks, a 32nd of the rows"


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


def _tail_case(name, seed):
    """Median absolute errors on fresh rows, against the labels without their noise."""
    rng, rows = np.random.default_rng(seed), 4000 if "outlier" in name else 50_000
    x, extra = rng.standard_normal((2 * rows, 28)), {}
    truth, noise = signal(x), rng.normal(0, 0.3, 2 * rows)
    if name.startswith("a target"):
        truth += 1e6
    elif name.startswith("3 rows"):
        extra = {"sample_weight": np.where(np.arange(rows) < 3, 1e6, 1)}
    elif name.startswith("a lognormal"):
        truth, noise = np.exp(truth), np.exp(truth) * np.expm1(noise)
    elif name.startswith("one outlier"):
        noise[0] = 1e5
    else:
        x[:, -1] = rng.integers(0, 1000, len(x))
        truth = signal(x * (np.arange(28) < 27)) + rng.normal(0, 2, 1000)[x[:, -1].astype(int)]
        extra = {"categorical_feature": [27]}
    models = [each.fit(x[:rows], (truth + noise)[:rows], **extra) for each in _pair("Regressor", seed)]
    return [np.median(np.abs(each.predict(x[rows:]) - truth[rows:])) for each in models]


def tails(options):
    cases = (
        "a target near 1e6",
        "3 rows weighted 1e6",
        "a lognormal target",
        "one outlier of 1e5 in 4,000 rows",
        "a category of 1,000 levels",
    )
    rows = (_compare(name, "median error", [_tail_case(name, seed) for seed in range(3)]) for name in cases)
    header = ["synthetic case", "test loss", "bitwright", "LightGBM float", "difference"]
    table("Long tails and far values: 50,000 rows, 3 seeds", header, rows)


def _rare_case(name, seed):
    """Test losses as shares of a constant's: by default, with a looser cap, with none, and LightGBM's."""
    rng = np.random.default_rng(seed)
    rows = 5000 if name == "rare classes" else 50_000
    x = rng.standard_normal((2 * rows, 8))
    kind = "Classifier"
    settings = {}
    if name == "rare classes":
        shares = np.arange(1, 21) ** -2.0
        y = rng.choice(20, len(x), p=shares / shares.sum())
        y[:20] = range(20)
        x += rng.standard_normal((20, 8))[y]
    elif name == "one positive in 500":
        y = (rng.logistic(size=len(x)) < 1.5 * x[:, 0] - 7.3).astype(int)
    else:
        y = rng.poisson(np.where(x[:, 1] > 3.2, 2000, 0.05 * np.exp(x[:, 0] / 2)))
        kind = "Regressor"
        settings = {"objective": "poisson"}

    def loss(model):
        model.fit(x[:rows], y[:rows])
        if kind == "Classifier":
            return metrics.log_loss(y[rows:], model.predict_proba(x[rows:]), labels=np.unique(y))
        return metrics.mean_poisson_deviance(y[rows:], model.predict(x[rows:]).clip(1e-30, 1e30))

    ours, theirs = _pair(kind, seed, **settings)
    losses = [loss(ours.set_params(max_delta_step=cap)) for cap in (None, 10, 0)]
    constant = loss(getattr(dummy, f"Dummy{kind}")())
    return np.array([*losses, loss(theirs)]) / constant


def rare(options):
    def rows():
        for name in ("rare classes", "one positive in 500", "bursts of counts"):
            shares = np.mean([_rare_case(name, seed) for seed in range(3)], axis=0)
            yield [name, *(f"{share:.3g}" for share in shares)]

    header = ["synthetic case", "bitwright", "`max_delta_step=10`", "`max_delta_step=0`", "LightGBM float"]
    table("Hessians near zero: test loss as a share of a constant's, 3 seeds", header, rows())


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


def _timed_run(x, y, trees, threads, cluster):
    """Returns the seconds of a fit, and for each rank the work before each collective and the wait in it."""
    schema = Schema(tuple(map(str, range(28))), classes=(0, 1))
    problem = Problem(Dataset(x, y), [], schema, Settings("binary", n_estimators=trees, num_leaves=63))
    clock, ends, wait = [], [], mpi._wait

    def timed_wait(request):
        clock.append(time.perf_counter())
        wait(request)
        clock.append(time.perf_counter())

    how = Execution(threads, cluster, watcher=lambda *_: ends.append((len(clock), time.perf_counter())))
    with mock.patch.object(mpi, "_wait", timed_wait):
        start = time.perf_counter()
        result = training.train(problem, how)
        seconds = time.perf_counter() - start
    steps = cluster.allgather(np.diff(clock[ends[0][0] - 1 : ends[-1][0]]).reshape(-1, 2).tolist())
    model = hashlib.sha256(to_text(result.ensemble).encode()).hexdigest()
    times = {"seconds": seconds, "tree": (ends[-1][1] - ends[0][1]) / (trees - 1), "steps": steps}
    return {"model": model, **times, **vars(result.traffic)}


def child_ranks(rows, trees, repeats):
    """On two ranks, tries each way to use two cores in turn, and prints the best run of each."""
    cluster, (x, y) = world(), synthetic(rows, 28)
    y = y.astype(np.float32)

    def run(count, threads, ranks, is_halved):
        own = cluster.share(count) if is_halved else range(count)
        cluster.allgather(None)
        result = {"seconds": 0}
        if is_halved or cluster.is_root:
            result = _timed_run(x[own.start : own.stop], y[own.start : own.stop], trees, threads, ranks)
        return max(cluster.allgather(result), key=lambda each: each["seconds"])

    ways = {
        "1 thread": (rows, 1, SOLO, False),
        "2 threads": (rows, 2, SOLO, False),
        "2 ranks": (rows, 1, cluster, True),
        APART: (rows, 1, SOLO, True),
        FEW_ROWS: (rows // 32, 1, cluster, True),
    }
    run(*ways[FEW_ROWS])  # which loads the kernels
    rounds = [{name: run(*way) for name, way in ways.items()} for _ in range(repeats)]
    best = {name: min((each[name] for each in rounds), key=lambda each: each["seconds"]) for name in ways}
    if cluster.is_root:
        print(json.dumps(best))


def _on_64_ranks(two, alone, trees):
    """Rows of the estimate, from a run on two ranks and the seconds of one tree on one rank with all rows."""
    work, wait = np.transpose(two["steps"], (2, 0, 1))
    # For normal times, the slowest of 64 is 2.34 deviations late, and two differ by 1.13 on average.
    late = 2.34 / 1.13 * np.abs(work[0] - work[1]).sum()
    measured = np.array([work.mean(axis=0).sum(), wait.min(axis=0).sum(), late]) / (trees - 1)
    for network, latency, bandwidth in (("10 Gb/s, 25 µs", 25e-6, 1.25e9), ("100 Gb/s, 2 µs", 2e-6, 12.5e9)):
        # Rabenseifner's allreduce takes 2 log2(P) steps, and sends 2 (P - 1) / P of the data.
        steps, sent = 2 * math.log2(64) * work.shape[1] / (trees - 1), 2 * 63 / 64 * 8 * two["bins"] / trees
        costs = [*measured, steps * latency + sent / bandwidth]
        yield [network, *(f"{each * 1e3:.1f}" for each in costs), f"{alone / sum(costs):.0f}"]


def _two_cores(count, options):
    """Prints the table for one number of rows, and returns its runs."""
    mpiexec = Path(sys.executable).with_name("mpiexec")
    launcher = [str(mpiexec) if mpiexec.exists() else "mpiexec", "-n", "2"]
    runs = _child("ranks", count, options.trees, options.repeats, launcher=launcher)
    one = runs["1 thread"]
    rows = []
    for name in ("1 thread", "2 threads", "2 ranks", APART):
        seconds = runs[name]["seconds"]
        is_same = "" if name == APART else runs[name]["model"] == one["model"]
        rows.append([name, f"{seconds:.2f}", f"{one['seconds'] / seconds:.2f}", is_same])
    title = f"Two cores: {count:,} rows, 28 features, {options.trees} trees of 63 leaves, binning included"
    table(title, ["run on", "seconds", "times faster", "the same model"], rows)
    return runs


def cores(options):
    _two_cores(options.rows, options)


def ranks(options):
    trees, count = options.trees, 2 * options.rows
    runs = _two_cores(count, options)
    one, two, small = runs["1 thread"], runs["2 ranks"], runs[FEW_ROWS]
    print(
        f"\nFor a tree, a rank offers {two['histogram_bytes'] / trees / 1e6:.1f} MB of histograms: "
        f"{two['histogram_bytes'] / two['bins'] / 16:.2f} of what two float64 a bin would take."
    )
    rows = (
        [f"{total:,}", *row]
        for total, run in ((count, small), (32 * count, two))
        for row in _on_64_ranks(run, one["tree"] * total / count, trees)
    )
    costs = ["kernels and Python", "MPI calls", "waiting for the slowest", "network"]
    header = ["rows in all", "network", *(f"{each}, ms" for each in costs), "times faster than 1 rank"]
    table("An estimate, not a measurement: one tree on 64 ranks", header, rows)


def main():
    sections = {each.__name__: each for each in (speed, accuracy, hard, tails, rare, scale, cores, ranks)}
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
