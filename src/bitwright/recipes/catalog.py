"""Every storage and kernel, and the recipes that they make."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from bitwright.graph.prepare import Prepared
from bitwright.recipes.kernels import conv, floating, lstm, matmul, nbits
from bitwright.recipes.kernels.base import Kernel
from bitwright.recipes.storage.base import Form, Storage
from bitwright.recipes.storage.blocks import Blocks
from bitwright.recipes.storage.floats import Float16, Float32
from bitwright.recipes.storage.int8 import Int8
from bitwright.recipes.storage.packed import Packed
from bitwright.records import Layer

STORAGES = (Float32(32), Float16(16), Int8(8), *map(Packed, (6, 5, 4, 3, 2)), Blocks(4), Blocks(8))
# A layer's integer kernels go from the fastest to the finest. Of two with one name, a target takes the first.
KERNELS = (
    floating.Floating(),
    matmul.Static(),
    matmul.StandardStatic(),
    matmul.Dynamic(),
    matmul.PerToken(),
    nbits.NBits(),
    conv.StaticConv(),
    lstm.DynamicLstm(),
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

    @property
    def loaded(self) -> "Recipe":
        """The recipe that takes the same time, since the runtime widens weights at load."""
        return Recipe(Int8(8), self.kernel) if self.on_grid else self if self.integer else FLOAT

    def nbytes(self, layer: Layer) -> int:
        return self.storage.nbytes(layer) + self.kernel.nbytes(layer)

    def __str__(self) -> str:
        return self.storage.recipe_name(self.kernel.name)


Choices = Mapping[str, Recipe]
"""Each layer's recipe, by the layer's name."""
RECIPES = tuple(Recipe(s, kernel) for kernel in KERNELS for s in STORAGES if kernel.reads in s.gives)
IN_FLOAT = {recipe.bits: recipe for recipe in RECIPES if not recipe.integer}
"""By width, the recipes with float compute."""
FLOAT = IN_FLOAT[32]


def unchanged(prepared: Prepared) -> Recipe:
    """The recipe that keeps a weight as the user gave it."""
    return IN_FLOAT[16 if prepared.half else 32]
