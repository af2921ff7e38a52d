"""What each method earns, and what those that were left out would.

vocabulary    bits that go by a token's frequency, against one width for all
refit         weights that are fitted to the whole plan, against each layer alone
trellis       the bits that trellis codes would save over the codebook
rewrites      two exact rewrites of a block, by their time
attention     attention's own products in int8, by their time

Accuracy is that of all-MiniLM-L6-v2 under fixed plans, calibrated on STS-B sentences. Film reviews (SST-2,
whose tokens are the same) stand for text of another kind.
"""

import tempfile
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numba
import numpy as np
import onnx
from common import Options, make_parser, parse, print_table
from suite.references import build_reference
from suite.runtime import Arrays
from suite.scores import Embedding, percent_lost, rank_correlation

import bitwright
from bitwright.backends import REFERENCE
from bitwright.backends.timing import latencies
from bitwright.recipes.storage.base import Matrix
from bitwright.recipes.storage.packed import Packed
from bitwright.records import Layer
from bitwright.records.settings import EFFORTS
from bitwright.stages.tune.synthetic import Graph, encoder
from bitwright.weights.codebook import BLOCK, spiral
from bitwright.weights.gptq import Gptq
from bitwright.weights.int8 import Grid

TEXTS = 800  # of each kind, all of whose pairs are ranked
LOSS_COLUMNS = ("MB", "STS-B, % lost", "reviews, % lost")

TRELLIS_ROWS = 64
TRELLIS_WINDOWS = (10, 12)  # the bits that pick a point
TRELLIS_SCALE = 0.8  # of its points, for weights with a deviation of 1
BLOCK_SIZE_BITS = 4  # that our codebook spends on each block, and a trellis would not

REWRITE_SHAPES = ((8, 64, 384), (8, 64, 768), (1, 197, 768))  # samples, tokens and width
ATTENTION_SHAPES = ((64, 384), (197, 768), (1500, 384))  # tokens and width
ATTENTION_SECONDS = 4  # of timing, for each shape


class Table(NamedTuple):
    header: tuple[str, ...]
    rows: list[list[object]]


class Embedder:
    """MiniLM, with two kinds of text to score its quantized versions on. Its files go in `scratch`."""

    def __init__(self, options: Options, scratch: Path) -> None:
        self._scratch = scratch
        minilm = build_reference("minilm", options.data, options.work)
        distilbert = build_reference("distilbert", options.data, options.work)
        self._model = minilm / "model.onnx"
        self._calibration = minilm / "calib.npz"
        self._texts = [read_texts(minilm), read_texts(distilbert)]
        self._float_cosines = self._cosines(self._model)
        self.layers = bitwright.inspect(self._model)["layers"]

    def loss_cells(self, recipes: dict[str, str], effort: str) -> list[str]:
        """Replay a plan. Give its layers' MB, and the rank correlation that each kind of text loses."""
        plan = bitwright.Plan(recipes)
        cache = self._scratch / "cache"
        result = bitwright.quantize(
            self._model, self._calibration, 100, plan=plan, effort=effort, cache=cache
        )
        path = self._scratch / "model.onnx"
        onnx.save(result.model, path)

        nbytes = sum(layer["bytes_after"] for layer in result.report["layers"] if layer["name"] in recipes)
        cells = [f"{nbytes / 1e6:.2f}"]
        for float_cosines, cosines in zip(self._float_cosines, self._cosines(path), strict=True):
            cells.append(f"{percent_lost(rank_correlation(float_cosines, cosines), 1):.2f}")
        return cells

    def _cosines(self, model: Path) -> list[np.ndarray]:
        """For each kind of text, those of all its pairs: (pairs,)."""
        cosines = []
        for texts in self._texts:
            vectors = Embedding().predict(model, texts)
            cosines.append((vectors @ vectors.T)[np.triu_indices(len(vectors), 1)])
        return cosines


def read_texts(reference: Path) -> Arrays:
    """Read the first test texts of a reference model, as MiniLM's inputs."""
    with np.load(reference / "test.npz") as arrays:
        texts = {name: arrays[name][:TEXTS] for name in ("input_ids", "attention_mask")}
    texts["token_type_ids"] = np.zeros_like(texts["input_ids"])
    return texts


def vocabulary(options: Options, scratch: Path) -> Table:
    embedder = Embedder(options, scratch)
    table = max(embedder.layers, key=lambda layer: layer["bytes"])["name"]
    rows = []
    for bits in (2, 2.1, 2.25, 2.5, 3, 3.25, 4):
        label = f"{bits} bits" if isinstance(bits, int) else f"{bits} bits by frequency"
        rows.append([label, *embedder.loss_cells({table: f"{bits}bit-float"}, "quick")])
    return Table(("the vocabulary alone", *LOSS_COLUMNS), rows)


def refit(options: Options, scratch: Path) -> Table:
    embedder = Embedder(options, scratch)
    matrices = [layer["name"] for layer in embedder.layers if layer["op"] == "MatMul"]
    efforts = {"alone": replace(EFFORTS["thorough"], refit=0), "to the plan": EFFORTS["thorough"]}
    rows = []
    for bits in (3, 4):
        recipes = dict.fromkeys(matrices, f"{bits}bit-static")
        for fitted, effort in efforts.items():
            with patch.dict(EFFORTS, thorough=effort):
                rows.append([f"{bits} bits, fitted {fitted}", *embedder.loss_cells(recipes, "thorough")])
    return Table(("the matrices alone", *LOSS_COLUMNS), rows)


@numba.njit(fastmath=True)
def least_trellis_error(pairs: np.ndarray, points: np.ndarray, step: int) -> float:
    """Find a row's least squared error under a bitshift trellis (QTIP, Tseng et al. 2024), by Viterbi.

    Args:
        pairs: (pairs, 2): the row's weights. It may start in any state.
        points: (2, windows): the pair that each window of bits stands for.
        step: The bits that each pair shifts into the window.
    """
    windows = points.shape[1]
    states = windows >> step
    best = np.zeros(states, np.float32)
    for first, second in pairs:
        errors = (points[0] - first) ** 2 + (points[1] - second) ** 2
        reached = np.full(states, np.inf, np.float32)
        for window in range(windows):
            state = window & (states - 1)
            reached[state] = min(reached[state], best[window >> step] + errors[window])
        best = reached
    return best.min()


def trellis_error(weights: np.ndarray, bits: int, window: int) -> float:
    """Give the squared error of (rows, columns) weights, under a trellis on the codebook's points."""
    shuffled = np.random.default_rng(0).permutation(spiral(window // 2))
    points = np.ascontiguousarray(shuffled.T * TRELLIS_SCALE)
    return sum(least_trellis_error(row.reshape(-1, 2), points, 2 * bits) for row in weights)


def trellis(options: Options, scratch: Path) -> Table:
    """On some rows of a feed-forward matrix, without GPTQ. A quarter of the squared error is one bit."""
    model = onnx.load(build_reference("minilm", options.data, options.work) / "model.onnx")
    tensor = next(tensor for tensor in model.graph.initializer if list(tensor.dims) == [384, 1536])
    weights = onnx.numpy_helper.to_array(tensor)
    weights = (weights / weights.std(axis=0))[:TRELLIS_ROWS]
    weights = weights / weights.std(axis=1, keepdims=True)
    layer = Layer("w", "MatMul", "matmul", "w", weights.shape, order=(0, 1), columns=weights.shape[1])
    matrix = Matrix(layer, weights, Gptq.none(np.ones(len(weights))), Grid.around(weights, paired=False))

    rows = []
    for bits in (2, 3, 4):
        our_error = np.square(Packed(bits).encode(matrix).restore() - weights).sum()
        row: list[object] = [bits]
        for window in TRELLIS_WINDOWS:
            saved = np.log2(our_error / trellis_error(weights, bits, window)) / 2 + BLOCK_SIZE_BITS / BLOCK
            row.append(f"{saved:.2f}")
        rows.append(row)
    return Table(("bits", "bits saved by a trellis of 10", "of 12"), rows)


def integer_product(graph: Graph, rows: int, columns: int) -> str:
    """Add a product of the graph's input with random int8 weights."""
    weights = graph.rng.integers(-64, 64, (rows, columns), np.int8)
    weight_scales = np.full(columns, 1e-3, np.float32)
    scale = np.float32(0.03)
    zero_point = np.uint8(128)
    codes = graph.op("QuantizeLinear", "x", scale, zero_point)
    operands = (codes, weights, scale, weight_scales, zero_point, np.int8(0))
    return graph.op("MatMulIntegerToFloat", *operands, domain="com.microsoft")


def three_projections(graph: Graph, width: int, rewritten: bool) -> str:
    if not rewritten:
        parts = [integer_product(graph, width, width) for _ in range(3)]
        return graph.op("Sum", *parts)
    joined = integer_product(graph, width, 3 * width)
    parts = [graph.op("Slice", joined, [start], [start + width], [2]) for start in (0, width, 2 * width)]
    return graph.op("Sum", *parts)


def residual_norm(graph: Graph, width: int, rewritten: bool) -> str:
    """The runtime fuses an Add with the norm after it, and leaves a Sum alone."""
    total = graph.op("Sum" if rewritten else "Add", "x", graph.op("Neg", "x"))
    return graph.norm(total, width)


def call_on_one_thread(model: onnx.ModelProto, inputs: Arrays, scratch: Path) -> Callable[[], object]:
    path = scratch / "block.onnx"
    onnx.save(model, path)
    return partial(REFERENCE.open(path, threads=1), inputs)


def time_rewrite(add_block: Callable[[Graph, int, bool], str], shape: tuple[int, ...], scratch: Path) -> str:
    calls = []
    for rewritten in (False, True):
        graph = Graph()
        output = add_block(graph, shape[-1], rewritten)
        model, inputs = graph.finish(output, graph.random(*shape))
        calls.append(call_on_one_thread(model, inputs, scratch))
    before, after = latencies(calls)
    return f"{1e3 * before:.2f} to {1e3 * after:.2f}"


def rewrites(options: Options, scratch: Path) -> Table:
    rows = []
    for label, add_block in (
        ("Q, K and V as one product", three_projections),
        ("Sum for Add", residual_norm),
    ):
        rows.append([label, *(time_rewrite(add_block, shape, scratch) for shape in REWRITE_SHAPES)])
    shapes = [" x ".join(map(str, shape)) for shape in REWRITE_SHAPES]
    return Table(("ms for one block", *shapes), rows)


def attention(options: Options, scratch: Path) -> Table:
    """One block, with its other products in int8."""
    rows = []
    for tokens, width in ATTENTION_SHAPES:
        model, samples = encoder(1, width, tokens, samples=8)
        weights = {tensor.name for tensor in model.graph.initializer}
        products = [node for node in model.graph.node if node.op_type == "MatMul"]
        by_weights = [node.name for node in products if node.input[1] in weights]
        scores, context = (node.name for node in products if node.input[1] not in weights)
        calls = []
        for in_int8 in ([], [scores], [scores, context]):
            recipes = dict.fromkeys(by_weights, "8bit-static") | dict.fromkeys(in_int8, "8bit-attention")
            result = bitwright.quantize(model, samples, 1000, metric="error", plan=bitwright.Plan(recipes))
            calls.append(call_on_one_thread(result.model, {"x": samples["x"][:1]}, scratch))
        times = [f"{1e3 * seconds:.2f}" for seconds in latencies(calls, ATTENTION_SECONDS)]
        rows.append([f"{tokens} x {width}", *times])
    return Table(("ms for tokens x width", "attention in float", "scores in int8", "both products"), rows)


CASES = {case.__name__: case for case in (vocabulary, refit, trellis, rewrites, attention)}


def measure(case: str, options: Options, folder: Path) -> Table:
    """Only the table is kept, and none of the files that were made for it."""
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        return CASES[case](options, Path(scratch))


def main() -> None:
    options = parse(make_parser(__doc__, CASES), "ablations")
    warnings.simplefilter("ignore", bitwright.BitwrightWarning)
    for case in options.cases:
        header, rows = options.results.keep(case, partial(measure, case, options))
        print_table(header, rows)


if __name__ == "__main__":
    main()
