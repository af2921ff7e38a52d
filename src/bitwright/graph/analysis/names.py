"""Names layers as their authors did, where an exporter has given them names of its own."""

import ast
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import onnx

from bitwright.graph import protos
from bitwright.records import Layer

SCOPES = "pkg.torch.onnx.name_scopes"
"""Where torch's exporter lists the modules around a node, from the outermost, and then the operator."""
_MADE_UP = re.compile(r"node_.*|/.*|onnx::.*|_?(val|to_copy|expand|[A-Z][A-Za-z]*)_+\d+|q\d+")
_WRAPPER = "model."  # what code that exports a model most often calls it


def modules_of(model: onnx.ModelProto) -> dict[str, str]:
    """By node name, the path of the module that the node came from."""
    found = {}
    for node in protos.all_nodes(model):
        if node.name.startswith("/"):  # TorchScript's exporter
            found[node.name] = ".".join(node.name.split("/")[1:-1])
        for entry in node.metadata_props:
            if entry.key == SCOPES and len(entry.value) < 1 << 14:
                with suppress(ValueError, SyntaxError, TypeError, LookupError, RecursionError, MemoryError):
                    found[node.name] = str(ast.literal_eval(entry.value)[-2])
    return found


def _candidates(layer: Layer, modules: Mapping[str, str]) -> Iterator[str]:
    """Parameters keep their whole paths, where a module's may be that of a block with several."""
    for name in (layer.weight, *(site.bias or "" for site in layer.sites[:1])):
        if name.endswith((".weight", ".bias")):
            yield name.rpartition(".")[0]
    if "." in layer.weight and not _MADE_UP.fullmatch(layer.weight):
        yield layer.weight
    yield modules.get(layer.name, "")


def as_authored(layers: Sequence[Layer], modules: Mapping[str, str]) -> tuple[Layer, ...]:
    """A name that a person gave stays, and no name comes to mean two layers."""
    options = {
        x.name: list(dict.fromkeys(filter(None, _candidates(x, modules))))
        if _MADE_UP.fullmatch(x.name)
        else []
        for x in layers
    }
    every = [name for names in options.values() for name in names]
    prefix = _WRAPPER if all(name.startswith(_WRAPPER) for name in every) else ""
    taken = Counter([*options, *(name.removeprefix(prefix) for name in every)])

    def named(layer: Layer) -> Layer:
        own = options[layer.name]
        name = next((short for x in own if taken[short := x.removeprefix(prefix)] == 1 and short), None)
        return replace(layer, name=name or layer.name, aliases=(layer.name, *own))

    return tuple(map(named, layers))
