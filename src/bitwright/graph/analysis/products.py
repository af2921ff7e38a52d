"""Finds attention's own products, which multiply two activations on either side of a Softmax."""

from collections.abc import Callable, Iterator, Sequence

import onnx_ir as ir

from bitwright.graph import walk
from bitwright.graph.analysis.names import ModulePaths
from bitwright.graph.editor import Value, is_op, name_of, operand, users
from bitwright.records import Layer, Product

# How far from a Softmax its products are sought: over a scale, a bias, a mask and reshapes. Set by hand.
_MOST_HOPS = 6
_KEEPS_RANGE = ("Reshape", "Cast", "Identity", "Dropout", "Where", "Softmax")
_SCORES = "scores"
_CONTEXT = "context"


def find_products(graph: ir.Graph, layers: Sequence[Layer], modules: ModulePaths) -> tuple[Layer, ...]:
    """Make a layer without weights of each product, named after its module if that is known.

    Args:
        graph: With its nodes in order.
        layers: Its layers with weights, whose names are taken.
        modules: Where its nodes came from.
    """
    taken: set[str] = set()
    for layer in layers:
        taken.update([layer.name, *layer.aliases])

    products: dict[ir.Node, Layer] = {}
    for node, role in _around_softmaxes(graph):
        result = name_of(node.outputs[0])
        name_in_graph = node.name or result
        if node in products or name_in_graph in taken:
            continue
        module = modules.of(node.name or "")
        name = f"{module}.{role}"
        if not module or name in taken:
            name = name_in_graph
        taken.update([name_in_graph, name])

        product = Product(name_of(operand(node, 0)), name_of(operand(node, 1)), result, role == _CONTEXT)
        products[node] = Layer(
            name,
            op="MatMul",
            kind="product",
            weight="",
            shape=(0,),
            order=(0,),
            columns=1,
            aliases=(name_in_graph,),
            product=product,
        )
    return tuple(products.values())


def _around_softmaxes(graph: ir.Graph) -> Iterator[tuple[ir.Node, str]]:
    """The product before each Softmax and the one after it, with their roles, if it has both."""
    varying = set(graph.inputs)
    for node in graph:
        if not varying.isdisjoint(node.inputs):
            varying.update(node.outputs)

    for node in graph:
        if is_op(node, "Softmax"):
            scores = _nearest_product(node, _before, varying)
            context = _nearest_product(node, _after, varying)
            if scores is not None and context is not None:
                yield scores, _SCORES
                yield context, _CONTEXT


def _nearest_product(
    start: ir.Node, neighbours: Callable[[ir.Node], Sequence[ir.Node | None]], varying: set[Value]
) -> ir.Node | None:
    """Of the MatMuls that are the fewest hops away, the first whose operands both depend on the inputs."""
    frontier = [start]
    for _ in range(_MOST_HOPS):
        reached: list[ir.Node | None] = []
        for node in frontier:
            reached += neighbours(node)
        frontier = [node for node in dict.fromkeys(reached) if node is not None and node.graph is start.graph]
        matmuls = [node for node in frontier if is_op(node, "MatMul")]
        if matmuls:
            return next((node for node in matmuls if varying.issuperset(node.inputs)), None)
    return None


def _before(node: ir.Node) -> list[ir.Node | None]:
    if is_op(node, "Shape"):
        return []
    return [value.producer() for value in walk.present(node.inputs)]


def _after(node: ir.Node) -> list[ir.Node]:
    if is_op(node, *_KEEPS_RANGE):
        return users(node.outputs[0])
    return []
