"""Calls those of ONNX's own tools that take nothing but the serialized form."""

from collections.abc import Mapping

import numpy as np
import onnx
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from bitwright.graph.serialized.contents import opset
from bitwright.records import Array
from bitwright.support.errors import InputError

_QUOTED_CHARACTERS = 200  # of the converter's own message


def inferred_ranks(model: onnx.ModelProto) -> dict[str, int]:
    """Return the number of axes of each tensor in the main graph for which ONNX can infer it."""
    graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    ranks = {}
    for value in (*graph.input, *graph.value_info, *graph.output):
        if value.type.tensor_type.HasField("shape"):
            ranks[value.name] = len(value.type.tensor_type.shape.dim)
    return ranks


def convert_opset(model: onnx.ModelProto, version: int) -> onnx.ModelProto:
    """Convert a model to the opset that quantization needs, with its types and metadata as they were.

    Raises:
        InputError: If the converter cannot do it.
    """
    try:
        converted = onnx.version_converter.convert_version(model, version)
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        cause = str(error).strip().splitlines()[-1][-_QUOTED_CHARACTERS:]
        raise InputError(
            f"The model has opset {opset(model)}, and cannot be converted to the {version} that quantization "
            f"needs ({cause}). Export it with a newer opset."
        ) from error
    # The converter adds the shapes that it inferred, and the caller relies on the axes as they were.
    for field in ("input", "output", "value_info"):
        converted.graph.ClearField(field)
        getattr(converted.graph, field).extend(getattr(model.graph, field))
    del converted.metadata_props[:]
    converted.metadata_props.extend(model.metadata_props)
    return converted


def evaluate(node: ir.Node, inputs: Mapping[str, Array], version: int) -> list[Array]:
    """Compute the outputs of one node with ONNX's reference implementation, whose errors pass through.

    Args:
        node: One of ONNX's own operators.
        inputs: Its inputs, by name.
        version: The opset of its model.
    """
    proto = ir.serde.serialize_node(node)
    graph = onnx.helper.make_graph(
        [proto],
        "one node",
        inputs=[onnx.ValueInfoProto(name=name) for name in inputs],
        outputs=[onnx.ValueInfoProto(name=name) for name in proto.output],
    )
    with np.errstate(all="ignore"):
        results = ReferenceEvaluator(graph, opsets={"": version}).run(None, dict(inputs))
    return [np.asarray(result) for result in results]
