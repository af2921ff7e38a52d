"""Names layers from the user's own file: as their authors did, or else by their nodes or weights."""

import ast
import itertools
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import onnx_ir as ir

from bitwright.graph import walk
from bitwright.graph.naming import Namer
from bitwright.records import Layer

SCOPES = "pkg.torch.onnx.name_scopes"
"""Where torch's exporter lists the modules around a node, from the outermost, and then the operator."""
# A longer list is not parsed, which bounds the work on a damaged file. Set by hand.
_MOST_SCOPE_CHARACTERS = 1 << 14
# The names that exporters and the editor generate.
_GENERATED = re.compile(r"node_.*|/.*|onnx::.*|_?(val|to_copy|expand|[A-Z][A-Za-z]*)_+\d+|q\d+")
_WRAPPER = "model."  # what code that exports a model most often calls it


class ModulePaths:
    """The paths of the modules that a model's nodes came from, as far as its exporter tells."""

    def __init__(self, model: ir.Model) -> None:
        self._scopes: dict[str, str] = {}
        for node in walk.all_nodes(model):
            name = node.name or ""
            self._scopes[name] = node.metadata_props.get(SCOPES) or self._scopes.get(name, "")

    def of(self, node_name: str) -> str:
        """Return the path of a node's module, such as `encoder.layer.3`, or "" if it is not known."""
        scopes = self._scopes.get(node_name)
        if scopes is None:
            return ""
        if len(scopes) < _MOST_SCOPE_CHARACTERS:
            with suppress(ValueError, SyntaxError, TypeError, LookupError, RecursionError, MemoryError):
                return str(ast.literal_eval(scopes)[-2])
        if node_name.startswith("/"):  # TorchScript's exporter
            return ".".join(node_name.split("/")[1:-1])
        return ""


def as_authored(layers: Sequence[Layer], modules: ModulePaths) -> tuple[Layer, ...]:
    """Replace generated names by the authors' own, where those are known.

    A name that a person gave stays, and no name comes to mean two layers. Each layer's aliases begin with
    the name that it came with.
    """
    candidates = {layer.name: _candidates(layer, modules) for layer in layers}
    all_candidates: list[str] = []
    for names in candidates.values():
        all_candidates += names
    prefix = _WRAPPER if all(name.startswith(_WRAPPER) for name in all_candidates) else ""
    claims = Counter(candidates.keys())
    claims.update(name.removeprefix(prefix) for name in all_candidates)

    named = []
    for layer in layers:
        shortened = [name.removeprefix(prefix) for name in candidates[layer.name]]
        name = next((name for name in shortened if name and claims[name] == 1), layer.name)
        named.append(replace(layer, name=name, aliases=(layer.name, *candidates[layer.name])))
    return tuple(named)


def _candidates(layer: Layer, modules: ModulePaths) -> list[str]:
    """The best first. Parameters keep their whole paths, while a module may be a block of several layers."""
    if not _GENERATED.fullmatch(layer.name):
        return []
    parameters = [layer.weight]
    if layer.sites:
        parameters.append(layer.sites[0].bias or "")

    names = [name.rpartition(".")[0] for name in parameters if name.endswith((".weight", ".bias"))]
    if "." in layer.weight and not _GENERATED.fullmatch(layer.weight):
        names.append(layer.weight)
    names.append(modules.of(layer.name))
    return [name for name in dict.fromkeys(names) if name]


def without_made_up_names(layers: Sequence[Layer], namer: Namer) -> tuple[Layer, ...]:
    """Where a pass made up a layer's name in the graph, put the name of the user's tensor in its place.

    Args:
        layers: Of one graph, with its products, as `as_authored` and `find_products` name them.
        namer: What the passes took their names from.
    """
    taken: set[str] = set()
    for layer in layers:
        taken.update([layer.name, layer.aliases[0]])

    named = []
    for layer in layers:
        name_in_graph, *other_aliases = layer.aliases
        if not namer.is_made_up(name_in_graph):
            named.append(layer)
            continue
        tensor = layer.product.result if layer.product else layer.weight
        origin = namer.origin(tensor) or layer.op
        if origin != layer.name:
            origin = _unused(origin, taken)
        taken.add(origin)
        name = origin if layer.name == name_in_graph else layer.name
        named.append(replace(layer, name=name, aliases=(origin, *other_aliases), made_up_name=name_in_graph))
    return tuple(named)


def _unused(name: str, taken: set[str]) -> str:
    """Several layers can come from one name, as the weights of two branches can."""
    numbered = (f"{name}#{number}" for number in itertools.count(2))
    return next(candidate for candidate in itertools.chain([name], numbered) if candidate not in taken)
