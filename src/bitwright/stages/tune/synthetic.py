"""Models with random weights, and samples for them."""

from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from bitwright.records import Array

HEAD_WIDTH = 64
RESIDUAL_GAIN = 0.3  # of each product that is added to an encoder's residual stream
BIAS_SCALE = 0.02
SAMPLES = 4  # enough for a model that is only timed

Model = tuple[onnx.ModelProto, dict[str, Array]]


class Graph:
    """Builds a graph node by node, from one input that is called `x`. Each method gives its output's name."""

    def __init__(self) -> None:
        self.rng = np.random.default_rng(0)
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[onnx.TensorProto] = []

    def random(self, *shape: int, scale: float = 1.0) -> Array:
        """Draw normal float32 values."""
        return self.rng.standard_normal(shape, np.float32) * np.float32(scale)

    def op(self, kind: str, *inputs: object, **attributes: Any) -> str:
        """Add a node. An input that is not a name becomes a constant."""
        input_names = [self._name_of(value) for value in inputs]
        name = f"{kind}{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, input_names, [name], name, **attributes))
        return name

    def _name_of(self, value: object) -> str:
        if isinstance(value, str):
            return value
        name = f"w{len(self.weights)}"
        self.weights.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def linear(self, value: str, rows: int, columns: int, gain: float = 1.0) -> str:
        """Add a product with a (rows, columns) matrix, and a bias."""
        product = self.op("MatMul", value, self.random(rows, columns, scale=gain * rows**-0.5))
        return self.op("Add", product, self.random(columns, scale=BIAS_SCALE))

    def norm(self, value: str, width: int) -> str:
        """Add a layer norm."""
        bias = self.random(width, scale=BIAS_SCALE)
        return self.op("LayerNormalization", value, np.ones(width, np.float32), bias)

    def finish(self, output: str, samples: Array) -> Model:
        """Give the model and its samples. Its input is shaped like `samples`, with any size of batch."""
        element_type = helper.np_dtype_to_tensor_dtype(samples.dtype)
        given = helper.make_tensor_value_info("x", element_type, ["N", *samples.shape[1:]])
        outputs = [onnx.ValueInfoProto(name=output)]
        graph = helper.make_graph(self.nodes, "synthetic", [given], outputs, self.weights)
        versions = {"": 20} | {node.domain: 1 for node in self.nodes if node.domain}
        imports = [helper.make_opsetid(domain, version) for domain, version in versions.items()]
        model = helper.make_model(graph, opset_imports=imports, ir_version=9)
        return onnx.shape_inference.infer_shapes(model), {"x": samples}


def encoder(blocks: int, width: int, tokens: int, samples: int = SAMPLES) -> Model:
    """Make a transformer, and (samples, tokens, width) inputs."""
    graph = Graph()
    stream = "x"
    for _ in range(blocks):
        attended = _attention(graph, graph.norm(stream, width), width)
        stream = graph.op("Add", stream, attended)
        widened = graph.linear(graph.norm(stream, width), width, 4 * width)
        narrowed = graph.linear(graph.op("Gelu", widened), 4 * width, width, RESIDUAL_GAIN)
        stream = graph.op("Add", stream, narrowed)
    output = graph.norm(stream, width)
    return graph.finish(output, graph.random(samples, tokens, width))


def _attention(graph: Graph, normed: str, width: int) -> str:
    def project(order: list[int], gain: float = 1.0) -> str:
        projected = graph.linear(normed, width, width, gain)
        heads = graph.op("Reshape", projected, np.array([0, 0, width // HEAD_WIDTH, HEAD_WIDTH]))
        return graph.op("Transpose", heads, perm=order)

    queries = project([0, 2, 1, 3], gain=HEAD_WIDTH**-0.5)
    keys = project([0, 2, 3, 1])
    values = project([0, 2, 1, 3])
    probabilities = graph.op("Softmax", graph.op("MatMul", queries, keys))
    mixed = graph.op("Transpose", graph.op("MatMul", probabilities, values), perm=[0, 2, 1, 3])
    joined = graph.op("Reshape", mixed, np.array([0, 0, width]))
    return graph.linear(joined, width, width, RESIDUAL_GAIN)


def products(rows: int, columns: int) -> Model:
    """Make a product of 128 tokens with a (rows, columns) matrix, and nothing else."""
    graph = Graph()
    return graph.finish(graph.linear("x", rows, columns), graph.random(SAMPLES, 128, rows))


def chain(op: str) -> Model:
    """Make one small product, and then seven of this operator, which so take most of the time."""
    graph = Graph()
    shape = np.array([0, 256, 4, 128])
    first = graph.op("Reshape", graph.linear("x", 32, 512), shape)
    value = first
    for _ in range(7):
        if op == "Transpose":  # the Reshape keeps two of them from cancelling
            value = graph.op("Reshape", graph.op(op, value, perm=[0, 2, 1, 3]), shape)
        elif op == "LayerNormalization":
            value = graph.norm(value, 128)
        elif op == "Add":
            value = graph.op(op, value, first)
        else:
            value = graph.op(op, value)
    return graph.finish(value, graph.random(SAMPLES, 256, 32))


def convolutions(channels: int, side: int, kernel: int, groups: int = 1) -> Model:
    """Make eight convolutions, each with a Relu, and (samples, channels, side, side) inputs."""
    graph = Graph()
    shape = (channels, channels // groups, kernel, kernel)
    value = "x"
    for _ in range(8):
        weight = graph.random(*shape, scale=(2 / np.prod(shape[1:])) ** 0.5)
        bias = graph.random(channels, scale=0.1)
        convolved = graph.op("Conv", value, weight, bias, group=groups, pads=[kernel // 2] * 4)
        value = graph.op("Relu", convolved)
    return graph.finish(value, graph.random(SAMPLES, channels, side, side))


def recurrent() -> Model:
    """Make one LSTM of width 256."""
    graph = Graph()
    steps_first = graph.op("Transpose", "x", perm=[1, 0, 2])
    input_weights = graph.random(1, 1024, 256, scale=1 / 16)
    recurrent_weights = graph.random(1, 1024, 256, scale=1 / 16)
    states = graph.op("LSTM", steps_first, input_weights, recurrent_weights, hidden_size=256)
    batch_first = graph.op("Transpose", states, perm=[2, 0, 1, 3])
    return graph.finish(batch_first, graph.random(SAMPLES, 32, 256))


def lookup() -> Model:
    """Make one table of 8,000 rows, and ids to look up in it."""
    graph = Graph()
    rows = graph.op("Gather", graph.random(8000, 512), "x")
    return graph.finish(rows, graph.rng.integers(0, 8000, (SAMPLES, 256)))
