"""Finds attention's own products, which multiply two activations on either side of a Softmax."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import onnx_ir as ir

from bitwright.graph.editor import Editor, is_op, name_of, operand, users
from bitwright.records import Layer, Product

_MOST_HOPS = 6  # over a scale, a bias, a mask and reshapes
_KEEPS_RANGE = ("Reshape", "Cast", "Identity", "Dropout", "Where", "Softmax")


def _nearest(
    start: ir.Node, neighbours: Callable[[ir.Node], Iterable[ir.Node | None]], varying: set[ir.Value]
) -> ir.Node | None:
    near = [start]
    for _ in range(_MOST_HOPS):
        near = list(
            dict.fromkeys(x for node in near for x in neighbours(node) if x and x.graph is start.graph)
        )
        if found := [node for node in near if is_op(node, "MatMul")]:
            return next((node for node in found if varying.issuperset(node.inputs)), None)
    return None


def _before(node: ir.Node) -> Iterable[ir.Node | None]:
    return () if is_op(node, "Shape") else (x.producer() for x in node.inputs if x is not None)


def _after(node: ir.Node) -> Iterable[ir.Node]:
    return users(node.outputs[0]) if is_op(node, *_KEEPS_RANGE) else ()


def find_products(editor: Editor, layers: Sequence[Layer], modules: Mapping[str, str]) -> tuple[Layer, ...]:
    """Each as a layer without weights, named after its module if that is known."""
    varying = set(editor.graph.inputs)
    for each in editor.graph:
        varying.update(() if varying.isdisjoint(each.inputs) else each.outputs)
    taken, found = {name for layer in layers for name in (layer.name, *layer.aliases)}, dict[ir.Node, Layer]()
    for softmax in (node for node in editor.graph if is_op(node, "Softmax")):
        pair = _nearest(softmax, _before, varying), _nearest(softmax, _after, varying)
        for node, role in zip(pair, ("scores", "context"), strict=True):
            if node is None or None in pair or node in found:
                continue
            left, right, result = map(name_of, (operand(node, 0), operand(node, 1), node.outputs[0]))
            own, module = node.name or result, modules.get(node.name or "")
            name = f"{module}.{role}" if module and f"{module}.{role}" not in taken else own
            if taken.isdisjoint((own, name)):
                taken.update((own, name))
                product = Product(left, right, result, role == "context")
                found[node] = Layer(
                    name, "MatMul", "product", "", (0,), (0,), 1, aliases=(own,), product=product
                )
    return tuple(found.values())
