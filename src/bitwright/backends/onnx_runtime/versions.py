"""Which ONNX Runtime release a model needs. The tables come from trying each release from 1.15 to 1.32."""

import onnx
import onnxruntime as ort

from bitwright.backends.base import Version
from bitwright.graph import protos
from bitwright.graph.passes.gates import GATED_SINCE, is_gate
from bitwright.records import OLDEST_RUNTIME, parse_runtime

# Releases are given by their minor number.
# 1.15 accepts opset 19, and 1.23 opset 23, but neither can run QuantizeLinear at it.
_BY_OPSET = {19: 16, 20: 17, 21: 18, 22: 21, 23: 24, 24: 24, 25: 24, 26: 25, 27: 32, 28: 32}
_BY_ML_OPSET = {4: 17, 5: 18}
_BY_IR = {10: 18, 11: 23, 12: 24, 13: 24, 14: 32}
# Kernels for the CPU that came later than their opset: the first opset that lacked one, and its release.
_LATE = {
    "QLinearMatMul": (21, 20),
    "TreeEnsemble": (0, 21),
    "DeformConv": (0, 25),
    "LpNormalization": (22, 25),
    "TensorScatter": (0, 25),
}
_OWN_OPERATORS = {
    16: "MatMulFpQ4 MultiHeadAttention",
    17: "MatMulBnb4 MatMulNBits RotaryEmbedding SkipSimplifiedLayerNormalization WhisperBeamSearch",
    18: "GroupQueryAttention",
    19: "SparseAttention",
    20: "DecoderMaskedMultiHeadAttention DynamicTimeWarping GatherBlockQuantized UnfoldTensor",
    23: "QMoE",
    24: "MoE",
    26: "CausalConvWithState LinearAttention",
    29: "MRotaryEmbedding",
    30: "EngramGate GatedAdd GatedRMSNorm LinearAttentionGate NGramHashMapping",
    31: "BranchwiseRMSNorm HyperConnectionPostMix HyperConnectionPreMix ScaledSiLU VarlenNGramHashMapping",
    32: "GatedDeltaNet GatherPacked MoEGroupRouter VarlenCausalConvWithState",
}
_BY_OWN_OPERATOR = {name: minor for minor, names in _OWN_OPERATORS.items() for name in names.split()}
NBITS_SINCE = {4: (1, 17), 8: (1, 23)}
NBITS_INT8_COMPUTE = 4  # the operator's accuracy_level


def lower_ir_version(model: onnx.ModelProto) -> None:
    """Exporters stamp their own IR version, which older runtimes refuse though nothing needs it."""
    kinds = [tensor.data_type for tensor in protos.all_tensors(model)]
    if max(kinds, default=0) <= onnx.TensorProto.BFLOAT16 and not model.functions:
        model.ir_version = onnx.helper.find_min_ir_version_for(list(model.opset_import), ignore_unknown=True)


def oldest_runtime(model: onnx.ModelProto) -> Version:
    """Past the end of a table, the answer is the release that has just loaded the model."""
    installed, minors = parse_runtime(".".join(ort.__version__.split(".")[:2])), []
    opset = protos.opset(model)
    ml = max((entry.version for entry in model.opset_import if entry.domain == "ai.onnx.ml"), default=0)
    for table, version in ((_BY_OPSET, opset), (_BY_ML_OPSET, ml), (_BY_IR, model.ir_version)):
        if version > max(table):
            return installed
        minors.append(table.get(version, 0))
    for node in protos.all_nodes(model):
        if node.domain == "com.microsoft":
            minors.append(_BY_OWN_OPERATOR.get(node.op_type, 0))
        elif node.op_type in _LATE and opset >= _LATE[node.op_type][0]:
            minors.append(_LATE[node.op_type][1])
        if is_gate(node):
            minors.append(GATED_SINCE[1])
        if node.op_type == "MatMulNBits":
            bits = next((attr.i for attr in node.attribute if attr.name == "bits"), 4)
            minors.append(NBITS_SINCE.get(bits, installed)[1])
    return min(max((1, max(minors)), OLDEST_RUNTIME), installed)
