"""Small seeded ONNX models, and helpers that run them in ONNX Runtime."""

import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper

import bitwright


class Net:
    """Collects nodes. An argument that is not a name becomes an initializer."""

    def __init__(self, seed=0, opset=17, dtype=np.float32, prefix=""):
        self.rng, self.opset, self.dtype, self.prefix = np.random.default_rng(seed), opset, dtype, prefix
        self.nodes, self.weights, self.inputs, self.outputs = [], [], [], []

    def random(self, *shape, scale=1.0):
        return (scale * self.rng.standard_normal(shape)).astype(self.dtype)

    def _info(self, name, shape, dtype):
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype or self.dtype))
        return helper.make_tensor_value_info(name, kind, shape)

    def input(self, name, *shape, dtype=None):
        self.inputs.append(self._info(name, shape, dtype))
        return name

    def output(self, value, *shape, dtype=None, name="y"):
        self.nodes.append(helper.make_node("Identity", [value], [name]))
        self.outputs.append(self._info(name, shape, dtype))
        return self

    def weight(self, array, name=None):
        array = np.asarray(array, self.dtype if isinstance(array, float) else None)
        self.weights.append(numpy_helper.from_array(array, name or f"{self.prefix}w{len(self.weights)}"))
        return self.weights[-1].name

    def op(self, kind, *inputs, name=None, outputs=1, **attributes):
        label = f"{self.prefix}{kind.lower()}{len(self.nodes)}"
        names = [x if isinstance(x, str) else self.weight(x) for x in inputs]
        results = [f"{label}.{index}" for index in range(outputs)]
        self.nodes.append(
            helper.make_node(kind, names, results, label if name is None else name, **attributes)
        )
        return results[0] if outputs == 1 else results

    def linear(self, x, rows, columns, name=None):
        product = self.op("MatMul", x, self.random(rows, columns, scale=rows**-0.5), name=name)
        return self.op("Add", product, self.random(columns, scale=0.1))

    def conv(self, x, *shape, **attributes):
        kernel = self.random(*shape, scale=np.prod(shape[1:]) ** -0.5)
        return self.op("Conv", x, kernel, self.random(shape[0], scale=0.1), **attributes)

    def norm(self, x, width, gain=None):
        gain = np.ones(width, self.dtype) if gain is None else gain
        return self.op("LayerNormalization", x, gain, self.random(width, scale=0.1))

    def graph(self):
        return helper.make_graph(self.nodes, f"{self.prefix}net", self.inputs, self.outputs, self.weights)

    def model(self):
        imports = [helper.make_opsetid("", self.opset)]
        imports += [helper.make_opsetid(domain, 1) for domain in {node.domain for node in self.nodes} - {""}]
        return helper.make_model(self.graph(), opset_imports=imports, ir_version=8)

    def data(self, count=96):
        """Normal samples for each input."""
        shapes = {x.name: [d.dim_value for d in x.type.tensor_type.shape.dim[1:]] for x in self.inputs}
        return {name: self.random(count, *shape) for name, shape in shapes.items()}


def mlp(seed=0, **options):
    net = Net(seed, **options)
    hidden = net.op("Relu", net.linear(net.input("x", "N", 128), 128, 256, name="up"))
    hidden = net.op("Relu", net.linear(hidden, 256, 192, name="middle"))
    return net.output(net.linear(hidden, 192, 96, name="down"), "N", 96)


def deep(seed=0, blocks=10, width=96):
    """Residual blocks of one product and a norm."""
    net = Net(seed)
    x = net.input("x", "N", 4, width)
    for _ in range(blocks):
        x = net.norm(net.op("Add", x, net.op("Tanh", net.linear(x, width, width))), width)
    return net.output(x, "N", 4, width)


def resnet(seed=0):
    """A stem with an odd number of channels, a pool, and two residual blocks."""
    net, same = Net(seed), {"pads": [1] * 4}
    x = net.op("Relu", net.conv(net.input("x", "N", 3, 16, 16), 32, 3, 3, 3, **same))
    x = net.op("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2])
    for _ in range(2):
        inner = net.op("Relu", net.conv(x, 64, 32, 3, 3, **same))
        x = net.op("Relu", net.op("Add", net.conv(inner, 32, 64, 1, 1), x))
    return net.output(net.conv(x, 32, 32, 3, 3), "N", 32, 6, 6)


def recurrent(seed=0, inputs=48, directions=2, hidden=64):
    net = Net(seed)
    x = net.op("Transpose", net.input("x", "N", 12, inputs), perm=[1, 0, 2])
    w, r = (
        net.weight(net.random(directions, 4 * hidden, n, scale=n**-0.5), name)
        for name, n in (("w", inputs), ("r", hidden))
    )
    direction = "bidirectional" if directions == 2 else "forward"
    y = net.op(
        "LSTM",
        x,
        w,
        r,
        net.random(directions, 8 * hidden, scale=0.1),
        hidden_size=hidden,
        direction=direction,
    )
    return net.output(net.op("Transpose", y, perm=[2, 0, 1, 3]), "N", 12, directions, hidden)


def language_model(seed=0, words=600, width=96):
    """A tied embedding around one feed-forward block."""
    net = Net(seed)
    table = net.weight(net.random(words, width, scale=0.15), "table")
    x = net.op("Gather", table, net.input("input_ids", "N", "T", dtype=np.int64))
    inner = net.op("Relu", net.linear(net.norm(x, width), width, 128, name="up"))
    x = net.norm(net.op("Add", x, net.linear(inner, 128, width, name="down")), width)
    logits = net.op("MatMul", x, net.op("Transpose", table, perm=[1, 0]), name="head")
    net.data = lambda count=96: {"input_ids": net.rng.integers(0, words, (count, 12))}
    return net.output(logits, "N", "T", words, name="logits")


def session(model, **settings):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    for name, value in settings.items():
        setattr(options, name, value)
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return ort.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def run(model, inputs, optimize=True):
    levels = ort.GraphOptimizationLevel
    level = levels.ORT_ENABLE_ALL if optimize else levels.ORT_DISABLE_ALL
    return session(model, graph_optimization_level=level).run(None, inputs)[0]


def relative(found, wanted):
    found, wanted = np.asarray(found, np.float64), np.asarray(wanted, np.float64)
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)


def error(original, quantized, inputs):
    return relative(run(quantized, inputs), run(original, inputs))


def optimized(model):
    """The graph that the runtime really runs."""
    with tempfile.TemporaryDirectory() as folder:
        session(model, optimized_model_filepath=str(Path(folder, "model.onnx")))
        return onnx.load(Path(folder, "model.onnx"))


def kernels(model):
    """What runs on each call, but for the Gather that lets a reduction take an empty input."""
    nodes = optimized(model).graph.node
    makers = {name: node.op_type for node in nodes for name in node.output}
    return Counter(x.op_type for x in nodes if x.op_type != "Gather" or makers.get(x.input[0]) != "Max")


def replay(net, recipe, data=None, **options):
    """Quantize with one recipe for all layers, under a budget that always holds."""
    model = net.model()
    products = [node.name for node in model.graph.node if node.op_type in ("MatMul", "Conv")]
    names = products or [node.name for node in model.graph.node if node.op_type == "Gather"]
    plan = bitwright.Plan(dict.fromkeys(names, recipe))
    return bitwright.quantize(model, data or net.data(), 1000, metric="error", plan=plan, **options)


def write(folder, net, data=None):
    """Save a model and its data, and return both paths."""
    onnx.save(net.model(), folder / "model.onnx")
    np.savez(folder / "data.npz", **(data or net.data()))
    return folder / "model.onnx", folder / "data.npz"
