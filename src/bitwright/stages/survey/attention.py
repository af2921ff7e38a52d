"""Decides whether attention's own products are worth a kernel."""

from collections.abc import Collection
from dataclasses import replace

from bitwright import tuning
from bitwright.backends.cost_model import Processor
from bitwright.model.prepared import Prepared
from bitwright.model.scenario import Shapes
from bitwright.recipes.kernels.attention import product_work
from bitwright.records import Layer


def with_products(
    prepared: Prepared, shapes: Shapes, processor: Processor, threads: int, planned: Collection[str]
) -> Prepared:
    """Make layers of the products that a plan names, and of those that an integer kernel would speed up."""

    def pays(layer: Layer) -> bool:
        assert layer.product is not None
        in_float = processor.seconds(product_work(layer.product, shapes, False), threads)
        in_integers = processor.seconds(product_work(layer.product, shapes, True), threads)
        return tuning.WORTH_INTEGER_ATTENTION * in_integers < in_float

    offered = [layer for layer in prepared.products if layer.name in planned or pays(layer)]
    return replace(prepared, layers=(*prepared.layers, *offered))
