"""Where a result must run, and so which recipes it may hold."""

from dataclasses import dataclass, replace

import onnx

from bitwright.backends import catalog
from bitwright.backends.base import Backend, Version
from bitwright.graph import serialized, walk
from bitwright.graph.editor import MICROSOFT
from bitwright.graph.passes.gates import GATED_SINCE
from bitwright.recipes.catalog import RECIPES, Recipe
from bitwright.recipes.dialects.base import Dialect
from bitwright.recipes.dialects.cpu import Cpu, Standard
from bitwright.recipes.dialects.gpu import Gpu
from bitwright.recipes.dialects.half import HalfGpu
from bitwright.recipes.dialects.npu import Npu
from bitwright.recipes.dialects.openvino import OpenVino
from bitwright.recipes.smoothed import Smoothed
from bitwright.records import Layer, Settings
from bitwright.support.errors import InputError

# WebAssembly can address 4 GiB. A page also holds the file, and the runtime a copy of it.
_MOST_IN_A_PAGE = 3 << 29
_FOR_CPUS = ("cpu", "threads", "tune_for", "runtime")  # the settings that a device has no use for


@dataclass(frozen=True)
class Target:
    name: str
    backend: Backend
    """Runs the trial plans, and verifies and times the result."""
    dialect: Dialect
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
        return self.backend.has(kernel.operator, kernel.domain) and self.dialect.admits(recipe)

    def recipes_for(self, layer: Layer, smoothed: Smoothed) -> dict[str, Recipe]:
        """Every recipe that can be written for the layer, by name."""
        recipes: dict[str, Recipe] = {}
        for recipe in RECIPES:
            can_be_written = self.admits(recipe) and recipe.takes(layer, smoothed)
            if can_be_written and self.dialect.takes(layer, recipe, smoothed):
                recipes.setdefault(str(recipe), recipe)
        return recipes

    def check(self, graph: onnx.ModelProto) -> None:
        """Refuse a float graph that is beyond the target already.

        Raises:
            InputError: If it needs a newer runtime, or operators that the back end lacks.
        """
        if self.runtime:
            self._check_runtime(graph, self.runtime)
        if self.backend.is_portable:
            self._check_operators(graph)

    def _check_runtime(self, graph: onnx.ModelProto, runtime: Version) -> None:
        as_saved = serialized.copy_of(graph)
        serialized.lower_ir_version(as_saved)
        major, minor = self.backend.oldest_version(as_saved)
        if (major, minor) > runtime:
            raise InputError(
                f"The float model (opset {serialized.opset(graph)}) already needs ONNX Runtime "
                f"{major}.{minor}. Export it with an older opset, or name a newer runtime."
            )

    def _check_operators(self, graph: onnx.ModelProto) -> None:
        nodes = walk.all_nodes(serialized.view(graph))
        foreign = sorted({node.op_type for node in nodes if node.domain == MICROSOFT})
        if foreign:
            raise InputError(
                f"The model holds operators that only ONNX Runtime knows ({', '.join(foreign)}), so the "
                f"target {self.name!r} cannot be met. Start from an export that was not optimized for it."
            )


TARGETS = (
    Target("onnxruntime", catalog.CPU, Cpu()),
    Target("onnx", catalog.STANDARD, Standard()),
    Target("web", catalog.WASM, Cpu(), most_memory=_MOST_IN_A_PAGE),
    Target("openvino", catalog.OPENVINO, OpenVino()),
    Target("webgpu", catalog.WEBGPU, Gpu(), saturates=False, most_memory=_MOST_IN_A_PAGE),
    Target("webgpu-fp16", catalog.WEBGPU_HALF, HalfGpu(), saturates=False, most_memory=_MOST_IN_A_PAGE),
    Target("qnn", catalog.QNN, Npu(), saturates=False),
)


def target_of(settings: Settings) -> Target:
    """The target that the settings name, narrowed to their runtime and processors.

    Raises:
        InputError: If there is none of that name, or a setting means nothing for it.
    """
    for target in TARGETS:
        if target.name == settings.target:
            _check_settings(target, settings)
            saturates = target.saturates and settings.cpu != "vnni"
            return replace(target, runtime=settings.runtime, saturates=saturates)
    names = ", ".join(target.name for target in TARGETS)
    raise InputError(f"target is {settings.target!r}. Use one of: {names}.")


def _check_settings(target: Target, settings: Settings) -> None:
    device = target.backend.device
    if device is None:
        return
    defaults = Settings()
    for name in _FOR_CPUS:
        if getattr(settings, name) != getattr(defaults, name):
            flag = "--" + name.replace("_", "-")
            raise InputError(f"{flag} is for CPUs, and this target runs on {device.name}. Leave it out.")
