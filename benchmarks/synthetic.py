"""Models with random weights, and samples for them."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

Model = tuple[onnx.ModelProto, dict[str, np.ndarray]]


class Graph:
    def __init__(self) -> None:
        self.rng = np.random.default_rng(0)
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[onnx.TensorProto] = []

    def random(self, *shape: int, scale: float = 1.0) -> np.ndarray:
        return self.rng.standard_normal(shape, np.float32) * np.float32(scale)

    def op(self, kind: str, *inputs: object, **attributes: object) -> str:
        """An input that is not a name becomes a constant."""
        names = []
        for value in inputs:
            if not isinstance(value, str):
                self.weights.append(numpy_helper.from_array(np.asarray(value), f"w{len(self.weights)}"))
            names.append(value if isinstance(value, str) else self.weights[-1].name)
        name = f"{kind}{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, names, [name], name, **attributes))
        return name

    def linear(self, x: str, rows: int, columns: int, gain: float = 1.0) -> str:
        product = self.op("MatMul", x, self.random(rows, columns, scale=gain * rows**-0.5))
        return self.op("Add", product, self.random(columns, scale=0.02))

    def norm(self, x: str, width: int) -> str:
        return self.op("LayerNormalization", x, np.ones(width, np.float32), self.random(width, scale=0.02))

    def finish(self, y: str, samples: np.ndarray) -> Model:
        kind = helper.np_dtype_to_tensor_dtype(samples.dtype)
        given = helper.make_tensor_value_info("x", kind, ["N", *samples.shape[1:]])
        graph = helper.make_graph(
            self.nodes, "synthetic", [given], [onnx.ValueInfoProto(name=y)], self.weights
        )
        opsets = {"": 20} | {node.domain: 1 for node in self.nodes if node.domain}
        imports = [helper.make_opsetid(*opset) for opset in opsets.items()]
        model = helper.make_model(graph, opset_imports=imports, ir_version=9)
        return onnx.shape_inference.infer_shapes(model), {"x": samples}


def encoder(blocks: int, width: int, tokens: int, samples: int = 32) -> Model:
    """A transformer, with heads of 64."""
    g, x, heads = Graph(), "x", np.array([0, 0, width // 64, 64])
    for _ in range(blocks):
        normed = g.norm(x, width)
        q, k, v = (
            g.op("Transpose", g.op("Reshape", g.linear(normed, width, width, gain), heads), perm=order)
            for gain, order in ((0.125, [0, 2, 1, 3]), (1, [0, 2, 3, 1]), (1, [0, 2, 1, 3]))
        )
        mixed = g.op("Transpose", g.op("MatMul", g.op("Softmax", g.op("MatMul", q, k)), v), perm=[0, 2, 1, 3])
        x = g.op("Add", x, g.linear(g.op("Reshape", mixed, np.array([0, 0, width])), width, width, 0.3))
        hidden = g.op("Gelu", g.linear(g.norm(x, width), width, 4 * width))
        x = g.op("Add", x, g.linear(hidden, 4 * width, width, 0.3))
    return g.finish(g.norm(x, width), g.random(samples, tokens, width))


def chain(op: str) -> Model:
    """One small product, and then mostly this operator."""
    g = Graph()
    x = first = g.op("Reshape", g.linear("x", 32, 512), np.array([0, 256, 4, 128]))
    for _ in range(7):
        if op == "Transpose":  # the Reshape keeps two of them from cancelling
            x = g.op("Reshape", g.op(op, x, perm=[0, 2, 1, 3]), np.array([0, 256, 4, 128]))
        else:
            x = g.norm(x, 128) if op == "LayerNormalization" else g.op(op, x, *[first] * (op == "Add"))
    return g.finish(x, g.random(32, 256, 32))


def convolutions(channels: int, side: int, kernel: int, groups: int = 1) -> Model:
    g, x, shape = Graph(), "x", (channels, channels // groups, kernel, kernel)
    for _ in range(8):
        weight = g.random(*shape, scale=(2 / np.prod(shape[1:])) ** 0.5)
        x = g.op(
            "Relu",
            g.op("Conv", x, weight, g.random(channels, scale=0.1), group=groups, pads=[kernel // 2] * 4),
        )
    return g.finish(x, g.random(32, channels, side, side))


def recurrent() -> Model:
    g = Graph()
    weights = (g.random(1, 1024, 256, scale=1 / 16) for _ in range(2))
    y = g.op("LSTM", g.op("Transpose", "x", perm=[1, 0, 2]), *weights, hidden_size=256)
    return g.finish(g.op("Transpose", y, perm=[2, 0, 1, 3]), g.random(32, 32, 256))


def lookup() -> Model:
    g = Graph()
    return g.finish(g.op("Gather", g.random(8000, 512), "x"), g.rng.integers(0, 8000, (32, 256)))
