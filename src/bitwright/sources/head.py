"""Adds to a graph, as one more output, what sentence-transformers computes from its token vectors.

The budget is then kept on what the user gets. The token vectors stay an output, since sentence-transformers
reads those and runs its own modules on them.
"""

import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 (lets safetensors read bfloat16)
import numpy as np
import onnx
import safetensors.numpy
from onnx import TensorProto, helper, numpy_helper

from bitwright.data.roles import PAIR_SCORE, is_cache
from bitwright.data.text.tokenizer import Tokenizer
from bitwright.graph import protos
from bitwright.graph.analysis.layers import SENTENCE_HEAD
from bitwright.graph.external import data_files
from bitwright.graph.load import parse
from bitwright.records import Array, DataOptions
from bitwright.sources import sentence_modules
from bitwright.sources.sentence_modules import MODES, Module
from bitwright.support.errors import InputError
from bitwright.support.events import assume

_EMBEDDING = "sentence_embedding"
_LEAST_OPSET = 11  # the first with CumSum
_TRANSFORMERS = ("Transformer", "MLMTransformer")
_READS = {"module_input_name": (None, _EMBEDDING, "causal_logits"), "module_output_name": (None, _EMBEDDING)}


class _Head:
    """Writes nodes. Token vectors are [samples, tokens, width], and `mask` is [samples, tokens] of floats."""

    def __init__(self, model: onnx.ModelProto, folder: Path) -> None:
        self.graph, self.opset, self.folder, self.count = model.graph, protos.opset(model), folder, 0
        self.mask = self.op("Cast", "attention_mask", to=TensorProto.FLOAT)

    def _name(self, kind: str) -> str:
        self.count += 1
        return f"{SENTENCE_HEAD}{kind}_{self.count}"

    def constant(self, value: Any) -> str:
        array = np.asarray(value)
        array = array.astype(np.int64 if array.dtype.kind == "i" else np.float32)
        self.graph.initializer.append(numpy_helper.from_array(array, name := self._name("constant")))
        return name

    def op(self, kind: str, *inputs: Any, **attributes: Any) -> str:
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        self.graph.node.append(helper.make_node(kind, names, [name := self._name(kind)], name, **attributes))
        return name

    def reduce(self, kind: str, x: str, keep: bool = True) -> str:
        """Along axis 1."""
        if self.opset >= (13 if kind == "Sum" else 18):
            return self.op(f"Reduce{kind}", x, [1], keepdims=int(keep))
        return self.op(f"Reduce{kind}", x, axes=[1], keepdims=int(keep))

    def by_token(self, weights: str) -> str:
        return self.op("Reshape", weights, [0, 0, 1])

    def pooled(self, x: str, mode: str, skipped: int = 0) -> str:
        """[samples, width], without the first `skipped` tokens of each."""
        places, mask = self.op("CumSum", self.mask, 1), self.mask
        if skipped:
            mask = self.op("Mul", mask, self.flag(self.op("Greater", places, float(skipped))))
        if mode == "max":
            real = self.op("Greater", self.by_token(mask), 0.0)
            return self.reduce("Max", self.op("Where", real, x, np.finfo(np.float32).min), keep=False)
        if mode in ("cls", "lasttoken"):
            counted = self.op("CumSum", mask, 1, reverse=int(mode == "lasttoken"))
            mask = self.op("Mul", mask, self.flag(self.op("Less", counted, 1.5)))
        elif mode == "weightedmean":
            mask = self.op("Mul", mask, places)
        elif mode not in ("mean", "mean_sqrt_len_tokens"):
            raise ValueError(f"the pooling mode {mode!r}")
        total = self.op("Max", self.reduce("Sum", mask), 1e-9)
        weights = self.op("Div", mask, self.op("Sqrt", total) if "sqrt" in mode else total)
        return self.reduce("Sum", self.op("Mul", x, self.by_token(weights)), keep=False)

    def flag(self, condition: str) -> str:
        return self.op("Cast", condition, to=TensorProto.FLOAT)

    def weights(self, module: Module) -> Mapping[str, Array]:
        path = self.folder / module.path / "model.safetensors"
        if not path.is_file():
            raise ValueError(f"{module.path}, which has no model.safetensors (a pickle is never loaded)")
        return safetensors.numpy.load_file(path)


def _pooling(head: _Head, x: str, module: Module) -> str:
    return head.op(
        "Concat", *(head.pooled(x, mode, module.config["skipped"]) for mode in module.modes), axis=1
    )


def _activation(head: _Head, x: str, name: str) -> str:
    kind = name.rpartition(".")[2] if name.startswith("torch.") else None
    if kind in ("Identity", "Tanh", "ReLU", "Sigmoid"):
        return head.op(kind.capitalize(), x)
    if kind == "SiLU":
        return head.op("Mul", x, head.op("Sigmoid", x))
    if kind == "GELU":
        twice = head.op("Mul", x, head.op("Add", head.op("Erf", head.op("Div", x, np.sqrt(2))), 1.0))
        return head.op("Mul", twice, 0.5)
    raise ValueError(f"the activation {name!r}")


def _dense(head: _Head, x: str, module: Module) -> str:
    weights = head.weights(module)
    y = head.op("MatMul", x, weights["linear.weight"].T)
    if module.config.get("bias", True):
        y = head.op("Add", y, weights["linear.bias"])
    y = _activation(head, y, module.config.get("activation_function", "torch.nn.Tanh"))
    if "residual.weight" in weights:
        x = head.op("MatMul", x, weights["residual.weight"].T)
    return head.op("Add", y, x) if module.config.get("use_residual") else y


def _layer_norm(head: _Head, x: str, module: Module) -> str:
    weights, centred = head.weights(module), head.op("Sub", x, head.reduce("Mean", x))
    spread = head.op("Sqrt", head.op("Add", head.reduce("Mean", head.op("Mul", centred, centred)), 1e-5))
    return head.op(
        "Add", head.op("Mul", head.op("Div", centred, spread), weights["norm.weight"]), weights["norm.bias"]
    )


def _splade(head: _Head, x: str, module: Module) -> str:
    times = {"relu": 1, "log1p_relu": 2}[module.config.get("activation_function", "relu")]
    by_sum = {"max": False, "sum": True}[module.config.get("pooling_strategy", "max")]
    # The activation never falls, so a maximum can be taken first, which spares work at every token.
    x = head.op("Relu", head.op("Mul", x, head.by_token(head.mask)) if by_sum else head.pooled(x, "max"))
    for _ in range(times):
        x = head.op("Log", head.op("Add", x, 1.0))
    return head.reduce("Sum", x, keep=False) if by_sum else x


def _logit_score(head: _Head, x: str, module: Module) -> str:
    def logit(token: int) -> str:
        return head.pooled(head.op("Gather", x, [int(token)], axis=2), "lasttoken")

    yes, no = logit(module.config["true_token_id"]), module.config.get("false_token_id")
    return yes if no is None else head.op("Sub", yes, logit(no))


_POOLS = {"Pooling": _pooling, "SpladePooling": _splade, "LogitScore": _logit_score}
_STEPS: dict[str, Callable[[_Head, str, Module], str]] = {
    "Dense": _dense,
    "LayerNorm": _layer_norm,
    "Normalize": lambda head, x, _: head.op("Div", x, head.op("Max", head.reduce("L2", x), 1e-12)),
    "Dropout": lambda head, x, _: x,
    "truncate_dim": lambda head, x, module: head.op("Slice", x, [0], [int(module.config["width"])], [1]),
}


def unknown_module(folder: Path) -> str | None:
    """The first of a folder's modules that is not reproduced here."""
    modules = sentence_modules.read_modules(folder)
    if modules and modules[0].kind in _TRANSFORMERS:
        if modules[0].path:
            return f"Transformer in the sub-folder {modules[0].path}"
        modules = modules[1:]
    for place, module in enumerate(modules):
        elsewhere = any(module.config.get(key) not in usual for key, usual in _READS.items())
        if module.kind not in (_STEPS if place else _POOLS) or elsewhere:
            return module.kind
    return None


def gives_result(model: onnx.ModelProto) -> bool:
    """Whether a graph computes what sentence-transformers' last module gives, so that none need be added."""
    return any(output.name in (_EMBEDDING, PAIR_SCORE) for output in model.graph.output)


def _prompt_tokens(data_options: DataOptions) -> int:
    """With the special tokens before it, and not a closing one."""
    tokenizer = Tokenizer(data_options.tokenizer)
    marked, bare = (
        tokenizer.encode(data_options.prompt or "", special=special)[0] for special in (True, False)
    )
    return len(marked) - (marked[-1:] != bare[-1:])


def head_modules(folder: Path, data_options: DataOptions) -> list[Module]:
    """The modules to add; none if `reading.pooling` gives vectors that point the same way."""
    modules = [x for x in sentence_modules.read_modules(folder) if x.kind not in _TRANSFORMERS]
    if modules and (width := sentence_modules.kept_width(folder)):
        modules.append(Module("truncate_dim", "", {"width": width}))
    if not modules or modules[0].kind != "Pooling":
        if modules and data_options.pooling:
            raise InputError(f"{folder} ends in a {modules[0].kind}, which takes no --pooling. Leave it out.")
        return modules
    config = dict(modules[0].config, skipped=0)
    if data_options.pooling and data_options.pooling != sentence_modules.pooling(folder):
        config["pooling_mode"] = MODES[data_options.pooling]
    if data_options.prompt and not config.get("include_prompt", True):
        config["skipped"] = _prompt_tokens(data_options)
    plain = (
        data_options.pooling
        and not config["skipped"]
        and {x.kind for x in modules[1:]} <= {"Normalize", "Dropout"}
    )
    return [] if plain else [replace(modules[0], config=config), *modules[1:]]


def _token_vectors(graph: onnx.GraphProto) -> str:
    ranks = {x.name: len(x.type.tensor_type.shape.dim) or 3 for x in graph.output if not is_cache(x.name)}
    found = [name for name in ("last_hidden_state", "token_embeddings", *ranks) if ranks.get(name) == 3]
    if not found or "attention_mask" not in [value.name for value in graph.input]:
        raise ValueError("its modules on a graph without an attention_mask and a vector for each token")
    return found[0]


def _write(model: onnx.ModelProto, source: Path, path: Path) -> None:
    """With the external data beside it."""
    files = data_files(model, source)
    names = {location: f"{path.name}.{number}" for number, location in enumerate(files)}
    for location, file in files.items():
        try:
            path.with_name(names[location]).hardlink_to(file)
        except OSError:  # another file system
            shutil.copyfile(file, path.with_name(names[location]))
    for tensor in filter(protos.is_external, protos.all_tensors(model)):
        for entry in tensor.external_data:
            entry.value = names[entry.value] if entry.key == "location" else entry.value
    path.write_bytes(model.SerializeToString())


def with_head(source: Path, modules: Sequence[Module], folder: Path, path: Path) -> Path:
    """The model with the modules' result as an output: `path`, or `source` if it has one already."""
    model, output = parse(source), PAIR_SCORE if modules[0].kind == "LogitScore" else _EMBEDDING
    if output in [value.name for value in model.graph.output]:
        assume("pooling", f"as in the model's own output {output!r}")
        return source
    try:
        if protos.opset(model) < _LEAST_OPSET:
            model = onnx.version_converter.convert_version(model, _LEAST_OPSET)
        tokens, head = _token_vectors(model.graph), _Head(model, folder)
        x = head.op("Cast", tokens, to=TensorProto.FLOAT)
        for module in modules:
            x = (_POOLS | _STEPS)[module.kind](head, x, module)
    except (ValueError, KeyError, TypeError, RuntimeError, safetensors.SafetensorError) as error:
        raise InputError(
            f"Cannot reproduce what sentence-transformers does with {folder}: {error}. Save it again with "
            "`save_pretrained`, or export the whole model to one ONNX file and give that."
        ) from error
    model.graph.node.append(helper.make_node("Identity", [x], [output]))
    model.graph.output.append(helper.make_tensor_value_info(output, TensorProto.FLOAT, [None, None]))
    _write(model, source, path)
    steps = [" and ".join(x.modes) if x.kind == "Pooling" else x.kind for x in modules]
    skipped = modules[0].config.get("skipped")
    without = f", without the prompt, which must be the first {skipped} tokens" if skipped else ""
    assume("pooling", f"{', then '.join(steps)}{without}; added to the model as the output {output!r}")
    return path
