"""Looks at the tensors inside a model, as its file spells them out, in little memory."""

import math
from collections.abc import Collection, Mapping

import numpy as np
import onnx

from bitwright.backends import REFERENCE, Mode, Session
from bitwright.graph import protos
from bitwright.records import Array, Run, Tensors
from bitwright.support.scratch import Scratch

Shape = tuple[int, ...]
_TYPES = onnx.TensorProto
_NUMBERS = (_TYPES.FLOAT, _TYPES.FLOAT16, _TYPES.DOUBLE, _TYPES.UINT8, _TYPES.INT8)
_SLICE_HAS_STEPS = 10
_NOT_DATA = ("Shape", "Size")


def steps(shape: Shape, most: int) -> Shape:
    """Strides that leave at most about `most` values. They are odd, since axes are often powers of two."""
    strides = [1] * len(shape)
    while math.prod(kept := [-(-length // step) for length, step in zip(shape, strides, strict=True)]) > most:
        strides[kept.index(max(kept))] += 2
    return tuple(strides)


def varying(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """The nodes whose results depend on the inputs' values, in the order of the flow."""
    known = {value.name for value in graph.input} - {tensor.name for tensor in graph.initializer}
    found = []
    for node in protos.in_flow_order(graph):
        if node.op_type not in _NOT_DATA and known.intersection(protos.reads(node)):
            found.append(node)
            known.update(node.output)
    return found


class Prober:
    """Nothing is fused or folded in its sessions, so they are not what a user would run."""

    def __init__(self, model: onnx.ModelProto, scratch: Scratch) -> None:
        self.model, self._scratch = model, scratch
        self.nodes = varying(model.graph)
        names = [name for node in self.nodes for name in node.output if name]
        ports = self._open(protos.exposing(model, names)).outputs
        self.names = [name for name in names if ports[name].element_type in _NUMBERS]
        self._prefix = "probe"
        taken = [name for node in protos.all_nodes(model) for name in (*node.input, *node.output)]
        while any(name.startswith(self._prefix) for name in taken):
            self._prefix += "_"

    def _open(self, model: onnx.ModelProto) -> Session:
        return REFERENCE.load(model, self._scratch, Mode.AS_WRITTEN)

    def _with(self, kind: str, operands: Mapping[str, list[Shape]]) -> Session:
        """The model with one more node and output for each named tensor."""
        model, constants = protos.copy_of(self.model), dict[Shape, str]()
        graph = model.graph
        del graph.node[:]
        for node in protos.in_flow_order(self.model.graph):
            graph.node.append(node)
            for name in filter(operands.__contains__, node.output):
                more = [constants.setdefault(x, f"{self._prefix}{len(constants)}") for x in operands[name]]
                graph.node.add(op_type=kind, input=[name, *more], output=[f"{self._prefix}:{name}"])
                graph.output.add(name=f"{self._prefix}:{name}")
        for values, name in constants.items():
            graph.initializer.append(onnx.numpy_helper.from_array(np.array(values, np.int64), name))
        model.ir_version = max(model.ir_version, 4)  # before it, an initializer had to be an input too
        return self._open(model)

    def shapes(self, inputs: Tensors) -> dict[str, Shape]:
        found = self._with("Shape", {name: [] for name in self.names})(inputs)
        return {name: tuple(found[f"{self._prefix}:{name}"].tolist()) for name in self.names}

    def sampler(self, strides: Mapping[str, Shape]) -> Run:
        """Runs the model. Its result has the outputs, and a strided sample of each tensor: see `samples`."""
        if protos.opset(self.model) >= _SLICE_HAS_STEPS:
            bounds = {
                name: [(0,) * len(step), (2**31 - 1,) * len(step), tuple(range(len(step))), step]
                for name, step in strides.items()
            }
            return self._with("Slice", bounds)
        whole = self._with("Identity", {name: [] for name in strides})

        def run(inputs: Tensors) -> Tensors:
            found = whole(inputs)
            for name, step in strides.items():
                key = f"{self._prefix}:{name}"
                found[key] = found[key][tuple(slice(None, None, n) for n in step)].copy()
            return found

        return run

    def samples(self, result: Tensors, names: Collection[str]) -> dict[str, Array]:
        return {name: result[f"{self._prefix}:{name}"] for name in names}
