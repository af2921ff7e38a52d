"""Finds tensors whose channels can be rescaled for free, by changing constants before and after them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from bitwright.graph import walk
from bitwright.graph.editor import (
    Editor,
    Value,
    attribute,
    constant_shape,
    is_op,
    name_of,
    optional_operand,
    users,
)
from bitwright.records import Layer

# f(s * x) = s * f(x) for each channel and any positive s
_HOMOGENEOUS = ("Relu", "LeakyRelu", "MaxPool", "AveragePool", "GlobalAveragePool", "Add")
# The places of each norm's gain and offset among its inputs.
_NORMS = {
    "LayerNormalization": (1, 2),
    "SimplifiedLayerNormalization": (1,),
    "RMSNormalization": (1,),
    "SkipLayerNormalization": (2, 3),
    "SkipSimplifiedLayerNormalization": (2,),
}
# How many nodes before a MatMul's input are searched for constants that can take its factors. Set by hand.
_MOST_HOPS = 4
_IMAGE_RANK = 4
_IMAGE_AXES = {2, 3}

_Constants = list[tuple[str, int]]
"""Names of constants, each with its channel axis."""
_ByOutput = Mapping[str, Layer]
"""The layers whose weights may be rescaled, by the names of their results."""


@dataclass(frozen=True)
class Group:
    """Tensors that share one factor for each channel."""

    tensors: tuple[str, ...]
    makers: tuple[tuple[str, int], ...]
    """Constants to divide by the factors, each with its channel axis."""
    readers: tuple[Layer, ...]
    """Layers whose weights make up for it."""


def find_groups(editor: Editor, layers: Sequence[Layer]) -> list[Group]:
    """Find the groups around the inputs of a graph's layers. No tensor is in two of them.

    Args:
        editor: The graph. It is not changed.
        layers: Its layers.
    """
    rescalable = {layer.sites[0].output: layer for layer in layers if _can_be_rescaled(layer)}
    groups = []
    grouped: set[str] = set()
    for layer in rescalable.values():
        if layer.inputs[0] in grouped:
            continue
        value = editor.values[layer.inputs[0]]
        if layer.kind == "conv":
            group = _ConvGroup(editor, rescalable).around(value)
        else:
            group = _matmul_group(value, rescalable)
        if group is not None and grouped.isdisjoint(group.tensors):
            groups.append(group)
            grouped.update(group.tensors)
    return groups


def _can_be_rescaled(layer: Layer) -> bool:
    has_one_use = len(layer.sites) == 1 and not layer.lookups and not layer.cached_sites
    return has_one_use and not layer.pinned


def _layer_of(node: ir.Node, rescalable: _ByOutput, kind: str) -> Layer | None:
    layer = rescalable.get(node.outputs[0].name or "")
    if layer is not None and layer.kind == kind:
        return layer
    return None


def _private_vectors(values: Sequence[Value | None], channels: int) -> _Constants | None:
    """Those of the values that are present, if all are constants of [channels] that nothing else reads."""
    vectors = walk.present(values)
    if all(constant_shape(vector) == (channels,) and len(vector.uses()) == 1 for vector in vectors):
        return [(name_of(vector), 0) for vector in vectors]
    return None


def _matmul_group(value: Value, rescalable: _ByOutput) -> Group | None:
    """The value alone, if only layers read its values and constants before it can take its factors."""
    if value.is_graph_output():
        return None
    readers = []
    for node in users(value):
        if is_op(node, "Shape"):
            continue
        layer = _layer_of(node, rescalable, "matmul")
        if layer is None:
            return None
        readers.append(layer)

    makers = _absorbers(value, readers[0].rows, rescalable, _MOST_HOPS)
    if not makers:
        return None
    return Group((name_of(value),), tuple(makers), tuple(readers))


def _absorbers(value: Value, channels: int, rescalable: _ByOutput, hops: int) -> _Constants | None:
    """Constants that together scale the last axis of a node's result, and nothing else."""
    node = value.producer()
    if node is None or hops == 0 or value is not node.outputs[0]:
        return None
    if node.op_type in _NORMS and attribute(node, "axis", -1) == -1:
        return _private_vectors([optional_operand(node, place) for place in _NORMS[node.op_type]], channels)
    layer = _layer_of(node, rescalable, "matmul")
    if layer is not None:
        return [(layer.weight, layer.order[1])] if layer.columns == channels else None
    if not is_op(node, "Mul", "Add", "Relu"):
        return None

    by_input = [_input_absorbers(source, channels, rescalable, hops) for source in walk.present(node.inputs)]
    if is_op(node, "Mul"):  # one factor is enough
        return min(filter(None, by_input), key=len, default=None)
    of_all_inputs: _Constants = []
    for constants in by_input:
        if not constants:
            return None
        of_all_inputs += constants
    return of_all_inputs


def _input_absorbers(source: Value, channels: int, rescalable: _ByOutput, hops: int) -> _Constants | None:
    if source.const_value is not None:
        return _private_vectors([source], channels)
    if len(source.uses()) == 1 and not source.is_graph_output():
        return _absorbers(source, channels, rescalable, hops - 1)
    return None


class _ConvGroup:
    """Gathers one group of tensors that residual sums, pools and Relus tie together."""

    def __init__(self, editor: Editor, rescalable: _ByOutput) -> None:
        self._editor = editor
        self._rescalable = rescalable
        self._pending: list[Value] = []
        self._pooled: list[str] = []
        self._makers: _Constants = []
        self._readers: list[Layer] = []
        self._widths: set[int] = set()

    def around(self, start: Value) -> Group | None:
        """Return all that is tied to `start`, if convolutions make all of it and layers read all of it."""
        members: dict[Value, None] = {}
        self._pending.append(start)
        while self._pending:
            value = self._pending.pop()
            if value in members:
                continue
            members[value] = None
            producer = value.producer()
            if producer is None or value.is_graph_output() or not self._admit_producer(producer):
                return None
            if not all(self._admit_user(user) for user in users(value)):
                return None

        if len(self._widths) != 1:
            return None
        tensors = (*map(name_of, members), *self._pooled)
        return Group(tensors, tuple(self._makers), tuple(self._readers))

    def _admit_producer(self, node: ir.Node) -> bool:
        layer = _layer_of(node, self._rescalable, "conv")
        if layer is not None:
            bias = _private_vectors(node.inputs[2:], layer.columns)
            if bias is None:
                return False
            self._makers += [(layer.weight, 0), *bias]
            self._widths.add(layer.columns)
            return True
        if is_op(node, *_HOMOGENEOUS):
            self._pending += walk.present(node.inputs)
            return True
        return False

    def _admit_user(self, node: ir.Node) -> bool:
        layer = _layer_of(node, self._rescalable, "conv")
        if layer is not None:
            self._readers.append(layer)
            return True
        head = _pooled_head(self._editor, node, self._rescalable)
        if head is not None:
            self._pooled.append(head.inputs[0])
            self._readers.append(head)
            self._widths.add(head.rows)
            return True
        if is_op(node, *_HOMOGENEOUS) and node.graph is self._editor.graph:
            self._pending.append(node.outputs[0])
            return True
        return is_op(node, "Shape")


def _pooled_head(editor: Editor, pool: ir.Node, rescalable: _ByOutput) -> Layer | None:
    """The MatMul that alone reads this node's result, if that is a global average of each channel."""
    if not _averages_over_image(editor, pool):
        return None
    value = pool.outputs[0]
    while len(users(value)) == 1 and not value.is_graph_output():
        (node,) = users(value)
        layer = _layer_of(node, rescalable, "matmul")
        if layer is not None or not is_op(node, "Reshape", "Flatten", "Squeeze"):
            return layer
        value = node.outputs[0]
    return None


def _averages_over_image(editor: Editor, node: ir.Node) -> bool:
    if not is_op(node, "ReduceMean"):
        return is_op(node, "GlobalAveragePool")
    axes = attribute(node, "axes", list[int]())
    axes_input = optional_operand(node, 1)
    if axes_input is not None and axes_input.const_value is not None:
        axes = editor.array(axes_input).tolist()
    return {axis % _IMAGE_RANK for axis in axes} == _IMAGE_AXES
