"""Computes only the rows that an output needs.

A classifier that reads one token needs one row of its last block. Picking the row commutes with every
operator that treats rows alike, so the pick moves up through them, exactly.
"""

from collections.abc import Mapping

import onnx_ir as ir

from bitwright.graph import serialized
from bitwright.graph.editor import (
    Editor,
    Value,
    attribute,
    constant_shape,
    ints,
    is_op,
    name_of,
    operand,
    optional_operand,
    users,
)

_ELEMENTWISE = (
    *("Add", "Sub", "Mul", "Div", "Pow", "Sqrt", "Reciprocal", "Neg", "Erf", "Cast", "Identity"),
    *("Tanh", "Sigmoid", "Relu", "Gelu", "LeakyRelu", "HardSigmoid", "HardSwish", "Softplus"),
)
_NORMS = ("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
_ROW_AXIS = -2
_OPEN_END = 2**31 - 1  # exporters end a Slice that runs to the end at this, or at the largest int64

_Ranks = Mapping[str, int]
"""The number of axes of each tensor for which it is known, by name."""
_Region = dict[ir.Node, list[int]]
"""Some nodes, each with the places of its inputs that have rows."""


def prune_rows(editor: Editor) -> frozenset[str]:
    """Move each pick of a first or last row up the graph, wherever that spares a MatMul the other rows.

    Returns:
        The names of the weights that now multiply one row.
    """
    ranks = serialized.inferred_ranks(editor.finish())
    spared: set[str] = set()
    for pick in list(editor.graph):
        row = _picked_row(editor, pick, ranks)
        if row is None:
            continue
        region = _region_before(editor, pick, ranks)
        products = [node for node in region if is_op(node, "MatMul")]
        if products:
            spared.update(name_of(operand(node, 1)) for node in products)
            _pick_on_entry(editor, region, row)
    return frozenset(spared)


def _numbers(editor: Editor, node: ir.Node, index: int) -> list[int]:
    """The values of a constant input. Empty if it is absent or is not constant."""
    value = optional_operand(node, index)
    if value is None or value.const_value is None:
        return []
    numbers: list[int] = editor.array(value).ravel().tolist()
    return numbers


def _picked_row(editor: Editor, node: ir.Node, ranks: _Ranks) -> int | None:
    """0 or -1, if the node takes just that row. These two are right on an axis that is broadcast too."""
    if not is_op(node, "Gather", "Slice"):
        return None
    rank = ranks.get(name_of(operand(node, 0)), 0)
    if rank < 3:
        return None

    if is_op(node, "Gather"):
        axes = [attribute(node, "axis", 0)]
    elif _slices_one_entry(editor, node):
        axes = _numbers(editor, node, 3)
    else:
        return None
    rows = _numbers(editor, node, 1)
    if rows in ([0], [-1]) and axes in ([_ROW_AXIS], [rank + _ROW_AXIS]):
        return rows[0]
    return None


def _slices_one_entry(editor: Editor, node: ir.Node) -> bool:
    """Whether a Slice takes only the first or only the last entry of an axis."""
    if len(node.inputs) > 4 and _numbers(editor, node, 4) != [1]:
        return False
    starts = _numbers(editor, node, 1)
    ends = _numbers(editor, node, 2)
    if starts == [0]:
        return ends == [1]
    return starts == [-1] and ends >= [_OPEN_END]


def _region_before(editor: Editor, pick: ir.Node, ranks: _Ranks) -> _Region:
    """The nodes that treat rows alike, and whose results serve nothing but the pick."""
    region = {pick: [0]}
    for node in reversed(editor.graph):
        result = node.outputs[0]
        if not result.uses() or result.is_graph_output():
            continue
        if not all(use.idx in region.get(use.node, ()) for use in result.uses()):
            continue
        with_rows = _inputs_with_rows(editor, node, ranks)
        if with_rows and not _shares_input_outside(node, region):
            region[node] = with_rows
    del region[pick]
    return region


def _shares_input_outside(node: ir.Node, region: _Region) -> bool:
    """Saved calibrations know a layer by its input's name, which a shared tensor could not hand over."""
    if not is_op(node, "MatMul"):
        return False
    others = [user for user in users(operand(node, 0)) if user is not node]
    return any(is_op(other, "MatMul") and other not in region for other in others)


def _inputs_with_rows(editor: Editor, node: ir.Node, ranks: _Ranks) -> list[int]:
    """The places of the inputs that have rows. Empty unless the node treats each row alike."""
    if node.graph is not editor.graph or any(value.uses() for value in node.outputs[1:]):
        return []
    last_axis = ranks.get(name_of(node.outputs[0]), 0) - 1

    if is_op(node, "MatMul"):
        has_weight_matrix = len(constant_shape(node.inputs[1]) or ()) == 2
        return [0] if has_weight_matrix else []
    if is_op(node, "ReduceMean"):
        axes = _numbers(editor, node, 1) or list(attribute(node, "axes", list[int]()))
        is_within_rows = axes in ([-1], [last_axis]) and attribute(node, "keepdims", 1) != 0
        return [0] if is_within_rows else []

    is_norm_of_rows = is_op(node, *_NORMS) and attribute(node, "axis", -1) in (-1, last_axis)
    if not (is_norm_of_rows or is_op(node, *_ELEMENTWISE)):
        return []
    places = []
    for place, value in enumerate(node.inputs):
        rank = _rank(value, ranks)
        if rank is None:
            return []
        if rank >= -_ROW_AXIS:
            places.append(place)
    return places


def _rank(value: Value | None, ranks: _Ranks) -> int | None:
    if value is None:
        return 0
    shape = constant_shape(value)
    if shape is None:
        return ranks.get(name_of(value))
    return len(shape)


def _pick_on_entry(editor: Editor, region: _Region, row: int) -> None:
    """Pick the row from each tensor that enters the region. The last pick stays, and finds one row."""
    entries: dict[Value, list[tuple[ir.Node, int]]] = {}
    for node, places in region.items():
        node.outputs[0].shape = None
        for place in places:
            value = operand(node, place)
            if value.producer() not in region:
                entries.setdefault(value, []).append((node, place))

    for value, uses in entries.items():
        picked = editor.op("Gather", value, ints(row), axis=_ROW_AXIS)
        for node, place in uses:
            node.replace_input_with(place, picked)
        feeds_a_layer = any(is_op(node, "MatMul") for node, _ in uses)
        if feeds_a_layer and value.producer() is not None and not value.is_graph_output():
            editor.namer.hand_on(name_of(value), name_of(picked))
            picked.name, value.name = value.name, picked.name  # the layer's input keeps its name
