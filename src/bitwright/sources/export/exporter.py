"""Writes graphs with torch's exporter, and has each one checked against the model."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from bitwright.data.libraries import INSTALL, installed, quietly
from bitwright.data.roles import quoted
from bitwright.graph.analysis.names import SCOPES
from bitwright.records import DataOptions
from bitwright.sources.export.check import WAY_OUT, ExportCheck, ExportedGraph
from bitwright.sources.export.spec import TOTAL_LENGTH, ExportSpec, tensors_for
from bitwright.sources.export.torch_types import TorchObject
from bitwright.sources.export.trials import Ranges
from bitwright.support.errors import InputError
from bitwright.support.events import assume, step

LARGE_BYTES = 1_800_000_000
"""Weights of more than this go to a file of their own. It leaves room below protobuf's limit of 2 GiB."""
_OPSET = 18  # the one that torch's exporter translates to
_MOST_NAMED = 4  # weights, in a message


def require_torch(name: str, packages: Sequence[str] = ("torch", "transformers", "onnxscript")) -> None:
    """Check, without importing them, that the packages which export the model `name` are installed.

    Raises:
        InputError: If one is not.
    """
    if not installed(*packages):
        raise InputError(f"{name} is not in ONNX form. To export it: {INSTALL}.")


@dataclass(frozen=True, eq=False)
class Exporter:
    """Exports the graphs of one model. `open_exporter` makes it."""

    model: TorchObject
    check: ExportCheck
    missing_weights: Sequence[str]
    """Weights that are NaN, for want of a value. That is no fault if no output needs them."""

    @property
    def model_name(self) -> str:
        return type(self.model).__name__

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Keep the model in evaluation mode, without gradients, for a block that runs or exports it.

        Raises:
            InputError: In place of any error in the block.
        """
        require_torch(self.model_name, ("torch", "onnxscript"))
        import torch

        failure = f"Cannot export {self.model_name}"
        with step("Exporting to ONNX"), quietly(failure, WAY_OUT) as restore, torch.no_grad():
            for module in self.model.modules():
                restore.callback(setattr, module, "training", module.training)
            self.model.eval()
            yield

    def write_graph(self, spec: ExportSpec, path: Path) -> list[str]:
        """Export one graph and check it. Call this within `evaluating`.

        Returns:
            The names of its outputs.

        Raises:
            InputError: If it needs a missing weight, or computes something else than the model.
        """
        results = spec.call(self.model, tensors_for(self.model, spec.example))
        if self.missing_weights and any(tensor.isnan().any() for tensor in results.values()):
            raise InputError(
                f"The checkpoint lacks weights that {self.model_name} needs, or has them in another shape "
                f"({quoted(self.missing_weights, _MOST_NAMED)}), so they would be random. Check "
                "`architectures` in its config.json, or save the trained model again."
            )
        output_names = list(results)
        graph = _export(self.model, spec, output_names, path)
        self.check.on_shapes(graph)
        return output_names


@contextmanager
def open_exporter(
    model: TorchObject, data_options: DataOptions, missing_weights: Sequence[str] = ()
) -> Iterator[Exporter]:
    """Yield an exporter for a model that has not been run yet, and leave the model as it was."""
    check = ExportCheck(model, data_options)
    try:
        yield Exporter(model, check, missing_weights)
    finally:
        check.restore_model()
    if check.tokens_checked:
        assume("export check", f"it agrees with PyTorch on texts of up to {check.tokens_checked:,} tokens")


def _export(model: TorchObject, spec: ExportSpec, output_names: list[str], path: Path) -> ExportedGraph:
    import torch

    def forward(self: TorchObject, *inputs: TorchObject) -> tuple[TorchObject, ...]:
        named_inputs = dict(zip(spec.example, inputs, strict=True))
        return tuple(spec.call(self.model, named_inputs).values())

    wrapper = type("Exported", (torch.nn.Module,), {"forward": forward})()
    wrapper.model = model
    example = tensors_for(model, spec.example)
    free_axes = tuple(dict.fromkeys(spec.axes[name], torch.export.Dim.AUTO) for name in example)
    program = torch.onnx.export(
        wrapper.eval(),
        tuple(example.values()),
        input_names=list(example),
        output_names=output_names,
        dynamic_shapes=(free_axes,),
        opset_version=_OPSET,
        dynamo=True,
        verbose=False,
    )
    graph = program.model.graph
    ranges = _traced_ranges(graph, program.exported_program)  # while the axes still have torch's names
    _name_free_axes(graph, spec)
    _drop_stack_traces(graph)
    weight_bytes = sum(weight.nbytes for weight in model.parameters())
    program.save(path, external_data=weight_bytes > LARGE_BYTES)
    return ExportedGraph(path, spec, ranges)


def _free_input_axes(graph: ir.Graph) -> Iterator[tuple[str, int, str]]:
    """For each one: its input's name, its position, and torch's symbol for its size."""
    for value in graph.inputs:
        for position, size in enumerate(value.shape or ()):
            if not isinstance(size, int):
                yield str(value.name), position, str(size.value)


def _traced_ranges(graph: ir.Graph, exported_program: TorchObject) -> Ranges:
    """A branch on an axis's size narrows the range that the exporter records for it."""
    recorded = {str(symbol): bounds for symbol, bounds in exported_program.range_constraints.items()}
    ranges = {}
    for name, position, symbol in _free_input_axes(graph):
        bounds = recorded.get(symbol)
        least = int(bounds.lower) if bounds and bounds.lower.is_Integer else 0
        greatest = int(bounds.upper) if bounds and bounds.upper.is_Integer else math.inf
        ranges[name, position] = (least, greatest)
    return ranges


def _all_values(graph: ir.Graph) -> list[ir.Value]:
    values = [*graph.inputs, *graph.initializers.values()]
    for node in graph.all_nodes():
        values.extend(node.outputs)
    return values


def _name_free_axes(graph: ir.Graph, spec: ExportSpec) -> None:
    name_by_symbol: dict[str | None, str] = {}
    for name, position, symbol in _free_input_axes(graph):
        if position in spec.axes[name]:
            name_by_symbol.setdefault(symbol, spec.axes[name][position])
    for value in graph.outputs:
        if str(value.name).startswith("present.") and value.shape is not None:
            name_by_symbol.setdefault(str(value.shape[2]), TOTAL_LENGTH)

    def renamed(size: int | ir.SymbolicDim) -> int | str | None:
        if isinstance(size, int):
            return size
        return name_by_symbol.get(size.value, size.value)

    for value in _all_values(graph):
        if value.shape is not None:
            value.shape = ir.Shape([renamed(size) for size in value.shape])


def _drop_stack_traces(graph: ir.Graph) -> None:
    """They are bulky, and hold local paths. Only the modules' scopes are kept, which name the layers."""
    graph.metadata_props.clear()
    for node in graph.all_nodes():
        for key in node.metadata_props.keys() - {SCOPES}:
            del node.metadata_props[key]
    for value in _all_values(graph):
        value.metadata_props.clear()
