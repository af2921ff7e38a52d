"""From the user's model to an equal one whose layers are easy to find and to rewrite."""

from dataclasses import dataclass

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass, NameFixPass, TopologicalSortPass

from bitwright.graph import serialized, walk
from bitwright.graph.analysis.layers import find_layers
from bitwright.graph.analysis.names import ModulePaths, as_authored, without_made_up_names
from bitwright.graph.analysis.products import find_products
from bitwright.graph.editor import Editor
from bitwright.graph.passes.affines import absorb_affines
from bitwright.graph.passes.constants import fold_constants, lift_constants
from bitwright.graph.passes.defaults import read_defaults_once, unlist_weights
from bitwright.graph.passes.einsum import einsums_to_matmuls
from bitwright.graph.passes.exact import shrink_exactly
from bitwright.graph.passes.fusions import regroup_gelus
from bitwright.graph.passes.gemm import split_gemms
from bitwright.graph.passes.group_norms import join_group_norms
from bitwright.graph.passes.opset import raise_opset
from bitwright.graph.passes.rows import prune_rows
from bitwright.graph.passes.sharing import share_weights, turn_tables_upright
from bitwright.graph.passes.upsampling import upsample_by_phases
from bitwright.graph.passes.widen import is_half, widen
from bitwright.records import Layer
from bitwright.support.errors import InputError
from bitwright.support.scratch import Scratch

MARK = "bitwright"
"""The metadata key that tells a model written by bitwright."""
_UNNAMED = "unnamed"  # marks a node across inlining
_LEAST_IR_VERSION = 7  # the one that came with opset 13
_QUANTIZED_OPERATORS = (
    *("DequantizeLinear", "MatMulInteger", "ConvInteger", "QLinearConv", "QLinearMatMul", "QGemm"),
    *("MatMulIntegerToFloat", "DynamicQuantizeMatMul", "MatMulNBits", "GatherBlockQuantized", "QAttention"),
    *("DynamicQuantizeLSTM", "MatMulBnb4"),
)
# A model with a quantized operator counts as quantized once it has so many codes for each float. Set by hand.
_LEAST_CODES_PER_FLOAT = 0.25


@dataclass(frozen=True, eq=False)
class Simplified:
    """One graph in float32, with its layers. Its large tensors are in the scratch store."""

    proto: onnx.ModelProto
    layers: tuple[Layer, ...]
    products: tuple[Layer, ...]
    """Attention's own, which have no weights."""
    half: bool
    """Whether the user's graph was in half precision."""
    spared: frozenset[str]
    """The weights that multiply one row of each sample, where the original had them multiply all."""


def simplify(original: onnx.ModelProto, scratch: Scratch, gives_durations: bool = False) -> Simplified:
    """Rewrite a graph, with the same results, so that its layers are easy to find.

    Args:
        original: As it was loaded.
        scratch: Holds its large tensors.
        gives_durations: See `find_layers`.

    Raises:
        InputError: If it is quantized already, or its opset cannot be raised.
    """
    _refuse_quantized(original)
    model = serialized.editable(original)
    modules = ModulePaths(model)
    named_by_inlining = _flatten(model)
    _drop_notes(model)

    editor = Editor(raise_opset(model), scratch)
    editor.namer.disown(named_by_inlining)
    read_defaults_once(editor)
    lift_constants(editor)
    half = is_half(editor)
    if half:
        widen(editor)
    fold_constants(editor)
    split_gemms(editor)
    fold_constants(editor)
    absorb_affines(editor)
    share_weights(editor)
    turn_tables_upright(editor)
    regroup_gelus(editor)
    shrink_exactly(editor)
    einsums_to_matmuls(editor)
    spared = prune_rows(editor)
    # These come last, so that the names which calibrations hold stay as they were made.
    upsample_by_phases(editor)
    join_group_norms(editor)
    proto = editor.finish()

    finished = Editor(proto, scratch)  # as later stages will see it: all constants typed, all uses in order
    layers = as_authored(find_layers(finished, gives_durations), modules)
    products = find_products(finished.graph, layers, modules)
    named = without_made_up_names(layers + products, editor.namer)
    return Simplified(proto, named[: len(layers)], named[len(layers) :], half, spared)


def is_quantized(model: onnx.ModelProto) -> bool:
    """Tell whether bitwright wrote the model, or it quantizes its tensors, or codes hold its weights."""
    if MARK in serialized.metadata(model):
        return True
    operators = serialized.op_types(model)
    if operators.isdisjoint(_QUANTIZED_OPERATORS):
        return False
    if "QuantizeLinear" in operators:
        return True

    numeric = [tensor for tensor in serialized.tensors(model) if tensor.dtype != ir.DataType.STRING]
    codes = sum(tensor.size for tensor in numeric if tensor.dtype.bitwidth <= 8)
    floats = sum(tensor.size for tensor in numeric if tensor.dtype.is_floating_point())
    return codes > _LEAST_CODES_PER_FLOAT * floats


def _refuse_quantized(model: onnx.ModelProto) -> None:
    if is_quantized(model):
        raise InputError(
            "The model is already quantized, and doing it twice would add the errors up. Start from the "
            "float model; `bitwright compare` and `bitwright inspect` work on this one."
        )


def _flatten(model: ir.Model) -> list[str]:
    """Inline functions, put the nodes in order and make names unique.

    Returns:
        The names that inlining gave to nodes that had none.
    """
    unlist_weights(model)
    model.ir_version = max(model.ir_version, _LEAST_IR_VERSION)
    if "ai.onnx" in model.opset_imports:
        model.opset_imports[""] = model.opset_imports.pop("ai.onnx")
    for function in model.functions.values():
        for node in walk.nodes_below(function):
            node.meta[_UNNAMED] = not node.name
    InlinePass()(model)
    TopologicalSortPass()(model)

    unnamed = [node for node in walk.nodes_below(model.graph) if not node.name]
    NameFixPass()(model)
    for node in unnamed:  # so that its layer goes by the weight's name
        node.name = ""
    return [node.name for node in walk.nodes_below(model.graph) if node.name and node.meta.get(_UNNAMED)]


def _drop_notes(model: ir.Model) -> None:
    """Drop what exporters note on nodes and values, which is often stack traces."""
    for graph in model.graphs():
        graph.metadata_props.clear()
        for value in (*graph.inputs, *graph.initializers.values()):
            value.metadata_props.clear()
        for node in graph:
            node.metadata_props.clear()
            node.doc_string = None
            for value in node.outputs:
                value.metadata_props.clear()
