"""Joins an encoder and a decoder into one graph, which scores a whole given text in one run."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import onnx
from onnx import helper

from bitwright.graph import branches, protos
from bitwright.graph.load import Loaded, load, signature_of
from bitwright.records.generation import CROSS_ATTENTIONS, DECODER, ENCODER, MASK, STATES, TOKENS
from bitwright.support.errors import InputError
from bitwright.support.scratch import Scratch

PREFIXES = {ENCODER: "e/", DECODER: "d/"}
"""Keep the two graphs' names apart."""
_AGAIN = "Export the model again, into an empty folder."


def prefixed(model: onnx.ModelProto, prefix: str) -> onnx.ModelProto:
    return protos.with_graph(model, protos.renamed(model.graph, lambda name: prefix + name))


def leading_to(model: onnx.ModelProto, results: Mapping[str, str]) -> onnx.ModelProto:
    """What computes some of the model's outputs, each under the new name that it maps to."""
    needed, graph = protos.needed(model.graph, results), model.graph
    nodes = [node for node in graph.node if not needed.isdisjoint(node.output)]
    weights = [tensor for tensor in graph.initializer if tensor.name in needed]
    nodes += [helper.make_node("Identity", [old], [new]) for old, new in results.items()]
    outputs = [
        onnx.ValueInfoProto(name=results[x.name], type=x.type) for x in graph.output if x.name in results
    ]
    return protos.with_graph(model, helper.make_graph(nodes, graph.name, graph.input, outputs, weights))


def _feeding(name: str, encoder: onnx.GraphProto) -> list[onnx.NodeProto]:
    """The nodes that fill an input of the decoder's first step."""
    own, ours = PREFIXES[DECODER] + name, {value.name for value in encoder.input}
    sources = {"input_ids": TOKENS, STATES: encoder.output[0].name}
    sources |= {MASK: "attention_mask"} if f"{PREFIXES[ENCODER]}attention_mask" in ours else {}
    if name in sources:
        return [helper.make_node("Identity", [sources[name]], [own])]
    if name != "cache_position":
        raise InputError(
            f"The decoder takes {name!r}, which neither the encoder nor the text gives. {_AGAIN}"
        )
    zero, one, shape, length = (f"{own}/{part}" for part in ("0", "1", "shape", "length"))
    return [
        *(helper.make_node("Constant", [], [x], value_int=n) for n, x in enumerate((zero, one))),
        helper.make_node("Shape", [TOKENS], [shape]),
        helper.make_node("Gather", [shape, one], [length]),
        helper.make_node("Range", [zero, length, one], [own]),
    ]


def joined(encoder: onnx.ModelProto, decoder: onnx.ModelProto) -> onnx.ModelProto:
    """Both have their prefixes, and the decoder's branches lie side by side."""
    step = f"{PREFIXES[DECODER]}{branches.FIRST}"
    given = [value.name.removeprefix(step) for value in decoder.graph.output]
    judged = ["logits", *(name for name in given if name.startswith(CROSS_ATTENTIONS))]
    first = leading_to(decoder, {step + name: name for name in judged}).graph
    weights = [*encoder.graph.initializer, *first.initializer]
    read = protos.needed(first, judged) - {tensor.name for tensor in weights}
    inputs = [value for value in encoder.graph.input if value.name not in {x.name for x in weights}]
    plain = [onnx.ValueInfoProto(name=x.name.removeprefix(PREFIXES[ENCODER]), type=x.type) for x in inputs]
    nodes = [helper.make_node("Identity", [a.name], [b.name]) for a, b in zip(plain, inputs, strict=True)]
    nodes += encoder.graph.node
    for value in (value for value in first.input if value.name in read):
        nodes += _feeding(value.name.removeprefix(PREFIXES[DECODER]), encoder.graph)
    plain.append(helper.make_tensor_value_info(TOKENS, onnx.TensorProto.INT64, ["batch_size", "written"]))
    model = protos.with_graph(
        decoder, helper.make_graph([*nodes, *first.node], "joined", plain, first.output, weights)
    )
    for node in model.graph.node[: len(nodes)]:
        node.ClearField("name")  # the decoder may have the same
    model.opset_import.extend(x for x in encoder.opset_import if x not in decoder.opset_import)
    model.functions.extend(x for x in encoder.functions if x not in decoder.functions)
    return model


def _together(proto: onnx.ModelProto, models: Sequence[Loaded]) -> Loaded:
    files = tuple(dict.fromkeys(file for model in models for file in model.files))
    fingerprint = hashlib.sha256("".join(model.fingerprint for model in models).encode()).hexdigest()
    nbytes, graphs = sum(x.nbytes for x in models), tuple(file for x in models for file in x.graph_files)
    return Loaded(proto, signature_of(proto, files[0]), nbytes, files, fingerprint, graphs)


def _check_pair(encoder: Loaded, decoder: Loaded) -> None:
    taken = {spec.name: spec for spec in decoder.signature.inputs}
    gives = any(spec.name == "logits" for spec in decoder.signature.outputs)
    if not (branches.is_merged(decoder.proto) and gives and taken.keys() >= {"input_ids", STATES}):
        raise InputError(f"{decoder.files[0]} is not a merged decoder of tokens to logits. {_AGAIN}")
    widths = [(spec.shape or (None,))[-1] for spec in (encoder.signature.outputs[0], taken[STATES])]
    if all(isinstance(width, int) for width in widths) and widths[0] != widths[1]:
        raise InputError(
            f"The encoder gives vectors of {widths[0]} and the decoder takes {widths[1]}, so they are "
            f"graphs of different models. {_AGAIN}"
        )
    if protos.opset(encoder.proto) != protos.opset(decoder.proto):
        raise InputError(f"The encoder and the decoder have different opsets. {_AGAIN}")


def load_pair(encoder_file: Path, decoder_files: Sequence[Path], scratch: Scratch) -> Loaded:
    """The decoder is a merged one, or its first step and its cached one, which are merged here."""
    encoder, *decoders = (load(file, scratch) for file in (encoder_file, *decoder_files))
    decoder = decoders[0]
    if decoders[1:]:  # the first step holds all the weights, so it has a merged decoder's size
        merged = branches.merge(decoder.proto, decoders[1].proto, scratch)
        decoder = replace(_together(merged, decoders), nbytes=decoder.nbytes)
    _check_pair(encoder, decoder)
    flat = branches.side_by_side(decoder.proto, scratch)
    whole = joined(prefixed(encoder.proto, PREFIXES[ENCODER]), prefixed(flat, PREFIXES[DECODER]))
    return replace(_together(whole, [encoder, decoder]), graphs={ENCODER: encoder, DECODER: decoder})
