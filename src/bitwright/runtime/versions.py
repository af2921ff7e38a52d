"""Which ONNX Runtime release a model needs. The tables follow the runtime's compatibility page."""

import onnx
import onnxruntime as ort

from bitwright.graph import protos
from bitwright.records import OLDEST_RUNTIME, parse_runtime

Version = tuple[int, int]
_BY_OPSET = {20: (1, 17), 21: (1, 18), 22: (1, 21), 23: (1, 23), 24: (1, 24)}
_BY_IR = {10: (1, 18), 11: (1, 23)}
_BY_OPERATOR = {
    "GroupQueryAttention": (1, 18),
    "GatherBlockQuantized": (1, 20),
    "RotaryEmbedding": (1, 17),
    "MultiHeadAttention": (1, 16),
}
NBITS_SINCE = {4: (1, 17), 8: (1, 23)}
NBITS_INT8_COMPUTE = 4  # the operator's accuracy_level


def lower_ir_version(model: onnx.ModelProto) -> None:
    """Exporters stamp their own IR version, which older runtimes refuse though nothing needs it."""
    kinds = [tensor.data_type for tensor in protos.all_tensors(model)]
    if max(kinds, default=0) <= onnx.TensorProto.BFLOAT16 and not model.functions:
        model.ir_version = onnx.helper.find_min_ir_version_for(list(model.opset_import), ignore_unknown=True)


def oldest_runtime(model: onnx.ModelProto) -> Version:
    """Past the end of a table, the answer is the release that has just loaded the model."""
    installed, needs = parse_runtime(".".join(ort.__version__.split(".")[:2])), [OLDEST_RUNTIME]
    for table, version in ((_BY_OPSET, protos.opset(model)), (_BY_IR, model.ir_version)):
        needs.append(installed if version > max(table) else table.get(version, OLDEST_RUNTIME))
    for node in protos.all_nodes(model):
        if node.op_type == "MatMulNBits":
            bits = next((attr.i for attr in node.attribute if attr.name == "bits"), 4)
            needs.append(NBITS_SINCE.get(bits, installed))
        needs.append(_BY_OPERATOR.get(node.op_type, OLDEST_RUNTIME))
    return min(max(needs), installed)
