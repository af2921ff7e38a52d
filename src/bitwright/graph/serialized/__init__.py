"""The one place that looks inside an `onnx.ModelProto`.

A graph is walked, analysed and edited in onnx_ir. A `ModelProto` is its serialized form: a frozen value that
stages hand on and back ends load. This package converts between the two, and does what concerns the
serialized form alone. It follows no edges.
"""

from bitwright.graph.serialized.checks import MAX_FILE_BYTES, check_and_store, decode
from bitwright.graph.serialized.contents import (
    add_metadata,
    all_tensors,
    copy_of,
    input_names,
    lower_ir_version,
    metadata,
    op_types,
    opset,
    output_names,
)
from bitwright.graph.serialized.conversion import (
    UnreadableError,
    declared_outputs,
    editable,
    initializers,
    serialize,
    serialize_part,
    tensors,
    view,
)
from bitwright.graph.serialized.onnx_tools import convert_opset, evaluate, inferred_ranks
from bitwright.graph.serialized.tensor_data import (
    INLINE_BYTES,
    embed,
    embedded_bytes,
    external_tensors,
    move_to_file,
    place,
    placement,
    with_initializers_of,
    with_weights,
)
from bitwright.graph.serialized.unsupported import (
    MapTypes,
    make_dense,
    sequence_outputs,
    take_map_types,
    with_map_types,
)

__all__ = [
    "INLINE_BYTES",
    "MAX_FILE_BYTES",
    "MapTypes",
    "UnreadableError",
    "add_metadata",
    "all_tensors",
    "check_and_store",
    "convert_opset",
    "copy_of",
    "declared_outputs",
    "decode",
    "editable",
    "embed",
    "embedded_bytes",
    "evaluate",
    "external_tensors",
    "inferred_ranks",
    "initializers",
    "input_names",
    "lower_ir_version",
    "make_dense",
    "metadata",
    "move_to_file",
    "op_types",
    "opset",
    "output_names",
    "place",
    "placement",
    "sequence_outputs",
    "serialize",
    "serialize_part",
    "take_map_types",
    "tensors",
    "view",
    "with_initializers_of",
    "with_map_types",
    "with_weights",
]
