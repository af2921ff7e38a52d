"""Gives two models the same random numbers."""

from collections.abc import Sequence

import onnx
import onnx_ir as ir

from bitwright.graph import serialized
from bitwright.graph.passes.noise import draws_random_numbers, freeze
from bitwright.support.scratch import Scratch


def with_one_noise(protos: Sequence[onnx.ModelProto], scratch: Scratch) -> list[onnx.ModelProto]:
    """Freeze the models' random draws alike. They pair up by their outputs' names, or else by their order."""
    if not any(map(draws_random_numbers, protos)):
        return list(protos)
    models = [serialized.editable(proto) for proto in protos]
    draws_by_model = [_draws(model) for model in models]
    names_by_model = [sorted(map(_output_names, draws)) for draws in draws_by_model]
    pairs_by_name = all(names == names_by_model[0] for names in names_by_model)
    for draws in draws_by_model:
        if pairs_by_name:
            draws.sort(key=_output_names)
        for number, node in enumerate(draws):
            node.name = f"draw {number}"  # `freeze` seeds each draw by the rank of its name
    return [freeze(serialized.serialize(model), scratch) for model in models]


def _draws(model: ir.Model) -> list[ir.Node]:
    nodes = list(model.graph.all_nodes())
    for function in model.functions.values():
        nodes += function.all_nodes()
    return [node for node in nodes if node.op_type.startswith(("Random", "Bernoulli"))]


def _output_names(node: ir.Node) -> list[str]:
    return [output.name or "" for output in node.outputs]
