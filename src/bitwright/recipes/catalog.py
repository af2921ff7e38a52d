"""Every storage and kernel, and the recipes that they make."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from bitwright.graph import serialized
from bitwright.model.prepared import Prepared
from bitwright.recipes.kernels.attention import Attention
from bitwright.recipes.kernels.base import Kernel
from bitwright.recipes.kernels.conv import SignedConv, StaticConv
from bitwright.recipes.kernels.dynamic import Dynamic
from bitwright.recipes.kernels.floating import Floating
from bitwright.recipes.kernels.lstm import DynamicLstm
from bitwright.recipes.kernels.nbits import NBits
from bitwright.recipes.kernels.npu import OnNpu, WideOnNpu
from bitwright.recipes.kernels.patches import PerPatch
from bitwright.recipes.kernels.per_token import PerToken
from bitwright.recipes.kernels.rotated import Rotated
from bitwright.recipes.kernels.static import Direct, StandardStatic, Static
from bitwright.recipes.kernels.unpacked import Unpacked
from bitwright.recipes.kernels.widening import Widening
from bitwright.recipes.smoothed import Smoothed
from bitwright.recipes.storage.base import Form, Storage
from bitwright.recipes.storage.blocks import Blocks, HostedBlocks
from bitwright.recipes.storage.floats import Float16, Float32, Weightless
from bitwright.recipes.storage.graded import Graded
from bitwright.recipes.storage.int8 import Int8
from bitwright.recipes.storage.packed import Packed
from bitwright.recipes.storage.ten_bits import TenBits
from bitwright.records import Layer

STORAGES: tuple[Storage, ...] = (
    Float32(32),
    Float16(16),
    TenBits(10),
    Int8(8),
    *(Packed(bits) for bits in (6, 5, 4, 3, 2)),
    *(Blocks(bits) for bits in (4, 8)),
    HostedBlocks(6),
    *(Graded(bits) for bits in (3.25, 2.5, 2.25, 2.1)),
    Weightless(8),
)
# A layer's integer kernels go from the fastest to the finest. Of two with one name, a target takes the first.
KERNELS: tuple[Kernel, ...] = (
    Floating(),
    Unpacked(),
    Widening(),
    Static(),
    StandardStatic(),
    Direct(),
    Dynamic(),
    PerToken(),
    Rotated(),
    NBits(),
    StaticConv(),
    SignedConv(),
    PerPatch(),
    DynamicLstm(),
    Attention(),
    OnNpu(),
    WideOnNpu(),
)


@dataclass(frozen=True)
class Recipe:
    """How a layer's weights are stored, and which kernel computes it. Its `str` is its name in a plan."""

    storage: Storage
    kernel: Kernel

    @property
    def bits(self) -> float:
        """For each stored weight."""
        return self.storage.bits

    @property
    def integer(self) -> bool:
        """Whether activations are quantized too."""
        return self.kernel.rounds_input

    @property
    def keeps_activations(self) -> bool:
        """Whether they lose next to nothing: in float, or in 16 bits."""
        return not self.integer or self.kernel.is_wide

    @property
    def on_grid(self) -> bool:
        """Whether the kernel reads int8 weights."""
        return self.kernel.reads is Form.INTEGERS

    def takes(self, layer: Layer, smoothed: Smoothed) -> bool:
        """Whether it can be written for this layer of the model."""
        opset = serialized.opset(smoothed.prepared.graph_of(layer).proto)
        return (
            opset >= self.storage.least_opset
            and self.storage.takes(layer)
            and self.kernel.takes(layer, smoothed)
        )

    def nbytes(self, layer: Layer) -> int:
        """Estimate a layer's bytes in the file, apart from the storage's `shared_bytes`."""
        return self.storage.nbytes(layer) + self.kernel.nbytes(layer)

    def memory(self, layer: Layer) -> int:
        """Estimate a layer's part in the peak memory, in bytes."""
        return self.kernel.memory(layer, self.storage)

    def __str__(self) -> str:
        return self.storage.recipe_name(self.kernel.name)


Choices = Mapping[str, Recipe]
"""Each layer's recipe, by the layer's name."""


def _all_recipes() -> Iterator[Recipe]:
    for kernel in KERNELS:
        for storage in STORAGES:
            if kernel.reads in storage.gives:
                yield Recipe(storage, kernel)


RECIPES = tuple(_all_recipes())
"""Each kernel with each storage that it can read, in the order of the two lists."""
IN_FLOAT = {recipe.bits: recipe for recipe in RECIPES if recipe.kernel == Floating()}
"""By width, the recipes with float compute."""
FLOAT = IN_FLOAT[32]


def unchanged(prepared: Prepared) -> Recipe:
    """Return the recipe that keeps a model's weights as the user gave them: in float32 or in float16."""
    return IN_FLOAT[16] if prepared.half else FLOAT


def depends_on_batch(choices: Choices) -> bool:
    """Whether, with these recipes, a sample's result changes with the others in its batch."""
    return not all(recipe.kernel.batch_invariant for recipe in choices.values())
