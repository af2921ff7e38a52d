"""Each of sentence-transformers' modules, as ONNX nodes.

A pooling module turns token vectors, [samples, tokens, width], into [samples, width]. Later modules keep
those two axes. They raise ValueError or KeyError for a setting that they do not know, and the caller says so.
"""

from collections.abc import Callable, Mapping
from pathlib import Path

import ml_dtypes  # noqa: F401 (lets safetensors read bfloat16)
import numpy as np
import onnx_ir as ir
import safetensors.numpy
from numpy.typing import ArrayLike

from bitwright.graph.analysis.layers import SENTENCE_HEAD
from bitwright.records import Array
from bitwright.sources.sentence.modules import Module

# The opsets from which a reduction's axes are an input, and no longer an attribute.
_SUM_AXES_INPUT_SINCE = 13
_OTHER_AXES_INPUT_SINCE = 18
# The constants of sentence-transformers and torch.
_LEAST_TOKEN_COUNT = 1e-9
_LAYER_NORM_EPSILON = 1e-5
_LEAST_NORM = 1e-12

TRUNCATION = "truncate_dim"
"""The kind of a step that sentence-transformers has as a setting, and that is a module here."""


class HeadBuilder:
    """Collects the nodes that are to follow a graph, and their constants."""

    def __init__(self, opset: int, folder: Path) -> None:
        """`opset` is the graph's, and `folder` holds the modules' weights."""
        self.nodes: list[ir.Node] = []
        self.constants: list[ir.Tensor[Array]] = []
        self._opset = opset
        self._folder = folder
        self.mask = self.to_float(ir.Value(name="attention_mask"))
        """[samples, tokens]: 1.0 for each real token, and 0.0 for padding."""

    def _new_value(self, kind: str) -> ir.Value:
        number = len(self.nodes) + len(self.constants) + 1
        return ir.Value(name=f"{SENTENCE_HEAD}{kind}_{number}")

    def _constant(self, numbers: ArrayLike) -> ir.Value:
        array = np.asarray(numbers)
        dtype = np.int64 if array.dtype.kind == "i" else np.float32
        value = self._new_value("constant")
        self.constants.append(ir.Tensor(array.astype(dtype), name=value.name))
        return value

    def op(self, kind: str, *operands: ir.Value | ArrayLike, **attributes: int | list[int]) -> ir.Value:
        """Add a node, and return its output. Operands that are numbers become int64 or float32 constants."""
        inputs = [
            operand if isinstance(operand, ir.Value) else self._constant(operand) for operand in operands
        ]
        output = self._new_value(kind)
        self.nodes.append(ir.node(kind, inputs, attributes, outputs=[output], name=output.name))
        return output

    def to_float(self, value: ir.Value) -> ir.Value:
        return self.op("Cast", value, to=int(ir.DataType.FLOAT))

    def reduce(self, kind: str, value: ir.Value, keep_axis: bool = True) -> ir.Value:
        """Reduce along axis 1. `kind` is `Sum`, `Mean`, `Max` or `L2`."""
        axes_input_since = _SUM_AXES_INPUT_SINCE if kind == "Sum" else _OTHER_AXES_INPUT_SINCE
        if self._opset >= axes_input_since:
            return self.op(f"Reduce{kind}", value, [1], keepdims=int(keep_axis))
        return self.op(f"Reduce{kind}", value, axes=[1], keepdims=int(keep_axis))

    def per_token(self, weights: ir.Value) -> ir.Value:
        """From [samples, tokens] to [samples, tokens, 1], which multiplies token vectors."""
        return self.op("Reshape", weights, [0, 0, 1])

    def weights_of(self, module: Module) -> Mapping[str, Array]:
        path = self._folder / module.path / "model.safetensors"
        if not path.is_file():
            raise ValueError(f"{module.path}, which has no model.safetensors (a pickle is never loaded)")
        return safetensors.numpy.load_file(path)


def _pool(head: HeadBuilder, tokens: ir.Value, mode: str, skipped: int = 0) -> ir.Value:
    """Pool in one mode, without the first `skipped` tokens of each sample."""
    positions = head.op("CumSum", head.mask, 1)  # of the real tokens, from 1, wherever the padding lies
    weights = head.mask
    if skipped:
        is_past_prompt = head.op("Greater", positions, float(skipped))
        weights = head.op("Mul", weights, head.to_float(is_past_prompt))

    if mode == "max":
        is_counted = head.op("Greater", head.per_token(weights), 0.0)
        counted = head.op("Where", is_counted, tokens, np.finfo(np.float32).min)
        return head.reduce("Max", counted, keep_axis=False)

    if mode in ("cls", "lasttoken"):
        from_the_end = mode == "lasttoken"
        counts = head.op("CumSum", weights, 1, reverse=int(from_the_end))
        is_first = head.op("Less", counts, 1.5)
        weights = head.op("Mul", weights, head.to_float(is_first))
    elif mode == "weightedmean":
        weights = head.op("Mul", weights, positions)
    elif mode not in ("mean", "mean_sqrt_len_tokens"):
        raise ValueError(f"the pooling mode {mode!r}")

    total = head.op("Max", head.reduce("Sum", weights), _LEAST_TOKEN_COUNT)
    if mode == "mean_sqrt_len_tokens":
        total = head.op("Sqrt", total)
    shares = head.op("Div", weights, total)
    weighted = head.op("Mul", tokens, head.per_token(shares))
    return head.reduce("Sum", weighted, keep_axis=False)


def _pooling(head: HeadBuilder, tokens: ir.Value, module: Module) -> ir.Value:
    pooled = [_pool(head, tokens, mode, module.config["skipped"]) for mode in module.modes]
    return head.op("Concat", *pooled, axis=1)


def _splade_pooling(head: HeadBuilder, logits: ir.Value, module: Module) -> ir.Value:
    logarithms = {"relu": 1, "log1p_relu": 2}[module.config.get("activation_function", "relu")]
    is_summed = {"max": False, "sum": True}[module.config.get("pooling_strategy", "max")]

    def saturate(scores: ir.Value) -> ir.Value:
        scores = head.op("Relu", scores)
        for _ in range(logarithms):
            scores = head.op("Log", head.op("Add", scores, 1.0))
        return scores

    if is_summed:
        masked = head.op("Mul", logits, head.per_token(head.mask))
        return head.reduce("Sum", saturate(masked), keep_axis=False)
    # The activation never falls, so the maximum can be taken first, which spares work at every token.
    return saturate(_pool(head, logits, "max"))


def _logit_score(head: HeadBuilder, logits: ir.Value, module: Module) -> ir.Value:
    def last_logit(token: int) -> ir.Value:
        of_token = head.op("Gather", logits, [int(token)], axis=2)
        return _pool(head, of_token, "lasttoken")

    true_logit = last_logit(module.config["true_token_id"])
    false_token = module.config.get("false_token_id")
    if false_token is None:
        return true_logit
    return head.op("Sub", true_logit, last_logit(false_token))


def _activation(head: HeadBuilder, vectors: ir.Value, class_path: str) -> ir.Value:
    kind = class_path.rpartition(".")[2] if class_path.startswith("torch.") else None
    if kind in ("Identity", "Tanh", "ReLU", "Sigmoid"):
        return head.op(kind.capitalize(), vectors)
    if kind == "SiLU":
        return head.op("Mul", vectors, head.op("Sigmoid", vectors))
    if kind == "GELU":
        error_function = head.op("Erf", head.op("Div", vectors, np.sqrt(2)))
        doubled = head.op("Mul", vectors, head.op("Add", error_function, 1.0))
        return head.op("Mul", doubled, 0.5)
    raise ValueError(f"the activation {class_path!r}")


def _dense(head: HeadBuilder, vectors: ir.Value, module: Module) -> ir.Value:
    weights = head.weights_of(module)
    result = head.op("MatMul", vectors, weights["linear.weight"].T)
    if module.config.get("bias", True):
        result = head.op("Add", result, weights["linear.bias"])
    result = _activation(head, result, module.config.get("activation_function", "torch.nn.Tanh"))
    residual = vectors
    if "residual.weight" in weights:
        residual = head.op("MatMul", vectors, weights["residual.weight"].T)
    if module.config.get("use_residual"):
        return head.op("Add", result, residual)
    return result


def _layer_norm(head: HeadBuilder, vectors: ir.Value, module: Module) -> ir.Value:
    weights = head.weights_of(module)
    centred = head.op("Sub", vectors, head.reduce("Mean", vectors))
    variance = head.reduce("Mean", head.op("Mul", centred, centred))
    deviation = head.op("Sqrt", head.op("Add", variance, _LAYER_NORM_EPSILON))
    standardized = head.op("Div", centred, deviation)
    scaled = head.op("Mul", standardized, weights["norm.weight"])
    return head.op("Add", scaled, weights["norm.bias"])


def _normalize(head: HeadBuilder, vectors: ir.Value, module: Module) -> ir.Value:
    norms = head.op("Max", head.reduce("L2", vectors), _LEAST_NORM)
    return head.op("Div", vectors, norms)


def _dropout(head: HeadBuilder, vectors: ir.Value, module: Module) -> ir.Value:
    return vectors


def _truncate(head: HeadBuilder, vectors: ir.Value, module: Module) -> ir.Value:
    return head.op("Slice", vectors, [0], [int(module.config["width"])], [1])


ModuleWriter = Callable[[HeadBuilder, ir.Value, Module], ir.Value]
POOLING_MODULES: dict[str, ModuleWriter] = {
    "Pooling": _pooling,
    "SpladePooling": _splade_pooling,
    "LogitScore": _logit_score,
}
LATER_MODULES: dict[str, ModuleWriter] = {
    "Dense": _dense,
    "LayerNorm": _layer_norm,
    "Normalize": _normalize,
    "Dropout": _dropout,
    TRUNCATION: _truncate,
}
