"""Finds a graph's layers by following its edges."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import onnx_ir as ir

from bitwright.graph import walk
from bitwright.graph.analysis.lengths import duration_rounding, length_setters
from bitwright.graph.editor import (
    Editor,
    Value,
    attribute,
    constant_shape,
    is_op,
    name_of,
    operand,
    optional_operand,
    other_operand,
    sole_user,
    users,
)
from bitwright.graph.passes.defaults import first_readers
from bitwright.graph.passes.exact import is_mask
from bitwright.records import Layer, Site, Window

SENTENCE_HEAD = "sentence_head/"
"""Begins the names of what is added to a graph for sentence-transformers' modules."""
# The fewest weights in a layer of each kind. Under these, the extra nodes cost about what the codes save.
_LEAST_WEIGHTS = {"conv": 32, "matmul": 256, "table": 1024, "constant": 2048}
# The same for a vector that no product reads. Set by hand.
_LEAST_VECTOR = 16384
# A constant of unknown use gets a scale for each channel only if each serves so many values. Set by hand.
_LEAST_VALUES_PER_SCALE = 32
# An axis this short or shorter counts batches or directions, and not channels. Set by hand.
_SHORT_AXIS = 2
# Their constants are tables of rotary angles, whose later rows the data seldom reaches.
_READERS_OF_POSITIONS = ("GroupQueryAttention", "RotaryEmbedding")


class _Reader(NamedTuple):
    node: ir.Node
    value: Value
    """What it reads: the weight, or the weight's transpose."""


class _Found(NamedTuple):
    first_use: int
    """The place of its first reader among all nodes."""
    node_name: str
    layer: Layer


def find_layers(editor: Editor, gives_durations: bool = False) -> tuple[Layer, ...]:
    """Make a layer of every large float constant, in the order of their first uses.

    A layer goes by its node's name, or by its weight's if the node has no name of its own.

    Args:
        editor: The graph.
        gives_durations: Whether it is a voice that will be fed its durations, which then pin no layer.
    """
    rounding = duration_rounding(editor.graph) if gives_durations else None
    places = {node: place for place, node in enumerate(walk.nodes_below(editor.graph))}
    setters = length_setters(editor.graph, [rounding] if rounding else [])
    uncalibrated = first_readers(editor)
    found = []
    for weight in editor.graph.initializers.values():
        if not _could_be_layer(weight):
            continue
        readers = sorted(_readers(weight), key=lambda reader: places[reader.node])
        nodes = [reader.node for reader in readers]
        if uncalibrated.isdisjoint(nodes):
            layer = _layer(editor, weight, readers)
        else:  # 8 bits and float compute suit any input
            layer = replace(_table_or_constant(editor, weight, readers), conditional=True)
        if not _is_large_enough(layer):
            continue

        layer = replace(layer, pinned=_reason_to_pin(editor, weight, setters))
        main_node = next((node for node in nodes if node.op_type == layer.op), nodes[0])
        found.append(_Found(places[nodes[0]], main_node.name or "", layer))
    return _named(sorted(found, key=lambda entry: entry.first_use))


def _shape(weight: Value) -> tuple[int, ...]:
    return constant_shape(weight) or ()


def _could_be_layer(value: Value) -> bool:
    if value.dtype not in (ir.DataType.FLOAT, ir.DataType.DOUBLE):
        return False
    if not value.uses() or value.is_graph_output():
        return False
    return math.prod(_shape(value)) >= min(_LEAST_WEIGHTS.values())


def _is_large_enough(layer: Layer) -> bool:
    is_vector = layer.size == max(layer.shape)
    if is_vector and not layer.sites:
        return layer.size >= _LEAST_VECTOR
    return layer.size >= _LEAST_WEIGHTS[layer.kind]


def _reason_to_pin(editor: Editor, weight: Value, setters: set[Value]) -> str:
    if weight in setters:
        return "the model computes an output's length from it"
    if name_of(weight).startswith(SENTENCE_HEAD):
        return "sentence-transformers runs its own float copy of it"
    if is_mask(editor.array(weight)):
        return "it holds infinite or mask values"
    return ""


def _named(found: Sequence[_Found]) -> tuple[Layer, ...]:
    """Give each layer its node's name, unless another layer could go by that name too."""
    claims: Counter[str] = Counter()
    for entry in found:
        claims.update({entry.node_name, entry.layer.weight})

    layers = []
    for entry in found:
        if entry.node_name and claims[entry.node_name] == 1:
            layers.append(replace(entry.layer, name=entry.node_name))
        else:
            layers.append(entry.layer)
    return tuple(layers)


def _readers(weight: Value) -> list[_Reader]:
    """Each node that reads the weight, or the transpose of a weight that is a matrix."""
    is_matrix = len(_shape(weight)) == 2
    readers = []
    for node in users(weight):
        transposes = is_op(node, "Transpose") and tuple(attribute(node, "perm", (1, 0))) == (1, 0)
        if is_matrix and transposes and node.outputs[0].uses():
            transposed = node.outputs[0]
            readers += [_Reader(user, transposed) for user in users(transposed)]
        else:
            readers.append(_Reader(node, weight))
    return readers


def _layer(editor: Editor, weight: Value, readers: Sequence[_Reader]) -> Layer:
    for recognize in (_matmul, _conv):
        layer = recognize(editor, weight, readers)
        if layer is not None:
            return layer
    return _table_or_constant(editor, weight, readers)


def _multiplies_activation(editor: Editor, reader: _Reader, kind: str) -> bool:
    """Whether it is such an operator of the main graph, with an activation first and the weight second."""
    node = reader.node
    if not is_op(node, kind) or node.graph is not editor.graph or node.inputs[1] is not reader.value:
        return False
    activation = operand(node, 0)
    return activation is not reader.value and activation.const_value is None


def _lookups(editor: Editor, weight: Value, readers: Sequence[_Reader]) -> tuple[Site, ...]:
    """The readers in the main graph that gather rows of the weight."""
    sites = []
    for node, _ in readers:
        reads_rows = is_op(node, "Gather") and node.inputs[0] is weight and attribute(node, "axis", 0) == 0
        if reads_rows and node.graph is editor.graph:
            rows = name_of(node.outputs[0])
            sites.append(Site(name_of(operand(node, 1)), rows, rows))
    return tuple(sites)


def _matmul(editor: Editor, weight: Value, readers: Sequence[_Reader]) -> Layer | None:
    """A matrix that all products read the same way up. If they transpose it, it may be a tied table too."""
    shape = _shape(weight)
    products = [reader for reader in readers if _multiplies_activation(editor, reader, "MatMul")]
    lookups = _lookups(editor, weight, readers)
    if len(shape) != 2 or weight.dtype != ir.DataType.FLOAT:
        return None
    if not products or len(products) + len(lookups) != len(readers):
        return None

    if all(reader.value is not weight for reader in products):
        order = (1, 0)
    elif all(reader.value is weight for reader in products) and not lookups:
        order = (0, 1)
    else:
        return None
    name = name_of(weight)
    columns = shape[order[1]]
    sites = tuple(_matmul_site(reader.node, columns) for reader in products)
    return Layer(name, "MatMul", "matmul", name, shape, order, columns, sites=sites, lookups=lookups)


def _matmul_site(node: ir.Node, columns: int) -> Site:
    source = name_of(operand(node, 0))
    result = node.outputs[0]
    add = sole_user(result)
    if add is not None and is_op(add, "Add"):
        bias = other_operand(add, result)
        if constant_shape(bias) == (columns,):
            return Site(source, name_of(result), name_of(add.outputs[0]), name_of(bias))
    return Site(source, name_of(result), name_of(result))


def rectified(editor: Editor, value: Value) -> Value:
    """Return the value after the Relu, or the Clip from 0, that alone reads it, or else the value itself.

    Unsigned codes do the work of such a node.
    """
    user = sole_user(value)
    if user is None or user.inputs[0] is not value:
        return value
    if is_op(user, "Relu") or _clips_from_zero(editor, user):
        return user.outputs[0]
    return value


def _clips_from_zero(editor: Editor, node: ir.Node) -> bool:
    bounds = walk.present(node.inputs[1:])
    if not is_op(node, "Clip") or len(bounds) != 2 or any(bound.const_value is None for bound in bounds):
        return False
    return bool(editor.array(bounds[0]) == 0)


def _conv(editor: Editor, weight: Value, readers: Sequence[_Reader]) -> Layer | None:
    """A kernel that one Conv reads, with a constant bias or none."""
    if len(readers) > 1 or weight.dtype != ir.DataType.FLOAT:
        return None
    if not _multiplies_activation(editor, readers[0], "Conv"):
        return None
    node = readers[0].node
    bias = optional_operand(node, 2)
    if bias is not None and bias.const_value is None:
        return None

    name = name_of(weight)
    shape = _shape(weight)
    result = node.outputs[0]
    bias_name = None if bias is None else bias.name
    site = Site(name_of(operand(node, 0)), name_of(result), name_of(rectified(editor, result)), bias_name)
    # Taps first and channels last: the order in which the runtime's integer kernel adds up products.
    order = (*range(2, len(shape)), 1, 0)
    window = _window(node, kernel=shape[2:])
    return Layer(name, "Conv", "conv", name, shape, order, shape[0], sites=(site,), window=window)


def _window(conv: ir.Node, kernel: tuple[int, ...]) -> Window:
    ones = (1,) * len(kernel)
    strides = tuple(attribute(conv, "strides", ones))
    dilations = tuple(attribute(conv, "dilations", ones))
    pads = tuple(attribute(conv, "pads", (0,) * 2 * len(kernel)))
    keeps_size = attribute(conv, "auto_pad", "NOTSET").startswith("SAME")
    if keeps_size:  # near enough for sampling patches
        one_side = tuple((length - 1) * step // 2 for length, step in zip(kernel, dilations, strict=True))
        pads = one_side + one_side
    return Window(kernel, strides, dilations, pads, attribute(conv, "group", 1), not keeps_size)


def _table_or_constant(editor: Editor, weight: Value, readers: Sequence[_Reader]) -> Layer:
    """A table, if rows are all that is read of it. Otherwise a constant, which is only stored smaller."""
    name = name_of(weight)
    shape = _shape(weight)
    lookups = _lookups(editor, weight, readers)
    if len(shape) == 2 and weight.dtype == ir.DataType.FLOAT and len(lookups) == len(readers):
        return Layer(name, "Gather", "table", name, shape, (0, 1), shape[1], lookups=lookups)

    node = readers[0].node
    order: tuple[int, ...]
    if is_op(node, "MatMul") and node.inputs[1] is weight and len(shape) == 2:
        order = (0, 1)
        columns = shape[1]
    else:
        leading = _channel_axes(shape)
        order = (*range(leading, len(shape)), *range(leading))
        columns = math.prod(shape[:leading])
    itemsize = 8 if weight.dtype == ir.DataType.DOUBLE else 4
    in_branch = any(reader.node.graph is not editor.graph for reader in readers)
    conditional = in_branch or node.op_type in _READERS_OF_POSITIONS
    return Layer(
        name, node.op_type, "constant", name, shape, order, columns, itemsize, conditional=conditional
    )


def _channel_axes(shape: tuple[int, ...]) -> int:
    """How many leading axes get a scale for each entry. The first long axis most often counts channels."""
    count = next((axis + 1 for axis, length in enumerate(shape) if length > _SHORT_AXIS), 0)
    if math.prod(shape[count:]) < _LEAST_VALUES_PER_SCALE:
        return 0
    return count
