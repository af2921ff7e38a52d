"""Adds to a graph, as one more output, what sentence-transformers computes from its token vectors.

The budget is then kept on what the user gets. The token vectors stay an output, since sentence-transformers
reads those and runs its own modules on them.
"""

import os
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import onnx
import onnx_ir as ir
import safetensors

from bitwright.data.roles import PAIR_SCORE, is_cache
from bitwright.data.text.tokenizer import Tokenizer
from bitwright.graph.external import data_files
from bitwright.graph.load import parse
from bitwright.records import DataOptions
from bitwright.sources.sentence.modules import MODE_BY_POOLING, Module, pooling, read_modules, truncated_width
from bitwright.sources.sentence.nodes import LATER_MODULES, POOLING_MODULES, TRUNCATION, HeadBuilder
from bitwright.support.errors import InputError
from bitwright.support.events import assume

_EMBEDDING = "sentence_embedding"
_LEAST_OPSET = 11  # the first with CumSum
_TRANSFORMERS = ("Transformer", "MLMTransformer")
_KEEP_DIRECTION = ("Normalize", "Dropout")
_USUAL_INPUTS = (None, _EMBEDDING, "causal_logits")
_USUAL_OUTPUTS = (None, _EMBEDDING)


def unknown_module(folder: Path) -> str | None:
    """Name the first of a folder's modules that is not reproduced here, if there is one."""
    modules = read_modules(folder)
    if modules and modules[0].kind in _TRANSFORMERS:
        transformer, *modules = modules
        if transformer.path:
            return f"Transformer in the sub-folder {transformer.path}"
    for position, module in enumerate(modules):
        known = POOLING_MODULES if position == 0 else LATER_MODULES
        reads_usual = module.config.get("module_input_name") in _USUAL_INPUTS
        writes_usual = module.config.get("module_output_name") in _USUAL_OUTPUTS
        if module.kind not in known or not reads_usual or not writes_usual:
            return module.kind
    return None


def refuse_unknown_module(name: str, folder: Path) -> None:
    """Check that all of the modules in the folder of the model `name` can be reproduced.

    Raises:
        InputError: It names the first that cannot.
    """
    unknown = unknown_module(folder)
    if unknown:
        raise InputError(
            f"{name} runs through sentence-transformers' {unknown}, which bitwright cannot reproduce. "
            "Export the whole model to ONNX, with the output `sentence_embedding`, and name that file."
        )


def has_final_output(model: onnx.ModelProto) -> bool:
    """Tell whether a graph computes what sentence-transformers' last module gives."""
    return any(output.name in (_EMBEDDING, PAIR_SCORE) for output in model.graph.output)


def with_head(graph: Path, folder: Path, data_options: DataOptions, scratch_folder: Path) -> Path:
    """Give a graph the result of its folder's modules as an output.

    Args:
        graph: The transformer's ONNX file, which is left as it is.
        folder: Holds the modules, if there are any.
        data_options: Says how to pool, and with which prompt.
        scratch_folder: Takes the extended copy.

    Returns:
        The copy. Or `graph` itself, if it has that output already or needs none.

    Raises:
        InputError: If the modules cannot be reproduced on this graph.
    """
    modules = _modules_to_add(folder, data_options)
    if not modules:
        return graph
    model = parse(graph)
    output = PAIR_SCORE if modules[0].kind == "LogitScore" else _EMBEDDING
    if any(value.name == output for value in model.graph.output):
        assume("pooling", f"as in the model's own output {output!r}")
        return graph
    try:
        if _opset(model) < _LEAST_OPSET:
            model = onnx.version_converter.convert_version(model, _LEAST_OPSET)
        _append_modules(model, modules, folder, output)
    except (ValueError, KeyError, TypeError, RuntimeError, safetensors.SafetensorError) as error:
        raise InputError(
            f"Cannot reproduce what sentence-transformers does with {folder}: {error}. Save it again with "
            "`save_pretrained`, or export the whole model to one ONNX file and give that."
        ) from error
    copy = scratch_folder / "whole" / "whole.onnx"
    _write_copy(model, graph, copy)
    assume("pooling", f"{_describe(modules)}; added to the model as the output {output!r}")
    return copy


def _modules_to_add(folder: Path, data_options: DataOptions) -> list[Module]:
    """There are none if `data_options.pooling` alone gives vectors that point the same way."""
    modules = [module for module in read_modules(folder) if module.kind not in _TRANSFORMERS]
    if not modules:
        return []
    width = truncated_width(folder)
    if width:
        modules.append(Module(TRUNCATION, "", {"width": width}))
    first, *later = modules
    if first.kind != "Pooling":
        if data_options.pooling:
            raise InputError(f"{folder} ends in a {first.kind}, which takes no --pooling. Leave it out.")
        return modules

    config = dict(first.config, skipped=0)
    if data_options.pooling and data_options.pooling != pooling(folder):
        config["pooling_mode"] = MODE_BY_POOLING[data_options.pooling]
    if data_options.prompt and not config.get("include_prompt", True):
        config["skipped"] = _prompt_length(Tokenizer(data_options.tokenizer), data_options.prompt)
    keep_direction = all(module.kind in _KEEP_DIRECTION for module in later)
    if data_options.pooling and not config["skipped"] and keep_direction:
        return []
    return [replace(first, config=config), *later]


def _prompt_length(tokenizer: Tokenizer, prompt: str) -> int:
    """Its tokens, with the special tokens before it and without a closing one."""
    if tokenizer.has_template:  # sentence-transformers then pools over the prompt all the same
        return 0
    marked, _ = tokenizer.encode(prompt, special=True)
    bare, _ = tokenizer.encode(prompt, special=False)
    has_closing_token = marked[-1:] != bare[-1:]
    return len(marked) - 1 if has_closing_token else len(marked)


def _opset(model: onnx.ModelProto) -> int:
    versions: list[int] = [entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")]
    return max(versions, default=0)


def _token_vectors(graph: onnx.GraphProto) -> str:
    """The name of the output of three axes. One that states no shape is taken to have three."""
    candidates: list[str] = [
        value.name
        for value in graph.output
        if len(value.type.tensor_type.shape.dim) in (0, 3) and not is_cache(value.name)
    ]
    has_mask = any(value.name == "attention_mask" for value in graph.input)
    if not candidates or not has_mask:
        raise ValueError("its modules on a graph without an attention_mask and a vector for each token")
    for usual in ("last_hidden_state", "token_embeddings"):
        if usual in candidates:
            return usual
    return candidates[0]


def _append_modules(model: onnx.ModelProto, modules: Sequence[Module], folder: Path, output: str) -> None:
    """The user's nodes and weights stay exactly as they are, since a calibration holds their digest."""
    tokens = ir.Value(name=_token_vectors(model.graph))
    head = HeadBuilder(_opset(model), folder)
    writers = POOLING_MODULES | LATER_MODULES
    vectors = head.to_float(tokens)
    for module in modules:
        vectors = writers[module.kind](head, vectors, module)
    result = ir.Value(name=output, type=ir.TensorType(ir.DataType.FLOAT), shape=ir.Shape([None, None]))
    nodes = [*head.nodes, ir.node("Identity", [vectors], outputs=[result])]

    model.graph.initializer.extend(map(ir.serde.serialize_tensor, head.constants))
    model.graph.node.extend(map(ir.serde.serialize_node, nodes))
    model.graph.output.append(ir.serde.serialize_value(result))


def _write_copy(model: onnx.ModelProto, original: Path, copy: Path) -> None:
    """Write the model into a new folder, with its external data at the same places as beside the original."""
    copy.parent.mkdir()
    copy.write_bytes(model.SerializeToString())
    original_folder = original.parent.resolve()
    for location, file in data_files(model, original).items():
        place = copy.parent / os.path.relpath(original_folder / location, original_folder)
        if place.exists():  # one file, by two spellings
            continue
        place.parent.mkdir(parents=True, exist_ok=True)
        try:
            place.hardlink_to(file)
        except OSError:  # another file system
            shutil.copyfile(file, place)


def _describe(modules: Sequence[Module]) -> str:
    steps = [" and ".join(module.modes) if module.kind == "Pooling" else module.kind for module in modules]
    description = ", then ".join(steps)
    skipped = modules[0].config.get("skipped")
    if skipped:
        description += f", without the prompt, which must be the first {skipped} tokens"
    return description
