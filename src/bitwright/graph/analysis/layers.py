"""Finds a graph's layers by following its edges."""

import math
from collections import Counter
from dataclasses import replace

import onnx_ir as ir

from bitwright.graph.analysis.lengths import length_setters
from bitwright.graph.editor import (
    Editor,
    Value,
    attribute,
    constant_shape,
    is_op,
    name_of,
    operand,
    other_operand,
    sole_user,
    users,
)
from bitwright.graph.passes.defaults import first_readers
from bitwright.graph.passes.exact import is_mask
from bitwright.records import Layer, Site, Window

# Below these counts of weights, the extra nodes cost about what the codes save.
_LEAST = {"conv": 32, "matmul": 256, "table": 1024, "constant": 2048}
_LEAST_VECTOR = 16384
SENTENCE_HEAD = "sentence_head/"
"""Begins the names of what is added to a graph for sentence-transformers' modules."""


def find_layers(editor: Editor) -> tuple[Layer, ...]:
    """Every large float constant, in the order of its first use."""
    place = {node: index for index, node in enumerate(editor.graph.all_nodes())}
    setters = length_setters(editor.graph)
    uncalibrated = first_readers(editor)
    found: list[tuple[int, str, Layer]] = []
    for value in editor.graph.initializers.values():
        if value.dtype not in (ir.DataType.FLOAT, ir.DataType.DOUBLE) or not value.uses():
            continue
        if value.is_graph_output() or math.prod(constant_shape(value) or ()) < min(_LEAST.values()):
            continue
        readers = sorted(_readers(value), key=lambda reader: place[reader[0]])
        layer = (
            _matmul(editor, value, readers) or _conv(editor, value, readers) or _other(editor, value, readers)
        )
        if any(node in uncalibrated for node, _ in readers):  # 8 bits and float compute suit any input
            layer = replace(_other(editor, value, readers), conditional=True)
        if layer.size < (
            _LEAST[layer.kind] if layer.size > max(layer.shape) or layer.sites else _LEAST_VECTOR
        ):
            continue
        if value in setters:
            layer = replace(layer, pinned="the model computes an output's length from it")
        elif layer.weight.startswith(SENTENCE_HEAD):
            layer = replace(layer, pinned="sentence-transformers runs its own float copy of it")
        elif is_mask(editor.array(value)):
            layer = replace(layer, pinned="it holds infinite or mask values")
        main = next((node for node, _ in readers if node.op_type == layer.op), readers[0][0])
        found.append((place[readers[0][0]], main.name or "", layer))
    return _named(sorted(found, key=lambda entry: entry[0]))


def _named(found: list[tuple[int, str, Layer]]) -> tuple[Layer, ...]:
    """A layer goes by its node's name, or by its weight's if the node has no name of its own."""
    counts = Counter(
        [name for _, name, _ in found] + [layer.weight for _, name, layer in found if name != layer.weight]
    )
    return tuple(
        replace(layer, name=name) if name and counts[name] == 1 else layer for _, name, layer in found
    )


def _readers(weight: Value) -> list[tuple[ir.Node, Value]]:
    """Each node that reads the weight or its transpose, with the value that it reads."""
    found = []
    for node in users(weight):
        flips = is_op(node, "Transpose") and tuple(attribute(node, "perm", (1, 0))) == (1, 0)
        if flips and len(constant_shape(weight) or ()) == 2 and node.outputs[0].uses():
            found += [(user, node.outputs[0]) for user in users(node.outputs[0])]
        else:
            found.append((node, weight))
    return found


def _computes(editor: Editor, node: ir.Node, read: Value, kind: str) -> bool:
    return (
        is_op(node, kind)
        and node.graph is editor.graph
        and node.inputs[1] is read
        and node.inputs[0] is not read
        and operand(node, 0).const_value is None
    )


def _lookup(editor: Editor, node: ir.Node, weight: Value) -> Site | None:
    reads_rows = is_op(node, "Gather") and node.inputs[0] is weight and attribute(node, "axis", 0) == 0
    if reads_rows and node.graph is editor.graph:
        return Site(name_of(operand(node, 1)), name_of(node.outputs[0]), name_of(node.outputs[0]))
    return None


def _matmul(editor: Editor, weight: Value, readers: list[tuple[ir.Node, Value]]) -> Layer | None:
    shape = constant_shape(weight) or ()
    products = [(node, read) for node, read in readers if _computes(editor, node, read, "MatMul")]
    lookups = tuple(site for node, _ in readers if (site := _lookup(editor, node, weight)))
    if len(shape) != 2 or weight.dtype != ir.DataType.FLOAT or len(products) + len(lookups) != len(readers):
        return None
    flipped = {read is not weight for _, read in products}
    if len(flipped) != 1 or (lookups and flipped == {False}):
        return None
    order = (1, 0) if flipped.pop() else (0, 1)
    columns, sites, name = shape[order[1]], [], name_of(weight)
    for node, _ in products:
        result = end = node.outputs[0]
        bias = None
        add = sole_user(result)
        if add and is_op(add, "Add") and constant_shape(other_operand(add, result)) == (columns,):
            bias, end = name_of(other_operand(add, result)), add.outputs[0]
        sites.append(Site(name_of(operand(node, 0)), name_of(result), name_of(end), bias))
    return Layer(name, "MatMul", "matmul", name, shape, order, columns, sites=tuple(sites), lookups=lookups)


def rectified(editor: Editor, value: Value) -> Value:
    """The value after the Relu, or the Clip from 0, that alone reads it. Unsigned codes do its work."""
    user = sole_user(value)
    if user is None or user.inputs[0] is not value:
        return value
    bounds = [bound for bound in user.inputs[1:] if bound is not None]
    clips = is_op(user, "Clip") and len(bounds) == 2 and all(b.const_value is not None for b in bounds)
    return user.outputs[0] if is_op(user, "Relu") or (clips and editor.array(bounds[0]) == 0) else value


def _conv(editor: Editor, weight: Value, readers: list[tuple[ir.Node, Value]]) -> Layer | None:
    node, read = readers[0]
    if len(readers) > 1 or weight.dtype != ir.DataType.FLOAT or not _computes(editor, node, read, "Conv"):
        return None
    bias = node.inputs[2] if len(node.inputs) > 2 else None
    if bias is not None and bias.const_value is None:
        return None
    shape, name = constant_shape(weight) or (), name_of(weight)
    kernel, spatial = shape[2:], len(shape) - 2
    strides, dilations = (tuple(attribute(node, key, (1,) * spatial)) for key in ("strides", "dilations"))
    pads = tuple(attribute(node, "pads", (0,) * 2 * spatial))
    if attribute(node, "auto_pad", "NOTSET").startswith("SAME"):  # near enough for sampling patches
        pads = tuple((length - 1) * step // 2 for length, step in zip(kernel, dilations, strict=True)) * 2
    window = Window(kernel, strides, dilations, pads, attribute(node, "group", 1))
    result = node.outputs[0]
    end = name_of(rectified(editor, result))
    site = Site(name_of(operand(node, 0)), name_of(result), end, None if bias is None else bias.name)
    # Taps first and channels last: the order in which the runtime's integer kernel adds up products.
    order = (*range(2, len(shape)), 1, 0)
    return Layer(name, "Conv", "conv", name, shape, order, shape[0], sites=(site,), window=window)


def _other(editor: Editor, weight: Value, readers: list[tuple[ir.Node, Value]]) -> Layer:
    shape, name = constant_shape(weight) or (), name_of(weight)
    lookups = tuple(site for node, _ in readers if (site := _lookup(editor, node, weight)))
    if len(shape) == 2 and weight.dtype == ir.DataType.FLOAT and len(lookups) == len(readers):
        return Layer(name, "Gather", "table", name, shape, (0, 1), shape[1], lookups=lookups)
    node = readers[0][0]
    if is_op(node, "MatMul") and node.inputs[1] is weight and len(shape) == 2:
        order, columns = tuple(range(2)), shape[1]
    else:  # the first long axis most often counts channels; each scale should serve 32 values or more
        split = next((axis + 1 for axis, length in enumerate(shape) if length > 2), 0)
        split = split if math.prod(shape[split:]) >= 32 else 0
        order, columns = (*range(split, len(shape)), *range(split)), math.prod(shape[:split])
    itemsize = 8 if weight.dtype == ir.DataType.DOUBLE else 4
    conditional = any(reader.graph is not editor.graph for reader, _ in readers)
    return Layer(
        name, node.op_type, "constant", name, shape, order, columns, itemsize, conditional=conditional
    )
