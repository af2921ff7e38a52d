"""Every storage and kernel, and the recipes that they make."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from bitwright.model.prepared import Prepared
from bitwright.recipes.kernels import attention, conv, floating, lstm, matmul, nbits
from bitwright.recipes.kernels.base import Kernel
from bitwright.recipes.smoothed import Smoothed
from bitwright.recipes.storage.base import Form, Storage
from bitwright.recipes.storage.blocks import Blocks
from bitwright.recipes.storage.floats import Float16, Float32, Weightless
from bitwright.recipes.storage.graded import Graded
from bitwright.recipes.storage.int8 import Int8
from bitwright.recipes.storage.packed import Packed
from bitwright.records import Layer

STORAGES = (
    Float32(32),
    Float16(16),
    Int8(8),
    *map(Packed, (6, 5, 4, 3, 2)),
    Blocks(4),
    Blocks(8),
    *map(Graded, (3.25, 2.5, 2.25, 2.1)),
    Weightless(8),
)
# A layer's integer kernels go from the fastest to the finest. Of two with one name, a target takes the first.
KERNELS = (
    floating.Floating(),
    floating.Unpacked(),
    matmul.Static(),
    matmul.StandardStatic(),
    matmul.Direct(),
    matmul.Dynamic(),
    matmul.PerToken(),
    matmul.Rotated(),
    nbits.NBits(),
    conv.StaticConv(),
    lstm.DynamicLstm(),
    attention.Attention(),
)


@dataclass(frozen=True)
class Recipe:
    """How a layer's weights are stored, and which kernel computes it."""

    storage: Storage
    kernel: Kernel

    @property
    def bits(self) -> Any:
        return self.storage.bits

    @property
    def integer(self) -> bool:
        """Whether activations are quantized too."""
        return self.kernel.reads is not Form.FLOATS

    @property
    def on_grid(self) -> bool:
        """Whether the kernel reads int8 weights."""
        return self.kernel.reads is Form.INTEGERS

    def takes(self, layer: Layer, smoothed: Smoothed) -> bool:
        return self.storage.takes(layer) and self.kernel.takes(layer, smoothed)

    def nbytes(self, layer: Layer) -> int:
        return self.storage.nbytes(layer) + self.kernel.nbytes(layer)

    def memory(self, layer: Layer) -> int:
        """Its estimated part in the peak. Loading holds the file, and the runtime a packed copy."""
        stored = self.storage.nbytes(layer)
        if (
            self == FLOAT
            or self.kernel.reads is Form.BLOCKS
            or (layer.kind == "table" and not self.kernel.unfolds_tables)
        ):
            return int(stored * (1.1 if self == FLOAT and layer.kind != "table" else 2))
        if self.on_grid:
            return stored + layer.size * (1 + self.storage.unpacks)
        # A tied embedding is widened, scaled and turned twice in one pass of folding, which keeps all four.
        return stored + int(layer.size * layer.itemsize * (4 if layer.lookups and layer.sites else 1.5))

    def __str__(self) -> str:
        return self.storage.recipe_name(self.kernel.name)


Choices = Mapping[str, Recipe]
"""Each layer's recipe, by the layer's name."""
RECIPES = tuple(Recipe(s, kernel) for kernel in KERNELS for s in STORAGES if kernel.reads in s.gives)
IN_FLOAT = {recipe.bits: recipe for recipe in RECIPES if recipe.kernel == KERNELS[0]}
"""By width, the recipes with float compute."""
FLOAT = IN_FLOAT[32]


def unchanged(prepared: Prepared) -> Recipe:
    """The recipe that keeps a weight as the user gave it."""
    return IN_FLOAT[16 if prepared.half else 32]


def depends_on_batch(choices: Choices) -> bool:
    """Whether a sample's result changes with the others in its batch."""
    return not all(recipe.kernel.batch_invariant for recipe in choices.values())
