"""From the user's model to an equal one whose layers are easy to find and to rewrite."""

from dataclasses import dataclass

import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from bitwright.graph import protos
from bitwright.graph.analysis.layers import find_layers
from bitwright.graph.analysis.names import as_authored, modules_of
from bitwright.graph.analysis.products import find_products
from bitwright.graph.editor import Editor
from bitwright.graph.passes import fold
from bitwright.graph.passes.defaults import optional_inputs, read_defaults_once, unlist_weights
from bitwright.graph.passes.einsum import einsums_to_matmuls
from bitwright.graph.passes.exact import shrink_exactly
from bitwright.graph.passes.rows import prune_rows
from bitwright.graph.passes.widen import is_half, widen
from bitwright.graph.tensors import tensor_bytes
from bitwright.records import Layer
from bitwright.support.errors import InputError
from bitwright.support.scratch import Scratch

NEEDED_OPSET = 13  # the first with a scale for each channel
_QUANTIZED = (
    *("DequantizeLinear", "MatMulInteger", "ConvInteger", "QLinearConv", "QLinearMatMul", "QGemm"),
    *("MatMulIntegerToFloat", "DynamicQuantizeMatMul", "MatMulNBits", "GatherBlockQuantized", "QAttention"),
    *("DynamicQuantizeLSTM", "MatMulBnb4"),
)
MARK = "bitwright"
"""The metadata key that tells a model written by bitwright."""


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


def simplify(original: onnx.ModelProto, scratch: Scratch) -> Simplified:
    """Rewrite a graph, with the same results, so that its layers are easy to find.

    Raises:
        InputError: If it is quantized already, or its opset cannot be raised.
    """
    _refuse_quantized(original)
    editor = Editor(_raise_opset(_flatten(original)), scratch)
    read_defaults_once(editor)
    fold.lift_constants(editor)
    if half := is_half(editor):
        widen(editor)
    fold.fold_constants(editor)
    fold.split_gemms(editor)
    fold.fold_constants(editor)
    fold.absorb_affines(editor)
    fold.share_weights(editor)
    fold.regroup_gelus(editor)
    shrink_exactly(editor)
    einsums_to_matmuls(editor)
    spared = prune_rows(editor, onnx.shape_inference.infer_shapes(editor.finish(), data_prop=True).graph)
    proto = editor.finish()
    editor, modules = Editor(proto, scratch), modules_of(original)
    layers = as_authored(find_layers(editor), modules)
    return Simplified(proto, layers, find_products(editor, layers, modules), half, spared)


def is_quantized(model: onnx.ModelProto) -> bool:
    """Whether bitwright wrote the model, or integer codes hold most of its weights."""
    if any(entry.key == MARK for entry in model.metadata_props):
        return True
    kinds = [(ir.DataType(t.data_type), t) for t in protos.all_tensors(model) if t.data_type != t.STRING]
    codes = sum(tensor_bytes(t) * 8 // kind.bitwidth for kind, t in kinds if kind.bitwidth <= 8)
    floats = sum(tensor_bytes(t) * 8 // kind.bitwidth for kind, t in kinds if kind.is_floating_point())
    operators = {node.op_type for node in protos.all_nodes(model)}
    return bool(operators.intersection(_QUANTIZED)) and (codes > floats / 4 or "QuantizeLinear" in operators)


def _refuse_quantized(model: onnx.ModelProto) -> None:
    if is_quantized(model):
        raise InputError(
            "The model is already quantized, and doing it twice would add the errors up. Start from the "
            "float model; `bitwright compare` and `bitwright inspect` work on this one."
        )


def _flatten(proto: onnx.ModelProto) -> onnx.ModelProto:
    """Inline functions, make names unique, and drop exporters' notes on nodes (often stack traces)."""
    model = ir.serde.deserialize_model(proto)
    model.ir_version = max(model.ir_version, 7)
    if "ai.onnx" in model.opset_imports:
        model.opset_imports[""] = model.opset_imports.pop("ai.onnx")
    unlist_weights(model, {value.name for value in optional_inputs(proto)})
    for step in (passes.InlinePass, passes.TopologicalSortPass):
        step()(model)
    unnamed = [node for node in model.graph.all_nodes() if not node.name]
    passes.NameFixPass()(model)
    for node in unnamed:  # so that its layer goes by the weight's name
        node.name = ""
    for graph in model.graphs():
        graph.metadata_props.clear()
        for value in (*graph.inputs, *graph.initializers.values()):
            value.metadata_props.clear()
        for node in graph:
            node.metadata_props.clear()
            node.doc_string = None
            for value in node.outputs:
                value.metadata_props.clear()
    return ir.serde.serialize_model(model)


def _raise_opset(model: onnx.ModelProto) -> onnx.ModelProto:
    version = protos.opset(model)
    if version >= NEEDED_OPSET:
        return model
    try:
        raised = onnx.version_converter.convert_version(_last_axis_softmax(model), NEEDED_OPSET)
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise InputError(
            f"The model has opset {version}, and cannot be converted to the {NEEDED_OPSET} that quantization "
            f"needs ({str(error).strip().splitlines()[-1][-200:]}). Export it with a newer opset."
        ) from error
    # The converter adds the shapes that it inferred, and the caller relies on the axes as they were.
    for field in ("input", "output", "value_info"):
        del getattr(raised.graph, field)[:]
        getattr(raised.graph, field).extend(getattr(model.graph, field))
    del raised.metadata_props[:]
    raised.metadata_props.extend(model.metadata_props)
    return raised


def _last_axis_softmax(model: onnx.ModelProto) -> onnx.ModelProto:
    """A Softmax over the last axis means the same at every opset, and needs no reshaping around it."""
    inferred = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    ranks = {
        info.name: len(info.type.tensor_type.shape.dim)
        for info in (*inferred.input, *inferred.value_info, *inferred.output)
    }
    for node in model.graph.node:
        if node.op_type in ("Softmax", "LogSoftmax"):
            for attr in node.attribute:
                if attr.name == "axis" and attr.i == ranks.get(node.input[0], 0) - 1:
                    attr.i = -1
    return model
