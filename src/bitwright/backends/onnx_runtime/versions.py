"""Which ONNX Runtime release a model needs. The tables come from trying each release from 1.15 to 1.32."""

import onnx
import onnx_ir as ir
import onnxruntime as ort

from bitwright.backends.base import Version
from bitwright.graph import serialized, walk
from bitwright.graph.editor import MICROSOFT, attribute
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
# The runtime's own operators, by the release that brought them.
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
NBITS_SINCE = {4: (1, 17), 8: (1, 23)}
"""The first release whose MatMulNBits takes each width."""
NBITS_INT8_COMPUTE = 4
"""The `accuracy_level` at which MatMulNBits rounds its activations to int8."""
_DEFAULT_NBITS = 4


def oldest_runtime(proto: onnx.ModelProto) -> Version:
    """Return the oldest release that loads a model.

    Past the end of a table, the answer is the installed release, which has just loaded the model.
    """
    installed = parse_runtime(".".join(ort.__version__.split(".")[:2]))
    model = serialized.view(proto)
    opset = serialized.opset(proto)
    ml_opset = model.opset_imports.get("ai.onnx.ml", 0)

    needed = [OLDEST_RUNTIME]
    for table, version in ((_BY_OPSET, opset), (_BY_ML_OPSET, ml_opset), (_BY_IR, model.ir_version)):
        if version > max(table):
            return installed
        needed.append((1, table.get(version, 0)))
    needed += [_first_release(node, opset, installed) for node in walk.all_nodes(model)]
    return min(max(needed), installed)


def _first_release(node: ir.Node, opset: int, installed: Version) -> Version:
    """The first that has a kernel for the node, where its opset does not tell."""
    if node.op_type == "MatMulNBits":
        return NBITS_SINCE.get(attribute(node, "bits", _DEFAULT_NBITS), installed)
    if node.op_type == "If" and is_gate(ir.serde.serialize_node(node)):
        return GATED_SINCE
    if node.domain == MICROSOFT:
        for minor, operators in _OWN_OPERATORS.items():
            if node.op_type in operators.split():
                return (1, minor)
    elif node.op_type in _LATE:
        first_opset, minor = _LATE[node.op_type]
        if opset >= first_opset:
            return (1, minor)
    return OLDEST_RUNTIME
