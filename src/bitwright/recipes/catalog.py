"""Which recipes a layer can have, and what each weighs."""

from bitwright.recipes import packed
from bitwright.recipes.context import Context
from bitwright.recipes.encoding import Half, Int8
from bitwright.recipes.nbits import Blocks
from bitwright.recipes.plan import FLOAT, HALF, INTEGER_KERNELS, WIDTHS, Recipe
from bitwright.records.layer import Layer
from bitwright.runtime.versions import NBITS_SINCE


def kernels(layer: Layer, context: Context) -> tuple[str, ...]:
    if not layer.sites or not context.observed(layer):
        return ("float",)
    if layer.kind == "conv" or context.settings.target == "onnx":
        return ("float", "static")
    return ("float", *INTEGER_KERNELS, "nbits")


def menu(layer: Layer, context: Context) -> list[Recipe]:
    """Every recipe that can be written for the layer and that the target runtime loads."""
    recipes = [FLOAT, HALF]
    for kernel in kernels(layer, context):
        runtime = context.settings.runtime
        widths = [b for b, since in NBITS_SINCE.items() if not runtime or since <= runtime]
        recipes += [Recipe(bits, kernel) for bits in (widths if kernel == "nbits" else WIDTHS)]
    return recipes


def nbytes(layer: Layer, recipe: Recipe) -> int:
    """Exact for the tensors, and approximate for the nodes around them."""
    rows, columns = layer.rows, layer.columns
    if recipe == FLOAT:
        return layer.size * layer.itemsize
    if recipe == HALF:
        return Half.nbytes(rows, columns)
    if recipe.kernel == "nbits":
        return Blocks.nbytes(rows, columns, recipe.bits)
    if recipe.bits < 8:
        stored = packed.nbytes(rows, columns, recipe.bits)
    else:
        stored = Int8.nbytes(columns, rows) if layer.kind == "table" else Int8.nbytes(rows, columns)
    return stored + (4 * columns + 400 if layer.kind == "conv" and recipe.integer else 0)
