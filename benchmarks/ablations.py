"""What each method earns, and what those that were left out would.

    python benchmarks/ablations.py YARDSTICK [SECTION ...]

Accuracy is that of all-MiniLM-L6-v2 under fixed plans, calibrated on STS-B sentences. Film reviews (SST-2,
whose tokens are the same) stand for text of another kind.
"""

import importlib
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

import numba
import numpy as np
import onnx
from common import print_table
from scipy.stats import spearmanr
from synthetic import Graph, encoder

import bitwright
from bitwright.backends.onnx_runtime.session import Session
from bitwright.backends.timing import latencies
from bitwright.recipes.storage.base import Matrix
from bitwright.recipes.storage.packed import Packed
from bitwright.records import Layer
from bitwright.records.settings import EFFORTS
from bitwright.weights.codebook import BLOCK, spiral
from bitwright.weights.gptq import Gptq
from bitwright.weights.int8 import Grid

TEXTS = 800


class Embedder:
    def __init__(self, score: ModuleType, home: Path) -> None:
        self.score, self.home, self.model = score, home, score.ROOT / "minilm" / "model.onnx"
        self.texts = []
        for case in ("minilm", "distilbert"):
            with np.load(score.ROOT / case / "test.npz") as data:
                texts = {name: data[name][:TEXTS] for name in ("input_ids", "attention_mask")}
            self.texts.append(texts | {"token_type_ids": 0 * texts["input_ids"]})
        self.floats = self.embed(self.model)
        self.layers = bitwright.inspect(self.model)["layers"]

    def embed(self, path: Path) -> list[np.ndarray]:
        return [self.score.predict("minilm", path, texts) for texts in self.texts]

    def lost(self, recipes: dict[str, str], effort: str) -> list[str]:
        """Those layers' MB, and for each kind of text the Spearman correlation lost over all pairs."""
        data, pairs = self.model.with_name("calib.npz"), np.triu_indices(TEXTS, 1)
        options = {"plan": bitwright.Plan(recipes), "effort": effort, "cache": self.home / "cache"}
        result = bitwright.quantize(self.model, data, 100, **options)
        onnx.save(result.model, path := self.home / "model.onnx")
        nbytes = sum(row["bytes_after"] for row in result.report["layers"] if row["name"] in recipes)
        both = zip(self.floats, self.embed(path), strict=True)
        kept = [spearmanr((a @ a.T)[pairs], (b @ b.T)[pairs])[0] for a, b in both]
        return [f"{nbytes / 1e6:.2f}", *(f"{100 * (1 - x):.2f}" for x in kept)]


def vocabulary(embedder: Embedder) -> None:
    table = max(embedder.layers, key=lambda layer: layer["bytes"])["name"]
    rows = [
        [
            f"{bits} bits" + " by frequency" * (bits % 1 > 0),
            *embedder.lost({table: f"{bits}bit-float"}, "quick"),
        ]
        for bits in (2, 2.1, 2.25, 2.5, 3, 3.25, 4)
    ]
    print_table(("the vocabulary alone", "MB", "STS-B, % lost", "reviews, % lost"), rows)


def refit(embedder: Embedder) -> None:
    rows = []
    for bits in (3, 4):
        recipes = {x["name"]: f"{bits}bit-static" for x in embedder.layers if x["op"] == "MatMul"}
        for name, work in (("alone", 0), ("to the plan", EFFORTS["thorough"].refit)):
            with patch.dict(EFFORTS, thorough=replace(EFFORTS["thorough"], refit=work)):
                rows.append([f"{bits} bits, fitted {name}", *embedder.lost(recipes, "thorough")])
    print_table(("the matrices alone", "MB", "STS-B, % lost", "reviews, % lost"), rows)


@numba.njit(fastmath=True)
def _viterbi(pairs: np.ndarray, book: np.ndarray, step: int) -> float:
    """The least squared error of a row under a bitshift trellis (QTIP, Tseng et al. 2024), from any start."""
    states = book.shape[1] >> step
    best = np.zeros(states, np.float32)
    for x, y in pairs:
        errors = (book[0] - x) ** 2 + (book[1] - y) ** 2
        reached = np.full(states, np.inf, np.float32)
        for window in range(book.shape[1]):
            last = window & (states - 1)
            reached[last] = min(reached[last], best[window >> step] + errors[window])
        best = reached
    return best.min()


def trellis(embedder: Embedder) -> None:
    """On 64 rows of a feed-forward matrix, without GPTQ. A gain of 6.02 dB is one bit."""
    tensors = onnx.load(embedder.model).graph.initializer
    weights = onnx.numpy_helper.to_array(next(x for x in tensors if list(x.dims) == [384, 1536]))
    weights = (weights / weights.std(axis=0))[:64]
    weights, rows = weights / weights.std(axis=1, keepdims=True), []
    layer = Layer("w", "MatMul", "matmul", "w", weights.shape, (0, 1), weights.shape[1])
    matrix = Matrix(layer, weights, Gptq.none(np.ones(len(weights))), Grid.around(weights, paired=False))
    for bits in (2, 3, 4):
        ours, cells = np.square(Packed(bits).encode(matrix).restore() - weights).sum(), []
        for window in (10, 12):
            book = np.ascontiguousarray(np.random.default_rng(0).permutation(spiral(window // 2)).T * 0.8)
            lost = sum(_viterbi(row.reshape(-1, 2), book, 2 * bits) for row in weights)
            cells.append(f"{np.log2(ours / lost) / 2 + 4 / BLOCK:.2f}")
        rows.append([bits, *cells])
    print_table(("bits", "bits saved by a trellis of 10", "of 12"), rows)


def _integer_product(g: Graph, x: str, weights: str | np.ndarray, scales: np.ndarray) -> str:
    codes = g.op("QuantizeLinear", x, np.float32(0.03), np.uint8(128))
    given = codes, weights, np.float32(0.03), scales, np.uint8(128), np.int8(0)
    return g.op("MatMulIntegerToFloat", *given, domain="com.microsoft")


def _siblings(g: Graph, width: int, joined: bool) -> str:
    def product(columns: int) -> str:
        weights = g.rng.integers(-64, 64, (width, columns), np.int8)
        return _integer_product(g, "x", weights, np.full(columns, 1e-3, np.float32))

    if not joined:
        return g.op("Sum", *(product(width) for _ in range(3)))
    whole = product(3 * width)
    return g.op("Sum", *(g.op("Slice", whole, [at], [at + width], [2]) for at in range(0, 3 * width, width)))


def _residual(g: Graph, width: int, apart: bool) -> str:
    return g.norm(g.op("Sum" if apart else "Add", "x", g.op("Neg", "x")), width)


def rewrites(home: Path) -> None:
    def gains(make: Callable[[Graph, int, bool], str]) -> Iterator[str]:
        for shape in ((8, 64, 384), (8, 64, 768), (1, 197, 768)):
            runs = []
            for changed in (False, True):
                model, data = (g := Graph()).finish(make(g, shape[2], changed), g.random(*shape))
                onnx.save(model, path := home / "part.onnx")
                runs.append(partial(Session(path, 1), data))
            yield "{:.2f} to {:.2f}".format(*(1e3 * x for x in latencies(runs)))

    ways = {"Q, K and V as one product": _siblings, "Sum for Add": _residual}
    rows = [[name, *gains(make)] for name, make in ways.items()]
    print_table(("ms for one block", "8 x 64 x 384", "8 x 64 x 768", "1 x 197 x 768"), rows)


def attention(home: Path) -> None:
    """One block, with its other products in int8."""
    rows = []
    for width, tokens in ((384, 64), (768, 197), (384, 1500)):
        model, data = encoder(1, width, tokens, samples=8)
        products = [node for node in model.graph.node if node.op_type == "MatMul"]
        plan, runs = {node.name: "8bit-static" for node in products if node.input[1].startswith("w")}, []
        for count in range(3):
            own = {node.name: "8bit-attention" for node in products[3 : 3 + count]}
            result = bitwright.quantize(model, data, 1000, metric="error", plan=bitwright.Plan(plan | own))
            onnx.save(result.model, path := home / "block.onnx")
            runs.append(partial(Session(path, 1), {"x": data["x"][:1]}))
        rows.append([f"{tokens} x {width}", *(f"{1e3 * x:.2f}" for x in latencies(runs, 4))])
    print_table(("ms for tokens x width", "attention in float", "scores in int8", "both products"), rows)


def main(yardstick: str, *wanted: str) -> None:
    sys.path.insert(0, yardstick)
    warnings.simplefilter("ignore", bitwright.BitwrightWarning)
    wanted = wanted or ("vocabulary", "refit", "trellis", "rewrites", "attention")
    with tempfile.TemporaryDirectory() as home:
        if sections := [section for section in (vocabulary, refit, trellis) if section.__name__ in wanted]:
            subprocess.run([sys.executable, Path(yardstick, "build.py"), "minilm", "distilbert"], check=True)
            embedder = Embedder(importlib.import_module("score"), Path(home))
            for section in sections:
                section(embedder)
        for section in (rewrites, attention):
            if section.__name__ in wanted:
                section(Path(home))


if __name__ == "__main__":
    main(*sys.argv[1:])
