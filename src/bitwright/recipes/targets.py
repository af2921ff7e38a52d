"""Where a result must run, and so which recipes it may hold."""

from dataclasses import dataclass, replace

import onnx

from bitwright.backends import catalog
from bitwright.backends.base import Backend, Version
from bitwright.backends.onnx_runtime.versions import lower_ir_version
from bitwright.graph import protos
from bitwright.graph.editor import MICROSOFT
from bitwright.graph.passes.gates import GATED_SINCE
from bitwright.recipes.catalog import RECIPES, Recipe
from bitwright.recipes.smoothed import Smoothed
from bitwright.records import Layer, Settings
from bitwright.support.errors import InputError


@dataclass(frozen=True)
class Target:
    name: str
    backend: Backend
    """Runs the trial plans, and verifies and times the result."""
    runtime: Version | None = None
    """The oldest release of the back end that must load it."""
    saturates: bool = True
    """Whether its processors may add two int8 products in 16 bits, as x86 does without VNNI."""
    most_memory: int | None = None
    """In bytes, if a process there cannot have as much as it likes."""

    @property
    def folds_in_stages(self) -> bool:
        """Whether weights can be unpacked a part at a time as the model loads."""
        return not self.backend.is_portable and (self.runtime or GATED_SINCE) >= GATED_SINCE

    def admits(self, recipe: Recipe) -> bool:
        kernel = recipe.kernel
        if self.runtime and kernel.since(recipe.storage) > self.runtime:
            return False
        return self.backend.has(kernel.operator, kernel.domain)

    def recipes_for(self, layer: Layer, smoothed: Smoothed) -> dict[str, Recipe]:
        """Every recipe that can be written for the layer, by name."""
        recipes: dict[str, Recipe] = {}
        for recipe in RECIPES:
            if self.admits(recipe) and recipe.takes(layer, smoothed):
                recipes.setdefault(str(recipe), recipe)
        return recipes

    def check(self, graph: onnx.ModelProto) -> None:
        """Refuse a float graph that is beyond the target already.

        Raises:
            InputError: If it needs a newer runtime, or operators that the back end lacks.
        """
        model = protos.copy_of(graph)
        lower_ir_version(model)
        major, minor = self.backend.oldest_version(model)
        if self.runtime and (major, minor) > self.runtime:
            raise InputError(
                f"The float model (opset {protos.opset(model)}) already needs ONNX Runtime "
                f"{major}.{minor}. Export it with an older opset, or name a newer runtime."
            )
        foreign = sorted({node.op_type for node in protos.all_nodes(model) if node.domain == MICROSOFT})
        if self.backend.is_portable and foreign:
            raise InputError(
                f"The model holds operators that only ONNX Runtime knows ({', '.join(foreign)}), so the "
                f"target {self.name!r} cannot be met. Start from an export that was not optimized for it."
            )


TARGETS = (
    Target("onnxruntime", catalog.CPU),
    Target("onnx", catalog.STANDARD),
    # WebAssembly can address 4 GiB. A page also holds the file, and the runtime a copy of it.
    Target("web", catalog.WASM, most_memory=3 << 29),
)


def target_of(settings: Settings) -> Target:
    """The target that the settings name, narrowed to their runtime and processors.

    Raises:
        InputError: If there is none of that name.
    """
    for target in TARGETS:
        if target.name == settings.target:
            return replace(target, runtime=settings.runtime, saturates=settings.cpu != "vnni")
    names = ", ".join(target.name for target in TARGETS)
    raise InputError(f"target is {settings.target!r}. Use one of: {names}.")
