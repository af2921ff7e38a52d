"""Computes only the rows that an output needs.

A classifier that reads one token needs one row of its last block. Picking the row commutes with every
operator that treats rows alike, so the pick moves up through them, exactly.
"""

import onnx
import onnx_ir as ir

from bitwright.graph.editor import Editor, Value, attribute, constant_shape, ints, is_op, operand, users

_ELEMENTWISE = (
    *(
        "Add",
        "Sub",
        "Mul",
        "Div",
        "Pow",
        "Sqrt",
        "Reciprocal",
        "Neg",
        "Erf",
        "Tanh",
        "Sigmoid",
        "Relu",
        "Gelu",
    ),
    *("LeakyRelu", "HardSigmoid", "HardSwish", "Softplus", "Cast", "Identity"),
)
_NORMS = ("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
_ROWS = -2


def _rank(value: Value, ranks: dict[str, int]) -> int | None:
    shape = constant_shape(value)
    return ranks.get(value.name or "") if shape is None else len(shape)


def _numbers(editor: Editor, node: ir.Node, index: int) -> list[int] | None:
    value = node.inputs[index] if index < len(node.inputs) else None
    return None if value is None or value.const_value is None else editor.array(value).ravel().tolist()


def _picked_row(editor: Editor, node: ir.Node, ranks: dict[str, int]) -> int | None:
    """0 or -1, if the node takes just that row. These two are right on an axis that is broadcast too."""
    if not is_op(node, "Gather", "Slice") or not (rank := ranks.get(operand(node, 0).name or "")) or rank < 3:
        return None
    if is_op(node, "Gather"):
        row, axis = _numbers(editor, node, 1), [attribute(node, "axis", 0)]
    else:
        row, end, axis = (_numbers(editor, node, index) or [] for index in (1, 2, 3))
        if len(node.inputs) > 4 and _numbers(editor, node, 4) != [1]:
            return None
        row = row if (row, end) == ([0], [1]) or (row == [-1] and end >= [2**31 - 1]) else None
    return row[0] if row in ([0], [-1]) and axis in ([_ROWS], [rank + _ROWS]) else None


def _by_row(editor: Editor, node: ir.Node, ranks: dict[str, int]) -> list[int] | None:
    """The operands that have rows, if the node treats each row alike."""
    rank = ranks.get(node.outputs[0].name or "", 0)
    if node.graph is not editor.graph or any(value.uses() for value in node.outputs[1:]):
        return None
    if is_op(node, "MatMul"):
        return [0] if len(constant_shape(node.inputs[1]) or ()) == 2 else None
    if is_op(node, "ReduceMean"):
        axes = _numbers(editor, node, 1) or list(attribute(node, "axes", list[int]()))
        return [0] if axes in ([-1], [rank - 1]) and attribute(node, "keepdims", 1) else None
    normed = is_op(node, *_NORMS) and attribute(node, "axis", -1) in (-1, rank - 1)
    found = [_rank(value, ranks) if value is not None else 0 for value in node.inputs]
    if not (normed or is_op(node, *_ELEMENTWISE)) or None in found:
        return None
    return [index for index, rank in enumerate(found) if (rank or 0) >= -_ROWS]


def _region(editor: Editor, pick: ir.Node, ranks: dict[str, int]) -> dict[ir.Node, list[int]]:
    """The nodes whose results serve nothing but the pick."""
    region = {pick: [0]}
    for node in reversed(editor.graph):
        result = node.outputs[0]
        served = all(use.idx in region.get(use.node, ()) for use in result.uses())
        if served and result.uses() and not result.is_graph_output():
            operands = _by_row(editor, node, ranks)
            # Saved calibrations know a layer by its input's name, which a shared tensor could not hand over.
            if operands and not (
                is_op(node, "MatMul")
                and any(
                    is_op(x, "MatMul") and x not in region and x is not node for x in users(operand(node, 0))
                )
            ):
                region[node] = operands
    return region


def prune_rows(editor: Editor, inferred: onnx.GraphProto) -> frozenset[str]:
    """`inferred` is the graph with the shapes that ONNX can infer. Returns the weights spared rows."""
    spared = set[str]()
    described = (*inferred.input, *inferred.value_info, *inferred.output)
    ranks = {
        x.name: len(x.type.tensor_type.shape.dim) for x in described if x.type.tensor_type.HasField("shape")
    }
    for pick in list(editor.graph):
        if (row := _picked_row(editor, pick, ranks)) is None:
            continue
        region = _region(editor, pick, ranks)
        if not any(is_op(node, "MatMul") for node in region):
            continue
        del region[pick]
        spared.update(operand(node, 1).name or "" for node in region if is_op(node, "MatMul"))
        edges: dict[Value, list[tuple[ir.Node, int]]] = {}
        for node, operands in region.items():
            node.outputs[0].shape = None
            for index in operands:
                if (value := operand(node, index)).producer() not in region:
                    edges.setdefault(value, []).append((node, index))
        for value, uses in edges.items():
            one = editor.op("Gather", value, ints(row), axis=_ROWS)
            for node, index in uses:
                node.replace_input_with(index, one)
            if (
                any(is_op(node, "MatMul") for node, _ in uses)
                and value.producer()
                and not value.is_graph_output()
            ):
                one.name, value.name = value.name, one.name
    return frozenset(spared)
