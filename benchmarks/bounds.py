"""How often a result breaks its budget, or its reported bound.

A small classifier is trained on real data, and quantized many times with `prefer="size"`, from fresh draws of
128 and 512 samples. Each result's true drop is measured on thousands of rows that it did not see.
"""

import warnings
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypedDict

import numpy as np
import onnx
import onnxruntime
from common import make_parser, parse, print_table
from onnx import helper, numpy_helper
from scipy import ndimage
from scipy.special import softmax
from sklearn.datasets import load_digits
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPClassifier
from suite.data import locate
from suite.runtime import in_batches
from suite.scores import expected_class_drop

import bitwright

BUDGET = 1  # percent
SAMPLE_COUNTS = (128, 512)
HIDDEN_LAYERS = (256, 256, 256)
EPOCHS = 8
HIGGS_TRAINING_ROWS = 3000
TRAINING_DIGITS = 900  # of scikit-learn's 1,797 pictures. The others make the pool
TRAINING_COPIES = 5000
POOL_COPIES = 8000
TURN_DEGREES = 12  # the standard deviation of a copy's rotation
SHIFT_PIXELS = 0.6  # and of its shift along each axis
HEADER = (
    "case",
    "samples",
    "runs",
    "results",
    "over the budget",
    "bound over the budget",
    "over their bound",
    "worst drop %",
    "median smaller",
)


class Problem(NamedTuple):
    """(rows, features) to train on, their (rows,) labels, and a (rows, features) pool of other inputs."""

    features: np.ndarray
    labels: np.ndarray
    pool: np.ndarray


class Trial(TypedDict):
    """One result: the samples that it was made from, its true drop, and two figures of its report."""

    samples: int
    drop: float
    bound: float
    smaller: float


def higgs(data: Path, rng: np.random.Generator) -> Problem:
    """Collisions of two classes, with standardized features."""
    table = np.loadtxt(locate(data, "higgs/train.tsv"), dtype=np.float32)
    features = table[:, 1:]
    standardized = (features - features.mean(axis=0)) / features.std(axis=0)
    training, pool = np.split(standardized, [HIGGS_TRAINING_ROWS])
    return Problem(training, table[:HIGGS_TRAINING_ROWS, 0], pool)


def digits(data: Path, rng: np.random.Generator) -> Problem:
    """Handwritten digits. There are few, so each is used in several distorted copies."""
    dataset = load_digits()
    pictures = dataset.images / dataset.images.max()
    trained_on = rng.integers(0, TRAINING_DIGITS, TRAINING_COPIES)
    features = _distort(pictures[trained_on], rng)
    pooled = rng.integers(TRAINING_DIGITS, len(pictures), POOL_COPIES)
    return Problem(features, dataset.target[trained_on], _distort(pictures[pooled], rng))


def _distort(pictures: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Turn and shift (pictures, 8, 8) at random, and flatten them to (pictures, 64)."""
    rows = []
    for picture in pictures:
        turned = ndimage.rotate(picture, rng.normal(0, TURN_DEGREES), reshape=False, order=1)
        shifted = ndimage.shift(turned, rng.normal(0, SHIFT_PIXELS, size=2), order=1)
        rows.append(shifted.flatten())
    return np.array(rows, np.float32)


CASES = {"higgs": higgs, "digits": digits}


def train(problem: Problem) -> onnx.ModelProto:
    """Train a perceptron, and write it as a graph from `x` to `logits`."""
    classifier = MLPClassifier(HIDDEN_LAYERS, max_iter=EPOCHS, random_state=0)
    classifier.fit(problem.features, problem.labels)
    layers = list(zip(classifier.coefs_, classifier.intercepts_, strict=True))
    if classifier.n_outputs_ == 1:  # two logits that differ by the one give the same probabilities
        halves = np.array([-0.5, 0.5])
        weight, bias = layers[-1]
        layers[-1] = (weight * halves, bias * halves)

    nodes = []
    constants = []
    value = "x"
    for index, (weight, bias) in enumerate(layers):
        constants.append(numpy_helper.from_array(weight.astype(np.float32), f"w{index}"))
        constants.append(numpy_helper.from_array(bias.astype(np.float32), f"b{index}"))
        is_last = index == len(layers) - 1
        product = "logits" if is_last else f"product{index}"
        nodes.append(helper.make_node("Gemm", [value, f"w{index}", f"b{index}"], [product]))
        if not is_last:
            value = f"hidden{index}"
            nodes.append(helper.make_node("Relu", [product], [value]))

    features = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["N", classifier.n_features_in_])
    logits = helper.make_tensor_value_info("logits", onnx.TensorProto.FLOAT, ["N", len(classifier.classes_)])
    graph = helper.make_graph(nodes, "perceptron", [features], [logits], constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def logits_of(model: onnx.ModelProto, rows: np.ndarray) -> np.ndarray:
    """Run a model on (rows, features), and give (rows, classes)."""
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return np.concatenate([session.run(None, batch)[0] for batch in in_batches({"x": rows})])


def run_trials(case: str, data: Path, runs: int, folder: Path) -> list[Trial]:
    """Quantize a case's model `runs` times for each count of samples. A refusal gives no trial."""
    rng = np.random.default_rng(0)
    problem = CASES[case](data, rng)
    model = train(problem)
    probabilities = softmax(logits_of(model, problem.pool), axis=1)
    trials = []
    for count in SAMPLE_COUNTS:
        for seed in range(runs):
            order = rng.permutation(len(problem.pool))
            samples = {"x": problem.pool[order[:count]]}
            unseen = order[count:]
            try:
                result = bitwright.quantize(model, samples, BUDGET, metric="class", prefer="size", seed=seed)
            except bitwright.BudgetError:
                continue
            answers = logits_of(result.model, problem.pool[unseen]).argmax(axis=1)
            trial = Trial(
                samples=count,
                drop=expected_class_drop(answers, probabilities[unseen]),
                bound=result.report["accuracy"]["upper_bound"],
                smaller=result.report["size"]["smaller"],
            )
            trials.append(trial)
    return trials


def summary_cells(trials: Sequence[Trial]) -> list[object]:
    """Give the cells from `results` on."""
    if not trials:
        return [0]
    drops = np.array([trial["drop"] for trial in trials])
    bounds = np.array([trial["bound"] for trial in trials])
    return [
        len(trials),
        np.count_nonzero(drops > BUDGET),
        np.count_nonzero(bounds > BUDGET),
        np.count_nonzero(drops > bounds),
        f"{drops.max():.2f}",
        f"{np.median([trial['smaller'] for trial in trials]):.2f}",
    ]


def main() -> None:
    parser = make_parser(__doc__, CASES)
    parser.add_argument("--runs", type=int, default=20, help="for each count of samples (default: 20)")
    options = parse(parser, "bounds")
    warnings.simplefilter("ignore", bitwright.BitwrightWarning)
    warnings.simplefilter("ignore", ConvergenceWarning)
    rows = []
    all_trials = []
    for case in options.cases:
        measure = partial(run_trials, case, options.data, options.runs)
        trials = options.results.keep(f"{case}.{options.runs}", measure)
        all_trials += trials
        for count in SAMPLE_COUNTS:
            of_this_count = [trial for trial in trials if trial["samples"] == count]
            rows.append([case, count, options.runs, *summary_cells(of_this_count)])
    rows.append(["all", "", options.runs * len(rows), *summary_cells(all_trials)])
    print_table(HEADER, rows)


if __name__ == "__main__":
    main()
