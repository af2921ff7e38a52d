"""`weight_readers`, with nodes and tensors in their serialized form. Prefer that module."""

from collections.abc import Sequence

import onnx
import onnx_ir as ir

from bitwright.graph import serialized
from bitwright.graph.analysis import weight_readers
from bitwright.graph.analysis.weight_readers import WeightReader
from bitwright.graph.analysis.weight_readers import multiplies as multiplies


class Weighted:
    def __init__(self, layer: WeightReader) -> None:
        self.layer = layer
        self.node = onnx.NodeProto(name=layer.node.name, op_type=layer.node.op_type)
        self.node.output.extend(value.name or "" for value in layer.node.outputs)
        self.operands = layer.operands
        self.tensors = {name: _without_data(tensor) for name, tensor in layer.tensors.items()}
        self.main = _without_data(layer.main)
        self.quantized = layer.quantized


def _without_data(tensor: ir.TensorProtocol) -> onnx.TensorProto:
    return onnx.TensorProto(data_type=int(tensor.dtype), dims=tensor.shape.numpy())


def type_name(tensor: onnx.TensorProto) -> str:
    return weight_readers.type_name(ir.DataType(tensor.data_type))


def find_weighted(model: onnx.ModelProto) -> list[Weighted]:
    return list(map(Weighted, weight_readers.find_weight_readers(serialized.view(model).graph)))


def join_tables(entries: Sequence[Weighted]) -> list[Weighted]:
    return list(map(Weighted, weight_readers.join_tables([entry.layer for entry in entries])))
