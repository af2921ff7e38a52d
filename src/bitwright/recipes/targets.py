"""Where a result must run, and so which recipes it may hold."""

from dataclasses import dataclass, replace

import onnx

from bitwright.backends.onnx_runtime.versions import Version, lower_ir_version, oldest_runtime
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
    portable: bool = False
    """Whether it is without ONNX Runtime's own operators, and its ways of folding."""
    runtime: Version | None = None
    """The oldest ONNX Runtime that must load it."""
    saturates: bool = True
    """Whether its processors may add two int8 products in 16 bits, as x86 does without VNNI."""
    slow: tuple[str, ...] = ()
    """Operators that it has, but that take longer there than float compute."""
    processor: str | None = None
    """The class to be fast on, if that is not this machine's."""
    most_memory: int | None = None

    @property
    def folds_in_stages(self) -> bool:
        return not self.portable and (self.runtime or GATED_SINCE) >= GATED_SINCE

    def admits(self, recipe: Recipe) -> bool:
        in_time = not self.runtime or recipe.kernel.since(recipe.storage) <= self.runtime
        return (
            in_time
            and not (self.portable and recipe.kernel.domain)
            and recipe.kernel.operator not in self.slow
        )

    def menu(self, layer: Layer, smoothed: Smoothed) -> dict[str, Recipe]:
        """Every recipe that can be written for the layer, by name."""
        found: dict[str, Recipe] = {}
        for recipe in filter(self.admits, RECIPES):
            if recipe.takes(layer, smoothed):
                found.setdefault(str(recipe), recipe)
        return found

    def check(self, model: onnx.ModelProto) -> None:
        """Refuse a float model that is beyond the target already."""
        lower_ir_version(model := protos.copy_of(model))
        if self.runtime and (needed := oldest_runtime(model)) > self.runtime:
            raise InputError(
                f"The float model (opset {protos.opset(model)}) already needs ONNX Runtime "
                f"{needed[0]}.{needed[1]}. Export it with an older opset, or name a newer runtime."
            )
        foreign = sorted({node.op_type for node in protos.all_nodes(model) if node.domain == MICROSOFT})
        if self.portable and foreign:
            raise InputError(
                f"The model holds operators that only ONNX Runtime knows ({', '.join(foreign)}), so the "
                f"target {self.name!r} cannot be met. Start from an export that was not optimized for it."
            )


TARGETS = (
    Target("onnxruntime"),
    Target("onnx", portable=True),
    # WebAssembly can address 4 GiB. A page also holds the file, and the runtime a copy of it.
    Target("web", slow=("MatMulNBits",), processor="wasm", most_memory=3 << 29),
)


def target_of(settings: Settings) -> Target:
    for target in TARGETS:
        if target.name == settings.target:
            return replace(target, runtime=settings.runtime, saturates=settings.cpu != "vnni")
    raise InputError(f"target is {settings.target!r}. Use one of: {', '.join(t.name for t in TARGETS)}.")
