"""Builds the models of these tests."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

FLOAT = onnx.TensorProto.FLOAT


def node(op, inputs, output, **attributes):
    return helper.make_node(op, inputs, [output], name=f"{output}_node", **attributes)


def model(nodes, inputs, outputs, weights, opset=17, kind=FLOAT):
    def infos(shapes):
        return [helper.make_tensor_value_info(name, kind, shape) for name, shape in shapes.items()]

    tensors = [numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items()]
    graph = helper.make_graph(nodes, "net", infos(inputs), infos(outputs), tensors)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)


def mlp_weights():
    rng, weights = np.random.default_rng(0), {}
    for i in range(4):
        weights[f"w{i}"] = rng.normal(0, 0.25, (32, 32)).astype(np.float32)
        weights[f"b{i}"] = rng.normal(0, 0.1, 32).astype(np.float32)
    return weights


def mlp(weights=None, opset=17, dtype=np.float32, batch="n"):
    """x -> (m0, a0, r0) -> ... -> (m3, y)"""
    nodes, last = [], "x"
    for i in range(4):
        nodes += [node("MatMul", [last, f"w{i}"], f"m{i}"), node("Add", [f"m{i}", f"b{i}"], f"a{i}")]
        nodes.append(node("Relu", [f"a{i}"], last := f"r{i}"))
    nodes[-2].output[0] = "y"
    weights = {name: array.astype(dtype) for name, array in (weights or mlp_weights()).items()}
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return model(nodes[:-1], {"x": [batch, 32]}, {"y": [batch, 32]}, weights, opset, kind)


def mlp_tensors(weights, x):
    """The same in NumPy."""
    found = {}
    for i in range(4):
        found[f"m{i}"] = x @ weights[f"w{i}"]
        found[f"a{i}"] = found[f"m{i}"] + weights[f"b{i}"]
        x = found[f"r{i}"] = np.maximum(found[f"a{i}"], 0)
    return found | {"y": found["a3"]}


def damaged(layer, amount=0.3, weights=None):
    weights = dict(weights or mlp_weights())
    noise = np.random.default_rng(5 + layer).normal(0, 0.25 * amount, (32, 32)).astype(np.float32)
    return weights | {f"w{layer}": weights[f"w{layer}"] + noise}


def renamed(net, rename):
    """Another name for each inner tensor, and none for the nodes."""
    inner = [name for n in net.graph.node for name in n.output if name != "y"]
    names = rename(inner)
    for n in net.graph.node:
        n.name = ""
        for listed in (n.input, n.output):
            listed[:] = [names.get(name, name) for name in listed]
    return net, names


def cnn():
    rng, nodes, weights, last = np.random.default_rng(0), [], {}, "x"
    for i, channels in enumerate((3, 16, 16)):
        weights[f"w{i}"] = rng.normal(0, (4.5 * channels) ** -0.5, (16, channels, 3, 3)).astype(np.float32)
        weights[f"b{i}"] = rng.normal(0, 0.1, 16).astype(np.float32)
        nodes.append(node("Conv", [last, f"w{i}", f"b{i}"], f"c{i}", pads=[1] * 4))
        nodes.append(node("Relu", [f"c{i}"], last := f"r{i}"))
    weights["head"] = rng.normal(0, 0.02, (10, 16 * 144)).astype(np.float32)
    nodes += [node("Flatten", [last], "flat"), node("Gemm", ["flat", "head"], "y", transB=1)]
    return model(nodes, {"x": ["n", 3, 12, 12]}, {"y": ["n", 10]}, weights)


def static(path, data, form):
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        batches = iter([data])

        def get_next(self):
            return next(self.batches, None)

    out = path.with_suffix(f".{form}.onnx")
    kind = quantization.QuantType.QUInt8
    quantization.quantize_static(
        path, out, Reader(), quantization.QuantFormat[form], activation_type=kind, weight_type=kind
    )
    return out
