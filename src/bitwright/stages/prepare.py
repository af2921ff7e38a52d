"""Makes the model easy to edit, and checks it against the target and the user's patterns."""

from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from bitwright.backends import REFERENCE
from bitwright.model.model import Model
from bitwright.model.prepared import Prepared, PreparedGraph
from bitwright.model.preparing import prepare_model
from bitwright.recipes.targets import Target
from bitwright.records import Layer
from bitwright.support.errors import InputError
from bitwright.support.scratch import Scratch


def prepare(
    model: Model, scratch: Scratch, target: Target, keep_float: Sequence[str], cached_steps: bool = False
) -> Prepared:
    """Find the model's layers, and pin those that must stay in float.

    Args:
        model: As it was loaded.
        scratch: Holds its large tensors.
        target: Where the result must run.
        keep_float: Patterns of layers' names.
        cached_steps: Whether the data is of a merged decoder's cached steps.

    Raises:
        InputError: If the model is malformed or beyond the target, or a pattern matches no layer.
    """
    try:
        prepared = prepare_model(model, scratch, cached_steps)
    except (InputError, OSError, MemoryError):
        raise
    except Exception as error:  # the graph libraries meet a malformed model with errors of any kind
        for loaded in model.graphs:
            REFERENCE.load(loaded.proto, scratch)  # the runtime says best what is wrong
        cause = " ".join(str(error.__cause__ or error).split())[:200]
        raise InputError(
            f"The model's graph cannot be edited ({type(error).__name__}: {cause}). Check it with "
            "onnx.checker, or export it again."
        ) from error

    target.dialect.check(prepared)
    for graph in prepared.graphs:
        target.check(graph.proto)
    prepared = replace(prepared, graphs=tuple(_adapted(graph, target, scratch) for graph in prepared.graphs))
    pinned = dict(prepared.pinned)
    for pattern in keep_float:
        for layer in _matching(prepared.layers + prepared.products, pattern):
            pinned[layer.name] = f"it matches the keep-float pattern {pattern!r}"
    return replace(prepared, pinned=pinned)


def _adapted(graph: PreparedGraph, target: Target, scratch: Scratch) -> PreparedGraph:
    adapt = target.dialect.adapt
    whole = None if graph.whole is None else adapt(graph.whole, scratch)
    return replace(graph, proto=adapt(graph.proto, scratch), whole=whole)


def _matching(layers: Sequence[Layer], pattern: str) -> list[Layer]:
    """A pattern is a glob, or a part of one of a layer's names or of its weight's."""
    names = {layer: (layer.name, layer.weight, *layer.aliases) for layer in layers}
    exact = [layer for layer in layers if pattern in names[layer]]
    if exact:
        return exact
    is_glob = any(char in pattern for char in "*?[")
    glob = pattern if is_glob else f"*{pattern}*"
    matching = [layer for layer in layers if any(fnmatchcase(name, glob) for name in names[layer])]
    if matching:
        return matching
    examples = ", ".join(repr(layer.name) for layer in layers[:4])
    raise InputError(
        f"No layer matches the keep-float pattern {pattern!r}. Layers have names such as {examples}; "
        "`bitwright inspect` lists them all."
    )
