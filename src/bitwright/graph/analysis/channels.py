"""Finds tensors whose channels can be rescaled for free, by changing constants before and after them."""

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from bitwright.graph.editor import Editor, Value, attribute, constant_shape, is_op, name_of, users
from bitwright.records import Layer

# f(s * x) = s * f(x) for each channel and any positive s
_HOMOGENEOUS = ("Relu", "LeakyRelu", "MaxPool", "AveragePool", "GlobalAveragePool", "Add")
_NORMS = {
    "LayerNormalization": (1, 2),
    "SimplifiedLayerNormalization": (1,),
    "RMSNormalization": (1,),
    "SkipLayerNormalization": (2, 3),
    "SkipSimplifiedLayerNormalization": (2,),
}
Constants = list[tuple[str, int]]


@dataclass(frozen=True)
class Group:
    """Tensors that share one factor for each channel."""

    tensors: tuple[str, ...]
    makers: tuple[tuple[str, int], ...]
    """Constants to divide by the factors, each with its channel axis."""
    readers: tuple[Layer, ...]
    """Layers whose weights make up for it."""


def find_groups(editor: Editor, layers: Sequence[Layer]) -> list[Group]:
    own = {layer.sites[0].output: layer for layer in layers if len(layer.sites) == 1 and not layer.lookups}
    own = {name: layer for name, layer in own.items() if not (layer.pinned or layer.cached_sites)}
    groups, grouped = [], set[str]()
    for layer in own.values():
        if layer.inputs[0] not in grouped:
            value = editor.values[layer.inputs[0]]
            group = _conv_group(editor, value, own) if layer.kind == "conv" else _matmul_group(value, own)
            if group and not grouped.intersection(group.tensors):
                groups.append(group)
                grouped.update(group.tensors)
    return groups


def _layer(node: ir.Node | None, own: dict[str, Layer], kind: str) -> Layer | None:
    layer = own.get(node.outputs[0].name or "") if node else None
    return layer if layer and layer.kind == kind else None


def _private(values: Sequence[Value | None], channels: int) -> Constants | None:
    """Vectors that nothing else reads."""
    given = [value for value in values if value is not None]
    if all(constant_shape(value) == (channels,) and len(value.uses()) == 1 for value in given):
        return [(name_of(value), 0) for value in given]
    return None


def _matmul_group(value: Value, own: dict[str, Layer]) -> Group | None:
    readers = [_layer(node, own, "matmul") for node in users(value) if not is_op(node, "Shape")]
    layers = tuple(layer for layer in readers if layer)
    if value.is_graph_output() or len(layers) != len(readers):
        return None
    makers = _absorbers(value, layers[0].rows, own, depth=4)
    return Group((name_of(value),), tuple(makers), layers) if makers else None


def _absorbers(value: Value, channels: int, own: dict[str, Layer], depth: int) -> Constants | None:
    """Constants that scale the last axis of `value`, and nothing else."""
    node = value.producer()
    if node is None or depth == 0 or value is not node.outputs[0]:
        return None
    if node.op_type in _NORMS and attribute(node, "axis", -1) == -1:
        return _private([node.inputs[i] for i in _NORMS[node.op_type] if i < len(node.inputs)], channels)
    if layer := _layer(node, own, "matmul"):
        return [(layer.weight, layer.order[1])] if layer.columns == channels else None
    if not is_op(node, "Mul", "Add", "Relu"):
        return None
    found = [
        _private([source], channels)
        if source.const_value is not None
        else _absorbers(source, channels, own, depth - 1)
        if len(source.uses()) == 1 and not source.is_graph_output()
        else None
        for source in node.inputs
        if source is not None
    ]
    if is_op(node, "Mul"):  # one factor is enough
        return min(filter(None, found), key=len, default=None)
    return [entry for part in found for entry in part or ()] if all(found) else None


def _pooled_head(editor: Editor, node: ir.Node, own: dict[str, Layer]) -> tuple[str, Layer] | None:
    """The MatMul that reads a global average of the channels, and the tensor that it reads."""
    axes = attribute(node, "axes", list[int]())
    if is_op(node, "ReduceMean") and len(node.inputs) > 1 and (given := node.inputs[1]) and given.const_value:
        axes = editor.array(given).tolist()
    if not is_op(node, "GlobalAveragePool") and not (
        is_op(node, "ReduceMean") and {a % 4 for a in axes} == {2, 3}
    ):
        return None
    while len(after := users(node.outputs[0])) == 1 and not node.outputs[0].is_graph_output():
        if layer := _layer(after[0], own, "matmul"):
            return layer.inputs[0], layer
        if not is_op(node := after[0], "Reshape", "Flatten", "Squeeze"):
            break
    return None


def _conv_group(editor: Editor, start: Value, own: dict[str, Layer]) -> Group | None:
    """Everything tied to `start` by residual sums, pools and Relus, if convolutions make and read it all."""
    members, pending, heads = dict[Value, None](), [start], list[str]()
    makers: Constants = []
    readers: list[Layer] = []
    widths = set()
    while pending:
        if (value := pending.pop()) in members:
            continue
        members[value] = None
        node = value.producer()
        if node is None or value.is_graph_output():
            return None
        if layer := _layer(node, own, "conv"):
            if (bias := _private(node.inputs[2:], layer.columns)) is None:
                return None
            makers += [(layer.weight, 0), *bias]
            widths.add(layer.columns)
        elif is_op(node, *_HOMOGENEOUS):
            pending += [source for source in node.inputs if source is not None]
        else:
            return None
        for user in users(value):
            if layer := _layer(user, own, "conv"):
                readers.append(layer)
            elif head := _pooled_head(editor, user, own):
                heads.append(head[0])
                readers.append(head[1])
                widths.add(head[1].rows)
            elif is_op(user, *_HOMOGENEOUS) and user.graph is editor.graph:
                pending.append(user.outputs[0])
            elif not is_op(user, "Shape"):
                return None
    return (
        Group((*map(name_of, members), *heads), tuple(makers), tuple(readers)) if len(widths) == 1 else None
    )
